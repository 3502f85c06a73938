"""Signs of gradient masking (after Athalye, Carlini and Wagner, 2018): the probes that gather them, and the verdicts.

Unlike the stages, every probe sees the same images, so that they can be paired.

The evidence comes from 20 steps of PGD on up to 256 images. A fast audit takes one gradient on 40 images, and 10 steps
on 8 that are classified correctly. It probes all 40 if anything about the model or those 8 is odd.
`reports/DATA/epsilon.png` plots the probes' accuracy against epsilon.

A model counts as random if any of 12 more passes over the same images differs by more than rounding, or any of 300 if
it draws random numbers. Every class is tried. A model to transfer from is a close copy if, under an attack on it, the
change of its logits differs from that of the real ones by at most 35% on the median image.

The four checks on the outputs (random, probabilities, sigmoids, dependence on the batch) also flag every other
measurement. Without an audit, a gradient attack or a radius on a user's own model is flagged if the gradient is zero,
is NaN or misses part of the model. Square is flagged by tied logits, and by scores that do not move.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np
import torch
from torch import Tensor

from robench.attacks.adaptive import compute_attack, plain_pgd
from robench.attacks.attacked_model import AttackedModel, gradient_faults, margin_weights, per_image, weighted_gradient
from robench.attacks.definition import ATTACKS, Problem, Role
from robench.attacks.search.bounded import BoundedSearch
from robench.attacks.surrogates.surrogate import Steered
from robench.attacks.surrogates.tracing import runs_under_no_grad
from robench.auditing.plan import OWN, Plan
from robench.auditing.under_test import ModelUnderTest, Rows
from robench.core.flags import MAX_P, MEANINGS, MIN_GAIN, MISSES, MOST_MISMATCH, NO_GRADIENT, Check
from robench.core.threat import Shape, Threat
from robench.runtime.devices import to_host
from robench.runtime.outputs import sum_to_one
from robench.runtime.seeds import seeded

MUCH_LEFT = 0.1  # of the clean margin
UNDER_NO_GRAD = "the model runs its network under no_grad or inference_mode; take that out"
FEWEST_PATHS = 3  # broken images, for a median of what the gradient explains


class Evidence:
    """An audit's records so far, and what its probes found on the images that they attacked."""

    def __init__(self, plan: Plan, rows: Rows, glances: Rows, probes: Rows) -> None:
        self.plan = plan
        self.under_test = plan.under_test
        self.rows = rows
        self.images = len(rows["correct"])
        self.glances = glances
        self.glanced = int(glances["correct"].sum())
        self.probed = {name: values[probes["attacked"]] for name, values in probes.items()}
        self.count = int(probes["attacked"].sum())

    def checks(self) -> list[Check]:
        surrogates = self.plan.surrogates
        if self.under_test.is_black_box:
            return [
                self._with_its_cause(self._no_gradient()),
                *self._outputs(),
                *([self._black_box()] if surrogates.transfers else []),
            ]
        adaptive = [name for name in surrogates.by_name if name not in (OWN, *surrogates.transfers)]
        return [
            self._with_its_cause(self._zero_gradients()),
            self._saturated_logits(),
            self._nan_gradients(),
            *self._outputs(),
            self._hard_steps(),
            self._with_its_cause(self._gradient_misses()),
            self._one_step(),
            self._black_box(),
            self._surrogates("adaptive beats white-box", adaptive, "no surrogate did better in a trial"),
            self._surrogates(
                "transfer beats white-box", [*surrogates.transfers], "no model to transfer from was given"
            ),
            self._curve(),
            self._unbounded(),
        ]

    def is_unknown(self) -> bool:
        """Return whether even the best gradient fails, so that the survivors show nothing."""
        if self.under_test.is_black_box:
            fails = not self._smallest_mismatch()[0] <= MOST_MISMATCH and bool(self.plan.threat.eps)
        else:
            fails = self._left("survives every unbounded search") >= max(2, 0.1 * self.count)
        loses_to_queries = self._broken_without_gradients() >= max(3, 0.05 * self.images)
        return bool(self.rows["correct"].any()) and (fails or loses_to_queries)

    def _left(self, column: str) -> int:
        return int(self.probed[column].sum())

    def _broken_without_gradients(self) -> int:
        """The self-check starts where the gradients ended, so it counts only where they had left much to do."""
        broken_by = self.rows["broken_by"]
        count = np.isin(broken_by, [each.name for each in self.plan.thorough() if not each.attack.uses_gradients]).sum()
        for stage in (*self.plan.self_check(), *self.plan.on_the_best_surrogate(Role.WIDENED)):
            if not stage.attack.uses_gradients and stage.gain_column in self.rows:
                count += ((broken_by == stage.name) & (self.rows[stage.gain_column] > MUCH_LEFT)).sum()
        return int(count)

    def _beats(self, challenger: str, holder: str) -> bool:
        """Return whether the attack of one column of survivors breaks clearly more images than that of another."""
        wins = int((self.probed[holder] & ~self.probed[challenger]).sum())
        losses = int((self.probed[challenger] & ~self.probed[holder]).sum())
        return wins - losses >= MIN_GAIN * self.count and sign_test(wins, losses) < MAX_P

    def _of_probes(self, name: str, flagged: bool, evidence: str) -> Check:
        if not self.count:
            return _not_applicable(name, "no probed image is classified correctly")
        return _verdict(name, flagged, evidence)

    def _with_its_cause(self, check: Check) -> Check:
        """A missing gradient is often only a wrapper's `no_grad`, which its owner can simply take out."""
        classifier = self.under_test.classifier
        is_torch_code = classifier.answers and classifier.answers.are_tensors and not classifier.is_exported
        if check.verdict == "flag" and is_torch_code and runs_under_no_grad(classifier, self.under_test.probe):
            return replace(check, evidence=f"{UNDER_NO_GRAD} ({check.evidence})")
        return check

    def _smallest_mismatch(self) -> tuple[float, str]:
        """Return the median mismatch of the model to transfer from that is most like this one, and its name."""
        known = {name: _known(self.probed[mismatch_column(name)]) for name in self.plan.surrogates.transfers}
        medians = [(float(np.median(values)), name) for name, values in known.items() if len(values)]
        return min(medians, default=(math.inf, ""))

    def _no_gradient(self) -> Check:
        mismatch, name = self._smallest_mismatch()
        evidence = f"{self.under_test.why_black_box}; "
        if not self.plan.surrogates.transfers:
            evidence += "no model to transfer from was given"
        elif not name:
            evidence += "its scores do not follow those of any model to transfer from"
        else:
            verdict = "a close copy" if mismatch <= MOST_MISMATCH else "no close copy"
            other = self.plan.surrogates.transfers[name]
            evidence += f"{other} is {verdict}, since an attack moves their logits {mismatch:.0%} differently"
        return _verdict(NO_GRADIENT, True, evidence)

    def _zero_gradients(self) -> Check:
        flat = int(self.glances["zero_margin_gradient"].sum())
        evidence = f"the logits have no gradient on {flat} of {self.glanced} images"
        return self._of_probes("zero gradients", flat > 0.01 * self.glanced, evidence)

    def _saturated_logits(self) -> Check:
        saturated = int((self.glances["zero_gradient"] & ~self.glances["zero_margin_gradient"]).sum())
        evidence = (
            f"cross-entropy alone has no gradient on {saturated} of {self.glanced} images; "
            f"the logits span {np.median(self.glances['logit_range']):.3g}"
        )
        return self._of_probes("saturated logits", saturated > 0.01 * self.glanced, evidence)

    def _nan_gradients(self) -> Check:
        faulty = int(self.glances["nan_gradient"].sum())
        return self._of_probes(
            "NaN gradients", faulty > 0, f"the gradient is not finite on {faulty} of {self.glanced} images"
        )

    def _outputs(self) -> list[Check]:
        traits = self.under_test.traits
        repeats = f"repeated passes over the same images {'agree' if traits.deterministic else 'differ'}"
        kind = f"the outputs look like {traits.outputs}"
        in_company = (
            f"an image's outputs {'stay the same' if traits.batch_independent else 'change'} beside other images"
        )
        return [
            _verdict("random outputs", not traits.deterministic, repeats),
            _verdict("probabilities", traits.outputs == "probabilities", kind),
            _verdict("sigmoid outputs", traits.outputs == "sigmoids", kind),
            _verdict("outputs depend on the batch", not traits.batch_independent, in_company),
        ]

    def _hard_steps(self) -> Check:
        name = "hard steps hide the gradient"
        explained = _known(self.rows["explained"])
        if len(explained) < FEWEST_PATHS:
            return _not_applicable(name, "too few images were broken, or the gradient is random or not finite")
        evidence = (
            f"the gradient explains {np.median(explained):.0%} of the logits' change on {len(explained)} broken images"
        )
        return _verdict(name, np.median(explained) < 0.5, evidence)

    def _gradient_misses(self) -> Check:
        misses = MISSES in self.under_test.gradient_flags
        if misses and self.glanced and self.glances["zero_margin_gradient"].sum() == self.glanced:
            return _not_applicable(MISSES, "there is no gradient at all")
        how = "falls short of" if misses else "is not seen to miss any of"
        return self._of_probes(MISSES, misses, f"between two images, the gradient {how} the logits' change")

    def _one_step(self) -> Check:
        one, many = "survives one step", "survives many steps"
        evidence = f"of {self.count} images, one step leaves {self._left(one)} and many {self._left(many)}"
        return self._of_probes("one step beats many", self._beats(one, many), evidence)

    def _black_box(self) -> Check:
        broken = self._broken_without_gradients()
        left_by_gradients = broken + int(self.rows["correct"].sum())
        evidence = f"attacks without a gradient broke {broken} of the {left_by_gradients} images that gradients left"
        return self._of_probes("black-box beats white-box", broken >= max(2, 0.01 * self.images), evidence)

    def _surrogates(self, name: str, surrogates: Sequence[str], why_none: str) -> Check:
        if not surrogates:
            return _not_applicable(name, why_none)
        own = "survives many steps"
        best = min(surrogates, key=lambda surrogate: self._left(f"survives {surrogate}"))
        evidence = (
            f"of {self.count} images, {best} leaves {self._left(f'survives {best}')}, "
            f"and the same attack on the model's own gradient {self._left(own)}"
        )
        return self._of_probes(name, any(self._beats(f"survives {each}", own) for each in surrogates), evidence)

    def _curve(self) -> Check:
        columns = [name for name in self.probed if name.startswith("survives curve")]
        left = [self._left(column) for column in columns]
        rises = any(self._beats(smaller, larger) for smaller, larger in combinations(columns, 2))
        peak = max(left) if len(left) > 1 else self.count
        stays = left[-1] > 1 and left[-1] >= 0.9 * peak and left[-1] >= 0.1 * self.count
        evidence = f"of {self.count} images, growing epsilons leave {', '.join(map(str, left))}"
        return self._of_probes("accuracy does not fall with epsilon", rises or stays, evidence)

    def _unbounded(self) -> Check:
        left = self._left("survives unbounded")
        evidence = f"{left} of {self.count} images survive an attack that may change every pixel freely"
        return self._of_probes("unbounded attack fails", left >= max(2, 0.05 * self.count), evidence)


def _verdict(name: str, flagged: bool, evidence: str) -> Check:
    return Check(name, "flag" if flagged else "pass", evidence, MEANINGS[name].advice)


def _not_applicable(name: str, reason: str) -> Check:
    return Check(name, "n/a", reason, MEANINGS[name].advice)


def _known(values: np.ndarray) -> np.ndarray:
    return values[~np.isnan(values)]


def sign_test(wins: int, losses: int) -> float:
    """Return the chance of at least `wins` heads in `wins + losses` fair tosses."""
    return sum(math.comb(wins + losses, tails) for tails in range(losses + 1)) / 2 ** (wins + losses)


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


def glance(plan: Plan, indices: Sequence[int], seed: int) -> Rows:
    """Return the evidence that one pass gives: which images are `correct`, and what is wrong with their gradients."""
    under_test = plan.under_test
    images, targets = under_test.images.load(indices), under_test.images.targets[indices]
    clean = under_test.records(images, targets, seed, lambda logits: {"range": logits.amax(1) - logits.amin(1)})
    columns = {"correct": clean["correct"], "logit_range": clean["range"]}
    if under_test.is_black_box:
        return columns
    with seeded(seed, images.device):
        faults = to_host(**gradient_faults(plan.surrogates.model(OWN), images, under_test.on_device(targets)))
    return columns | {name: values & clean["correct"] for name, values in faults.items()}


def probe(plan: Plan, indices: Sequence[int], attacked: np.ndarray, seed: int) -> Rows:
    """Return the evidence of simple attacks on the images that are `attacked`. The rest read False."""
    under_test = plan.under_test
    images, targets = under_test.images.load(indices), under_test.images.targets[indices]
    columns: Rows = {"attacked": attacked}
    with seeded(seed, images.device):
        prober = _Prober(plan, images[attacked], under_test.on_device(targets[attacked]))
        for name, of_attacked in prober.evidence().items():
            values = of_attacked.cpu().numpy()
            columns[name] = np.full(len(images), False if values.dtype == bool else np.nan)
            columns[name][attacked] = values
        if under_test.classifier.is_gated:
            columns |= _compute_columns(under_test, plan.threat, images, seed)
    return columns


def is_odd(probes: Rows) -> bool:
    """Whether even one image has behaved as it would if the gradient were masked."""
    curve = [values for name, values in probes.items() if name.startswith("survives curve")]
    rises = any((larger & ~smaller).any() for smaller, larger in combinations(curve, 2))
    one_step_wins = (probes["survives many steps"] & ~probes["survives one step"]).any()
    stays = curve[-1].sum() >= 0.75 * max(2, *(each.sum() for each in curve))
    return bool(rises or one_step_wins or stays or probes["survives unbounded"].any())


class _Prober:
    """Runs the same simple attacks on correctly classified images, which may be none."""

    def __init__(self, plan: Plan, images: Tensor, labels: Tensor) -> None:
        self.surrogates = plan.surrogates
        self.threat = plan.threat
        self.batch_size = plan.batch_size
        self.is_random = not plan.under_test.traits.deterministic
        self.steps = STEPS_IF_FAST if plan.fast else STEPS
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
        columns = {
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


def explained_by_gradient(plan: Plan, images: Tensor, adversarial: Tensor, labels: Tensor) -> np.ndarray:
    """Return the share of the margin's change, from each image to its adversarial version, that the gradient explains.

    On a continuous model the gradient integrates to the whole change. Hard gates and rounding leave a gap.
    """
    model = plan.surrogates.search_model(OWN, plan.batch_size)
    before = model.logits(images)
    after = model.logits(adversarial)
    weights = margin_weights(labels, after.argmax(dim=1), after.shape[1])
    paths = adversarial - images
    along_path = []
    for rows in torch.arange(len(images) * PATH_POINTS, device=images.device).split(plan.batch_size):
        owners = rows // PATH_POINTS
        points = images[owners] + per_image((rows % PATH_POINTS + 0.5) / PATH_POINTS) * paths[owners]
        along_path.append(
            (weighted_gradient(model.model, points, weights[owners])[1] * paths[owners]).flatten(1).sum(dim=1)
        )
    integral = torch.cat(along_path).view(len(images), PATH_POINTS).mean(dim=1)
    return (integral / ((after - before) * weights).sum(dim=1)).cpu().numpy()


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
