"""Randomised smoothing: counting a model's predictions under Gaussian noise, as in Cohen et al.'s CERTIFY (2019).

1. 100 noisy copies of an image select a class. The noise is added to pixels in [0, 1], and is not clipped.
2. `samples` further copies give a lower bound p on that class's probability, by Clopper and Pearson's method.
3. If p is over one half, the radius is sigma times the normal quantile of p. Otherwise the classifier abstains.

So at the default alpha, 100 samples can certify at most 1.50 sigma, 1,000 at most 2.46, 10,000 at most 3.20, and
100,000 at most 3.81. An image's noise depends on `eval_seed` and its name, and not on the batch size.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from scipy import special
from torch import Tensor

from robench.auditing.under_test import ModelUnderTest, Rows
from robench.core.hashing import derive_seed
from robench.runtime.seeds import seeded

VALUES_A_DRAWING = 2**22  # noise is drawn in pieces of this size, so that it does not depend on the batch size


def certify(
    under_test: ModelUnderTest,
    indices: Sequence[int],
    images: Tensor,
    seed: int,
    *,
    sigma: float,
    samples: int,
    selection_samples: int,
    alpha: float,
    batch_size: int,
) -> Rows:
    """Return each image's certificate. Its noise depends on `seed` and on its name alone.

    A row has the class that `selection_samples` draws selected as `prediction`, with its `selection_count` among those
    and its `count` among the further `samples`. `radius` is 0 unless the image is correct and has not `abstained`.
    """

    def counts(use: str, draws: int) -> np.ndarray:
        seeds = [derive_seed(seed, use, under_test.images.ids[index]) for index in indices]
        batches = _in_batches(_noisy_copies(images, seeds, sigma, draws), batch_size)
        return _count_predictions(under_test, batches, len(images), draws)

    selection, estimation = counts("selection", selection_samples), counts("estimation", samples)
    selected = selection.argmax(axis=1)
    places = np.arange(len(selected)), selected
    radii = certified_radii(estimation[places], sigma, samples, alpha)
    targets = under_test.images.targets[indices]
    correct = (selected == targets) & (radii > 0)
    return {
        "label": under_test.output_of(targets),
        "prediction": under_test.output_of(selected),
        "correct": correct,
        "abstained": radii == 0,
        "radius": np.where(correct, radii, 0.0),
        "selection_count": selection[places],
        "count": estimation[places],
    }


def certified_radii(counts: np.ndarray, sigma: float, samples: int, alpha: float) -> np.ndarray:
    """Return the radius for each count of draws in the selected class. It is 0 where the classifier must abstain.

    The lower bound on that class's probability is Clopper and Pearson's, one-sided.
    """
    lower_bounds = special.betaincinv(np.maximum(counts, 1), samples - counts + 1, alpha)
    return np.where((counts > 0) & (lower_bounds > 0.5), sigma * special.ndtri(lower_bounds), 0.0)


@torch.no_grad()
def _count_predictions(under_test: ModelUnderTest, batches: Iterator[Tensor], images: int, draws: int) -> np.ndarray:
    """Return [images, classes]. A batch holds copies of as many images as it takes."""
    classes = under_test.outputs
    counts = torch.zeros(images * classes, dtype=torch.long, device=under_test.device)
    done = 0
    for copies in batches:
        largest, predictions = under_test.classifier(copies).max(dim=1)
        owners = torch.arange(done, done + len(copies), device=copies.device) // draws
        counts.index_add_(0, owners * classes + predictions, largest.isfinite().long())  # NaN is no class
        done += len(copies)
    return counts.view(-1, classes).cpu().numpy()


def _noisy_copies(images: Tensor, seeds: Sequence[int], sigma: float, draws: int) -> Iterator[Tensor]:
    """Yield each image's copies in turn. They are not clipped to [0, 1], as in the paper."""
    piece = max(1, VALUES_A_DRAWING // images[0].numel())
    for image, seed in zip(images, seeds, strict=True):
        for number, first in enumerate(range(0, draws, piece)):
            # Consecutive seeds cannot collide, which would count the same draws twice.
            with seeded(seed + number, image.device):
                noise = image.new_empty(min(piece, draws - first), *image.shape).normal_(std=sigma)
            yield noise.add_(image)


def _in_batches(pieces: Iterator[Tensor], size: int) -> Iterator[Tensor]:
    """Regroup the rows of `pieces`, so that every batch but the last has `size`."""
    waiting: Sequence[Tensor] = []
    for piece in pieces:
        waiting = [*waiting, piece]
        if (count := sum(map(len, waiting))) >= size:
            batches = (torch.cat(list(waiting)) if len(waiting) > 1 else piece).split(size)
            yield from batches[: count // size]
            waiting = batches[count // size :]
    if waiting:
        yield torch.cat(list(waiting))
