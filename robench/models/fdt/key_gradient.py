"""A bounded gradient from attention to the gates, so that a gate learns what its token is worth to the others.

If a gate multiplies exp(score), as in DynamicViT, its gradient has the factor exp(score) / Z, which nothing bounds
for a closed gate. Here that factor is the share of attention that the key would get if it were open, so a closed
gate's gradient is the exact change that opening it makes to the attention's output.
"""

from typing import Any

import torch
from torch import Tensor

SMALLEST_EXPONENT = -30  # far below it come denormal numbers, which a CPU is slow on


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
        masked = scores + torch.zeros_like(closed, dtype=scores.dtype).masked_fill_(closed, -torch.inf)
        attention = masked.softmax(dim=-1)
        log_z = masked.amax(dim=-1, keepdim=True) - attention.amax(dim=-1, keepdim=True).log()
        # A closed key would get exp(score) / (Z + exp(score)).
        if_opened = scores.sub_(log_z).clamp_(min=SMALLEST_EXPONENT).sigmoid_()
        shares = attention.addcmul_(if_opened, closed.to(scores.dtype))
        effect = (upstream @ v.mT).sub_((upstream * output).sum(dim=-1, keepdim=True))
        return gradient, None, None, None, effect.mul_(shares).flatten(1, 2).sum(dim=1)
