"""Each image's smallest breaking perturbation, as a stored result."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import torch

from robench.attacks.search.smallest import SmallestSearch, planned_steps
from robench.core.condition import Condition
from robench.core.hashing import digest
from robench.core.progress import progress
from robench.core.threat import THREATS, ThreatKind
from robench.data.preprocessing import to_unit
from robench.evaluation.model_under_test import ModelUnderTest
from robench.evaluation.phases import Phases, for_thousands_of_steps, in_phases, pool_size, scorers_rows, shuffled
from robench.evaluation.runner import Runner
from robench.evaluation.surrogates import OWN, Surrogates, find_surrogates, own_gradient
from robench.evaluation.trial import Assessor, Batch, Trial
from robench.results.audit_details import UNKNOWN, Radii
from robench.results.recorder import Rows
from robench.results.store import Result
from robench.runtime.seeds import seeded

# An image that only just fell may hold in another batch. It is then moved on by these factors.
STRETCHES = (1, 1.001, 1.01, 1.1, 2)
MOST_LOST = 0.25
DRAWS_AVERAGED = 16


def _trial(under_test: ModelUnderTest, norm: str, own_gradients: bool) -> Trial:
    settings = {"norm": norm, "own_gradients": own_gradients}
    changes = f"{norm}, own gradients" if own_gradients else norm
    return Trial(under_test, Condition("radius", "radius", settings=settings, changes=changes))


def measure_radius(runner: Runner, under_test: ModelUnderTest, norm: str, own_gradients: bool) -> Result:
    runner = for_thousands_of_steps(runner, under_test)
    under_test.prepare_gradients()

    def work(phases: Phases) -> tuple[pd.DataFrame, Assessor]:
        runner, before = phases.runner, under_test.classifier.passes
        guides = own_gradient(under_test) if own_gradients else find_surrogates(runner, under_test)
        choosing = under_test.classifier.passes - before
        # Without a repair, the search with the model's own gradient comes first and need not be repeated.
        starts_alike = not (own_gradients or guides.adaptation or runner.fresh)
        own = starts_alike and runner.find(_trial(under_test, norm, True), under_test.preprocessing.crop)
        rows = scorers_rows(own) if own else _search(phases, guides, [guides.best], THREATS[norm], None)
        names = list(guides.by_name)
        for count in range(2, len(names) + 1):
            rows = _search(phases, guides, names[:count], THREATS[norm], rows)
        radii = Radii(
            THREATS[norm].diameter((under_test.values, 1, 1)),
            round(rows["passes"].sum() + choosing),
            names,
            guides.adaptation,
        )
        lost = rows["lost"].sum() >= max(2, MOST_LOST * rows["correct"].sum())
        doubts = [] if guides.adaptation or lost else under_test.gradient_flags
        return rows, lambda _, __, details: replace(details, radii=radii, flags=(*[UNKNOWN] * int(lost), *doubts))

    def averaged(phases: Phases) -> tuple[pd.DataFrame, Assessor]:
        """The smallest change that any one draw of a random model gets wrong is 0."""
        with under_test.classifier.averaging(1 if under_test.traits.deterministic else DRAWS_AVERAGED):
            return work(phases)

    return in_phases(runner, _trial(under_test, norm, own_gradients), averaged)


def _search(
    phases: Phases, guides: Surrogates, names: list[str], norm: ThreatKind, earlier: pd.DataFrame | None
) -> pd.DataFrame:
    """The last of `names`, after the others gave `earlier`. Each is a phase, so that an interruption costs only one."""
    runner = phases.runner
    score = partial(_score, guides, names[-1], earlier, norm, runner.batch_size)
    rows = phases.run(f"search-{digest(names)[:6]}", shuffled(runner), pool_size(runner, guides.under_test), score)
    return rows if earlier is None else rows.assign(passes=rows["passes"] + earlier["passes"])


def _score(
    guides: Surrogates, name: str, earlier: pd.DataFrame | None, norm: ThreatKind, batch_size: int, batch: Batch
) -> Rows:
    """The clean records, with the radius of the smallest version that the real model, scored anew, gets wrong."""
    under_test, images = guides.under_test, to_unit(batch.pixels)
    score = partial(under_test.score_in_batches, seed=batch.seed, size=batch_size)
    rows = score(images, batch.ids, batch.labels)
    right, radius = np.flatnonzero(rows["correct"]), np.where(rows["correct"], np.inf, 0)
    fell_to, lost = rows["prediction"].copy(), rows["correct"].copy()
    if earlier is not None:
        found = earlier.set_index("image").loc[list(batch.ids)]
        radius, fell_to, lost = (found[column].to_numpy(copy=True) for column in ("radius", "fell_to", "lost"))
    if len(right):
        pressed, target = name != OWN or not guides.adaptation, guides.search_model(name, batch_size)
        steps = len(right) * planned_steps(under_test.outputs, pressed)
        # One pool can take many minutes, in which the runner's bar stands still.
        with seeded(batch.seed, images.device), progress(steps, f"{name}, {len(right)} images", "step") as bar:
            search = SmallestSearch(target, norm, images[right], under_test.targets(batch.labels[right]), bar.update)
            search.first_look()
            if pressed:
                search.press()
        lost[right] &= ~search.by_gradient.cpu().numpy()
        waiting = np.flatnonzero(search.radius.cpu().numpy() < radius[right])
        for stretch in STRETCHES:
            if len(places := right[waiting]):
                points = torch.lerp(images[places], search.adversarial[waiting], stretch).clamp(0, 1)
                scored = score(points, [batch.ids[index] for index in places.tolist()], batch.labels[places])
                length = norm.distance(points, images[places]).cpu().numpy()
                better = ~scored["correct"] & (length < radius[places])
                radius[places[better]], fell_to[places[better]] = length[better], scored["prediction"][better]
                waiting = waiting[scored["correct"]]
    return rows | {"radius": radius, "fell_to": fell_to, "lost": lost}
