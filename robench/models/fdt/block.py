"""The reference block, to be read beside the paper. It computes every token and masks, and is used in training.

A token is "fixated" in a block if its gate is open. Only fixated tokens take part in attention and the MLP.

Section 2 of the paper leaves these points open:

- Foveation's levels are a linear layer on LN(x), then a depthwise 3x3 and a pointwise step, then a depthwise 5x5 and a
  pointwise step, with no activation and no bias after the first. A block skips attention, its output projection and the
  MLP. This reading gives the paper's GMACs.
- The class token skips the depthwise step, shares the pointwise weights, and is always fixated (Eq. 2; the head needs
  it).
- Attention is scaled by the head dimension. Eq. 9's "number of heads" reads as a slip.
- The Gumbel temperature and the weight of the budget loss are not given. Both are 1, and are keys of the recipe.
- Depthwise weights start near the identity and pointwise ones orthogonal, since chained small weights would start the
  widest level near zero.
- The mask has no gradient, or a bounded one. Eq. 12 taken literally gives one as large as its "large constant".

With `gate_gradient = "blend"`, a gate learns through Eq. 10 alone whether updating its own token helps. Nothing reads
the last block's patches, so its gates learn only the budget. With `"bounded"`, it also learns what its token is worth
to the others as a key. An open gate then has DynamicViT's gradient. For a closed one that gradient has no bound, so it
gets the exact change that opening it would make to the attention's output. The backward pass recomputes the attention
matrix.

`gate_gain` multiplies the fixation logits. That changes no decision, but in a short run the gates would otherwise still
be near chance, and the model would lose accuracy once the Gumbel noise is gone. The recipe `paper` keeps `blend` and a
gain of 1, the plainest reading. Neither alternative has been tried at that scale.
"""

from collections import OrderedDict
from typing import Any, Literal

import torch
import torch.nn.functional as F
from timm.layers import DropPath
from torch import Tensor, nn

from robench.runtime.classifier import GateMode

GateGradient = Literal["blend", "bounded"]

KERNEL_SIZES = (3, 5)
LEVELS = 1 + len(KERNEL_SIZES)
SMALLEST_EXPONENT = -30  # far below it come denormal numbers, which a CPU is slow on


class Foveation(nn.Module):
    """Eq. 1-4: computes queries, keys and values from three levels of the tokens, with growing receptive fields."""

    def __init__(self, dim: int, grid: tuple[int, int]) -> None:
        super().__init__()
        self.grid = grid
        self.linear = nn.Linear(dim, dim)
        self.depthwise = nn.ModuleList(
            nn.Conv2d(dim, dim, size, padding=size // 2, groups=dim, bias=False) for size in KERNEL_SIZES
        )
        self.pointwise = nn.ModuleList(nn.Linear(dim, dim, bias=False) for _ in KERNEL_SIZES)

    def init_weights(self) -> None:
        # The levels are chained, so each starts as a rotation of the last, or the widest view would start near zero.
        with torch.no_grad():
            for weight in self.depthwise.parameters():
                nn.init.dirac_(weight, groups=len(weight)).add_(torch.randn_like(weight), alpha=0.02)
        for weight in self.pointwise.parameters():
            nn.init.orthogonal_(weight)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """[B, N, C] to q, k and v of that shape."""
        levels = [self.linear(tokens)]
        auxiliary, patches = levels[0].split([1, tokens.shape[1] - 1], dim=1)  # Eq. 1
        patches = patches.unflatten(1, self.grid)
        for depthwise, pointwise in zip(self.depthwise, self.pointwise, strict=True):  # Eq. 2
            patches = pointwise(depthwise(patches.permute(0, 3, 1, 2)).permute(0, 2, 3, 1))
            auxiliary = pointwise(auxiliary)
            levels.append(torch.cat([auxiliary, patches.flatten(1, 2)], dim=1))
        thirds = [level.chunk(3, dim=-1) for level in levels]  # Eq. 3
        q, k, v = (torch.cat(parts, dim=-1) for parts in zip(*thirds, strict=True))  # Eq. 4
        return q, k, v


class Fixation(nn.Module):
    """Eq. 5: the gate, a linear layer that gives each patch's query two logits, to fixate and to skip."""

    def __init__(self, dim: int, gain: float) -> None:
        super().__init__()
        self.gain = gain  # changes no decision, only how fast training makes the gates decisive
        self.linear = nn.Linear(dim, 2)

    def forward(self, q: Tensor) -> Tensor:
        """Return the log-odds of fixating each patch, [B, P]."""
        fixate, skip = self.linear(q)[:, 1:].to(self.linear.weight.dtype).unbind(-1)
        return self.gain * (fixate - skip)


class FoveatedBlock(nn.Module):
    """A transformer block that updates only the tokens that it fixates."""

    def __init__(
        self,
        dim: int,
        num_heads: int,
        grid: tuple[int, int],
        gate_gain: float,
        gate_gradient: GateGradient,
        mlp_ratio: float,
        drop_path: float,
        norm_layer: type[nn.Module],
        **_unused_vit_options: Any,
    ) -> None:
        super().__init__()
        self.num_heads, self.hidden_dim = num_heads, int(dim * mlp_ratio)
        self.gate_gradient = gate_gradient
        self.norm1 = norm_layer(dim)
        self.foveation = Foveation(dim, grid)
        self.fixation = Fixation(dim, gate_gain)
        self.proj = nn.Linear(dim, dim)
        self.norm2 = norm_layer(dim)
        self.mlp = nn.Sequential(
            OrderedDict(fc1=nn.Linear(dim, self.hidden_dim), act=nn.GELU(), fc2=nn.Linear(self.hidden_dim, dim))
        )
        self.drop_path = DropPath(drop_path)

    def forward(self, x: Tensor) -> Tensor:
        return self.gated(x, "hard")[0]

    def gated(
        self, x: Tensor, mode: GateMode, noise: Tensor | None = None, temperature: float = 1.0, class_only: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Return the new tokens [B, N, C] and the patches' gates [B, P]. `class_only` keeps the class token alone."""
        q, k, v = self.foveation(self.norm1(x))  # Eq. 7
        patch_gates = self._gates(self.fixation(q), mode, noise, temperature)
        g = F.pad(patch_gates, (1, 0), value=1.0)  # the class token is always fixated
        if class_only:
            x, q = x[:, :1], q[:, :1]

        q, k, v = (part.unflatten(-1, (self.num_heads, -1)).transpose(1, 2) for part in (q, k, v))
        attended = masked_attention(q, k, v, g > 0.5)
        if self.gate_gradient == "bounded" and g.requires_grad:
            attended = WithKeyGradient.apply(attended, q, k, v, g)
        y = x + self.drop_path(self.proj(attended.transpose(1, 2).flatten(2)))  # Eq. 11
        y = y + self.drop_path(self.mlp(self.norm2(y)))
        return torch.lerp(x, y, g[:, : x.shape[1], None].to(x.dtype)), patch_gates  # Eq. 10

    def _gates(self, odds: Tensor, mode: GateMode, noise: Tensor | None, temperature: float) -> Tensor:
        """Return gates of 0 or 1, with a straight-through gradient in training or if `mode` asks for one."""
        if mode == "open":
            return torch.ones_like(odds)
        if self.training:
            # Two-way Gumbel-softmax is a sigmoid of the log-odds plus logistic noise.
            odds = (odds + (logistic_noise(odds.shape, odds.device) if noise is None else noise)) / temperature
        hard = (odds > 0).to(odds.dtype)  # Eq. 6
        if mode == "hard" and not self.training:
            return hard
        soft = odds.sigmoid()
        return hard + (soft - soft.detach())


def masked_attention(q: Tensor, k: Tensor, v: Tensor, fixated: Tensor) -> Tensor:
    """Eq. 12, on [B, heads, N, C/heads]. Only keys are masked, since Eq. 10 discards the rows of the other queries."""
    return F.scaled_dot_product_attention(q, k, v, attn_mask=fixated[:, None, None, :])


def logistic_noise(shape: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.rand(shape, device=device).logit(eps=1e-7)


class WithKeyGradient(torch.autograd.Function):
    """A bounded gradient from attention to the gates, so that a gate learns what its token is worth to the others.

    If a gate multiplies exp(score), as in DynamicViT, its gradient has the factor exp(score) / Z, which nothing bounds
    for a closed gate. Here that factor is the share of attention that the key would get if it were open, so a closed
    gate's gradient is the exact change that opening it makes to the attention's output.

    It returns `attended` as it is. Like q, k and v that is [B, heads, N, C/heads], and `gates` [B, N] is its key mask.
    """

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
