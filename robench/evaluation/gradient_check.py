"""Whether a model's gradient sees all of the model.

Along any path between two images, the gradient of a continuous model integrates to the change in its logits. Rounding,
a hard gate or a branch outside torch leaves a gap, even where a faint side branch keeps the gradient from being zero.
"""

import torch
from torch import Tensor, nn

LEAST_EXPLAINED = 0.7
POINTS = (12, 96)
"""On the path. The finer sum is taken only where the coarse one is off, which a wavy model's can."""


def gradient_misses(model: nn.Module, images: Tensor, batch_size: int) -> bool:
    """On the median path from one of `images` to another that the model answers differently."""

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
    for points in POINTS:
        parts = zip(*(each.split(batch_size) for each in (images, paths, change)), strict=True)
        shares = torch.cat([_share_explained(model, points, *part) for part in parts])
        median = shares.nanmedian().item()
        if not (median < LEAST_EXPLAINED or median > 1 / LEAST_EXPLAINED):  # NaN gradients have a flag of their own
            return False
    return True


def _share_explained(model: nn.Module, points: int, starts: Tensor, paths: Tensor, change: Tensor) -> Tensor:
    total = starts.new_zeros(len(starts))
    for point in range(points):
        between = (starts + (point + 0.5) / points * paths).requires_grad_()
        with torch.enable_grad():
            (gradient,) = torch.autograd.grad(model(between), between, change)
        total += (gradient * paths).flatten(1).sum(dim=1)
    return total / points / change.square().sum(dim=1)
