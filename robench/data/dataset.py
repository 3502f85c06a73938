"""A data set: its splits, where it lies, and the checks that its images get."""

import io
import json
import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from robench.core.class_names import imagenet_classes
from robench.core.errors import RobenchError
from robench.core.files import cached
from robench.core.hashing import digest
from robench.data.decoding import has_16_bit_colour, stated_bits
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
FILES_TRIED = 24
"""The number of evenly spaced files that are looked at."""
MIN_PEAK_OF_16_BITS = 2**14
"""A set that uses all 16 bits has a value above this in some file."""


@dataclass(frozen=True)
class Location:
    """A data set's path, with the options that `robench data add` was given."""

    name: str
    path: Path
    cache: Path
    """The folder for files that a layout unpacks."""
    selection: Sequence[str] | None = None
    """The classes to use, or None for all."""
    label_file: Path | None = None
    first_label: int | None = None
    bits: int | None = None


class DataSet(ABC):
    """A data set with one or more splits. A layout subclasses it, and defines `splits` and `_open`."""

    name: str
    """The name under which its runs and results are stored."""
    argument: str | None = None
    """The `--data` argument that opens it again. None for data that was passed as a Python object."""
    tinted: bool = False
    """Whether the training images are tinted already."""
    attack_limit: int | None = None
    """The default number of images to attack, if it is not all of them."""
    cache: Path | None = None
    """The workspace's cache folder. It is set only for data that is read from files."""
    is_standard: bool = False
    """Whether it is a published set as its authors released it. Such a set keeps its duplicate images."""

    @property
    @abstractmethod
    def splits(self) -> Sequence[str]:
        """The names of the splits that exist, usually "train" and "val"."""

    @abstractmethod
    def _open(self, split: str) -> ImageSet:
        """List the images of one split."""

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names, in the order of the labels."""
        return self.split(self.splits[0]).classes

    @property
    def allows_workers(self) -> bool:
        """Whether robench may read it in processes of its own. A user's Dataset need not be prepared for that."""
        return True

    def default_recipe(self) -> str | None:
        """The training recipe that suits this data, or None to use the model's default."""
        return None

    def paths(self, split: str) -> Sequence[Path]:
        """The files and folders that hold the split's images and labels."""
        return []

    def split(self, split: str) -> ImageSet:
        """The images of a split. Copies of training images are left out of "val"."""
        if split not in self.splits:
            raise RobenchError(f"{self.name} has no {split} split. Lay it out as train/CLASS/... and val/CLASS/...")
        if split not in self._opened:
            images = self.as_listed(split)
            is_standard = self.is_standard or (len(images.classes), len(images)) in STANDARD_SETS
            if split == "val" and self.cache and "train" in self.splits and not is_standard:
                images = _without_training_copies(images, self.split("train"), self.name, self.cache)
            self._opened[split] = images
        return self._opened[split]

    def as_listed(self, split: str) -> ImageSet:
        """All images of a split, including any that are copies of training images."""
        if split not in self._listed:
            self._listed[split] = self._open(split)
            _check_bit_depth(self._listed[split], self.name)
        return self._listed[split]

    @cached_property
    def _listed(self) -> dict[str, ImageSet]:
        return {}

    @cached_property
    def _opened(self) -> dict[str, ImageSet]:
        return {}


class CorruptedSet(DataSet):
    """A data set of images that are corrupted already, with one split for each `corruption/severity`."""

    flavor: str

    def split(self, split: str) -> ImageSet:
        if split not in self.splits:
            raise RobenchError(
                f"This folder holds corrupted images only, and no '{split}'. It suits `robench corrupt`."
            )
        return self._open(split)

    def as_listed(self, split: str) -> ImageSet:
        return self.split(split)


def _without_training_copies(validation: ImageSet, training: ImageSet, name: str, cache: Path) -> ImageSet:
    """Leave out the validation images that have the same bytes as a training image."""
    if len(training) < MIN_IMAGES_TO_CACHE:
        copies = _copies(validation, training)
    else:

        def write(target: Path) -> None:
            target.write_text(json.dumps(_copies(validation, training)))

        copies = json.loads(cached(cache / f"{digest(validation.stamp, training.stamp)}.copies", write).read_bytes())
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


def _check_bit_depth(images: ImageSet, name: str) -> None:
    """Ask the user for the bit depth, by raising an error, if the images are 16-bit files with only small values."""
    if getattr(images.reader, "bits", 16) is not None:  # it holds arrays, or the user has said
        return
    found = [each for index in images.spread(FILES_TRIED) if (each := _brightest(images, index))]
    if found and 0 < (brightest := max(value for value, _ in found)) < MIN_PEAK_OF_16_BITS:
        bits = max(8, brightest.bit_length() + brightest.bit_length() % 2)
        fix = f"Say how many they use: register them by `robench data add` with `bits={bits}`, or 16 if they are dark."
        if any(in_colour for _, in_colour in found):
            fix = (
                "Scale them to the whole range, or register them by `robench data add` with `bits=16` if they are dark."
            )
        raise RobenchError(f"The 16-bit images of {name} reach only {brightest}, as if they had {bits} bits.\n{fix}")


def _brightest(images: ImageSet, index: int) -> tuple[int, bool] | None:
    """A 16-bit image's largest value and whether it has colour. None for any other image."""
    # Reading it for the model will say what is wrong with it.
    with suppress(Exception), Image.open(io.BytesIO(images.reader.content(images.sources[index]))) as image:
        if image.mode.startswith("I"):
            return (int(np.asarray(image).max()), False) if stated_bits(image) == 16 else None
        if has_16_bit_colour(image):  # Pillow keeps the upper 8 bits
            return int(np.asarray(image.convert("RGB")).max()) * 256 + 255, True
    return None
