"""Data sets that keep all their images in a few files. They are read image by image, so memory stays flat."""

import errno
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor

from robench.core.errors import RobenchError, first_line, some
from robench.core.keywords import LARGEST_SIDE
from robench.data.dataset import DataSet
from robench.data.imagenet import as_wordnet_ids
from robench.data.images import ImageSet, Reader
from robench.data.layout import Location
from robench.data.memory import checked_pixels
from robench.data.spelling import refuse_twins

SMALL_SIDE = 64


@dataclass(frozen=True)
class RawImages:
    """An array of images in C order, somewhere in a file."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    origin: Path
    """The file that the user knows."""

    def __post_init__(self) -> None:
        if self.dtype.kind not in "uif" or 0 in self.shape or len(self.shape) not in (3, 4):
            raise RobenchError(
                f"{self.origin} holds {self.dtype} of shape {list(self.shape)}, "
                "and no images as [N, H, W], [N, C, H, W] or [N, H, W, C]."
            )
        if len(self.shape) == 4 and (self.shape[1] in (1, 3)) == (self.shape[3] in (1, 3)):
            raise RobenchError(
                f"{self.origin} has images of shape {list(self.shape[1:])}. "
                "Either the first or the last side must be the 1 or 3 channels."
            )
        if max(self.shape[1:]) > LARGEST_SIDE:
            raise RobenchError(
                f"{self.origin} has images of shape {list(self.shape[1:])}, past the limit of {LARGEST_SIDE} px."
            )
        if self.path.stat().st_size < self.offset + self.shape[0] * self._size:
            raise RobenchError(f"{self.origin} is cut short: it should hold {self.shape[0]} images. Get it again.")

    @property
    def _size(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def content(self, source: int) -> bytes:
        with self.path.open("rb", buffering=0) as file:
            file.seek(self.offset + source * self._size)
            return file.read(self._size)

    def read(self, source: int) -> Tensor:
        pixels = np.frombuffer(self.content(source), self.dtype).reshape(self.shape[1:])
        pixels = (
            pixels[None] if pixels.ndim == 2 else pixels if pixels.shape[0] in (1, 3) else pixels.transpose(2, 0, 1)
        )
        is_bytes = self.dtype.kind != "f" and 0 <= pixels.min() <= pixels.max() <= 255
        try:
            return checked_pixels(torch.from_numpy(pixels.astype(np.uint8 if is_bytes else np.float32, order="C")))
        except RobenchError as error:
            raise RobenchError(f"{self.origin}, image {source}: {error}") from error


@dataclass(frozen=True)
class Part:
    """One split, as a layout finds it."""

    reader: Reader
    labels: np.ndarray
    count: int
    """Of the images."""
    names: Sequence[str] = ()
    """Of the classes by label, where the files have them."""
    rows: np.ndarray | None = None
    """Those that belong to the split, where the files hold others too."""


def read_npy_header(file: IO[bytes], origin: Path) -> tuple[tuple[int, ...], np.dtype]:
    with reading(origin):
        first = np.lib.format.read_magic(file) == (1, 0)
        shape, fortran, dtype = (np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0)(
            file
        )
    if fortran:
        raise RobenchError(f"{origin} is stored in Fortran order. Save numpy.ascontiguousarray(images) instead.")
    return shape, dtype


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except RobenchError:
        raise
    except Exception as error:  # every decoder has its own kinds
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):  # from writing what was read
            raise
        raise RobenchError(
            f"{path} is damaged or of another format ({first_line(error)[:120]}). Get it again."
        ) from error


class ArraySet(DataSet):
    """`files` has the files of each split, and `read` opens them when that split is asked for."""

    def __init__(
        self,
        location: Location,
        files: Mapping[str, Sequence[Path]],
        read: Callable[[str], Part],
        *,
        is_standard: bool = False,
    ) -> None:
        if location.label_file:
            raise RobenchError(f"{location.path} has its labels inside, so `labels=` cannot apply.")
        self.name, self._location, self._files, self._read = location.name, location, files, read
        self.is_standard = is_standard

    @property
    def splits(self) -> list[str]:
        return list(self._files)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.as_listed("val" if "val" in self.splits else self.splits[0]).classes

    def default_recipe(self) -> str | None:
        images = self.split("train")
        if not (size := images.common_size) or max(size) > SMALL_SIDE:
            return None
        first = images.read(0)
        return "mnist" if isinstance(first, Tensor) and len(first) == 1 else "cifar" if size == (32, 32) else "small"

    def paths(self, split: str) -> Sequence[Path]:
        return self._files[split]

    def _open(self, split: str) -> ImageSet:
        return labelled_images(self._read(split), self._location, self._files[split][-1])


def labelled_images(part: Part, location: Location, origin: Path) -> ImageSet:
    labels, names = part.labels, part.names
    labels = labels[:, 0] if labels.ndim == 2 and labels.shape[1] == 1 else labels
    if labels.shape != (part.count,):
        raise RobenchError(
            f"{origin} has labels of shape {list(labels.shape)} for {part.count} images. "
            "It needs one class for each, and not one-hot."
        )
    if labels.dtype.kind in "US":
        found, labels = np.unique(labels.astype(str), return_inverse=True)
        refuse_twins(names := found.tolist(), origin)
    elif labels.dtype.kind in "uifb" and (labels == np.floor(labels)).all() and np.abs(labels).max() < 2**31:
        labels = labels.astype(np.int64) - (location.first_label or 0)
    else:
        raise RobenchError(f"The labels in {origin} are neither whole numbers nor names.")
    if labels.min() < 0 or (names and labels.max() >= len(names)):
        problem = "Some images have no label." if labels.min() < 0 else f"It names {len(names)} classes."
        raise RobenchError(f"The labels in {origin} run from {labels.min()} to {labels.max()}. {problem}")
    indexed, all_classes = not names or list(names) == [*map(str, range(len(names)))], bool(names)
    if not names:
        present, labels = np.unique(labels, return_inverse=True)
        names = list(map(str, present))
    if len(set(names := as_wordnet_ids(names))) < len(names):
        names, indexed = [*map(str, range(len(names)))], True
    images = ImageSet(
        [*map(str, range(part.count))],
        labels,
        tuple(names),
        range(part.count),
        part.reader,
        indexed,
        all_classes=all_classes,
    )
    if part.rows is not None:
        images = images.take(part.rows.tolist())
    return images if location.selection is None else _selected(images, location.selection, origin)


def _selected(images: ImageSet, selection: Sequence[str], origin: Path) -> ImageSet:
    if absent := [name for name in selection if name not in images.classes]:
        raise RobenchError(f"{origin} lacks {len(absent)} of the listed classes: {some(absent)}.")
    kept = [index for index, name in enumerate(images.classes) if name in selection]
    images = images.take(np.flatnonzero(np.isin(images.labels, kept)).tolist())
    classes = tuple(images.classes[index] for index in kept)
    return replace(images, labels=np.searchsorted(kept, images.labels), classes=classes, all_classes=not images.indexed)
