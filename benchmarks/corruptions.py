import subprocess
import sys
import tempfile
from importlib import import_module
from itertools import count
from pathlib import Path
from types import ModuleType

import numpy as np
import timm
import torch

from benchmarks.photos import crops, write_folder
from benchmarks.timing import Bench, require
from robench.core.class_names import imagenet_classes
from robench.core.condition import CORRUPTION_SUITE, SEVERITIES
from robench.corruptions import apply
from robench.data.preprocessing import resize
from robench.runtime.devices import true_float32

CELLS = [(name, severity) for name in CORRUPTION_SUITE for severity in SEVERITIES]
DETERMINISTIC = ("brightness", "contrast", "defocus_blur", "jpeg_compression", "pixelate", "zoom_blur")
# Other textures, another transform, or a draw that decides the whole image. The tests compare these on the same draws.
NOT_COMPARABLE = ("frost", "elastic_transform", "fog", "motion_blur")


def _peer() -> ModuleType:
    """On one thread. It needs OpenCV, which the other benchmarks must do without."""
    import_module("cv2").setNumThreads(1)
    return import_module("imagecorruptions")


def cells(bench: Bench) -> None:
    """The 75 cells at 224 px, without the final JPEG, against imagecorruptions on one thread."""
    images = crops(2 if bench.small else 256 if bench.on_gpu else 16).to(bench.device)
    arrays = [np.ascontiguousarray(image.permute(1, 2, 0).cpu()) for image in images[:16]]
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    imagecorruptions = _peer()
    for name, severity in CELLS:
        ours = apply(images[:1], name, severity)[0].permute(1, 2, 0).cpu().numpy().astype(float)
        theirs = imagecorruptions.corrupt(arrays[0], severity, name).astype(float)
        if name in DETERMINISTIC:
            require((np.abs(ours - theirs) <= 1).mean() > 0.99, name)
        elif name not in NOT_COMPARABLE:
            require(np.isclose(np.abs(ours - arrays[0]).mean(), np.abs(theirs - arrays[0]).mean(), rtol=0.15), name)
    bench.race(
        {"75 corruption cells": lambda: [apply(images, *cell).shape for cell in CELLS]},
        lambda: [imagecorruptions.corrupt(array, severity, name) for array in arrays for name, severity in CELLS],
        rounds=3,
        peer_scale=len(images) / len(arrays),
    )
    torch.set_num_threads(threads)


def small_cells(bench: Bench) -> None:
    """CIFAR-10-C's 75 cells at 32 px, against imagecorruptions on the same images and one thread.

    The package has ImageNet-C's constants, so the two do the same kind of work but give other images.
    """
    images = resize(crops(128), (32, 32)).to(bench.device)
    arrays = [np.ascontiguousarray(image.permute(1, 2, 0).cpu()) for image in images]
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    imagecorruptions = _peer()
    imagecorruptions.corrupt(arrays[0], 1, "glass_blur")  # it compiles on first use
    bench.race(
        {"75 cells at 32 px": lambda: [apply(images, *cell, flavor="cifar-10-c").shape for cell in CELLS]},
        lambda: [imagecorruptions.corrupt(array, severity, name) for array in arrays for name, severity in CELLS],
        rounds=3,
    )
    torch.set_num_threads(threads)


def command(bench: Bench) -> None:
    """`robench corrupt --all` on resnet18, start-up included, against its forward passes alone."""
    batch, batches = (256, 20) if bench.gpu_sized else (32, 8)
    network = timm.create_model("resnet18").eval()
    with tempfile.TemporaryDirectory() as scratch:
        torch.save(network.state_dict(), weights := Path(scratch, "weights.pt"))
        folder = write_folder(Path(scratch, "photos"), batch * batches, imagenet_classes()[:8])
        arguments = [
            "corrupt",
            "--all",
            "--model",
            f"timm/resnet18@{weights}",
            "--data",
            folder,
            "--device",
            bench.device,
        ]
        layout = torch.contiguous_format if bench.on_gpu else torch.channels_last  # as robench chooses it
        images = (crops(batch).to(bench.device) / 255).contiguous(memory_format=layout)
        network, runs = network.to(bench.device), count()

        def whole_command() -> None:
            line = [sys.executable, "-m", "robench", *arguments, "--root", Path(scratch, str(next(runs)))]
            subprocess.run(list(map(str, line)), check=True, capture_output=True)

        def forward_passes() -> None:
            with torch.no_grad(), true_float32():
                for _ in range(3 * (1 + len(CELLS))):  # long enough to outlast a busy moment
                    network(images)

        name = f"robench corrupt on {batch * batches} images, against forward passes"
        bench.race({name: whole_command}, forward_passes, 3, peer_scale=batches / 3)
