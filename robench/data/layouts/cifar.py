"""CIFAR-10 and CIFAR-100 in their released batches, for Python or binary."""

import math
import pickle
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from robench.core.errors import RobenchError, some
from robench.core.files import cached, stamp_of
from robench.data.arrays import ArrayReader, ArraySet, StoredSplit, reading
from robench.data.dataset import DataSet
from robench.data.labels import read_class_list
from robench.data.layout import LAYOUTS, Layout, Location

INNER = ("cifar-10-batches-py", "cifar-100-python", "cifar-10-batches-bin", "cifar-100-binary")
SHAPE = (3, 32, 32)
PIXELS = math.prod(SHAPE)


@dataclass(frozen=True)
class Release:
    """The file names of one release of CIFAR."""

    train: Sequence[str]
    val: str
    names: str
    label_bytes: int = 0
    """How many bytes precede each image in a binary release. The last of them is the class."""


RELEASES = (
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


def _batch(path: Path, release: Release) -> tuple[np.ndarray, np.ndarray]:
    """The pixels [N, 3072] and the labels of one batch file."""
    with reading(path):
        if release.label_bytes:
            rows = np.fromfile(path, np.uint8).reshape(-1, release.label_bytes + PIXELS)
            return rows[:, release.label_bytes :], rows[:, release.label_bytes - 1]
        batch = _unpickled(path)
        pixels, labels = batch["data"], np.asarray(batch["fine_labels" if "fine_labels" in batch else "labels"])
        if pixels.dtype != np.uint8 or pixels.shape != (len(labels), PIXELS):
            raise ValueError(f"it has {pixels.dtype} of shape {list(pixels.shape)} for {len(labels)} labels")
        return pixels, labels


def _names(path: Path, release: Release) -> list[str]:
    """The class names in the meta file, or none if it is missing."""
    if not path.is_file():
        return []
    if release.label_bytes:
        return list(read_class_list(str(path)))
    with reading(path):
        meta = _unpickled(path)
        return list(map(_text, meta.get("fine_label_names") or meta["label_names"]))


def _open(location: Location) -> DataSet | None:
    for folder, release in product((location.path, *(location.path / inner for inner in INNER)), RELEASES):
        files = {"train": [folder / name for name in release.train], "val": [folder / release.val]}
        if files := {split: paths for split, paths in files.items() if any(map(Path.is_file, paths))}:
            return ArraySet(location, files, partial(_read, files, release, location.cache), is_standard=True)
    return None


def _read(files: Mapping[str, Sequence[Path]], release: Release, cache: Path, split: str) -> StoredSplit:
    paths = files[split]
    if absent := [path for path in paths if not path.is_file()]:
        raise RobenchError(f"{some(absent)} is missing from the {split} batches.")

    def unpack(target: Path) -> None:
        with target.open("wb") as file:
            for path in paths:
                file.write(_batch(path, release)[0].tobytes())

    labels = np.concatenate([_batch(path, release)[1].copy() for path in paths])
    raw = cached(cache / f"{stamp_of(*paths)}.raw", unpack)
    reader = ArrayReader(raw, 0, (len(labels), *SHAPE), np.dtype(np.uint8), paths[0])
    return StoredSplit(reader, labels, len(labels), _names(paths[0].with_name(release.names), release))


LAYOUTS.add(Layout("cifar", _open))
