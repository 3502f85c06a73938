"""A pool of images under attack: stages in turn, each run only on the images that survived the ones before.

For a random model, PGD then climbs the mean loss of 20 draws for 100 steps, or of 8 for 40 in a fast audit. That is
expectation over transformation (EOT). It starts from the clean image, and from what the stages found. Of all these
versions, 32 draws choose the worst, and 128 others score it. Each image's row is one of those draws, picked so that the
count is within 1 of the expected one. Single attacks are also scored on a draw that they have not seen.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from robench.attacks.attacked_model import margin
from robench.attacks.definition import Problem, Role, checked
from robench.auditing.plan import OWN, Plan, PlannedAttack
from robench.auditing.under_test import Rows
from robench.core.flags import EXPECTED_LOSS
from robench.core.hashing import derive_seed
from robench.runtime.devices import to_host
from robench.runtime.seeds import seeded

# Values of the column `broken_by`, beside the names of the stages.
MISCLASSIFIED = "clean"
SURVIVED = ""

DRAWS_TO_CHOOSE = 32  # among the versions of an image, for a random model
DRAWS_TO_SCORE = 128


class Pool:
    """The images that go through the stages together, and what has become of them so far.

    Attributes:
        rows: Each image's record at the stage that broke it, or its clean one, and `broken_by`.
        worst: Its pixels there.
    """

    def __init__(self, plan: Plan, images: Tensor, targets: np.ndarray, seed: int) -> None:
        self._plan = plan
        self._under_test = plan.under_test
        self._targets = targets
        self._seed = seed
        self.images = images
        self.labels = self._under_test.on_device(targets)
        # Margins are read off the best surrogate, since the model's own scores may be squashed or misleading.
        best = plan.surrogates.best
        self._judge = None if best == OWN else plan.surrogates.search_model(best, plan.batch_size)
        self.rows, self._clean_logits = self._score(images, np.arange(len(images)))
        self.rows["broken_by"] = np.where(self.rows["correct"], SURVIVED, MISCLASSIFIED).astype(object)
        for stage in (*plan.self_check(), *plan.on_the_best_surrogate(Role.WIDENED)) if plan.self_check() else ():
            self.rows[stage.gain_column] = np.full(len(images), np.nan)
        self.worst = images.clone()
        self._nearest = images.clone()
        self._smallest = np.full(len(images), np.nan)
        """The smallest margin that a stage has reached."""
        self._removed = np.full(len(images), np.nan)
        """The most that a stage has taken off the margin to any class."""

    def survivors(self) -> np.ndarray:
        """Return their places. With a bound of 0 there are none to attack."""
        return np.flatnonzero((self.rows["broken_by"] == SURVIVED) & bool(self._plan.threat.eps))

    def distances(self) -> np.ndarray:
        """Return each margin as a share of the most that was taken off it, whatever the logits' scale."""
        known = np.abs(self._smallest[np.isfinite(self._smallest)])
        floor = 1e-3 * float(np.median(known)) if len(known) else 0
        shares = self._smallest.clip(min=0) / (self._removed.clip(min=0) + floor + 1e-30)
        return np.where(self.rows["broken_by"] == SURVIVED, shares, 0)

    def nearest_first(self, places: np.ndarray) -> np.ndarray:
        return places[np.argsort(self.distances()[places], kind="stable")]

    def run(self, stages: Sequence[PlannedAttack], places: np.ndarray | None = None) -> int:
        """Run the stages in turn on these survivors, or on all. Return how many they break."""
        places = self.survivors() if places is None else places
        return sum(self.attack(stage, places[self.rows["broken_by"][places] == SURVIVED]) for stage in stages)

    def attack(self, stage: PlannedAttack, places: np.ndarray) -> int:
        """Run the stage on these images. Return how many it breaks."""
        if not len(places):
            return 0
        before = self.distances()
        proposed = self.propose(stage, places, self._nearest[places])
        scored, logits = self._score(proposed, places)
        broken = np.flatnonzero(~scored["correct"])
        self.rows["broken_by"][places[broken]] = stage.name
        self.worst[places[broken]] = proposed[broken]
        for column, values in scored.items():
            self.rows[column][places[broken]] = values[broken]
        if len(left := np.flatnonzero(scored["correct"])):
            self._note_margins(places[left], proposed[left], logits[left])
        if stage.gain_column in self.rows:
            gains = (before - self.distances()) / (1 + before)
            self.rows[stage.gain_column][places] = np.nan_to_num(gains, nan=1)[places]  # NaN: no stage came before
        return len(broken)

    def check_with(self, stage: PlannedAttack) -> None:
        """Give the stage the survivors with the smallest margins, and twice as many more while it breaks any."""
        assert stage.declared is not None
        count = max(stage.declared.fewest, math.ceil(stage.declared.share * len(self.images)))
        gains = self.rows[stage.gain_column]
        while self.attack(stage, self.nearest_first(self.survivors()[np.isnan(gains[self.survivors()])])[:count]):
            count *= 2

    def propose(self, stage: PlannedAttack, places: np.ndarray, starts: Tensor) -> Tensor:
        """Return the stage's version of each of these images, within the threat."""
        plan, images, labels = self._plan, self.images[places], self.labels[places]
        model = plan.surrogates.model(stage.surrogate)
        size = len(images) if stage.attack.splits_batches else plan.batch_size
        # A stage that repeats an earlier attack must not repeat its draws.
        is_repeat = stage.declared is not None and stage.declared.role in (Role.SECOND_SEARCH, Role.WIDENED)
        seed = derive_seed(self._seed, stage.name) if is_repeat else self._seed
        parts = []
        for batch in zip(images.split(size), labels.split(size), starts.split(size), strict=True):
            classes = self._under_test.outputs
            problem = Problem(model, *batch[:2], classes, seed, batch_size=plan.batch_size, starts=batch[2])
            parts.append(stage.attack.propose(problem, stage.settings))
        proposed = torch.cat(parts)
        if stage.attack.norm_under(stage.settings) is None:  # an unbounded attack, such as CW
            proposed = plan.threat.project(proposed, images)
        return checked(proposed, images, plan.threat, stage.name)

    def _score(self, points: Tensor, places: np.ndarray) -> tuple[Rows, Tensor]:
        """Return the real model's records, and the logits by which margins are judged."""
        logits: list[Tensor] = []

        def keep(of_a_batch: Tensor) -> dict[str, Tensor]:
            logits.append(of_a_batch)
            return {}

        rows = self._under_test.records_in_batches(
            points, self._targets[places], self._seed, self._plan.batch_size, keep
        )
        if self._judge is None:
            return rows, torch.cat(logits)
        with seeded(self._seed, points.device):
            return rows, self._judge.logits(points)

    def _note_margins(self, places: np.ndarray, points: Tensor, logits: Tensor) -> None:
        labels = self.labels[places]
        change = logits - self._clean_logits[places]
        found = to_host(
            margin=margin(logits, labels), removed=change.amax(dim=1) - change.gather(1, labels[:, None])[:, 0]
        )
        nearer = np.flatnonzero(~(found["margin"] >= self._smallest[places]))
        self._nearest[places[nearer]] = points[nearer]
        self._smallest[places] = np.fmin(self._smallest[places], found["margin"])
        self._removed[places] = np.fmax(self._removed[places], found["removed"])


def expected_worst_case(plan: Plan, images: Tensor, targets: np.ndarray, seed: int) -> tuple[Tensor, Rows]:
    """Attack a random model's expected loss, and score on fresh draws (Athalye et al., 2018).

    An attack that stops at the first wrong answer finds unlucky draws, and no adversarial images. So what the stages
    for deterministic models find is only a candidate, and a start for the expected loss.
    """
    pool = Pool(plan, images, targets, seed)
    pool.run([*plan.searches(), *([] if plan.fast and plan.surrogates.by_name else plan.thorough())])
    candidates = [images, pool.worst]
    # An unlucky draw takes an image out of the pool, so the user's attacks get all of them once more.
    for stage in [*plan.named(), *plan.expected_loss()] if plan.threat.eps else []:
        candidates.append(pool.propose(stage, np.arange(len(images)), starts=pool.worst))

    def draws(pixels: Tensor, use: str, count: int) -> list[Rows]:
        return [plan.under_test.records(pixels, targets, derive_seed(seed, use, n)) for n in range(count)]

    # The later candidate wins a tie, since it has been attacked for longer.
    shares = np.stack([_share_correct(draws(each, "choose", DRAWS_TO_CHOOSE)) for each in reversed(candidates)])
    chosen = len(candidates) - 1 - torch.from_numpy(shares.argmin(axis=0)).to(images.device)
    worst = torch.stack(candidates)[chosen, torch.arange(len(images), device=images.device)]
    attacked, clean = (draws(pixels, "score", DRAWS_TO_SCORE) for pixels in (worst, images))
    return worst, _one_draw_each(attacked, _share_correct(clean), seed)


def _share_correct(draws: list[Rows]) -> np.ndarray:
    return np.mean([rows["correct"] for rows in draws], axis=0)


def _one_draw_each(draws: list[Rows], clean_share: np.ndarray, seed: int) -> Rows:
    """One real draw for each image, picked so that the number that are correct is the expected one."""
    share, random = _share_correct(draws), np.random.default_rng(seed)
    correct = _rounded_together(share, random)
    picked = np.argmax([rows["correct"] == correct for rows in draws], axis=0), np.arange(len(share))
    rows = {name: np.stack([rows[name] for rows in draws])[picked] for name in draws[0]}
    wrong_anyway = np.where(correct, 0, np.minimum(1, (1 - clean_share) / np.maximum(1 - share, 1e-9)))
    broken_by = np.where(
        correct, SURVIVED, np.where(_rounded_together(wrong_anyway, random), MISCLASSIFIED, EXPECTED_LOSS)
    )
    return rows | {"broken_by": broken_by.astype(object), "share_correct": share}


def _rounded_together(chances: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Systematic sampling: each is True with its chance, and their count is within 1 of the sum of the chances."""
    return np.diff(np.floor(random.random() + np.concatenate([[0], np.cumsum(chances)]))) > 0
