"""Where the T fixated tokens of a batch lie, when its images are laid end to end."""

from typing import NamedTuple

import torch
from torch import Tensor


class Packing(NamedTuple):
    rows: Tensor
    """[T]: each token's row among the batch's B * N tokens."""
    patch_rows: Tensor
    """[T]: its row among the B * P patches. A class token has none, and gets any valid row."""
    firsts: Tensor
    """[B]: where among the T each image begins, with its class token."""
    lengths: list[int]
    """Each image's number of tokens, on the host."""


def pack(gates: Tensor) -> Packing:
    """From the patches' boolean gates [B, P], with one host sync."""
    fixated = torch.constant_pad_nd(gates, (1, 0), True)
    if fixated.shape[0] == 1:  # here the number of operations costs as much as their size
        rows = fixated.view(-1).nonzero().view(-1)
        return Packing(rows, rows.sub(1).relu_(), rows.narrow(0, 0, 1), [rows.shape[0]])
    counts = fixated.sum(dim=1)
    lengths = counts.tolist()
    rows = fixated.view(-1).nonzero_static(size=sum(lengths)).view(-1)
    return Packing(rows, (rows - rows // fixated.shape[1] - 1).relu_(), counts.cumsum(0) - counts, lengths)
