"""Attention (Eq. 9) among the fixated tokens of each image."""

import torch
import torch.nn.functional as F
from torch import Tensor

# On a CPU, padding costs more than one call per image does, unless the images have very few values.
MIN_VALUES_FOR_OWN_CALL = 30_000


def _attend(qkv: Tensor, keys: Tensor | None = None) -> Tensor:
    """[B, N, 3, heads, C/heads] to [B, N, C], over the `keys` [B, N] that are marked."""
    q, k, v = (part.transpose(1, 2) for part in qkv.unbind(2))
    mask = None if keys is None else keys[:, None, None, :]
    return F.scaled_dot_product_attention(q, k, v, attn_mask=mask).transpose(1, 2).flatten(2)


def attend_packed(qkv: Tensor, starts: Tensor, lengths: list[int]) -> Tensor:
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
