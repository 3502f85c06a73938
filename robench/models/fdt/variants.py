"""FDT's sizes, and the nano pair that trains on a CPU, as timm models."""

from typing import Any

from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.models import build_model_with_cfg, generate_default_cfgs, register_model
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from robench.models.fdt.network import FDT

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
