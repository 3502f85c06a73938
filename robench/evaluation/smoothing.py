"""Randomised smoothing: counting a model's predictions under Gaussian noise, as in Cohen et al.'s CERTIFY (2019)."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from robench.core.condition import Condition
from robench.core.hashing import derive_seed
from robench.data.preprocessing import to_unit
from robench.evaluation.model_under_test import ModelUnderTest
from robench.evaluation.phases import for_thousands_of_steps
from robench.evaluation.runner import Runner
from robench.evaluation.trial import Batch, Trial
from robench.results.radii import certified_radii
from robench.results.recorder import Rows
from robench.results.store import Result
from robench.runtime.seeds import seeded

BATCHES_A_STEP = 32  # between two chances to store, so that the one batch that is not full costs little
VALUES_A_DRAWING = 2**22  # noise is drawn in pieces of this size, so that it does not depend on the batch size


def certify_images(runner: Runner, under_test: ModelUnderTest, condition: Condition, selection_samples: int) -> Result:
    """Return the model's certificates, from the store if they are there.

    A row has the class that `selection_samples` draws selected as `prediction`, with its `selection_count` among those
    and its `count` among the further draws. `radius` is 0 unless the image is correct and has not `abstained`.
    """
    draws = condition.settings["samples"] + selection_samples
    trial = Trial(under_test, condition, passes=draws)

    def within(fitting: Runner) -> Result:
        def scorer(batch: Batch, _: list[Trial]) -> Iterator[tuple[Trial, Rows]]:
            counter = _Counter(under_test, batch, condition.settings["sigma"], fitting.seed, fitting.batch_size)
            with seeded(batch.seed, batch.pixels.device):  # for a model that is random itself
                selection = counter.counts("selection", selection_samples)
                estimation = counter.counts("estimation", condition.settings["samples"])
            yield trial, _records(under_test, batch, condition, selection, estimation)

        images_a_step = min(fitting.batch_size, math.ceil(BATCHES_A_STEP * fitting.batch_size / draws))
        stepping = replace(fitting, batch_size=images_a_step, images_per_pass=fitting.batch_size)
        return stepping.run_once([trial], under_test.preprocessing.crop, scorer)[0]

    return for_thousands_of_steps(runner, under_test).within_memory(within)


class _Counter:
    """Counts the predictions on noisy copies of a few images. A batch holds copies of as many images as it takes."""

    def __init__(self, under_test: ModelUnderTest, batch: Batch, sigma: float, seed: int, batch_size: int) -> None:
        self._under_test = under_test
        self._images = to_unit(batch.pixels)
        self._ids = batch.ids
        self._sigma = sigma
        self._seed = seed
        self._batch_size = batch_size

    @torch.no_grad()
    def counts(self, use: str, draws: int) -> np.ndarray:
        """Return [images, classes]. Each `use` has noise of its own."""
        classes = self._under_test.outputs
        counts = torch.zeros(len(self._images) * classes, dtype=torch.long, device=self._images.device)
        done = 0
        for copies in _in_batches(self._noisy_copies(use, draws), self._batch_size):
            largest, predictions = self._under_test.classifier(copies).max(dim=1)
            owners = torch.arange(done, done + len(copies), device=copies.device) // draws
            counts.index_add_(0, owners * classes + predictions, largest.isfinite().long())  # NaN is no class
            done += len(copies)
        return counts.view(-1, classes).cpu().numpy()

    def _noisy_copies(self, use: str, draws: int) -> Iterator[Tensor]:
        """Yield each image's copies in turn. They are not clipped to [0, 1], as in the paper."""
        piece = max(1, VALUES_A_DRAWING // self._images[0].numel())
        for name, image in zip(self._ids, self._images, strict=True):
            for number, first in enumerate(range(0, draws, piece)):
                # Consecutive seeds cannot collide, which would count the same draws twice.
                with seeded(derive_seed(self._seed, use, name) + number, image.device):
                    noise = image.new_empty(min(piece, draws - first), *image.shape).normal_(std=self._sigma)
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


def _records(
    under_test: ModelUnderTest, batch: Batch, condition: Condition, selection: np.ndarray, estimation: np.ndarray
) -> Rows:
    selected = selection.argmax(axis=1)
    places = np.arange(len(selected)), selected
    radii = certified_radii(estimation[places], condition.settings)
    prediction = under_test.class_outputs[selected] if under_test.restricted else selected
    label = under_test.class_outputs[batch.labels]
    correct = (prediction == label) & (radii > 0)
    return {
        "image": list(batch.ids),
        "label": label.astype(np.int32),
        "prediction": prediction.astype(np.int32),
        "correct": correct,
        "abstained": radii == 0,
        "radius": np.where(correct, radii, 0.0),
        "selection_count": selection[places],
        "count": estimation[places],
    }
