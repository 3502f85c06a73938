"""Keeping copies of training images out of the validation split."""

import json
import logging
import os
from dataclasses import replace
from pathlib import Path

from robench.core.errors import RobenchError
from robench.core.files import cached
from robench.core.hashing import digest
from robench.data.imagenet import imagenet_classes
from robench.data.images import FileReader, ImageSet

log = logging.getLogger(__name__)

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
"""Sets that keep their few known duplicates, as published figures do.

The key is the number of classes and of evaluation images.
"""
MAX_SHARE_IN_IMAGENET = 0.02
"""Other subsets of ImageNet keep their duplicates too, up to this share of the validation split."""
MIN_IMAGES_TO_CACHE = 5_000
"""With this many training images, the comparison is slow enough to be cached."""


def is_standard(validation: ImageSet) -> bool:
    """Whether a validation split has the size of a standard benchmark."""
    return (len(validation.classes), len(validation)) in STANDARD_SETS


def without_training_copies(validation: ImageSet, training: ImageSet, name: str, cache: Path) -> ImageSet:
    """Leave out the validation images that have the same bytes as a training image."""
    if len(training) < MIN_IMAGES_TO_CACHE:
        copies = _copies(validation, training)
    else:
        path = cache / f"{digest(validation.stamp, training.stamp)}.copies"
        path = cached(path, lambda target: _write(target, _copies(validation, training)))
        copies = json.loads(path.read_bytes())
    is_of_imagenet = set(validation.classes) <= set(imagenet_classes())
    if not copies or (is_of_imagenet and len(copies) <= MAX_SHARE_IN_IMAGENET * len(validation)):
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
    """The indices of the validation images that are copies of training images."""
    in_validation = list(range(len(validation)))
    in_training = list(range(len(training)))
    if isinstance(validation.reader, FileReader) and isinstance(training.reader, FileReader):
        # Only files of equal size can be equal, so the others need not be read.
        validation_sizes = [_size(file) for file in validation.sources]
        training_sizes = [_size(file) for file in training.sources]
        shared = set(validation_sizes) & set(training_sizes) - {0}
        in_validation = [index for index in in_validation if validation_sizes[index] in shared]
        in_training = [index for index in in_training if training_sizes[index] in shared]
    training_checksums = set(training.take(in_training).checksums())
    checksums = validation.take(in_validation).checksums()
    return [index for index, checksum in zip(in_validation, checksums, strict=True) if checksum in training_checksums]


def _size(file: str) -> int:
    """A file's size, or 0 if it cannot be read. The error is reported when the image is loaded."""
    try:
        return os.path.getsize(file)  # noqa: PTH202 - a Path per image is slow at ImageNet's size
    except OSError:
        return 0
