"""The idx files of MNIST, Fashion-MNIST and KMNIST, with or without gzip."""

import gzip
import shutil
from pathlib import Path

import numpy as np

from robench.core.errors import RobenchError
from robench.core.files import cached, stamp_of
from robench.data.arrays import ArrayReader, ArraySet, StoredSplit, reading
from robench.data.dataset import DataSet
from robench.data.layout import LAYOUTS, Layout, Location, first_folder

INNER = ("raw", "MNIST/raw", "FashionMNIST/raw", "KMNIST/raw")  # where torchvision puts them
PREFIXES = {"train": "train", "val": "t10k"}
UNSIGNED_BYTES = b"\0\0\x08"


def _open(location: Location) -> DataSet | None:
    if (folder := first_folder(location.path, INNER, "*idx[13]-ubyte*")) is None:
        return None
    files = {}
    for split, prefix in PREFIXES.items():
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
        images, start, shape = _unpacked(image_file, location.cache)
        labels, first, label_shape = _unpacked(label_file, location.cache)
        reader = ArrayReader(images, start, shape, np.dtype(np.uint8), origin=image_file)
        values = np.fromfile(labels, np.uint8, offset=first)
        if values.shape != label_shape:
            raise RobenchError(f"{label_file} should hold labels of shape {list(label_shape)}, and has {len(values)}.")
        return StoredSplit(reader, values, shape[0])

    return ArraySet(location, files, read, is_standard=True)


def _unpacked(path: Path, cache: Path) -> tuple[Path, int, tuple[int, ...]]:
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


LAYOUTS.add(Layout("idx", _open))
