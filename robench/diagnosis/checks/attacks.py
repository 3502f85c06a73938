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
from robench.core.suites import ATTACK_SUITE
from robench.diagnosis.check import CHECKS, DeviceCheck, Gap
from robench.diagnosis.examples import small_task

BOUNDS = {"pgdl2": 0.07}  # leaves about half of the images, where a weak attack shows
LINF = 1 / 255  # the same for the other attacks
RANDOM = ("ffgsm", "gn", "tpgd")  # their outcome rests on draws, which the two sides do not share
COUNT = 512  # images, of which 2% are more than the few that rounding can tip


def _attacks(device: torch.device) -> Iterator[Gap]:
    network, images, labels = small_task(COUNT)
    for name in ATTACK_SUITE:
        eps = None if name in ("gn", "cw") else BOUNDS.get(name, LINF)
        (condition,) = attack_conditions([name], "standard", eps, None)
        plain = getattr(torchattacks, name.upper())(copy.deepcopy(network), **condition.settings)
        expected = int((network(plain(images, labels)).argmax(dim=1) == labels).sum())
        run = partial(attack, network, (images, labels), name, preset="standard", eps=eps, batch_size=COUNT // 2)
        for early in {False, bool(ATTACKS[name].stopping_early)}:
            gap = abs(run(stop_early=early, device=device)["correct"].iloc[-1] - expected)
            what = f"{name}{', stopping early' if early else ''}, share of images off from torchattacks' count"
            yield Gap(what, gap / COUNT, 0.11 if name in RANDOM else 0.02)


def _searches(device: torch.device) -> Iterator[Gap]:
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
    yield Gap("median radius, off from the closed form", abs(found / float(radii.quantile(0.5)) - 1), 0.01)
    left = audit(network, (images, labels), eps=float(radii[15:17].mean()), fast=True, device=device)["correct"][0]
    yield Gap("audit, images off from the closed form", abs(left - 8), 0)


CHECKS.add(DeviceCheck("13 attacks", _attacks))
CHECKS.add(DeviceCheck("audit and radius", _searches))
