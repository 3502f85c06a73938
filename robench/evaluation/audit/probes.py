"""The evidence for the checks. Unlike the stages, every probe sees the same images, so that they can be paired."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from robench.attacks.adaptive import compute_attack, plain_pgd
from robench.attacks.attacked_model import AttackedModel, gradient_faults, margin_weights, per_image
from robench.attacks.definition import ATTACKS, Problem
from robench.attacks.search.bounded import BoundedSearch
from robench.attacks.surrogates.surrogate import Steered
from robench.core.threat import Shape, Threat
from robench.data.preprocessing import to_unit
from robench.evaluation.audit.cascade import Cascade
from robench.evaluation.model_under_test import ModelUnderTest
from robench.evaluation.surrogates import OWN
from robench.evaluation.trial import Batch
from robench.models.outputs import sum_to_one
from robench.results.recorder import Rows
from robench.runtime.seeds import seeded

UNBOUNDED = Threat("linf", 1.0)
STEPS = 20
STEPS_IF_FAST = 10
UNBOUNDED_STEPS = 50
COMPUTE_STEPS = 40
CURVE_FACTORS = (0.25, 0.5, 1, 2, 4, 8)  # of the audit's eps
HOPELESS = 0.25  # of the distance from black to white: a bound at which no model keeps its accuracy
DRAWS = 7  # of a random model, most of which must be right for an image to survive a probe
DRAWS_A_STEP = 8  # of a random model, in the unbounded attack
PATH_POINTS = 24  # at which the gradient is integrated, between an image and its adversarial version


def mismatch_column(surrogate: str) -> str:
    return f"mismatch of {surrogate}"


def curve_epsilons(threat: Threat, shape: Shape) -> list[float]:
    """Return the bounds of the curve: from a quarter of epsilon up to one at which no model keeps its accuracy."""
    diameter = threat.kind.diameter(shape)
    bounds = [threat.eps * factor for factor in CURVE_FACTORS if 0 < threat.eps * factor < diameter]
    if max(bounds, default=0) < HOPELESS * diameter:
        bounds.append(HOPELESS * diameter)
    return sorted({math.ceil(bound) for bound in bounds}) if threat.kind.is_discrete else bounds


def probe(cascade: Cascade, batch: Batch) -> Rows:
    """Return the clean records with the evidence. Only images that are correct are attacked; the rest read False."""
    under_test = cascade.under_test
    images = to_unit(batch.pixels)
    rows = under_test.score(images, batch.ids, batch.labels, batch.seed)
    attacked = rows["correct"]
    columns: Rows = {"attacked": attacked}
    with seeded(batch.seed, images.device):
        prober = _Prober(cascade, images[attacked], under_test.targets(batch.labels[attacked]))
        for name, of_attacked in prober.evidence().items():
            values = of_attacked.cpu().numpy()
            columns[name] = np.full(len(images), False if values.dtype == bool else np.nan)
            columns[name][attacked] = values
        if under_test.classifier.is_gated:
            columns |= _compute_columns(under_test, cascade.threat, images, batch.seed)
    logits = under_test.run(images, batch.seed)[0]
    columns["logit_range"] = (logits.amax(dim=1) - logits.amin(dim=1)).cpu().numpy()
    return rows | columns


class _Prober:
    """Runs the same simple attacks on correctly classified images, which may be none."""

    def __init__(self, cascade: Cascade, images: Tensor, labels: Tensor) -> None:
        self.surrogates = cascade.plan.surrogates
        self.threat = cascade.threat
        self.batch_size = cascade.batch_size
        self.is_random = not cascade.under_test.traits.deterministic
        self.steps = STEPS_IF_FAST if cascade.plan.fast else STEPS
        self.images = images
        self.labels = labels

    def evidence(self) -> dict[str, Tensor]:
        """Return each column."""
        if self.surrogates.under_test.is_black_box:
            return {mismatch_column(name): self._mismatch(name) for name in self.surrogates.transfers}
        threat = self.threat
        curve = curve_epsilons(threat, self.images.shape[1:])
        bounds = sorted({threat.eps, *curve})
        by_bound = dict(zip(bounds, self._survives(OWN, threat, self.steps, bounds), strict=True))
        (unbounded,) = self._survives(OWN, UNBOUNDED, UNBOUNDED_STEPS, [UNBOUNDED.eps])
        if self.is_random:
            unbounded = self._survives_expected_margin(unbounded)
        zero_gradient, nan_gradient = self._gradient_faults(use_margin=False)
        columns = {
            "zero_gradient": zero_gradient,
            "nan_gradient": nan_gradient,
            "zero_margin_gradient": self._gradient_faults(use_margin=True)[0],
            "survives one step": self._survives(OWN, threat, 1, [threat.eps])[0],
            "survives many steps": by_bound[threat.eps],
            "survives unbounded": unbounded,
            "survives every unbounded search": self._survives_every_search(unbounded),
        }
        columns |= {f"survives curve {index}": by_bound[eps] for index, eps in enumerate(curve)}
        for name in self.surrogates.by_name:
            if name != OWN:
                columns[f"survives {name}"] = self._survives(name, threat, self.steps, [threat.eps])[0]
        return columns

    def _gradient_faults(self, *, use_margin: bool) -> tuple[Tensor, Tensor]:
        if not len(self.images):
            return self.labels.bool(), self.labels.bool()
        return gradient_faults(self.surrogates.model(OWN), self.images, self.labels, use_margin)

    def _survives(self, surrogate: str, threat: Threat, steps: int, bounds: Sequence[float]) -> Tensor:
        """Return [bounds, images]: which survive PGD on the surrogate. The bounds run side by side in a batch."""
        survives = torch.zeros(len(bounds), len(self.images), dtype=torch.bool, device=self.images.device)
        model = self.surrogates.model(surrogate)
        bound_of_row = self.images.new_tensor(bounds).repeat_interleave(len(self.images))
        for first in range(0, survives.numel(), self.batch_size):
            rows = torch.arange(first, min(first + self.batch_size, survives.numel()), device=survives.device)
            images = self.images[rows % len(self.images)]
            labels = self.labels[rows % len(self.images)]
            eps = per_image(bound_of_row[rows])
            points = plain_pgd(model, images, labels, threat.kind, eps, steps, stop_early=not self.is_random)
            survives.view(-1)[rows] = self._is_correct(points, labels)
        return survives

    @torch.no_grad()
    def _is_correct(self, points: Tensor, labels: Tensor) -> Tensor:
        draws = DRAWS if self.is_random else 1
        model = self.surrogates.under_test.classifier
        correct = torch.stack([model(points).argmax(dim=1) == labels for _ in range(draws)])
        return correct.sum(dim=0) > draws / 2

    def _survives_expected_margin(self, survives_so_far: Tensor) -> Tensor:
        """One draw a step leads a random model to noise, whose class is right by chance now and then."""
        survives = survives_so_far.clone()
        if len(left := survives.nonzero()[:, 0]):
            attack = ATTACKS["expected_loss"]
            settings = {"eps": UNBOUNDED.eps, "steps": UNBOUNDED_STEPS, "eot_iter": DRAWS_A_STEP, "loss": "margin"}
            classes = self.surrogates.under_test.outputs
            problem = Problem(self.surrogates.model(OWN), self.images[left], self.labels[left], classes, seed=0)
            survives[left] = self._is_correct(attack.propose(problem, {**attack.settings, **settings}), problem.labels)
        return survives

    def _mismatch(self, name: str) -> Tensor:
        """Return by what share another model's logits change otherwise than the real ones, under an attack on it."""
        if not len(self.images):
            return self.images.new_zeros(0)
        steered = self.surrogates.by_name[name]
        assert isinstance(steered, Steered)
        eps = per_image(self.images.new_full((len(self.images),), self.threat.eps))
        other = AttackedModel(steered.steering, self.images.device)
        points = plain_pgd(other, self.images, self.labels, self.threat.kind, eps, self.steps, stop_early=False)

        @torch.no_grad()
        def scaled_change(model: torch.nn.Module) -> Tensor:
            before, after = model(self.images), model(points)
            if sum_to_one(before):
                before, after = before.clamp(min=1e-30).log(), after.clamp(min=1e-30).log()
            before, after = (each - each.mean(dim=1, keepdim=True) for each in (before, after))
            return (after - before) / before.norm(dim=1).mean()

        real = scaled_change(steered.real)
        return (scaled_change(other) - real).norm(dim=1) / real.norm(dim=1)

    def _survives_every_search(self, survives_so_far: Tensor) -> Tensor:
        survives = survives_so_far.clone()
        for name in self.surrogates.by_name:
            left = survives.nonzero()[:, 0]
            if not len(left):
                break
            model = self.surrogates.search_model(name, self.batch_size)
            search = BoundedSearch(model, UNBOUNDED, self.images[left], self.labels[left])
            search.first_look()
            survives[left] = ~search.broken
        return survives


def explained_by_gradient(cascade: Cascade, images: Tensor, adversarial: Tensor, labels: np.ndarray) -> np.ndarray:
    """Return the share of the margin's change, from each image to its adversarial version, that the gradient explains.

    On a continuous model the gradient integrates to the whole change. Hard gates and rounding leave a gap.
    """
    under_test = cascade.under_test
    model = cascade.plan.surrogates.search_model(OWN, cascade.batch_size)
    before = model.logits(images)
    after = model.logits(adversarial)
    weights = margin_weights(under_test.targets(labels), after.argmax(dim=1), after.shape[1])
    paths = adversarial - images
    along_path = []
    for rows in torch.arange(len(images) * PATH_POINTS, device=images.device).split(cascade.batch_size):
        owners = rows // PATH_POINTS
        points = images[owners] + per_image((rows % PATH_POINTS + 0.5) / PATH_POINTS) * paths[owners]
        along_path.append((_gradient(model.model, points, weights[owners]) * paths[owners]).flatten(1).sum(dim=1))
    integral = torch.cat(along_path).view(len(images), PATH_POINTS).mean(dim=1)
    return (integral / ((after - before) * weights).sum(dim=1)).cpu().numpy()


@torch.enable_grad()
def _gradient(model: torch.nn.Module, points: Tensor, weights: Tensor) -> Tensor:
    """Unlike a search's, it keeps its NaNs, so that they are not taken for a hard step."""
    points = points.requires_grad_()
    return torch.autograd.grad(model(points), points, weights)[0]


def _compute_columns(under_test: ModelUnderTest, threat: Threat, images: Tensor, seed: int) -> Rows:
    def share_open(gates: Tensor) -> Tensor:
        return gates.flatten(1).mean(dim=1)

    def cost(gates: Tensor) -> Tensor:
        macs = under_test.macs(gates)
        return share_open(gates) if macs is None else macs

    before = under_test.run(images, seed)[1]
    assert before is not None
    after = compute_attack(under_test.classifier, cost, images, threat, COMPUTE_STEPS)
    columns = {}
    for when, gates in (("clean", before), ("attacked", after)):
        macs = under_test.macs(gates)
        columns[f"{when}_fixation"] = share_open(gates).cpu().numpy().astype(float)
        columns[f"{when}_macs"] = np.full(len(images), np.nan) if macs is None else macs.cpu().numpy().astype(float)
    return columns
