"""The `imagecorruptions` flavor: that package itself, one image at a time on the CPU."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from robench.core.errors import RobenchError, first_line
from robench.runtime.seeds import seeded

TAKE_A_SEED = ("glass_blur", "impulse_noise")
"""The package's corruptions that ignore NumPy's global generator, and need the seed as an argument."""


def corrupt_with_package(images: Tensor, name: str, severity: int, seeds: Sequence[int]) -> Tensor:
    """Corrupt uint8 images [B, 3, H, W] with the imagecorruptions package, each under its own seed."""
    try:
        from imagecorruptions import corrupt
    except ImportError as error:
        raise RobenchError(
            f"The imagecorruptions package does not import ({first_line(error)}).\n"
            "On a headless server, install libgl1 and libglib2.0-0, or replace opencv-python by opencv-python-headless."
        ) from error
    corrupted = []
    for image, seed in zip(images.permute(0, 2, 3, 1).cpu().numpy(), seeds, strict=True):
        with seeded(seed, torch.device("cpu")):
            options = {"seed": seed} if name in TAKE_A_SEED else {}
            corrupted.append(corrupt(np.ascontiguousarray(image), severity, name, **options))
    return torch.from_numpy(np.stack(corrupted)).permute(0, 3, 1, 2).contiguous().to(images.device)
