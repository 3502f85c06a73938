"""Inference on a CPU: the reference block's values, computed only for the T fixated tokens of a batch.

On a single image the overhead of each operation matters as much as its size, so this path uses few of them.
"""

from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from robench.models.fdt.block import LEVELS, FoveatedBlock, Foveation
from robench.models.fdt.packed_attention import attend_packed


class Packing(NamedTuple):
    """Where the fixated tokens lie, when the images are laid end to end."""

    rows: Tensor
    """[T]: each token's row among the batch's B * N tokens."""
    patch_rows: Tensor
    """[T]: its row among the B * P patches. A class token has none, and gets any valid row."""
    starts: Tensor
    """[B]: where among the T each image begins, with its class token."""
    lengths: list[int]
    """Each image's number of tokens, on the host."""


class Levels(NamedTuple):
    """Foveation's three levels, before the widest one's pointwise step."""

    first: Tensor  # [B * N, C]
    wider_cls: Tensor  # [B, C], the same in both wider levels, since it has no neighbours
    second_patches: Tensor  # [B * P, C]
    third_patches: Tensor  # [B * P, C]


def run_packed(block: FoveatedBlock, x: Tensor, class_only: bool = False) -> tuple[Tensor, Tensor]:
    """Eq. 7-10: return the new tokens and the patches' gates. `class_only` keeps the class token alone."""
    flat = x.flatten(0, 1)
    _, widest_pointwise = block.foveation.pointwise
    levels_so_far = _levels(block.foveation, block.norm1(x))
    gates = _decide(block.fixation.linear, levels_so_far, cast(nn.Linear, widest_pointwise).weight)
    rows, patch_rows, starts, lengths = _pack(gates)
    first, cls, *wider = levels_so_far

    second, third = (level.index_select(0, patch_rows).index_copy_(0, starts, cls) for level in wider)  # Eq. 8
    levels = (first.index_select(0, rows), second, widest_pointwise(third))
    shape = (second.shape[0], 3, -1)
    qkv = torch.cat([level.view(shape) for level in levels], dim=-1).unflatten(-1, (block.num_heads, -1))
    attended = attend_packed(qkv, starts, lengths)
    if class_only:
        attended, rows = attended.index_select(0, starts), rows.index_select(0, starts)
    y = flat.index_select(0, rows).add_(block.proj(attended))
    y = y + block.mlp(block.norm2(y))
    return y.unsqueeze(1) if class_only else flat.index_copy(0, rows, y).view_as(x), gates


def _levels(foveation: Foveation, x: Tensor) -> Levels:
    """Eq. 1-2, which need every token. The patches stay apart from the class token, which spares three copies."""
    small, large = foveation.depthwise
    pointwise, _ = foveation.pointwise
    _, tokens, dim = x.shape
    first = foveation.linear(x.flatten(0, 1))
    cls, patches = first.view(-1, tokens, dim).split_with_sizes([1, tokens - 1], dim=1)
    # Tokens are a channels-last image already, so these permutations move no data.
    second = pointwise(small(patches.view(-1, *foveation.grid, dim).permute(0, 3, 1, 2)).permute(0, 2, 3, 1))
    third = large(second.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    return Levels(first, pointwise(cls.view(-1, dim)), second.view(-1, dim), third.reshape(-1, dim))


@torch.no_grad()
def _decide(linear: nn.Linear, levels_so_far: Levels, pointwise: Tensor) -> Tensor:
    """Eq. 6 for each of the [B, P] patches.

    The widest level's `pointwise` weight is folded into the gate's own, so skipped tokens never need that step.
    """
    first, cls, second, third = levels_so_far
    share = pointwise.shape[0] // LEVELS  # the channels that each level gives to a query
    weights = torch.sub(*linear.weight.unbind()).to(first.dtype).view(LEVELS, share).unbind()
    own = first.narrow(1, 0, share).mv(weights[0]).view(cls.shape[0], -1)
    wider = third.mv(weights[2] @ pointwise.narrow(0, 0, share))
    wider = wider.addmv_(second.narrow(1, 0, share), weights[1]).view(cls.shape[0], -1)
    fixate_bias, skip_bias = linear.bias.unbind()
    return wider.add_(own.narrow(1, 1, wider.shape[1])) > skip_bias - fixate_bias


def _pack(gates: Tensor) -> Packing:
    """Find the fixated tokens, given the patches' boolean gates [B, P]."""
    fixated = torch.constant_pad_nd(gates, (1, 0), True)
    if fixated.shape[0] == 1:
        rows = fixated.view(-1).nonzero().view(-1)
        return Packing(rows, rows.sub(1).relu_(), rows.narrow(0, 0, 1), [rows.shape[0]])
    counts = fixated.sum(dim=1)
    lengths = counts.tolist()
    rows = fixated.view(-1).nonzero().view(-1)
    return Packing(rows, (rows - rows // fixated.shape[1] - 1).relu_(), counts.cumsum(0) - counts, lengths)
