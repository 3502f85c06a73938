"""Attention (Eq. 9) among the fixated tokens of each image."""

import torch
import torch.nn.functional as F
from torch import Tensor

# On a CPU, padding costs more than one call per image does, unless the images have very few values.
MIN_VALUES_FOR_OWN_CALL = 30_000


def attend(qkv: Tensor, keys: Tensor | None = None) -> Tensor:
    """[B, N, 3, heads, C/heads] to [B, N, C], over the `keys` [B, N] that are marked."""
    q, k, v = (part.transpose(1, 2) for part in qkv.unbind(2))
    mask = None if keys is None else keys[:, None, None, :]
    return F.scaled_dot_product_attention(q, k, v, attn_mask=mask).transpose(1, 2).flatten(2)


def attend_packed(qkv: Tensor, counts: Tensor, lengths: list[int]) -> Tensor:
    """[T, 3, heads, C/heads] to [T, C], for images laid end to end. `lengths` is `counts`, on the host."""
    batch, longest = len(lengths), max(lengths)
    if qkv.shape[0] == batch * longest:
        q, k, v = qkv.view(batch, longest, *qkv.shape[1:]).permute(2, 0, 3, 1, 4).unbind()
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(batch * longest, -1)
    if qkv.device.type == "cpu" and qkv.numel() >= MIN_VALUES_FOR_OWN_CALL * batch:
        images = zip(*(part.split(lengths, dim=2) for part in qkv.permute(1, 2, 0, 3)[:, None]), strict=True)
        return torch.cat([F.scaled_dot_product_attention(*image).transpose(1, 2) for image in images], 1)[0].flatten(1)
    position = torch.arange(longest, device=qkv.device)
    real = position < counts[:, None]
    sources = ((counts.cumsum(0) - counts)[:, None] + position * real).flatten()
    attended = attend(qkv.index_select(0, sources).unflatten(0, (batch, longest)), real).flatten(0, 1)
    return attended.index_select(0, real.flatten().argsort(descending=True, stable=True)[: len(qkv)])
