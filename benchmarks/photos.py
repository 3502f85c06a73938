"""Inputs that need no download: crops of the photo that scikit-image ships."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from skimage import data

DISTINCT_FILES = 512


def crops(count: int) -> torch.Tensor:
    photo = torch.from_numpy(data.astronaut()).permute(2, 0, 1)
    corners = np.random.default_rng(0).integers(0, 512 - 224, (count, 2))
    return torch.stack([photo[:, top : top + 224, left : left + 224] for top, left in corners])


def write_folder(folder: Path, count: int, classes: tuple[str, ...]) -> Path:
    """JPEG files of ImageNet's usual size. Most of a large folder is hard links, which are quick to make."""
    photo = Image.fromarray(data.astronaut())
    paths = [folder / classes[index % len(classes)] / f"{index}.jpg" for index in range(count)]
    for name in classes:
        (folder / name).mkdir(parents=True)
    for index, path in enumerate(paths):
        if index < DISTINCT_FILES:
            photo.crop((index % 12, index % 137, 500 + index % 12, 375 + index % 137)).save(path, quality=90)
        else:
            path.hardlink_to(paths[index % DISTINCT_FILES])
    return folder
