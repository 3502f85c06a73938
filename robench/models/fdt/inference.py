"""Inference: the reference block's values, computed only for the T fixated tokens of a batch.

Each gate is the argmax of its logits. `run_packed` is for a CPU, and runs attention image by image. It avoids copies,
and uses few operations, whose overhead matters on a single image.

`run_padded` is for a GPU, where small operations on indices cost more than copies do. Each image's fixated tokens move
to the front of a row of L tokens for attention, and are packed only after it. That takes few kernel launches, one sync
a block and few shapes of attention.

L is the longest image's count, rounded up to 32 tokens, which makes seven lengths at 224 px. Given the same gates, all
paths agree in logits and input gradients, and an image's logits do not depend on its batch mates.

Reported GMACs are the paper's count. Inference gives the same logits with less, in two ways that each save about 5% at
fixation 0.56. The gate reads only one number of the widest level, so that level's pointwise step is folded into the
gate's weights and run on fixated tokens alone: `(197 - n)*C²` less a block. And the head reads only the class token, so
the last block spares its patches the projection and the MLP: `9*(n - 1)*C²` less. A hook on the final norm then sees
one token, while `forward_features` updates and returns them all. A test confirms the remainder with torch's
`FlopCounterMode`, within 1%.
"""

from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robench.models.fdt.block import LEVELS, FoveatedBlock, Foveation

MIN_VALUES_FOR_OWN_CALL = 30_000
"""On a CPU, padding costs more than one call of attention per image does, unless the images have fewer values."""
LENGTH_STEP = 32
"""L is a multiple of this, or else N, because cuDNN's attention makes a plan for each shape that it meets."""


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
    attended = _attend_packed(qkv, starts, lengths)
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


def _attend(qkv: Tensor, keys: Tensor | None = None) -> Tensor:
    """[B, N, 3, heads, C/heads] to [B, N, C], over the `keys` [B, N] that are marked."""
    q, k, v = (part.transpose(1, 2) for part in qkv.unbind(2))
    mask = None if keys is None else keys[:, None, None, :]
    return F.scaled_dot_product_attention(q, k, v, attn_mask=mask).transpose(1, 2).flatten(2)


def _attend_packed(qkv: Tensor, starts: Tensor, lengths: list[int]) -> Tensor:
    """[T, 3, heads, C/heads] to [T, C], for images that begin at `starts` and have `lengths`."""
    batch, longest = len(lengths), max(lengths)
    if qkv.device.type == "cpu" and qkv.numel() >= MIN_VALUES_FOR_OWN_CALL * batch:
        return _attend_one_by_one(qkv, lengths)
    if qkv.shape[0] == batch * longest:
        return _attend(qkv.unflatten(0, (batch, longest))).flatten(0, 1)
    position = torch.arange(longest, device=qkv.device)
    real = position < F.pad(starts, (0, 1), value=len(qkv)).diff()[:, None]
    sources = (starts[:, None] + position * real).flatten()
    attended = _attend(qkv.index_select(0, sources).unflatten(0, (batch, longest)), real).flatten(0, 1)
    return attended.index_select(0, real.flatten().argsort(descending=True, stable=True)[: len(qkv)])


def _attend_one_by_one(qkv: Tensor, lengths: list[int]) -> Tensor:
    """Plain products, which on a hundred or so tokens are faster than the CPU's fused attention."""
    (queries, keys, values), unused = qkv.permute(1, 2, 0, 3).unbind(), qkv.new_empty(())
    images = (
        queries.split_with_sizes(lengths, 1),
        keys.mT.split_with_sizes(lengths, 2),
        values.split_with_sizes(lengths, 1),
    )
    attended = [
        unused.baddbmm(q, k, beta=0, alpha=qkv.shape[-1] ** -0.5).softmax(-1).bmm(v).transpose(0, 1)
        for q, k, v in zip(*images, strict=True)
    ]
    return torch.cat(attended).flatten(1)


def run_padded(block: FoveatedBlock, x: Tensor, class_only: bool = False) -> tuple[Tensor, Tensor]:
    """Eq. 7-10: return the new tokens and the patches' gates. `class_only` keeps the class token alone."""
    widest_pointwise = cast(nn.Linear, block.foveation.pointwise[-1])
    levels = _levels_padded(block.foveation, block.norm1(x))
    fixated = _decide_padded(block.fixation.linear, levels, widest_pointwise.weight)

    lengths = fixated.sum(dim=1).tolist()  # the one sync
    length = min(-(-max(lengths) // LENGTH_STEP) * LENGTH_STEP, x.shape[1])
    # The padding is each image's own skipped tokens, so that no NaN of a batch mate can reach it.
    in_order = fixated.view(torch.uint8).sort(dim=1, descending=True, stable=True)
    is_fixated, places = in_order.values[:, :length], in_order.indices[:, :length, None].expand(-1, -1, x.shape[2])
    first, second, third = (level.gather(1, places) for level in levels)  # Eq. 8
    attended = _attend_padded((first, second, widest_pointwise(third)), is_fixated, block.num_heads)

    if class_only:
        return _update(block, x[:, :1], attended[:, :1]), fixated[:, 1:]
    rows, padded_rows = (mask.flatten().nonzero_static(size=sum(lengths))[:, 0] for mask in (fixated, is_fixated))
    flat = x.flatten(0, 1)
    updated = _update(block, flat.index_select(0, rows), attended.flatten(0, 1).index_select(0, padded_rows))
    return flat.index_copy(0, rows, updated).view_as(x), fixated[:, 1:]


def _levels_padded(foveation: Foveation, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Eq. 1-2: the three levels [B, N, C], of which the widest still lacks its pointwise step."""

    def widened(tokens: Tensor, depthwise: nn.Module) -> Tensor:
        grid = tokens[:, 1:].unflatten(1, foveation.grid).permute(0, 3, 1, 2)
        return torch.cat([tokens[:, :1], depthwise(grid).permute(0, 2, 3, 1).flatten(1, 2)], dim=1)

    (small, large), (pointwise, _) = foveation.depthwise, foveation.pointwise
    first = foveation.linear(x)
    second = pointwise(widened(first, small))
    return first, second, widened(second, large)


@torch.no_grad()
def _decide_padded(linear: nn.Linear, levels: tuple[Tensor, Tensor, Tensor], pointwise: Tensor) -> Tensor:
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


def _attend_padded(levels: tuple[Tensor, Tensor, Tensor], is_key: Tensor, heads: int) -> Tensor:
    """Eq. 3-4 and 9: from the levels [B, L, C] to [B, L, C], over the keys [B, L] that are marked with 1."""
    qkv = torch.cat([level.unflatten(-1, (3, -1)) for level in levels], dim=-1)
    q, k, v = qkv.unflatten(-1, (heads, -1)).permute(2, 0, 3, 1, 4)
    mask = is_key.log().to(q.dtype)[:, None, None, :]  # 0 and -inf, in one launch
    return F.scaled_dot_product_attention(q, k, v, attn_mask=mask).transpose(1, 2).flatten(2)


def _update(block: FoveatedBlock, tokens: Tensor, attended: Tensor) -> Tensor:
    """Eq. 11."""
    tokens = tokens + block.proj(attended)
    return tokens + block.mlp(block.norm2(tokens))
