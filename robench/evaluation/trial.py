"""What the runner hands to a scorer."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from torch import Tensor

from robench.core.condition import Condition
from robench.data.batches import batch_ranges
from robench.evaluation.fingerprints import Fingerprinter
from robench.evaluation.model_under_test import ModelUnderTest
from robench.results.details import Details
from robench.results.measurement import Measurement, measurement_of
from robench.results.recorder import Rows

SEED_STRIDE = 1_000_003  # a prime, so that the batches of nearby seeds share no draws


@dataclass(frozen=True, eq=False)
class Trial:
    """One model under one condition, which makes one result."""

    under_test: ModelUnderTest
    condition: Condition
    passes: int = 1
    """Per image, roughly, for the estimate of the time left."""
    plugin: Fingerprinter | None = None
    """Where the condition is a user's own code, or is made on a user's own model."""
    plugin_files: Callable[[], Sequence[Path]] = tuple
    """The source files of that code."""
    surrogates: Sequence[ModelUnderTest] = ()
    """Other models that its attacks are made on."""

    @property
    def measurement(self) -> Measurement:
        return measurement_of(self.condition.kind)


@dataclass(frozen=True)
class Batch:
    pixels: Tensor
    ids: Sequence[str]
    labels: np.ndarray
    indices: range
    seed: int
    """The evaluation's seed for the first batch, and a different one for each later batch."""
    part_size: int | None = None
    """The batch size, where this holds several batches."""
    next_ids: Sequence[str] = ()
    """The images that the scorer will get next, for one that prepares ahead."""

    def parts(self) -> list["Batch"]:
        spans = [slice(each.start, each.stop) for each in batch_ranges(len(self.ids), self.part_size or len(self.ids))]
        return [
            Batch(
                self.pixels[span],
                self.ids[span],
                self.labels[span],
                self.indices[span],
                later_seed(self.seed, span.start),
            )
            for span in spans
        ]


def later_seed(seed: int, start: int) -> int:
    """For the batch that starts this many images further on."""
    return (seed + SEED_STRIDE * start) % 2**32


# Adds what a finished result's rows show to its details.
Assessor = Callable[[Trial, pa.Table, Details], Details]
Scorer = Callable[[Batch, list[Trial]], Iterator[tuple[Trial, Rows]]]
