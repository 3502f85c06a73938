"""What the runner hands to a scorer."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from torch import Tensor

from robench.core.condition import Condition
from robench.evaluation.subject import Subject
from robench.evaluation.witness import Witness
from robench.results.details import Details
from robench.results.recorder import Rows


@dataclass(frozen=True, eq=False)
class Trial:
    """One model under one condition, which makes one result."""

    subject: Subject
    condition: Condition
    passes: int = 1
    """Per image, roughly, for the estimate of the time left."""
    plugin: Witness | None = None
    """Where the condition is a user's own code, or is made on a user's own model."""


@dataclass(frozen=True)
class Batch:
    pixels: Tensor
    ids: Sequence[str]
    labels: np.ndarray
    indices: range
    seed: int
    """The evaluation's seed for the first batch, and a different one for each later batch."""


# Adds what a finished result's rows show to its details.
Assessor = Callable[[Trial, pa.Table, Details], Details]
Scorer = Callable[[Batch, list[Trial]], Iterator[tuple[Trial, Rows]]]
