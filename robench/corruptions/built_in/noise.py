"""Noise."""

import numpy as np
import torch
from scipy.special import pdtr
from torch import Tensor

from robench.corruptions.definition import corruption
from robench.corruptions.draws import Draws
from robench.corruptions.filters import constant, table

QUANTILES = 8192


@corruption(
    imagenet_c=(0.08, 0.12, 0.18, 0.26, 0.38),
    cifar_10_c=(0.04, 0.06, 0.08, 0.09, 0.1),
    tiny_imagenet_c=(0.04, 0.08, 0.12, 0.15, 0.18),
    any_group=4,
)
def gaussian_noise(images: Tensor, sigma: float, draws: Draws) -> Tensor:
    return draws.normal(*images.shape[1:]).mul_(255 * sigma).add_(images)


@corruption(
    imagenet_c=(60, 25, 12, 5, 3),
    cifar_10_c=(500, 250, 100, 75, 50),
    tiny_imagenet_c=(250, 100, 50, 30, 15),
    any_group=4,
)
def shot_noise(images: Tensor, photons: int, draws: Draws) -> Tensor:
    quantile = draws.uniform(*images.shape[1:]).mul_(QUANTILES).int().add_(images.int(), alpha=QUANTILES)
    return _poisson_quantiles(photons, images.device).index_select(0, quantile.flatten()).view(images.shape)


@corruption(
    imagenet_c=(0.03, 0.06, 0.09, 0.17, 0.27),
    cifar_10_c=(0.01, 0.02, 0.03, 0.05, 0.07),
    tiny_imagenet_c=(0.01, 0.02, 0.05, 0.08, 0.14),
    any_group=4,
)
def impulse_noise(images: Tensor, amount: float, draws: Draws) -> Tensor:
    chance = draws.uniform(*images.shape[1:])
    return images * (chance >= amount) + (chance < amount / 2).to(torch.uint8) * 255


@table
def _poisson_quantiles(photons: int, device: torch.device) -> Tensor:
    """The inverse CDF of the noisy value, for each grey level. A look-up is far faster than torch.poisson."""
    middles = (np.arange(QUANTILES) + 0.5) / QUANTILES
    counts = np.stack(
        [np.searchsorted(pdtr(np.arange(photons), level / 255 * photons), middles) for level in range(256)]
    )
    return constant((counts / photons * 255).astype(np.uint8).ravel(), device)
