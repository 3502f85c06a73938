"""Testing whether a model's gradient accounts for all of the model.

Along any path between two images, the gradient of a continuous model integrates to the change in its logits: the
completeness of integrated gradients. Rounding, a hard gate or a branch outside torch leaves a gap, even where a faint
side branch keeps the gradient from being zero.
"""

import torch
from torch import Tensor, nn

LEAST_EXPLAINED = 0.7
"""The integral must lie between this share of the change and its inverse."""
COARSE_POINTS = 12
FINE_POINTS = 96
"""The finer sum is taken only if the coarse one is off, as it can be for a model that is sound but not smooth."""


def gradient_misses(model: nn.Module, images: Tensor, batch_size: int) -> bool:
    """Whether the integral is far from the change in logits, on the median path.

    Each path leads from one of `images` to the other one whose logits differ most from its own.
    """

    def centred_logits(pixels: Tensor) -> Tensor:
        with torch.no_grad():
            logits = torch.cat([model(part) for part in pixels.split(batch_size)])
        return logits - logits.mean(dim=1, keepdim=True)

    pool = torch.cat([images, 1 - images[:1]])  # in case the images are all alike
    logits = centred_logits(pool)
    distances = torch.cdist(logits[:-1], logits).nan_to_num(0, 0, 0)
    others = distances[:, :-1].argmax(dim=1).where(distances[:, :-1].amax(dim=1) > 0, len(images))
    change, paths = logits[others] - logits[:-1], pool[others] - images
    if not (usable := change.isfinite().all(dim=1) & change.any(dim=1)).any():
        return False
    images, paths, change = images[usable], paths[usable], change[usable]

    def shares(points: int, chosen: slice) -> Tensor:
        parts = zip(*(each[chosen].split(batch_size) for each in (images, paths, change)), strict=True)
        return torch.cat([_share_explained(model, points, *part) for part in parts])

    # The median can be off only if half of the paths are, so a sound model seldom needs the second half.
    first = shares(COARSE_POINTS, slice(0, None, 2))
    if not _is_off(first).any():
        return False
    found = torch.cat([first, shares(COARSE_POINTS, slice(1, None, 2))]) if len(images) > 1 else first
    return bool(_is_off(found.nanmedian()) and _is_off(shares(FINE_POINTS, slice(None)).nanmedian()))


def _is_off(shares: Tensor) -> Tensor:
    """Whether each share is too far from 1. NaN is not, since such gradients have a flag of their own."""
    return (shares < LEAST_EXPLAINED) | (shares > 1 / LEAST_EXPLAINED)


def _share_explained(model: nn.Module, points: int, starts: Tensor, paths: Tensor, change: Tensor) -> Tensor:
    """Return the share of each path's `change` in logits that the gradient at `points` points adds up to."""
    total = starts.new_zeros(len(starts))
    for point in range(points):
        between = (starts + (point + 0.5) / points * paths).requires_grad_()
        with torch.enable_grad():
            (gradient,) = torch.autograd.grad(model(between), between, change)
        total += (gradient * paths).flatten(1).sum(dim=1)
    return total / points / change.square().sum(dim=1)
