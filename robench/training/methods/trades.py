"""TRADES (Zhang et al., 2019): cross-entropy on clean images, plus the KL divergence to attacked ones."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from robench.training.adversary import Adversary
from robench.training.method import METHODS, Method, cross_entropy
from robench.training.recipe import Recipe

START = 0.1
"""The size of the random start, as a share of epsilon. At the image itself, the divergence has no gradient."""


def _divergence(clean: Tensor, attacked: Tensor) -> Tensor:
    return F.kl_div(attacked.log_softmax(dim=1), clean.log_softmax(dim=1), reduction="sum", log_target=True)


def loss(logits: Tensor, targets: Tensor, recipe: Recipe) -> Tensor:
    return cross_entropy(logits, targets) + recipe.trades_beta * _divergence(*logits.unbind(1))


def attacked(adversary: Adversary, pixels: Tensor, _: Tensor, noise: Tensor) -> list[Tensor]:
    with torch.no_grad():
        clean = adversary.logits(pixels)
    return [pixels, adversary.ascend(partial(_divergence, clean), pixels, START * noise)]


METHODS.add(Method("trades", loss, attacked=attacked))
