"""What the runner hands to a scorer, and gets back."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from robench.auditing.under_test import Rows
from robench.core.condition import Condition
from robench.core.hashing import later_seed
from robench.data.batches import Crop, batch_ranges
from robench.evaluation.fitting import FittedModel
from robench.results.measurement import Measurement, measurement_of

PIXELS = "pixels"
"""Under this name a scorer may put the images that it scored beside its rows, for `save=`."""


@dataclass(frozen=True)
class Batch:
    pixels: Tensor
    ids: Sequence[str]
    labels: np.ndarray
    indices: Sequence[int]
    seed: int
    """The evaluation's seed for the first batch, and a different one for each later batch."""
    next_ids: Sequence[str] = ()
    """The images that the scorer will get next, for one that prepares ahead."""

    def parts(self, size: int) -> list["Batch"]:
        """Return the batches of that size that it holds."""
        spans = [slice(each.start, each.stop) for each in batch_ranges(len(self.ids), size)]
        return [
            Batch(self.pixels[at], self.ids[at], self.labels[at], self.indices[at], later_seed(self.seed, at.start))
            for at in spans
        ]


Scorer = Callable[[Batch, list["Trial"]], Iterator[tuple["Trial", Rows]]]


@dataclass(frozen=True, eq=False)
class Trial:
    """One model under one condition, which makes one result."""

    under_test: FittedModel
    condition: Condition
    replay: Scorer
    """Its scorer, or a short form of it. What that gives on two images tells whether a stored result still holds."""
    passes: int = 1
    """Per image, roughly, for the estimate of the time left."""
    own_crop: Crop | None = None
    """Where its images are not cropped as the model's preprocessing says."""
    is_plugin: bool = False
    """Whether the condition runs a user's own code."""
    plugin_files: Callable[[], Sequence[Path]] = tuple
    """The source files of that code."""
    surrogates: Sequence[FittedModel] = ()
    """Other models that its attacks are made on."""

    @property
    def measurement(self) -> Measurement:
        return measurement_of(self.condition.kind)

    @property
    def crop(self) -> Crop:
        return self.own_crop or self.under_test.preprocessing.crop
