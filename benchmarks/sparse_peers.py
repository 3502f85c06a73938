"""The strongest published attacks in L1 and L0, as peers for the audit and the radius.

All but AutoAttack come from adversarial-library: `pip install --no-deps adv-lib==0.2.8`.
"""

import json
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from types import ModuleType

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.yardsticks import Counted, Yardstick

STEPS = 1000  # sigma-zero's default, and what AttackBench (Cina et al., 2025) gives each of them
FMN_STEP_SIZE = {"l1": 1, "l0": 10}  # 1 is its default; 10 does better in L0, and fails in L1

MinimumNormAttack = Callable[[nn.Module, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Distances:
    radii: list[float]
    """For each image: 0 if it is misclassified, and infinite if the attack failed."""
    passes: int
    calls: int


def minimum_norm_attacks(norm: str) -> dict[str, MinimumNormAttack]:
    """Return the peers in `norm`, by name."""
    sys.modules.setdefault("visdom", ModuleType("visdom"))  # a plotting server, which no attack needs
    from adv_lib.attacks import fmn, pdpgd, sigma_zero

    p = {"l0": 0, "l1": 1}[norm]
    proximal = 23 if norm == "l0" else None  # its authors' choice for L0: the operator of the 2/3 norm
    attacks = {
        "PDPGD": lambda *problem: pdpgd(*problem, norm=p, num_steps=STEPS, proximal_operator=proximal),
        "FMN": lambda *problem: fmn(*problem, norm=p, steps=STEPS, α_init=FMN_STEP_SIZE[norm]),
    }
    if norm == "l0":
        attacks["sigma-zero"] = lambda *problem: sigma_zero(*problem, num_steps=STEPS)
    return attacks


def smallest_by(peer: str, norm: str, stick: Yardstick, count: int, keep: Path | None) -> Distances:
    """Run a peer on those of the first `count` images that are classified correctly, as one batch.

    In L0 the peers minimise the number of values, and are credited with the number of pixels, which is no larger.
    """
    kept = keep / f"{stick.name}-{count}-{norm}-{peer}.json" if keep else None
    if kept and kept.exists():
        return Distances(**json.loads(kept.read_text()))
    model, images, labels = Counted(stick.network), stick.images[:count], stick.labels[:count]
    correct = stick.network(images).argmax(dim=1) == labels
    images, labels = images[correct], labels[correct]
    torch.manual_seed(0)
    adversarial = minimum_norm_attacks(norm)[peer](model, images, labels).detach()
    change = (adversarial - images).abs()
    lengths = change.sum(dim=(1, 2, 3)) if norm == "l1" else (change > 0).any(dim=1).sum(dim=(1, 2)).float()
    radii = np.zeros(count)
    radii[correct] = lengths.where(stick.network(adversarial).argmax(dim=1) != labels, torch.inf)
    outcome = Distances(radii.tolist(), model.passes, model.calls)
    if kept:
        kept.write_text(json.dumps(asdict(outcome)))
    return outcome
