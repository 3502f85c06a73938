"""PGD adversarial training (Madry et al., 2018): cross-entropy on attacked images."""

from functools import partial

import torch.nn.functional as F
from torch import Tensor

from robench.training.adversary import Adversary
from robench.training.method import METHODS, Method


def attacked(adversary: Adversary, pixels: Tensor, targets: Tensor, noise: Tensor) -> list[Tensor]:
    return [adversary.ascend(partial(F.cross_entropy, target=targets, reduction="sum"), pixels, noise)]


METHODS.add(Method("pgd", attacked=attacked))
