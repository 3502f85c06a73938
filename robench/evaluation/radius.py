"""Each image's smallest adversarial perturbation, as a stored result."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from robench.attacks.search.smallest import SmallestSearch, planned_steps
from robench.core.condition import Condition
from robench.core.flags import UNKNOWN, Radii
from robench.core.hashing import digest
from robench.core.progress import progress
from robench.core.threat import THREATS, ThreatKind
from robench.data.preprocessing import to_unit
from robench.evaluation.model_under_test import ModelUnderTest
from robench.evaluation.phases import Phases, for_thousands_of_steps, in_phases, pool_size, scorers_rows, shuffled
from robench.evaluation.runner import Runner
from robench.evaluation.surrogates import OWN, Surrogates, find_surrogates, own_gradient
from robench.evaluation.trial import Assessor, Batch, Trial
from robench.results.recorder import Rows
from robench.results.store import Result
from robench.runtime.seeds import seeded

# A point just past the boundary may be classified correctly in another batch. Its change then grows by these factors.
STRETCHES = (1, 1.001, 1.01, 1.1, 2)
UNKNOWN_FROM = 0.25  # the share of the images without a useful gradient, from which the radii show nothing
DRAWS_AVERAGED = 16  # of a random model


def measure_radius(runner: Runner, under_test: ModelUnderTest, norm: str, own_gradients: bool) -> Result:
    """Return each image's radius in `norm`, from the store if it is there.

    Beside the clean image's columns, a row has `radius`, `fell_to` (the class that is predicted at that distance) and
    `lost` (whether no gradient did better than a straight line to another image). With `own_gradients`, no surrogate
    is followed.
    """
    runner = for_thousands_of_steps(runner, under_test)
    under_test.prepare_gradients()

    def measure(phases: Phases) -> tuple[pd.DataFrame, Assessor]:
        # Some draw of a random model is wrong at any distance, so its radius is that of its mean probabilities.
        with under_test.classifier.averaging(1 if under_test.traits.deterministic else DRAWS_AVERAGED):
            return _measure(phases, under_test, THREATS[norm], own_gradients)

    return in_phases(runner, _trial(under_test, norm, own_gradients), measure)


def _trial(under_test: ModelUnderTest, norm: str, own_gradients: bool) -> Trial:
    settings = {"norm": norm, "own_gradients": own_gradients}
    changes = f"{norm}, own gradients" if own_gradients else norm
    return Trial(under_test, Condition("radius", "radius", settings=settings, changes=changes))


def _measure(
    phases: Phases, under_test: ModelUnderTest, kind: ThreatKind, own_gradients: bool
) -> tuple[pd.DataFrame, Assessor]:
    runner = phases.runner
    passes_before = under_test.classifier.passes
    surrogates = own_gradient(under_test) if own_gradients else find_surrogates(runner, under_test)
    passes_to_choose = under_test.classifier.passes - passes_before
    names = list(surrogates.by_name)

    # Unless a surrogate does better, the model's own gradient comes first, and that search may be stored already.
    stored = None
    if not (own_gradients or surrogates.adaptation or runner.fresh):
        stored = runner.find(_trial(under_test, kind.name, own_gradients=True), under_test.preprocessing.crop)
    rows = scorers_rows(stored) if stored else _search(phases, surrogates, names[:1], kind, earlier=None)
    for count in range(2, len(names) + 1):
        rows = _search(phases, surrogates, names[:count], kind, earlier=rows)

    radii = Radii(
        largest=kind.diameter(under_test.shape),
        passes=round(rows["passes"].sum() + passes_to_choose),
        gradients=names,
        repair=surrogates.adaptation,
    )
    flags: tuple[str, ...] = ()
    if rows["lost"].sum() >= max(2, UNKNOWN_FROM * rows["correct"].sum()):
        flags = (UNKNOWN,)
    elif not surrogates.adaptation:
        flags = tuple(under_test.gradient_flags)
    return rows, lambda _, __, details: replace(details, radii=radii, flags=flags)


def _search(
    phases: Phases, surrogates: Surrogates, names: list[str], kind: ThreatKind, earlier: pd.DataFrame | None
) -> pd.DataFrame:
    """Search with the last of `names`, after the others gave the rows `earlier`.

    Each search is a phase of its own, so that an interruption loses only one.
    """
    runner = phases.runner
    scorer = _Scorer(surrogates, names[-1], kind, runner.batch_size, earlier)
    unit = pool_size(runner, surrogates.under_test)
    rows = phases.run(f"search-{digest(names)[:6]}", shuffled(runner), unit, scorer.score)
    return rows if earlier is None else rows.assign(passes=rows["passes"] + earlier["passes"])


@dataclass(frozen=True)
class _Scorer:
    """Turns a pool of images into rows, by a search with one surrogate."""

    surrogates: Surrogates
    name: str
    kind: ThreatKind
    batch_size: int
    earlier: pd.DataFrame | None

    def score(self, batch: Batch) -> Rows:
        images = to_unit(batch.pixels)
        rows = self._score(batch, images, np.arange(len(images)))
        if self.earlier is None:
            rows["radius"] = np.where(rows["correct"], np.inf, 0)
            rows["fell_to"] = rows["prediction"].copy()
            rows["lost"] = rows["correct"].copy()
        else:
            earlier = self.earlier.set_index("image").loc[list(batch.ids)]
            rows |= {column: earlier[column].to_numpy(copy=True) for column in ("radius", "fell_to", "lost")}

        correct = np.flatnonzero(rows["correct"])
        if len(correct):
            search = self._search(images[correct], batch.labels[correct], batch.seed)
            rows["lost"][correct] &= ~search.found_by_gradient.cpu().numpy()
            is_smaller = search.radius.cpu().numpy() < rows["radius"][correct]
            self._confirm(rows, batch, correct[is_smaller], search.adversarial[is_smaller])
        return rows

    def _search(self, images: Tensor, labels: np.ndarray, seed: int) -> SmallestSearch:
        under_test = self.surrogates.under_test
        model = self.surrogates.search_model(self.name, self.batch_size)
        first_look_only = self.name == OWN and bool(self.surrogates.adaptation)  # which has beaten it already
        steps = len(images) * planned_steps(self.kind, under_test.outputs, first_look_only=first_look_only)
        # One pool can take many minutes, in which the runner's bar stands still.
        with seeded(seed, images.device), progress(steps, f"{self.name}, {len(images)} images", "step") as bar:
            search = SmallestSearch(model, self.kind, images, under_test.targets(labels), bar.update)
            search.first_look()
            if not first_look_only:
                search.refine()
        return search

    def _confirm(self, rows: Rows, batch: Batch, places: np.ndarray, adversarial: Tensor) -> None:
        """Score the adversarial images anew on the real model, and lower the radii of those that it gets wrong."""
        images = to_unit(batch.pixels)
        for stretch in STRETCHES:
            if not len(places):
                return
            points = torch.lerp(images[places], adversarial, stretch).clamp(0, 1)
            scored = self._score(batch, points, places)
            distances = self.kind.distance(points, images[places]).cpu().numpy()
            better = ~scored["correct"] & (distances < rows["radius"][places])
            rows["radius"][places[better]] = distances[better]
            rows["fell_to"][places[better]] = scored["prediction"][better]
            places = places[scored["correct"]]
            adversarial = adversarial[scored["correct"]]

    def _score(self, batch: Batch, points: Tensor, places: np.ndarray) -> Rows:
        ids = [batch.ids[place] for place in places.tolist()]
        under_test = self.surrogates.under_test
        return under_test.score_in_batches(points, ids, batch.labels[places], seed=batch.seed, size=self.batch_size)
