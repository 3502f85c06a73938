"""The attacks against plain torchattacks on the CPU, and the searches against a closed form."""

import copy
from collections.abc import Iterator
from functools import partial

import torch
import torchattacks
from torch import nn

from robench.api.measurements import attack, audit, radius
from robench.attacks.conditions import attack_conditions
from robench.attacks.definition import ATTACKS
from robench.core.condition import ATTACK_SUITE
from robench.diagnosis.check import CHECKS, Deviation, DeviceCheck
from robench.diagnosis.examples import small_task

LINF_EPS = 1 / 255
"""A bound at which about half of the images survive, so that a weakened attack shows."""
OTHER_EPS = {"pgdl2": 0.07}
"""The same for attacks in another norm."""
RANDOM_ATTACKS = ("ffgsm", "gn", "tpgd")
"""Their outcome depends on random numbers, which the two sides do not share, so they get a wider limit."""
COUNT = 512
"""With this many images, the limit of 2% is well above the few that rounding can tip."""


def _attacks(device: torch.device) -> Iterator[Deviation]:
    network, images, labels = small_task(COUNT)
    for name in ATTACK_SUITE:
        eps = None if name in ("gn", "cw") else OTHER_EPS.get(name, LINF_EPS)
        (condition,) = attack_conditions([name], "standard", eps, None)
        plain = getattr(torchattacks, name.upper())(copy.deepcopy(network), **condition.settings)
        expected = int((network(plain(images, labels)).argmax(dim=1) == labels).sum())
        run = partial(attack, network, (images, labels), name, preset="standard", eps=eps, batch_size=COUNT // 2)
        for early in {False, bool(ATTACKS[name].stopping_early)}:
            deviation = abs(run(stop_early=early, device=device)["correct"].iloc[-1] - expected)
            what = f"{name}{', stopping early' if early else ''}, share of images off from torchattacks' count"
            yield Deviation(what, deviation / COUNT, 0.11 if name in RANDOM_ATTACKS else 0.02)


def _searches(device: torch.device) -> Iterator[Deviation]:
    """On a linear model, an image's radius is its margin over the L1 norm of that margin's gradient."""
    images = 0.4 + 0.2 * torch.rand(24, 3, 6, 6)
    layer = nn.Linear(108, 3).requires_grad_(False)
    layer.bias.copy_(-0.5 * layer.weight.sum(dim=1))
    network = nn.Sequential(nn.Flatten(), layer)
    logits = network(images)
    top, labels = logits.max(dim=1)
    gradient_norms = (layer.weight[labels, None] - layer.weight).abs().sum(dim=2)
    radii = ((top[:, None] - logits) / gradient_norms).nan_to_num(torch.inf).amin(dim=1).sort().values
    found = radius(network, (images, labels), device=device)["median_radius"][0]
    yield Deviation("median radius, off from the closed form", abs(found / float(radii.quantile(0.5)) - 1), 0.01)
    left = audit(network, (images, labels), eps=float(radii[15:17].mean()), fast=True, device=device)["correct"][0]
    yield Deviation("audit, images off from the closed form", abs(left - 8), 0)


CHECKS.add(DeviceCheck("13 attacks", _attacks))
CHECKS.add(DeviceCheck("audit and radius", _searches))
