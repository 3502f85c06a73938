"""Copying tensors from a GPU with few synchronisations, since each copy waits for all queued work."""

import numpy as np
import torch
from torch import Tensor


def to_host(**columns: Tensor) -> dict[str, np.ndarray]:
    """Convert tensors of one shape to NumPy arrays of the same dtypes, with a single copy from the GPU."""
    if not all(column.is_cuda for column in columns.values()):
        return {name: column.detach().cpu().numpy() for name, column in columns.items()}
    # float64 holds any float32, flag or count exactly.
    rows = torch.stack([column.detach().double() for column in columns.values()]).cpu()
    return {name: row.to(column.dtype).numpy() for (name, column), row in zip(columns.items(), rows, strict=True)}
