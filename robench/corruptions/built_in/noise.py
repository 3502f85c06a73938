"""The noise family: Gaussian, shot and impulse noise."""

import numpy as np
import torch
from scipy.special import pdtr
from torch import Tensor

from robench.corruptions.definition import Draws, corruption
from robench.corruptions.filters import cached_table, device_tensor

QUANTILES = 8192
"""The resolution of the table from which shot noise is sampled."""


@corruption(
    imagenet_c=(0.08, 0.12, 0.18, 0.26, 0.38),
    cifar_10_c=(0.04, 0.06, 0.08, 0.09, 0.1),
    tiny_imagenet_c=(0.04, 0.08, 0.12, 0.15, 0.18),
    batch_invariant=True,
    cpu_chunk=4,
)
def gaussian_noise(images: Tensor, sigma: float, draws: Draws) -> Tensor:
    """Add Gaussian noise, with `sigma` on the scale of pixels in [0, 1]."""
    return draws.normal(*images.shape[1:]).mul_(255 * sigma).add_(images)


@corruption(
    imagenet_c=(60, 25, 12, 5, 3),
    cifar_10_c=(500, 250, 100, 75, 50),
    tiny_imagenet_c=(250, 100, 50, 30, 15),
    batch_invariant=True,
    cpu_chunk=4,
)
def shot_noise(images: Tensor, photons: int, draws: Draws) -> Tensor:
    """Replace each value by a Poisson count, whose mean is `photons` for a white pixel."""
    quantile = draws.uniform(*images.shape[1:]).mul_(QUANTILES).int()
    table_index = quantile.add_(images.int(), alpha=QUANTILES)
    return _poisson_quantiles(photons, images.device).index_select(0, table_index.flatten()).view(images.shape)


@corruption(
    imagenet_c=(0.03, 0.06, 0.09, 0.17, 0.27),
    cifar_10_c=(0.01, 0.02, 0.03, 0.05, 0.07),
    tiny_imagenet_c=(0.01, 0.02, 0.05, 0.08, 0.14),
    batch_invariant=True,
    cpu_chunk=4,
)
def impulse_noise(images: Tensor, amount: float, draws: Draws) -> Tensor:
    """Salt-and-pepper noise: set the share `amount` of the values to 0 or 255, half of them each."""
    chance = draws.uniform(*images.shape[1:])
    is_kept = chance >= amount
    is_salt = chance < amount / 2
    # Multiplying by the masks is several times as fast as torch.where on a CPU.
    return images * is_kept + is_salt.to(torch.uint8) * 255


@cached_table
def _poisson_quantiles(photons: int, device: torch.device) -> Tensor:
    """The inverse CDF of the noisy value at each grey level, as a flattened [256, QUANTILES] table.

    Looking values up in it is far faster than torch.poisson.
    """
    probabilities = (np.arange(QUANTILES) + 0.5) / QUANTILES
    counts = []
    for level in range(256):
        cdf = pdtr(np.arange(photons), level / 255 * photons)
        counts.append(np.searchsorted(cdf, probabilities))
    return device_tensor((np.stack(counts) / photons * 255).astype(np.uint8).ravel(), device)
