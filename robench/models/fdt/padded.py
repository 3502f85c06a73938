"""Inference on a GPU: the values of `packed`, in few kernel launches, one sync a block and few attention shapes.

`packed` avoids copies with many small operations on indices, which cost a GPU more than the copies do. So here each
image's fixated tokens move to the front of a row of L tokens for attention, and are packed only after it.
"""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robench.models.fdt.block import LEVELS, FoveatedBlock, Foveation

LENGTH_STEP = 32
"""L is a multiple of this, or else N, because cuDNN's attention makes a plan for each shape that it meets."""


def run_padded(block: FoveatedBlock, x: Tensor, class_only: bool = False) -> tuple[Tensor, Tensor]:
    """Eq. 7-10: return the new tokens and the patches' gates. `class_only` keeps the class token alone."""
    widest_pointwise = cast(nn.Linear, block.foveation.pointwise[-1])
    levels = _levels(block.foveation, block.norm1(x))
    fixated = _decide(block.fixation.linear, levels, widest_pointwise.weight)

    lengths = fixated.sum(dim=1).tolist()  # the one sync
    length = min(-(-max(lengths) // LENGTH_STEP) * LENGTH_STEP, x.shape[1])
    # The padding is each image's own skipped tokens, so that no NaN of a batch mate can reach it.
    in_order = fixated.view(torch.uint8).sort(dim=1, descending=True, stable=True)
    is_fixated, places = in_order.values[:, :length], in_order.indices[:, :length, None].expand(-1, -1, x.shape[2])
    first, second, third = (level.gather(1, places) for level in levels)  # Eq. 8
    attended = _attend((first, second, widest_pointwise(third)), is_fixated, block.num_heads)

    if class_only:
        return _update(block, x[:, :1], attended[:, :1]), fixated[:, 1:]
    rows, padded_rows = (mask.flatten().nonzero_static(size=sum(lengths))[:, 0] for mask in (fixated, is_fixated))
    flat = x.flatten(0, 1)
    updated = _update(block, flat.index_select(0, rows), attended.flatten(0, 1).index_select(0, padded_rows))
    return flat.index_copy(0, rows, updated).view_as(x), fixated[:, 1:]


def _levels(foveation: Foveation, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Eq. 1-2: the three levels [B, N, C], of which the widest still lacks its pointwise step."""

    def widened(tokens: Tensor, depthwise: nn.Module) -> Tensor:
        grid = tokens[:, 1:].unflatten(1, foveation.grid).permute(0, 3, 1, 2)
        return torch.cat([tokens[:, :1], depthwise(grid).permute(0, 2, 3, 1).flatten(1, 2)], dim=1)

    (small, large), (pointwise, _) = foveation.depthwise, foveation.pointwise
    first = foveation.linear(x)
    second = pointwise(widened(first, small))
    return first, second, widened(second, large)


@torch.no_grad()
def _decide(linear: nn.Linear, levels: tuple[Tensor, Tensor, Tensor], pointwise: Tensor) -> Tensor:
    """Eq. 5-6: which of the [B, N] tokens are fixated. The widest level's `pointwise` is folded into the gate."""
    first, second, third = (level.flatten(0, 1) for level in levels)
    share = len(pointwise) // LEVELS
    weights = linear.weight.T.split(share)
    logits = torch.addmm(linear.bias, first[:, :share], weights[0])
    logits = torch.addmm(logits, second[:, :share], weights[1])
    logits = torch.addmm(logits, third, pointwise[:share].T @ weights[2])
    fixated = (logits[:, 0] > logits[:, 1]).view(levels[0].shape[:2])
    fixated[:, 0].fill_(True)  # the class token
    return fixated


def _attend(levels: tuple[Tensor, Tensor, Tensor], is_key: Tensor, heads: int) -> Tensor:
    """Eq. 3-4 and 9: from the levels [B, L, C] to [B, L, C], over the keys [B, L] that are marked with 1."""
    qkv = torch.cat([level.unflatten(-1, (3, -1)) for level in levels], dim=-1)
    q, k, v = qkv.unflatten(-1, (heads, -1)).permute(2, 0, 3, 1, 4)
    mask = is_key.log().to(q.dtype)[:, None, None, :]  # 0 and -inf, in one launch
    return F.scaled_dot_product_attention(q, k, v, attn_mask=mask).transpose(1, 2).flatten(2)


def _update(block: FoveatedBlock, tokens: Tensor, attended: Tensor) -> Tensor:
    """Eq. 11."""
    tokens = tokens + block.proj(attended)
    return tokens + block.mlp(block.norm2(tokens))
