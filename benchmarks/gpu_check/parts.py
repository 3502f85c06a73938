"""The parts, the most valuable first, and the targets that their figures are held against."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Part:
    name: str
    about: str
    arguments: tuple[str, ...]
    """Of `python -m`. The module also takes --figures, --shared and --small."""
    targets: Mapping[str, float] = field(default_factory=dict)
    """The least ratio to the peer, by a regular expression for the figure's name."""
    needs: str = ""
    """A folder within `shared`, without which the part is skipped."""


def _benchmark(name: str, *options: str) -> tuple[str, ...]:
    return "benchmarks", "--device", "cuda", name, *options


PARTS = (
    Part("correctness", "The GPU tests, with the checks of `robench doctor`", ("benchmarks.gpu_check.correctness",)),
    Part(
        "commands",
        "`train`, `attack`, `corrupt` and `report` on FDT-S at 224 px, and the CPU's scores on the same weights",
        ("benchmarks.gpu_check.commands",),
    ),
    Part(
        "inference",
        "FDT-S against DeiT-S, at batch 256",
        _benchmark("inference"),
        {r"FDT-S inference, batch 256, \w+": 1.25},
    ),
    Part(
        "corruptions",
        "The 75 cells against one CPU thread of imagecorruptions",
        _benchmark("corruptions"),
        {"75 corruption cells": 50},
    ),
    Part("training", "A step of FDT-S against one of DeiT-S", _benchmark("training")),
    Part(
        "feeding",
        "Training from JPEG files against ready tensors",
        _benchmark("feeding", "--rounds", "1"),
        {".* from files, .*": 0.8},
    ),
    Part("attacks", "The 13 attacks against plain torchattacks", _benchmark("attacks-defended"), needs="yardsticks"),
    Part("audit", "The default audit against AutoAttack", _benchmark("audit"), {"Default audit .*": 1}),
    Part("fast-audit", "`audit --fast` against AutoAttack", _benchmark("audit-defended"), needs="yardsticks"),
    Part(
        "real-size",
        "The same on the pretrained resnet18, which is downloaded",
        _benchmark("audit-resnet"),
        needs="data/photos500",
    ),
    Part("compile", "`--compile`, fp32 and plain AdamW against the default step", _benchmark("training-options")),
)
