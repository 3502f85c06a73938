from functools import partial

import timm
import torch

from benchmarks.photos import crops
from benchmarks.timing import Bench, require
from robench.models import FDT
from robench.runtime.devices import autocast, true_float32

FIXATION = 0.56


def pair(bench: Bench) -> tuple[FDT, torch.nn.Module]:
    torch.manual_seed(0)
    fdt, deit = (timm.create_model(f"{name}_small_patch16_224", num_classes=100) for name in ("fdt", "deit"))
    return fdt.to(bench.device), deit.to(bench.device)


def calibrate(fdt: FDT, images: torch.Tensor) -> None:
    """Shift each gate until it fixates the paper's share of these images' patches. Counts still vary by image."""
    x = fdt.embed(images)
    for block in fdt.foveated_blocks:
        block.fixation.linear.bias[0] -= block.fixation(block.foveation(block.norm1(x))[0]).quantile(1 - FIXATION)
        x = block(x)


def inference(bench: Bench) -> None:
    """FDT-S at fixation 0.56 against timm's DeiT-S. In the second line both update every token of the last block."""
    fdt, deit = (network.eval() for network in pair(bench))
    cases = [(256, "fp32"), (256, "bf16")] * bench.gpu_sized + [(16, "fp32"), (1, "fp32")]
    for batch, precision in cases:
        images = (crops(batch).to(bench.device) / 255 - 0.45) / 0.225
        with torch.inference_mode(), true_float32():
            calibrate(fdt, images)
            (packed, gates), dense = fdt.gated_forward(images, "hard"), fdt.gated_forward(images, "straight_through")[0]
            require(abs(gates.mean() - FIXATION) < 0.005, "the fixation ratio")
            require((packed - dense).abs().amax(dim=1).median() < 1e-3, "packed and dense logits")
            name = f"FDT-S inference, batch {batch}, {precision}"
            ours = {name: partial(fdt, images), f"{name}, all features": partial(_through_features, fdt, images)}
            with autocast(bench.device, precision):
                bench.race(ours, partial(deit, images), 31 if batch > 1 else 151, warm_up=True)


def _through_features(fdt: FDT, images: torch.Tensor) -> torch.Tensor:
    return fdt.forward_head(fdt.forward_features(images))
