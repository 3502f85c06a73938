"""The small standard sets in the files that their authors released: CIFAR, CIFAR-C, MNIST and its kin, and SVHN.

CIFAR's batches may be the Python or the binary release, and only arrays and plain values are unpickled. The four extra
corruptions of CIFAR-10-C and CIFAR-100-C can be named, and are in no mean. The idx files of MNIST, Fashion-MNIST and
KMNIST may have gzip or not. SVHN is `test_32x32.mat` or its folder, and its label 10 is the digit 0.
"""

import gzip
import math
import pickle
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from robench.core.condition import CORRUPTION_SUITE, EXTRA_CORRUPTIONS, SEVERITIES
from robench.core.data_names import source_of_corrupted
from robench.core.errors import RobenchError, some
from robench.core.files import cached, stamp_of
from robench.core.labels import read_class_list
from robench.data.dataset import CorruptedSet, DataSet, Location
from robench.data.images import ImageSet
from robench.data.layouts.arrays import ArrayReader, ArraySet, StoredSplit, labelled_images, npy_reader, reading

CIFAR_INNER = ("cifar-10-batches-py", "cifar-100-python", "cifar-10-batches-bin", "cifar-100-binary")
CIFAR_SHAPE = (3, 32, 32)
CIFAR_PIXELS = math.prod(CIFAR_SHAPE)


@dataclass(frozen=True)
class Release:
    """The file names of one release of CIFAR."""

    train: Sequence[str]
    val: str
    names: str
    label_bytes: int = 0
    """How many bytes precede each image in a binary release. The last of them is the class."""


CIFAR_RELEASES = (
    Release([f"data_batch_{number}" for number in range(1, 6)], "test_batch", "batches.meta"),
    Release(["train"], "test", "meta"),
    Release([f"data_batch_{number}.bin" for number in range(1, 6)], "test_batch.bin", "batches.meta.txt", 1),
    Release(["train.bin"], "test.bin", "fine_label_names.txt", 2),
)


class _ArraysOnly(pickle.Unpickler):
    """An unpickler that builds only NumPy arrays and plain values, so that a file cannot run code."""

    ALLOWED = ("_reconstruct", "_frombuffer", "scalar", "ndarray", "dtype")

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):  # how protocol 2 writes bytes
            return lambda text, _: text.encode("latin1")
        if re.fullmatch(r"numpy(\._?core\.(multiarray|numeric))?", module) and name in self.ALLOWED:
            return super().find_class(module.replace(".core", "._core"), name)
        raise pickle.UnpicklingError(f"it holds a {module}.{name}, which robench does not unpickle")


def _unpickled(path: Path) -> dict[str, Any]:
    with reading(path), path.open("rb") as file:
        return {_text(key): value for key, value in _ArraysOnly(file, encoding="latin1").load().items()}


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _cifar_batch(path: Path, release: Release) -> tuple[np.ndarray, np.ndarray]:
    """The pixels [N, 3072] and the labels of one batch file."""
    with reading(path):
        if release.label_bytes:
            rows = np.fromfile(path, np.uint8).reshape(-1, release.label_bytes + CIFAR_PIXELS)
            return rows[:, release.label_bytes :], rows[:, release.label_bytes - 1]
        batch = _unpickled(path)
        pixels, labels = batch["data"], np.asarray(batch["fine_labels" if "fine_labels" in batch else "labels"])
        if pixels.dtype != np.uint8 or pixels.shape != (len(labels), CIFAR_PIXELS):
            raise ValueError(f"it has {pixels.dtype} of shape {list(pixels.shape)} for {len(labels)} labels")
        return pixels, labels


def _cifar_names(path: Path, release: Release) -> list[str]:
    """The class names in the meta file, or none if it is missing."""
    if not path.is_file():
        return []
    if release.label_bytes:
        return list(read_class_list(str(path)))
    with reading(path):
        meta = _unpickled(path)
        return list(map(_text, meta.get("fine_label_names") or meta["label_names"]))


def open_cifar(location: Location) -> DataSet | None:
    """CIFAR-10 and CIFAR-100 in their batches, for Python or binary."""
    for folder, release in product((location.path, *(location.path / inner for inner in CIFAR_INNER)), CIFAR_RELEASES):
        files = {"train": [folder / name for name in release.train], "val": [folder / release.val]}
        if files := {split: paths for split, paths in files.items() if any(map(Path.is_file, paths))}:
            return ArraySet(location, files, partial(_read_cifar, files, release, location.cache), is_standard=True)
    return None


def _read_cifar(files: Mapping[str, Sequence[Path]], release: Release, cache: Path, split: str) -> StoredSplit:
    paths = files[split]
    if absent := [path for path in paths if not path.is_file()]:
        raise RobenchError(f"{some(absent)} is missing from the {split} batches.")

    def unpack(target: Path) -> None:
        with target.open("wb") as file:
            for path in paths:
                file.write(_cifar_batch(path, release)[0].tobytes())

    labels = np.concatenate([_cifar_batch(path, release)[1].copy() for path in paths])
    raw = cached(cache / f"{stamp_of(*paths)}.raw", unpack)
    reader = ArrayReader(raw, 0, (len(labels), *CIFAR_SHAPE), np.dtype(np.uint8), paths[0])
    return StoredSplit(reader, labels, len(labels), _cifar_names(paths[0].with_name(release.names), release))


class CifarC(CorruptedSet):
    """A folder with labels.npy, and an .npy file for each of the corruptions `names`."""

    flavor = "cifar-10-c"

    def __init__(self, location: Location, folder: Path, names: Sequence[str]) -> None:
        self.name = source_of_corrupted(location.name)
        self._location = location
        self._folder = folder
        self._names = names

    @property
    def splits(self) -> list[str]:
        return [f"{name}/{level}" for name in self._names for level in SEVERITIES]

    def paths(self, split: str) -> list[Path]:
        return [self._folder / f"{split.partition('/')[0]}.npy", self._folder / "labels.npy"]

    def _open(self, split: str) -> ImageSet:
        name, level = split.split("/")
        path = self._folder / f"{name}.npy"
        label_file = self._folder / "labels.npy"
        if not label_file.is_file():
            raise RobenchError(f"{self._folder} lacks labels.npy.")
        with reading(label_file):
            labels = np.atleast_1d(np.load(label_file))
        whole = npy_reader(path, path)
        shape, dtype = whole.shape, whole.dtype
        count, rest = divmod(shape[0], len(SEVERITIES))
        if rest or len(labels) not in (count, shape[0]):
            raise RobenchError(
                f"{path} has {shape[0]} images for {len(labels)} labels, which is not five severities of each."
            )
        blocks = labels.reshape(-1, count, *labels.shape[1:])
        if (blocks != blocks[0]).any():
            raise RobenchError(
                f"{label_file} does not repeat for each severity, so {path} is not laid out as released."
            )
        start = whole.offset + (int(level) - 1) * count * math.prod(shape[1:]) * dtype.itemsize
        reader = replace(whole, offset=start, shape=(count, *shape[1:]))
        return labelled_images(StoredSplit(reader, blocks[0], count), self._location, label_file)


def open_cifar_c(location: Location) -> DataSet | None:
    """CIFAR-10-C and CIFAR-100-C: one .npy file for each corruption, with its five severities in turn."""
    for folder in (location.path, location.path / "CIFAR-10-C", location.path / "CIFAR-100-C"):
        if names := [name for name in (*CORRUPTION_SUITE, *EXTRA_CORRUPTIONS) if (folder / f"{name}.npy").is_file()]:
            return CifarC(location, folder, names)
    return None


IDX_INNER = ("raw", "MNIST/raw", "FashionMNIST/raw", "KMNIST/raw")  # where torchvision puts them
IDX_PREFIXES = {"train": "train", "val": "t10k"}
UNSIGNED_BYTES = b"\0\0\x08"


def open_idx(location: Location) -> DataSet | None:
    """The idx files of MNIST, Fashion-MNIST and KMNIST, with or without gzip."""
    folders = (location.path, *(location.path / inner for inner in IDX_INNER))
    if (folder := next((each for each in folders if any(each.glob("*idx[13]-ubyte*"))), None)) is None:
        return None
    files = {}
    for split, prefix in IDX_PREFIXES.items():
        pair = [
            min(filter(Path.is_file, folder.glob(f"{prefix}-{part}[-.]idx?-ubyte*")), default=None)
            for part in ("images", "labels")
        ]
        if any(pair) and not all(pair):
            raise RobenchError(f"{folder} has only one of {prefix}-images-idx3-ubyte and {prefix}-labels-idx1-ubyte.")
        if any(pair):
            files[split] = list(filter(None, pair))
    if not files:
        raise RobenchError(f"The idx files in {folder} need MNIST's names, such as t10k-images-idx3-ubyte.")

    def read(split: str) -> StoredSplit:
        image_file, label_file = files[split]
        images, start, shape = _unpacked_idx(image_file, location.cache)
        labels, first, label_shape = _unpacked_idx(label_file, location.cache)
        reader = ArrayReader(images, start, shape, np.dtype(np.uint8), origin=image_file)
        values = np.fromfile(labels, np.uint8, offset=first)
        if values.shape != label_shape:
            raise RobenchError(f"{label_file} should hold labels of shape {list(label_shape)}, and has {len(values)}.")
        return StoredSplit(reader, values, shape[0])

    return ArraySet(location, files, read, is_standard=True)


def _unpacked_idx(path: Path, cache: Path) -> tuple[Path, int, tuple[int, ...]]:
    """Unzip an idx file if needed. Returns the plain file's path, the offset of its values, and their shape."""

    def unpack(target: Path) -> None:
        with reading(path), gzip.open(path) as packed, target.open("wb") as file:
            shutil.copyfileobj(packed, file)

    plain = cached(cache / f"{stamp_of(path)}.idx", unpack) if path.suffix == ".gz" else path
    with reading(path), plain.open("rb") as file:
        if file.read(3) != UNSIGNED_BYTES:
            raise ValueError("it does not begin like an idx file of bytes")
        shape = tuple(int.from_bytes(file.read(4)) for _ in range(file.read(1)[0]))
        return plain, file.tell(), shape


SVHN_FILES = {"train": "train_32x32.mat", "val": "test_32x32.mat"}
SVHN_SHAPE = (32, 32, 3)
LABEL_OF_ZERO = 10
"""SVHN labels the digit 0 as 10."""


def open_svhn(location: Location) -> DataSet | None:
    """SVHN's cropped digits: test_32x32.mat and train_32x32.mat, or a folder with them."""
    path = location.path
    if path.suffix.lower() == ".mat" and path.is_file():
        files = {"val": [path]}
    else:
        files = {split: [path / name] for split, name in SVHN_FILES.items() if (path / name).is_file()}
    if not files:
        return None
    return ArraySet(location, files, lambda split: _read_svhn(files[split][0], location.cache), is_standard=True)


def _read_svhn(path: Path, cache: Path) -> StoredSplit:
    from scipy.io import loadmat, whosmat  # slow to import

    with reading(path):
        arrays = {name: (shape, kind) for name, shape, kind in whosmat(path)}
    shape, kind = arrays.get("X", ((), ""))
    if "y" not in arrays or kind != "uint8" or shape[:3] != SVHN_SHAPE:
        raise RobenchError(
            f"{path} is not laid out as SVHN is, with X of [32, 32, 3, images] bytes and y. Save it as .npz."
        )

    def unpack(target: Path) -> None:
        with reading(path):
            np.moveaxis(loadmat(path, variable_names=["X"])["X"].reshape(*SVHN_SHAPE, -1), 3, 0).copy().tofile(target)

    with reading(path):
        labels = loadmat(path, variable_names=["y"])["y"].ravel()
    if labels.max() > LABEL_OF_ZERO or {0, LABEL_OF_ZERO} <= set(labels):
        raise RobenchError(f"The labels in {path} are not SVHN's digits, where 10 stands for 0. Save it as .npz.")
    count = shape[3] if len(shape) > 3 else 1
    reader = ArrayReader(
        cached(cache / f"{stamp_of(path)}.raw", unpack), 0, (count, *SVHN_SHAPE), np.dtype(np.uint8), path
    )
    return StoredSplit(reader, labels % LABEL_OF_ZERO, count)
