"""The Foveated Dynamic Transformer. Equation numbers are the paper's; docs/model.md has the open choices.

Shapes: B images, N = 1 + P tokens (the class token, then P patches), C channels.
"""

from collections import OrderedDict
from functools import partial
from typing import Any, NamedTuple, cast, get_args

import torch
import torch.nn.functional as F
from timm.layers import DropPath, to_2tuple
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from robench.models.attention import attend, attend_packed
from robench.models.gating import GateGradient, GateMode
from robench.models.key_gradient import WithKeyGradient
from robench.models.packing import pack

KERNEL_SIZES = (3, 5)
LEVELS = 1 + len(KERNEL_SIZES)


class Started(NamedTuple):
    """The three levels, before the widest one's pointwise step."""

    first: Tensor  # [B * N, C]
    wider_cls: Tensor  # [B, C], the same in both wider levels, since it has no neighbours
    second_patches: Tensor  # [B * P, C]
    third_patches: Tensor  # [B * P, C]


class Foveation(nn.Module):
    """Eq. 1-4: queries, keys and values that each take a third of three ever wider views."""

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

    def forward(self, x: Tensor) -> list[Tensor]:
        """[B, N, C] to one [B, N, 3, C/3] per level, where the 3 are the level's share of q, k and v."""
        first, cls, *wider = self.start(x)
        second, third = (torch.cat([cls.unsqueeze(1), level.view(len(x), -1, x.shape[2])], 1) for level in wider)
        return self.finish(first.view_as(x), second, third)

    def start(self, x: Tensor) -> Started:
        """The part that needs every token. The patches stay apart from the class token, which spares three copies."""
        (small, large), (pointwise, _) = self.depthwise, self.pointwise
        first, (_, tokens, dim) = self.linear(x.flatten(0, 1)), x.shape
        cls, patches = first.view(-1, tokens, dim).split_with_sizes([1, tokens - 1], dim=1)  # Eq. 1
        # Tokens are a channels-last image already, so these permutations move no data.
        second = pointwise(small(patches.view(-1, *self.grid, dim).permute(0, 3, 1, 2)).permute(0, 2, 3, 1))  # Eq. 2
        third = large(second.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return Started(first, pointwise(cls.view(-1, dim)), second.view(-1, dim), third.reshape(-1, dim))

    def finish(self, first: Tensor, second: Tensor, third: Tensor) -> list[Tensor]:
        """The rest, for any tokens [..., C] of the started levels: one [..., 3, C/3] per level."""
        (_, pointwise), shape = self.pointwise, (*first.shape[:-1], 3, -1)
        return [first.view(shape), second.view(shape), pointwise(third).view(shape)]  # Eq. 3

    @property
    def widest_pointwise(self) -> Tensor:
        _, pointwise = self.pointwise
        return cast(nn.Linear, pointwise).weight


class Fixation(nn.Module):
    """Eq. 5: two logits on each patch's query."""

    def __init__(self, dim: int, gain: float) -> None:
        super().__init__()
        self.gain = gain  # changes no decision, only how fast training makes the gates decisive
        self.linear = nn.Linear(dim, 2)

    def forward(self, levels: list[Tensor]) -> Tensor:
        """The log-odds [B, P] of fixating each patch."""
        weight, bias = self.linear.weight, self.linear.bias
        odds = bias[0] - bias[1]
        # Level by level, so that the queries of skipped tokens are never assembled.
        for level, share in zip(levels, (weight[0] - weight[1]).chunk(LEVELS), strict=True):
            odds = odds + level.flatten(0, 1)[:, 0] @ share
        return self.gain * odds.view(levels[0].shape[:2])[:, 1:].to(weight.dtype)

    @torch.no_grad()
    def decide(self, started: Started, pointwise: Tensor) -> Tensor:
        """Eq. 6 for each of the [B, P] patches, from levels that are only started.

        The widest level's `pointwise` weight is folded into the gate's own, so skipped tokens never need that step.
        """
        (first, cls, second, third), linear, share = started, self.linear, pointwise.shape[0] // LEVELS
        weights = torch.sub(*linear.weight.unbind()).to(first.dtype).view(LEVELS, share).unbind()
        own = first.narrow(1, 0, share).mv(weights[0]).view(cls.shape[0], -1)
        wider = third.mv(weights[2] @ pointwise.narrow(0, 0, share))
        wider = wider.addmv_(second.narrow(1, 0, share), weights[1]).view(cls.shape[0], -1)
        yes, no = linear.bias.unbind()
        return wider.add_(own.narrow(1, 1, wider.shape[1])) > no - yes


class FoveatedBlock(nn.Module):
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
        """The new tokens [B, N, C] and the patches' gates [B, P]. With `class_only`, it may leave the patches out."""
        if mode == "hard" and not self.training:
            return self.packed(x, class_only)
        levels = self.foveation(self.norm1(x))  # Eq. 7
        odds = self.fixation(levels)
        if self.training:
            # Two-way Gumbel-softmax is a sigmoid of the log-odds plus logistic noise.
            odds = (odds + (logistic_noise(odds.shape, odds.device) if noise is None else noise)) / temperature
        gates = torch.ones_like(odds) if mode == "open" else (odds > 0).to(odds.dtype)  # Eq. 6
        if mode != "open":
            soft = odds.sigmoid()
            gates = gates + (soft - soft.detach())
        return self.dense(x, levels, gates), gates

    def dense(self, x: Tensor, levels: list[Tensor], gates: Tensor) -> Tensor:
        """Eq. 11-12: compute every token and mask."""
        gates, qkv = F.pad(gates, (1, 0), value=1.0), self.merge(levels)
        attended = attend(qkv, gates.detach() > 0.5)
        if self.gate_gradient == "bounded" and gates.requires_grad:
            attended = WithKeyGradient.apply(attended, qkv, gates)
        y = x + self.drop_path(self.proj(attended))
        y = y + self.drop_path(self.mlp(self.norm2(y)))
        return torch.lerp(x, y, gates.unsqueeze(-1).to(x.dtype))  # Eq. 10

    def packed(self, x: Tensor, class_only: bool) -> tuple[Tensor, Tensor]:
        """Eq. 7-10: compute the T fixated tokens of the whole batch, and no others.

        On one image the number of operations costs as much as their size, so this path keeps them few.
        """
        foveation, flat = self.foveation, x.flatten(0, 1)
        started = foveation.start(self.norm1(x))
        gates = self.fixation.decide(started, foveation.widest_pointwise)
        (rows, patch_rows, firsts, lengths), (first, cls, *wider) = pack(gates), started
        second, third = (level.index_select(0, patch_rows).index_copy_(0, firsts, cls) for level in wider)
        qkv = self.merge(foveation.finish(first.index_select(0, rows), second, third))
        attended = attend_packed(qkv, firsts, lengths)
        if class_only:
            attended, rows = attended.index_select(0, firsts), rows.index_select(0, firsts)
        y = flat.index_select(0, rows).add_(self.proj(attended))
        y = y + self.mlp(self.norm2(y))
        return y.unsqueeze(1) if class_only else flat.index_copy(0, rows, y).view_as(x), gates

    def merge(self, levels: list[Tensor]) -> Tensor:
        """Eq. 4: q, k and v of each token, as [..., 3, heads, C/heads]."""
        return torch.cat(levels, dim=-1).unflatten(-1, (self.num_heads, -1))


class FDT(VisionTransformer):
    """DeiT's embedding and head around foveated blocks."""

    def __init__(
        self,
        img_size: int | tuple[int, int] = 224,
        patch_size: int = 16,
        embed_dim: int = 384,
        gate_temperature: float = 1.0,
        gate_gain: float = 1.0,
        gate_gradient: GateGradient = "blend",
        **options: Any,
    ) -> None:
        if embed_dim % 3:
            raise ValueError(f"FDT splits its channels in three, which embed_dim={embed_dim} does not allow.")
        if gate_gradient not in get_args(GateGradient):
            raise ValueError(f"gate_gradient is one of {get_args(GateGradient)}, and not {gate_gradient!r}.")
        grid = tuple(side // patch_size for side in to_2tuple(img_size))
        block: Any = partial(FoveatedBlock, grid=grid, gate_gain=gate_gain, gate_gradient=gate_gradient)
        super().__init__(img_size=img_size, patch_size=patch_size, embed_dim=embed_dim, block_fn=block, **options)
        self.gate_temperature = gate_temperature

    def embed(self, images: Tensor) -> Tensor:
        return self.norm_pre(self._pos_embed(self.patch_embed(images)))

    def forward(self, x: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False) -> Tensor:
        _refuse_masks(attn_mask, is_causal)
        return self.gated_forward(x, "hard")[0]

    def forward_features(self, x: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False) -> Tensor:
        _refuse_masks(attn_mask, is_causal)
        return self.gated_features(x, "hard")[0]

    def gated_features(
        self, images: Tensor, mode: GateMode, noise: Tensor | None = None, *, class_only: bool = False
    ) -> tuple[Tensor, Tensor]:
        """With `class_only`, the last block need not update the patches, and may return the class token alone."""
        x, blocks, gates = self.embed(images), self.foveated_blocks, []
        for depth, block in enumerate(blocks):
            own_noise = None if noise is None else noise[:, depth]
            x, gate = block.gated(x, mode, own_noise, self.gate_temperature, class_only and block is blocks[-1])
            gates.append(gate)
        return self.norm(x), torch.stack(gates, dim=1).to(self.patch_embed.proj.weight.dtype)

    def gated_forward(self, images: Tensor, mode: GateMode, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Logits, and gates [B, blocks, P]. In training, `noise` of the gates' shape replaces their own draws."""
        features, gates = self.gated_features(images, mode, noise, class_only=self.global_pool == "token")
        return self.forward_head(features), gates

    @property
    def foveated_blocks(self) -> list[FoveatedBlock]:
        return [block for block in self.blocks if isinstance(block, FoveatedBlock)]

    def gated_macs(self, gates: Tensor) -> Tensor:
        """Each image's multiply-accumulates, with LayerNorm at two per element."""
        c, patches = self.embed_dim, gates.shape[-1]
        hidden = self.foveated_blocks[0].hidden_dim
        n = 1 + gates.round().long().sum(dim=-1)  # [B, blocks]
        every_token = (1 + patches) * (LEVELS * c * c + 2 * c) + patches * c * (sum(k * k for k in KERNEL_SIZES) + 2)
        fixated = n * (c * c + 2 * c * hidden + 2 * c) + 2 * n * n * c
        ends = patches * self.patch_embed.proj.weight.numel() + 2 * (1 + patches) * c + c * self.num_classes
        return (every_token + fixated).sum(dim=1) + ends


def _refuse_masks(attn_mask: Tensor | None, is_causal: bool) -> None:
    if attn_mask is not None or is_causal:
        raise ValueError("FDT makes its own attention masks.")


def logistic_noise(shape: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.rand(shape, device=device).logit(eps=1e-7)
