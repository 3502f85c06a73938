"""The keywords that the measurements share. Each is the command-line flag of the same name."""

from collections.abc import Sequence
from typing import TypedDict

import torch

from robench.core.workspace import PathLike


class ModelOptions(TypedDict, total=False):
    """They make a ModelSpec."""

    budget: float | None
    seed: int | None
    tinted: bool | None
    checkpoint: PathLike | None
    class_list: PathLike | Sequence[str] | None
    input_size: int | tuple[int, int] | str | None
    crop_pct: float | None
    interpolation: str | None
    input_range: str | None
    mean: Sequence[float] | None
    std: Sequence[float] | None
    name: str | None


class Options(ModelOptions, total=False):
    root: PathLike | None
    """The workspace. Without it, results are returned but not stored."""
    limit: int | None
    eval_seed: int
    fresh: bool
    """Measure again, whatever is stored."""
    per_class: bool
    """Add the column `per_class`, with the accuracy on each class."""
    fail_under: float | str | None
    fail_on_flag: bool
    restrict_classes: bool
    skip_unreadable: bool
    device: str | torch.device | None
    batch_size: int | None
    precision: str | None
    workers: int | None
    shard: bool | None
    """Whether the ranks share the work. By default they do under torchrun, unless the process group is your own."""


class PerturbOptions(TypedDict, total=False):
    """Those that make sense for tensors, without a workspace."""

    batch_size: int | None
    device: str | torch.device | None
    precision: str | None
    eval_seed: int
    mean: Sequence[float] | None
    std: Sequence[float] | None
