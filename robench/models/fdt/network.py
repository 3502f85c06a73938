"""FDT as a timm vision transformer, in the paper's sizes and as the nano pair that trains on a CPU.

T, S and B follow DeiT: widths 192, 384 and 768, with 12 blocks and patches of 16 px. `fdt_nano_patch8_64` and
`deit_nano_patch8_64` are 96 wide with 4 blocks. timm has no pretrained weights for any of them.

With n tokens fixated, a block of width C costs `3*197*C² + 36*196*C + 9*n*C² + 2*n²*C` multiply-accumulates. With the
patch embedding, a head of 100 classes and LayerNorm at two per element, FDT-S has these GMACs. DeiT-T, S and B round to
the published 1.26, 4.60 and 17.57.

| Fixation | .29 | .37 | .45 | .56 | .68 | .81 | .93 | .99 | 1 |
|---|---|---|---|---|---|---|---|---|---|
| Published | 2.09 | 2.36 | 2.63 | 3.01 | 3.47 | 3.93 | 4.36 | 4.59 | 4.63 |
| robench | 2.091 | 2.359 | 2.633 | 3.016 | 3.444 | 3.919 | 4.368 | 4.597 | 4.635 |
"""

from functools import partial
from typing import Any, get_args

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.layers import to_2tuple
from timm.models import build_model_with_cfg, generate_default_cfgs, register_model
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from robench.models.fdt.block import KERNEL_SIZES, LEVELS, FoveatedBlock, GateGradient
from robench.models.fdt.inference import run_packed, run_padded
from robench.runtime.classifier import GateMode


class FDT(VisionTransformer):
    """The Foveated Dynamic Transformer: DeiT's embedding and head around blocks that skip tokens.

    `timm.create_model("fdt_small_patch16_224")` builds one of the paper's sizes.

    Args:
        img_size: The input size, as a side or as height and width.
        patch_size: The side of a patch in pixels.
        embed_dim: The width, a multiple of 3.
        gate_temperature: The temperature of the gates' Gumbel-softmax in training.
        gate_gain: A factor on the gates' logits, which makes them decisive sooner in training.
        gate_gradient: "blend" if a gate learns only from its own token's update, or "bounded" if it also learns what
            the token is worth to the others as a key.
        **options: Those of timm's `VisionTransformer`, such as `depth`, `num_heads` and `num_classes`.

    Example:
        >>> model = FDT(img_size=32, patch_size=8, embed_dim=48, depth=2, num_heads=3, num_classes=10).eval()
        >>> logits, gates = model.gated_forward(torch.rand(5, 3, 32, 32), "hard")
        >>> list(logits.shape), list(gates.shape), list(model.gated_macs(gates).shape)
        ([5, 10], [5, 2, 16], [5])
    """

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
        """Return the tokens [B, N, C] that enter the first block."""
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
        """Return the final tokens and the gates. With `class_only`, the last block updates the class token alone."""
        x, blocks, gates = self.embed(images), self.foveated_blocks, []
        for depth, block in enumerate(blocks):
            only_class_token = class_only and block is blocks[-1]
            if mode == "hard" and not block.training:
                x, gate = (run_padded if x.is_cuda else run_packed)(block, x, only_class_token)
            else:
                x, gate = block.gated(
                    x, mode, None if noise is None else noise[:, depth], self.gate_temperature, only_class_token
                )
            gates.append(gate)
        return self.norm(x), torch.stack(gates, dim=1).to(self.patch_embed.proj.weight.dtype)

    def gated_forward(self, images: Tensor, mode: GateMode, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the logits and the gates [B, blocks, P]. In training, `noise` replaces the gates' Gumbel noise."""
        features, gates = self.gated_features(images, mode, noise, class_only=self.global_pool == "token")
        return self.forward_head(features), gates

    @property
    def foveated_blocks(self) -> list[FoveatedBlock]:
        return [block for block in self.blocks if isinstance(block, FoveatedBlock)]

    def gated_macs(self, gates: Tensor) -> Tensor:
        """Return each image's multiply-accumulates under these gates, with LayerNorm at two per element."""
        c, patches = self.embed_dim, gates.shape[-1]
        hidden = self.foveated_blocks[0].hidden_dim
        n = 1 + gates.round().long().sum(dim=-1)  # [B, blocks]
        every_token = (1 + patches) * (LEVELS * c * c + 2 * c) + patches * c * (sum(k * k for k in KERNEL_SIZES) + 2)
        fixated = n * (c * c + 2 * c * hidden + 2 * c) + 2 * n * n * c
        embedding_and_head = (
            patches * self.patch_embed.proj.weight.numel() + 2 * (1 + patches) * c + c * self.num_classes
        )
        return (every_token + fixated).sum(dim=1) + embedding_and_head


def _refuse_masks(attn_mask: Tensor | None, is_causal: bool) -> None:
    if attn_mask is not None or is_causal:
        raise ValueError("FDT makes its own attention masks.")


NANO = {"img_size": 64, "patch_size": 8, "embed_dim": 96, "depth": 4, "num_heads": 3}


def _config(size: int) -> dict[str, Any]:
    return {
        "num_classes": 1000,
        "input_size": (3, size, size),
        "fixed_input_size": True,
        "crop_pct": 0.875,
        "interpolation": "bicubic",
        "mean": IMAGENET_DEFAULT_MEAN,
        "std": IMAGENET_DEFAULT_STD,
        "first_conv": "patch_embed.proj",
        "classifier": "head",
    }


# timm looks this name up in the module that registers a model.
default_cfgs = generate_default_cfgs(
    {
        "deit_nano_patch8_64.untrained": _config(64),
        "fdt_nano_patch8_64.untrained": _config(64),
        "fdt_tiny_patch16_224.untrained": _config(224),
        "fdt_small_patch16_224.untrained": _config(224),
        "fdt_base_patch16_224.untrained": _config(224),
    }
)


def _build(kind: type[nn.Module], name: str, pretrained: bool, options: dict[str, Any]) -> nn.Module:
    return build_model_with_cfg(kind, name, pretrained, **options)


@register_model
def deit_nano_patch8_64(pretrained: bool = False, **options: Any) -> nn.Module:
    return _build(VisionTransformer, "deit_nano_patch8_64", pretrained, NANO | options)


@register_model
def fdt_nano_patch8_64(pretrained: bool = False, **options: Any) -> nn.Module:
    return _build(FDT, "fdt_nano_patch8_64", pretrained, NANO | options)


@register_model
def fdt_tiny_patch16_224(pretrained: bool = False, **options: Any) -> nn.Module:
    return _build(FDT, "fdt_tiny_patch16_224", pretrained, {"embed_dim": 192, "num_heads": 3} | options)


@register_model
def fdt_small_patch16_224(pretrained: bool = False, **options: Any) -> nn.Module:
    return _build(FDT, "fdt_small_patch16_224", pretrained, {"embed_dim": 384, "num_heads": 6} | options)


@register_model
def fdt_base_patch16_224(pretrained: bool = False, **options: Any) -> nn.Module:
    return _build(FDT, "fdt_base_patch16_224", pretrained, {"embed_dim": 768, "num_heads": 12} | options)
