"""A bounded gradient from attention to the gates, so that a gate learns what its token is worth to the others.

If a gate multiplies exp(score), as in DynamicViT, its gradient has the factor exp(score) / Z, which nothing bounds
for a closed gate. Here that factor is the share of attention that the key would get if it were open, so a closed
gate's gradient is the exact change that opening it makes to the attention's output.
"""

from typing import Any

import torch
from torch import Tensor

LARGEST_EXPONENT = 30  # past it, the share is 1 in float32


class WithKeyGradient(torch.autograd.Function):
    """Returns `attended` as it is. Like q, k and v it is [B, heads, N, C/heads], and `gates` [B, N] is its key mask."""

    @staticmethod
    def forward(ctx: Any, attended: Tensor, q: Tensor, k: Tensor, v: Tensor, gates: Tensor) -> Tensor:
        ctx.save_for_backward(attended, q, k, v, gates)
        return attended.view_as(attended)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None, Tensor]:
        *saved, gates = ctx.saved_tensors
        upstream, output, q, k, v = (part.to(gates.dtype) for part in (gradient, *saved))
        closed = (gates < 0.5)[:, None, None, :]
        scores = (q * q.shape[-1] ** -0.5) @ k.mT
        log_z = scores.masked_fill(closed, -torch.inf).logsumexp(dim=-1, keepdim=True)
        weights = (scores - log_z).clamp_(-LARGEST_EXPONENT, LARGEST_EXPONENT).exp_()
        shares = weights / (1 + weights * closed)
        pull = upstream @ v.mT - (upstream * output).sum(dim=-1, keepdim=True)
        return gradient, None, None, None, (shares * pull).sum(dim=(1, 2))
