"""Data sets that keep all their images in a few files, such as .npz. Images are read one by one, to save memory.

An `.npz` file has `images` and `labels`, or `train_images` and `train_labels` for training and `test_images` and
`test_labels` for scoring. The names of Keras and MedMNIST work too. So does `X.npy` beside `y.npy`, or their folder,
with names such as `X_train.npy` and `X_test.npy`.

Arrays have the shape `[N, H, W]`, `[N, C, H, W]` or `[N, H, W, C]` with 1 or 3 channels, and hold bytes or floats in
[0, 1]. Their labels are numbers, names or one-hot rows. They are taken as the model's finished input, and are never
cropped. Compressed files are unpacked once into `datasets/cache/`.
"""

import errno
import logging
import math
import shutil
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from robench.core.class_names import as_wordnet_ids, refuse_lookalike_names
from robench.core.errors import RobenchError, first_line, some
from robench.core.files import cached, stamp_of
from robench.core.hashing import digest
from robench.core.keywords import LARGEST_SIDE
from robench.core.labels import is_split_header, one_hot_indices, rows_by_split
from robench.data.dataset import DataSet, Location
from robench.data.decoding import checked_pixels
from robench.data.images import ImageSet, Reader
from robench.data.layouts.folders import images_under

log = logging.getLogger(__name__)


UNSPLIT_NAMES = (("images", "labels"), ("x", "y"), ("data", "labels"), ("data", "targets"))
"""The names of an array of images and of its labels. Keras and MedMNIST add the split to them."""
NAMES = {
    split: tuple(
        (form.format(word, images), form.format(word, labels))
        for word in words
        for images, labels in UNSPLIT_NAMES
        for form in ("{0}_{1}", "{1}_{0}")
    )
    for split, words in {"train": ("train",), "val": ("test", "val", "valid", "validation")}.items()
}
"""The names of each split's image and label arrays, the likeliest first."""
MAX_SMALL_SIDE = 64
"""Arrays up to this size are trained with a recipe for small images."""


@dataclass(frozen=True)
class ArrayReader(Reader):
    """Reads images by their number from an uncompressed array in C order, which starts at `offset` in a file."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    origin: Path
    """The user's file, which errors name. `path` may be an unpacked copy of it in the cache."""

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
        if self.path.stat().st_size < self.offset + self.shape[0] * self._bytes_per_image:
            raise RobenchError(f"{self.origin} is cut short: it should hold {self.shape[0]} images. Get it again.")

    @property
    def _bytes_per_image(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def content(self, source: int) -> bytes:
        with self.path.open("rb", buffering=0) as file:
            file.seek(self.offset + source * self._bytes_per_image)
            return file.read(self._bytes_per_image)

    def read(self, source: int) -> Tensor:
        pixels = np.frombuffer(self.content(source), self.dtype).reshape(self.shape[1:])
        if pixels.ndim == 2:
            pixels = pixels[None]
        elif pixels.shape[0] not in (1, 3):
            pixels = pixels.transpose(2, 0, 1)
        is_bytes = self.dtype.kind != "f" and 0 <= pixels.min() <= pixels.max() <= 255
        try:
            return checked_pixels(torch.from_numpy(pixels.astype(np.uint8 if is_bytes else np.float32, order="C")))
        except RobenchError as error:
            raise RobenchError(f"{self.origin}, image {source}: {error}") from error


@dataclass(frozen=True)
class StoredSplit:
    """One split's images and labels as a layout finds them, before they are checked."""

    reader: Reader
    labels: np.ndarray
    count: int
    """The number of images."""
    names: Sequence[str] = ()
    """The class name of each label, if the files have them."""
    rows: np.ndarray | None = None
    """The images that belong to this split, if the files hold other splits too."""


def npy_reader(path: Path, origin: Path) -> ArrayReader:
    """A reader of the images in an .npy file, which is the user's `origin` or was unpacked from it."""
    with reading(origin), path.open("rb") as file:
        if np.lib.format.read_magic(file) == (1, 0):
            shape, fortran, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, fortran, dtype = np.lib.format.read_array_header_2_0(file)
        if fortran:
            raise RobenchError(f"{origin} is stored in Fortran order. Save numpy.ascontiguousarray(images) instead.")
        return ArrayReader(path, file.tell(), shape, dtype, origin)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn any error of a decoder in the block into a RobenchError that names `path`."""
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
    """A data set of arrays. `files` lists the files of each split, and `read` opens a split when it is first needed."""

    def __init__(
        self,
        location: Location,
        files: Mapping[str, Sequence[Path]],
        read: Callable[[str], StoredSplit],
        *,
        is_standard: bool = False,
    ) -> None:
        if location.label_file:
            raise RobenchError(f"{location.path} has its labels inside, so `labels=` cannot apply.")
        self.name = location.name
        self._location = location
        self._files = files
        self._read = read
        self.is_standard = is_standard

    @property
    def splits(self) -> list[str]:
        return list(self._files)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.as_listed("val" if "val" in self.splits else self.splits[0]).classes

    def default_recipe(self) -> str | None:
        if "train" not in self.splits:
            return None
        images = self.split("train")
        if not (size := images.common_size) or max(size) > MAX_SMALL_SIDE:
            return None
        first = images.read(0)
        if isinstance(first, Tensor) and len(first) == 1:
            return "mnist"
        return "cifar" if size == (32, 32) else "small"

    def paths(self, split: str) -> Sequence[Path]:
        return self._files[split]

    def _open(self, split: str) -> ImageSet:
        return labelled_images(self._read(split), self._location, self._files[split][-1])


def labelled_images(stored: StoredSplit, location: Location, origin: Path) -> ImageSet:
    """Build the ImageSet of a split, with the classes that the user selected. `origin` is the file that errors name."""
    labels, names = _integer_labels(stored, location, origin)
    all_classes = bool(names)
    indexed = not names or list(names) == _numbers(len(names))
    if not names:
        present, labels = np.unique(labels, return_inverse=True)
        names = list(map(str, present))
    names = as_wordnet_ids(names)
    if len(set(names)) < len(names):  # names that repeat cannot identify a class
        names = _numbers(len(names))
        indexed = True
    images = ImageSet(
        ids=_numbers(stored.count),
        labels=labels,
        classes=tuple(names),
        sources=range(stored.count),
        reader=stored.reader,
        indexed=indexed,
        all_classes=all_classes,
    )
    if stored.rows is not None:
        images = images.take(stored.rows.tolist())
    return images if location.selection is None else _selected(images, location.selection, origin)


def _numbers(count: int) -> list[str]:
    return [str(number) for number in range(count)]


def _integer_labels(stored: StoredSplit, location: Location, origin: Path) -> tuple[np.ndarray, Sequence[str]]:
    """Check the labels, and return them as integers from 0, with the class names if any are known."""
    labels = stored.labels
    names = stored.names
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if (indices := one_hot_indices(labels)) is not None:
        labels = indices + (location.first_label or 0)
    if labels.shape != (stored.count,):
        raise RobenchError(
            f"{origin} has labels of shape {list(labels.shape)} for {stored.count} images. "
            "Each needs one class, as a number, a name or a one-hot row."
        )
    if labels.dtype.kind in "US":
        found, labels = np.unique(labels.astype(str), return_inverse=True)
        names = found.tolist()
        refuse_lookalike_names(names, origin)
    elif labels.dtype.kind in "uifb" and (labels == np.floor(labels)).all() and np.abs(labels).max() < 2**31:
        labels = labels.astype(np.int64) - (location.first_label or 0)
    else:
        raise RobenchError(f"The labels in {origin} are neither whole numbers nor names.")
    if labels.min() < 0 or (names and labels.max() >= len(names)):
        problem = "Some images have no label." if labels.min() < 0 else f"It names {len(names)} classes."
        raise RobenchError(f"The labels in {origin} run from {labels.min()} to {labels.max()}. {problem}")
    return labels, names


def _selected(images: ImageSet, selection: Sequence[str], origin: Path) -> ImageSet:
    """Keep only the images of the classes in `selection`."""
    if absent := [name for name in selection if name not in images.classes]:
        raise RobenchError(f"{origin} lacks {len(absent)} of the listed classes: {some(absent)}.")
    kept = [index for index, name in enumerate(images.classes) if name in selection]
    images = images.take(np.flatnonzero(np.isin(images.labels, kept)).tolist())
    classes = tuple(images.classes[index] for index in kept)
    return replace(images, labels=np.searchsorted(kept, images.labels), classes=classes, all_classes=not images.indexed)


def _pairs(path: Path, members: Collection[str], suffix: str = "") -> dict[str, tuple[str, str]]:
    """The names of the image and label arrays of each split. Arrays named after no split are "val", or else "train"."""

    def first(names: Sequence[tuple[str, str]]) -> tuple[str, str] | None:
        return next((pair for pair in names if set(pair) <= set(members)), None)

    pairs = {split: pair for split, names in NAMES.items() if (pair := first(names))}
    if unsplit := first(UNSPLIT_NAMES):
        if len(pairs) == 2:
            raise RobenchError(f"{path} has both {unsplit[0]} and {pairs['val'][0]} to evaluate on. Keep one.")
        pairs["train" if "val" in pairs else "val"] = unsplit
    if not pairs:
        found = some([name + suffix for name in members], 6) or "none"
        raise RobenchError(f"{path} needs arrays called images{suffix} and labels{suffix}, and has {found}.")
    return dict(sorted(pairs.items()))


def open_npz(location: Location) -> DataSet | None:
    path = location.path
    if path.suffix.lower() != ".npz" or not path.is_file():
        return None
    with reading(path), zipfile.ZipFile(path) as archive:
        members = {name.lower().removesuffix(".npy"): name for name in archive.namelist()}
    pairs = _pairs(path, members)
    rows = None
    if len(pairs) == 1 and (column := next(filter(is_split_header, members), None)):
        with reading(path), np.load(path) as arrays:
            values = arrays[members[column]].astype(str).ravel()
        if rows := rows_by_split(column, list(values), path):
            pairs = dict.fromkeys(rows, *pairs.values())

    def read(split: str) -> StoredSplit:
        images, labels = (members[name] for name in pairs[split])
        if images != "images.npy":
            log.info("The %s split of %s is its %s.", split, path.name, images.removesuffix(".npy"))

        def unpack(target: Path) -> None:  # which also checks the archive's own checksum
            with (
                reading(path),
                zipfile.ZipFile(path) as archive,
                archive.open(images) as member,
                target.open("wb") as file,
            ):
                shutil.copyfileobj(member, file)

        raw = cached(location.cache / f"{digest(stamp_of(path), images)}.npy", unpack)
        reader = npy_reader(raw, path)
        with reading(path), np.load(path) as arrays:
            return StoredSplit(reader, arrays[labels], reader.shape[0], rows=rows[split] if rows else None)

    return ArraySet(location, dict.fromkeys(pairs, (path,)), read)


def open_npy(location: Location) -> DataSet | None:
    """A folder of .npy files that are named as the arrays of an .npz file are, or one such file beside its labels."""
    path = location.path
    is_one = path.suffix.lower() == ".npy" and path.is_file()
    folder = path.parent if is_one else path
    members = {file.stem.lower(): file for file in sorted(folder.glob("[!.]*.npy"))}
    if not members or (not is_one and any(images_under(folder))):  # beside image files, they were made from those
        return None
    if is_one:
        named = (pair for pair in (*UNSPLIT_NAMES, *NAMES["train"], *NAMES["val"]) if set(pair) <= set(members))
        if (own := next((pair for pair in named if members[pair[0]] == path), None)) is None:
            raise RobenchError(f"{path} has no labels beside it. Name the two files as X.npy and y.npy are.")
        pairs = {"val": own}
    else:
        pairs = _pairs(folder, members, ".npy")
    files = {split: [members[name] for name in pair] for split, pair in pairs.items()}

    def read(split: str) -> StoredSplit:
        images, labels = files[split]
        log.info("The %s split of %s is its %s.", split, location.name, images.name)
        reader = npy_reader(images, images)
        with reading(labels):
            return StoredSplit(reader, np.load(labels), reader.shape[0])

    return ArraySet(location, files, read)
