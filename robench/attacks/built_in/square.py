"""The Square attack (Andriushchenko et al., 2020) from pyautoattack, with the queries that each image took."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from robench.attacks.attacked_model import margin
from robench.attacks.definition import ATTACKS, Attack, AuditStage, Problem, Role, threat_in
from robench.attacks.search.random_search import random_search
from robench.core.condition import Settings
from robench.core.threat import Threat
from robench.runtime.seeds import seeded

LIBRARY_NORMS = {"linf": "Linf", "l2": "L2", "l1": "L1"}
"""The kinds of threat that the library serves, as it spells them."""
QUERIES = 5000  # of AutoAttack's version "standard"
TILES = 5  # along the height, in the library's start in L2 and L1

# In an audit, Square gives up on an image that it could not misclassify even if it did far better than of late.
REVIEWED_EVERY = 250  # queries
FIRST_REVIEW = 1000
PACE_ALLOWED = 2  # times its pace over the second half of the queries so far
LUCK_ALLOWED = 0.2  # of all that it has taken off the margin, over a whole budget, since progress comes in bursts
# By then few images are left, so it makes the last queries side by side, with the random search.
SHARE_ONE_BY_ONE = 0.8


class _Queries:
    """Answers the library's queries. It passes each image's index for its label, which tells the rows apart."""

    def __init__(self, problem: Problem, labels: Tensor, budget: int, gives_up: bool) -> None:
        self._model = problem.model
        self._height = problem.images.shape[2]
        self._labels = labels
        self._budget = budget
        self._gives_up = gives_up
        self._count = 0
        self._smallest = torch.full_like(labels, torch.inf, dtype=torch.float32)
        self._history: list[Tensor] = []
        """The margins at the first query, and the smallest ones at each review since."""

    def margin_and_loss(self, points: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
        margins = margin(self._model.untied(points[:, :, : self._height].contiguous()), self._labels[indices])
        self._count += 1
        if self._gives_up:
            self._smallest[indices] = torch.minimum(self._smallest[indices], margins)
            if self._count == 1 or self._count % REVIEWED_EVERY == 0:
                self._history.append(self._smallest.clone())
                # The library leaves an image once its margin is negative. The caller scores what it returns.
                return margins.masked_fill(self._hopeless()[indices], -1), margins.clone()
        return margins, margins.clone()

    def _hopeless(self) -> Tensor:
        """Scores that have not moved at all tell nothing of what is to come."""
        if self._count < FIRST_REVIEW:
            return torch.zeros_like(self._smallest, dtype=torch.bool)
        reviews = len(self._history) // 2
        pace = (self._history[-1 - reviews] - self._smallest) / (reviews * REVIEWED_EVERY)
        taken_off = self._history[0] - self._smallest
        reach = (PACE_ALLOWED * pace + LUCK_ALLOWED * taken_off / self._budget) * (self._budget - self._count)
        return (taken_off > 0) & (self._smallest > reach)


@torch.no_grad()
def run_square(problem: Problem, threat: Threat, queries: int, *, gives_up: bool = False) -> Tensor:
    """Return each image's misclassified version, or the image itself. The count `queries` has what each one took."""
    from pyautoattack.square import SquareAttack  # the library is slow to import

    images = problem.images
    adversarial = images.clone()
    problem.counts["queries"] = torch.zeros_like(problem.labels)
    left = (problem.model(images).argmax(dim=1) == problem.labels).nonzero()[:, 0]
    if not len(left):
        return adversarial
    answers = _Queries(problem, problem.labels[left], queries, gives_up)

    class Square(SquareAttack):
        margin_and_loss = staticmethod(answers.margin_and_loss)

    norm = LIBRARY_NORMS[threat.norm]
    one_by_one = round(SHARE_ONE_BY_ONE * queries) if gives_up else queries
    square = Square(None, norm, n_queries=one_by_one - 1, eps=threat.eps, seed=problem.seed, resc_schedule=False)
    padded = _tileable(images[left], threat)
    square.init_hyperparam(padded)
    with seeded(problem.seed, images.device):
        spent, points = square.attack_single_run(padded, torch.arange(len(left), device=left.device))

    points = points[:, :, : images.shape[2]].contiguous()
    if threat.norm == "l1":  # the library's rounding can leave the bound
        points = threat.project(points, images[left])
    if one_by_one < queries and len(rest := (spent == one_by_one).nonzero()[:, 0]):
        model = problem.search_model
        own = left[rest]
        points[rest] = random_search(
            model, threat, images[own], problem.labels[own], points[rest], queries - one_by_one
        )
    misclassified = problem.model(points).argmax(dim=1) != problem.labels[left]
    adversarial[left[misclassified]] = points[misclassified]
    problem.counts["queries"][left] = spent.long()
    return adversarial


def _tileable(images: Tensor, threat: Threat) -> Tensor:
    """Add grey rows where the library's tiles, each a fifth of the height, would reach past an edge and fail."""
    height, width = images.shape[2:]
    tile = height // TILES
    border = height % TILES // 2
    if threat.norm == "linf" or (tile > 1 and all(border <= side % tile for side in (height, width))):
        return images
    rows = max(2 * TILES, TILES * math.ceil(height / TILES))
    return F.pad(images, (0, 0, 0, rows - height), value=0.5)


def _square(problem: Problem, settings: Settings) -> Tensor:
    queries = settings["steps"] or QUERIES
    return run_square(problem, threat_in(settings), queries, gives_up=settings.get("gives_up", False))


ATTACKS.add(
    Attack(
        "square",
        _square,
        {"eps": 8 / 255, "steps": QUERIES},
        other_norms=("l2", "l1"),
        version=3,
        uses_gradients=False,
        queries_scores=True,
        can_restart=True,
        passes_per_step=0.2,
        audit_stages=[AuditStage("autoattack square", Role.THOROUGH, {"steps": None, "gives_up": True}, order=90)],
    )
)
