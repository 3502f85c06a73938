"""Keeping copies of training images out of the validation split."""

import json
import logging
import os
from dataclasses import replace
from pathlib import Path

from robench.core.cache import cached
from robench.core.errors import RobenchError
from robench.core.hashing import digest
from robench.data.imagenet import imagenet_classes
from robench.data.images import FileReader, ImageSet

log = logging.getLogger(__name__)

# Published figures on these include their few known duplicates. By the number of classes and of evaluation images.
STANDARD_SETS = {
    (10, 10_000): "CIFAR-10, MNIST and its kin",
    (100, 10_000): "CIFAR-100",
    (10, 26_032): "SVHN",
    (10, 8_000): "STL-10",
    (43, 12_630): "GTSRB",
    (1000, 50_000): "ImageNet",
    (100, 5_000): "ImageNet-100",
    (200, 10_000): "Tiny ImageNet",
    (10, 3_925): "Imagenette",
    (10, 3_929): "Imagewoof",
    (101, 25_250): "Food-101",
    (200, 5_794): "CUB-200",
    (37, 3_669): "Oxford Pets",
    (102, 6_149): "Oxford Flowers",
    (196, 8_041): "Stanford Cars",
}
MOST_IN_IMAGENET = 0.02
"""The share of duplicates that other parts of ImageNet keep."""
FEWEST_CACHED = 5_000


def is_standard(validation: ImageSet) -> bool:
    return (len(validation.classes), len(validation)) in STANDARD_SETS


def without_training_copies(validation: ImageSet, training: ImageSet, name: str, cache: Path) -> ImageSet:
    """A copy has the same bytes. Comparing a large training split is remembered in `cache`."""
    if len(training) < FEWEST_CACHED:
        copies = _copies(validation, training)
    else:
        path = cache / f"{digest(validation.stamp, training.stamp)}.copies"
        path = cached(path, lambda target: _write(target, _copies(validation, training)))
        copies = json.loads(path.read_bytes())
    is_of_imagenet = set(validation.classes) <= set(imagenet_classes())
    if not copies or (is_of_imagenet and len(copies) <= MOST_IN_IMAGENET * len(validation)):
        return validation
    if len(copies) == len(validation):
        raise RobenchError(
            f"Every validation image of {name} is a copy of a training image.\n"
            "To score them all the same, point `data=` at that split alone."
        )
    log.warning("Leaving out %d validation images that are copies of training images.", len(copies))
    kept = sorted(set(range(len(validation))) - set(copies))
    return replace(validation.take(kept), training_copies=len(copies))


def _write(path: Path, copies: list[int]) -> None:
    path.write_text(json.dumps(copies))


def _copies(validation: ImageSet, training: ImageSet) -> list[int]:
    suspects = [list(range(len(images))) for images in (validation, training)]
    if isinstance(validation.reader, FileReader) and isinstance(training.reader, FileReader):
        sizes = [list(map(_size, images.sources)) for images in (validation, training)]
        shared = set(sizes[0]) & set(sizes[1]) - {0}
        suspects = [[index for index, size in enumerate(own) if size in shared] for own in sizes]
    known = set(training.take(suspects[1]).checksums())
    return [
        index
        for index, found in zip(suspects[0], validation.take(suspects[0]).checksums(), strict=True)
        if found in known
    ]


def _size(file: str) -> int:
    """0 for one that cannot be read, which reading it will explain."""
    try:
        return os.path.getsize(file)  # noqa: PTH202 - a Path per image is slow at ImageNet's size
    except OSError:
        return 0
