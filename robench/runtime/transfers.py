"""Bringing values to the host. Each copy from a GPU waits for all the work that is queued on it."""

import numpy as np
import torch
from torch import Tensor


def to_host(**columns: Tensor) -> dict[str, np.ndarray]:
    """Tensors of one shape as arrays of their own types, in a single copy."""
    if not all(column.is_cuda for column in columns.values()):
        return {name: column.detach().cpu().numpy() for name, column in columns.items()}
    # float64 holds any float32, flag or count exactly.
    rows = torch.stack([column.detach().double() for column in columns.values()]).cpu()
    return {name: row.to(column.dtype).numpy() for (name, column), row in zip(columns.items(), rows, strict=True)}
