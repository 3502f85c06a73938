"""The evidence for the checks. Unlike the cascade, every probe sees the same images, so that they can be paired."""

from collections.abc import Callable, Mapping
from functools import cache

import numpy as np
import torch
from torch import Tensor

from robench.attacks.adaptive import compute_attack
from robench.attacks.attacked_model import AttackedModel, gradient_faults
from robench.attacks.search.bounded import BoundedSearch
from robench.core.threat import THREATS, Threat
from robench.data.preprocessing import to_unit
from robench.evaluation.audit.cascade import Cascade, Lead
from robench.evaluation.model_under_test import ModelUnderTest
from robench.evaluation.trial import Batch
from robench.results.recorder import Rows
from robench.runtime.seeds import seeded

UNBOUNDED = Threat("linf", 1.0)
STEPS = 20
UNBOUNDED_STEPS = 50
COMPUTE_STEPS = 40
PATH_POINTS = 24


def curve_epsilons(threat: Threat, values: int) -> list[float]:
    """From a quarter of epsilon up to a size at which no honest model keeps its accuracy."""
    scale = THREATS[threat.norm].diameter((values, 1, 1))
    multiples = [threat.eps * factor for factor in (0.25, 0.5, 1, 2, 4, 8) if 0 < threat.eps * factor < scale]
    return multiples if max(multiples, default=0) >= 0.25 * scale else [*multiples, 0.25 * scale]


def probe(cascade: Cascade, leads: Mapping[str, Lead], batch: Batch) -> Rows:
    """Only images that start out correct are attacked; the rest read False."""
    under_test, threat, images, seed = cascade.under_test, cascade.threat, to_unit(batch.pixels), batch.seed
    rows = under_test.score(images, batch.ids, batch.labels, seed)
    attacked = rows["correct"]
    some, labels, targets = images[attacked], batch.labels[attacked], under_test.targets(batch.labels[attacked])

    def column(of_attacked: Callable[[], Tensor]) -> np.ndarray:
        values = np.zeros(len(images), dtype=bool)
        if attacked.any():
            values[attacked] = of_attacked().cpu().numpy()
        return values

    def survives(bound: Threat, steps: int, lead: Lead | None = None) -> np.ndarray:
        return column(
            lambda: under_test.run(cascade.follow(lead, bound, steps, some, labels), seed)[0].argmax(dim=1) == targets
        )

    def resists_every_search() -> Tensor:
        holds = torch.ones_like(targets, dtype=torch.bool)
        for name in cascade.guides.by_name:
            if holds.any():
                search = BoundedSearch(
                    cascade.guides.search_model(name, len(some)), UNBOUNDED, some[holds], targets[holds]
                )
                search.first_look()
                holds[holds.clone()] = ~search.broken
        return holds

    with seeded(seed, images.device):
        faults = cache(lambda use_margin: gradient_faults(cascade.guides.model(), some, targets, use_margin))
        columns = {
            "attacked": attacked,
            "zero_gradient": column(lambda: faults(False)[0]),
            "nan_gradient": column(lambda: faults(False)[1]),
            "zero_margin_gradient": column(lambda: faults(True)[0]),
            "survives one step": survives(threat, 1),
            "survives many steps": survives(threat, STEPS),
            "survives unbounded": survives(UNBOUNDED, UNBOUNDED_STEPS),
            "survives every unbounded search": column(resists_every_search),
        }
        for index, eps in enumerate(curve_epsilons(threat, under_test.values)):
            same = eps == threat.eps
            columns[f"survives curve {index}"] = (
                columns["survives many steps"] if same else survives(Threat(threat.norm, eps), STEPS)
            )
        columns |= {f"survives {name}": survives(threat, STEPS, lead) for name, lead in leads.items()}
        if under_test.classifier.is_gated:
            columns |= _compute_columns(under_test, threat, images, seed)
    return rows | columns


def explained_by_gradient(
    under_test: ModelUnderTest, images: Tensor, worst: Tensor, labels: np.ndarray, probed: np.ndarray
) -> np.ndarray:
    """The share of the logits' change, from each probed image to the one that broke it, that the gradient accounts for.

    On a continuous model the gradient integrates to the whole change. Hard gates and rounding leave a gap.
    """
    shares = np.full(len(images), np.nan)
    broken = probed & (worst != images).flatten(1).any(dim=1).cpu().numpy()
    if not broken.any() or not under_test.traits.deterministic:
        return shares
    start, path = images[broken], (worst - images)[broken]
    before, after = (under_test.run(pixels, 0)[0] for pixels in (start, worst[broken]))
    classes = torch.stack([under_test.targets(labels[broken]), after.argmax(dim=1)], dim=1)

    def lead(logits: Tensor) -> Tensor:
        return logits.gather(1, classes).diff(dim=1)[:, 0]

    target, integral = AttackedModel(under_test.classifier, images.device), images.new_zeros(len(start))
    for point in range(PATH_POINTS):
        between = (start + (point + 0.5) / PATH_POINTS * path).requires_grad_()
        with torch.enable_grad():
            integral += (torch.autograd.grad(lead(target(between)).sum(), between)[0] * path).flatten(1).sum(dim=1)
    shares[broken] = (integral / PATH_POINTS / (lead(after) - lead(before))).cpu().numpy()
    return shares


def _compute_columns(under_test: ModelUnderTest, threat: Threat, images: Tensor, seed: int) -> Rows:
    def fixation(gates: Tensor) -> Tensor:
        return gates.flatten(1).mean(dim=1)

    def cost(gates: Tensor) -> Tensor:
        macs = under_test.macs(gates)
        return fixation(gates) if macs is None else macs

    before, columns = under_test.run(images, seed)[1], {}
    assert before is not None
    after = compute_attack(under_test.classifier, cost, images, threat, COMPUTE_STEPS)
    for when, gates in (("clean", before), ("attacked", after)):
        macs = under_test.macs(gates)
        columns[f"{when}_fixation"] = fixation(gates).cpu().numpy().astype(float)
        columns[f"{when}_macs"] = np.full(len(images), np.nan) if macs is None else macs.cpu().numpy().astype(float)
    return columns
