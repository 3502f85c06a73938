"""Noise."""

import numpy as np
import torch
from scipy.special import pdtr
from torch import Tensor

from robench.corruptions.definition import corruption
from robench.corruptions.draws import Draws
from robench.corruptions.filters import constant, table

QUANTILES = 8192


@corruption()
def gaussian_noise(images: Tensor, severity: int, draws: Draws) -> Tensor:
    sigma = (0.08, 0.12, 0.18, 0.26, 0.38)[severity - 1]
    return draws.normal(*images.shape[1:]).mul_(255 * sigma).add_(images)


@corruption()
def shot_noise(images: Tensor, severity: int, draws: Draws) -> Tensor:
    photons = (60, 25, 12, 5, 3)[severity - 1]
    quantile = draws.uniform(*images.shape[1:]).mul_(QUANTILES).int().add_(images.int(), alpha=QUANTILES)
    return _poisson_quantiles(photons, images.device).index_select(0, quantile.flatten()).view(images.shape)


@corruption()
def impulse_noise(images: Tensor, severity: int, draws: Draws) -> Tensor:
    amount = (0.03, 0.06, 0.09, 0.17, 0.27)[severity - 1]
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
