"""The evidence for the checks. Unlike the cascade, every probe sees the same images, so that they can be paired."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from robench.attacks.adaptive import compute_attack
from robench.attacks.attacked_model import AttackedModel, gradient_faults
from robench.attacks.norms import NORMS
from robench.core.threat import Threat
from robench.evaluation.audit.cascade import Guide, follow
from robench.evaluation.subject import Subject
from robench.results.recorder import Rows
from robench.runtime.seeds import seeded

PROBED_IMAGES = 256
STEPS = 20
UNBOUNDED_STEPS = 50
COMPUTE_STEPS = 40
PATH_POINTS = 24


def curve_epsilons(threat: Threat, values: int) -> list[float]:
    """From a quarter of epsilon up to a size at which no honest model keeps its accuracy."""
    scale = NORMS[threat.norm].of_ones(values)
    multiples = [threat.eps * factor for factor in (0.25, 0.5, 1, 2, 4, 8) if 0 < threat.eps * factor < scale]
    return multiples if max(multiples, default=0) >= 0.25 * scale else [*multiples, 0.25 * scale]


def probe(
    subject: Subject,
    threat: Threat,
    guides: Mapping[str, Guide],
    images: Tensor,
    labels: np.ndarray,
    probed: np.ndarray,
    seed: int,
) -> Rows:
    """Columns for the whole batch. Only `probed` images that start out correct are attacked; the rest read False."""
    target = AttackedModel(subject.classifier, images.device)
    logits = subject.run(images, seed)[0]
    attacked = probed & (logits.argmax(dim=1) == subject.targets(labels)).cpu().numpy()
    some, their_labels = images[attacked], labels[attacked]

    def spread(values: Tensor | None) -> np.ndarray:
        column = np.zeros(len(images), dtype=bool)
        if values is not None:
            column[attacked] = values.cpu().numpy()
        return column

    def survives(bound: Threat, steps: int, guide: Guide | None = None) -> np.ndarray:
        if not attacked.any():
            return spread(None)
        proposed = follow(subject, bound, guide, steps, target, some, their_labels, seed)
        return spread(subject.run(proposed, seed)[0].argmax(dim=1) == subject.targets(their_labels))

    def faults(use_margin: bool) -> tuple[Tensor | None, Tensor | None]:
        return (
            gradient_faults(target, some, subject.targets(their_labels), use_margin) if attacked.any() else (None, None)
        )

    with seeded(seed, images.device):
        zero, nan = faults(use_margin=False)
        columns = {
            "probed": probed,
            "attacked": attacked,
            "logit_range": (logits.amax(dim=1) - logits.amin(dim=1)).cpu().numpy(),
            "zero_gradient": spread(zero),
            "nan_gradient": spread(nan),
            "zero_margin_gradient": spread(faults(use_margin=True)[0]),
            "survives one step": survives(threat, 1),
            "survives many steps": survives(threat, STEPS),
            "survives unbounded": survives(Threat("linf", 1.0), UNBOUNDED_STEPS),
        }
        for index, eps in enumerate(curve_epsilons(threat, subject.channels * math.prod(subject.size))):
            same = eps == threat.eps
            columns[f"survives curve {index}"] = (
                columns["survives many steps"] if same else survives(Threat(threat.norm, eps), STEPS)
            )
        columns |= {f"survives {name}": survives(threat, STEPS, guide) for name, guide in guides.items()}
        if subject.classifier.is_gated:
            columns |= _compute_columns(subject, threat, images, probed, seed)
    return columns


def explained_by_gradient(
    subject: Subject, images: Tensor, worst: Tensor, labels: np.ndarray, probed: np.ndarray
) -> np.ndarray:
    """The share of the logits' change, from each probed image to the one that broke it, that the gradient accounts for.

    On a continuous model the gradient integrates to the whole change. Hard gates and rounding leave a gap.
    """
    shares = np.full(len(images), np.nan)
    broken = probed & (worst != images).flatten(1).any(dim=1).cpu().numpy()
    if not broken.any() or not subject.traits.deterministic:
        return shares
    start, path = images[broken], (worst - images)[broken]
    before, after = (subject.run(pixels, 0)[0] for pixels in (start, worst[broken]))
    classes = torch.stack([subject.targets(labels[broken]), after.argmax(dim=1)], dim=1)

    def lead(logits: Tensor) -> Tensor:
        return logits.gather(1, classes).diff(dim=1)[:, 0]

    target, integral = AttackedModel(subject.classifier, images.device), images.new_zeros(len(start))
    for point in range(PATH_POINTS):
        between = (start + (point + 0.5) / PATH_POINTS * path).requires_grad_()
        with torch.enable_grad():
            integral += (torch.autograd.grad(lead(target(between)).sum(), between)[0] * path).flatten(1).sum(dim=1)
    shares[broken] = (integral / PATH_POINTS / (lead(after) - lead(before))).cpu().numpy()
    return shares


def _compute_columns(subject: Subject, threat: Threat, images: Tensor, probed: np.ndarray, seed: int) -> Rows:
    def fixation(gates: Tensor) -> Tensor:
        return gates.flatten(1).mean(dim=1)

    def cost(gates: Tensor) -> Tensor:
        macs = subject.macs(gates)
        return fixation(gates) if macs is None else macs

    columns = {
        f"{when}_{what}": np.full(len(images), np.nan)
        for when in ("clean", "attacked")
        for what in ("fixation", "macs")
    }
    if probed.any():
        before = subject.run(images[probed], seed)[1]
        assert before is not None
        after = compute_attack(subject.classifier, cost, images[probed], threat, COMPUTE_STEPS)
        for when, gates in (("clean", before), ("attacked", after)):
            columns[f"{when}_fixation"][probed] = fixation(gates).cpu().numpy()
            if (macs := subject.macs(gates)) is not None:
                columns[f"{when}_macs"][probed] = macs.cpu().numpy()
    return columns
