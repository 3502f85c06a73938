"""SVHN's cropped digits: test_32x32.mat and train_32x32.mat, or a folder with them."""

from pathlib import Path

import numpy as np

from robench.core.errors import RobenchError
from robench.core.files import cached, stamp_of
from robench.data.arrays import ArrayReader, ArraySet, StoredSplit, reading
from robench.data.dataset import DataSet
from robench.data.layout import LAYOUTS, Layout, Location

FILES = {"train": "train_32x32.mat", "val": "test_32x32.mat"}
SHAPE = (32, 32, 3)
LABEL_OF_ZERO = 10
"""SVHN labels the digit 0 as 10."""


def _open(location: Location) -> DataSet | None:
    path = location.path
    if path.suffix.lower() == ".mat" and path.is_file():
        files = {"val": [path]}
    else:
        files = {split: [path / name] for split, name in FILES.items() if (path / name).is_file()}
    if not files:
        return None
    return ArraySet(location, files, lambda split: _read(files[split][0], location.cache), is_standard=True)


def _read(path: Path, cache: Path) -> StoredSplit:
    from scipy.io import loadmat, whosmat  # slow to import

    with reading(path):
        arrays = {name: (shape, kind) for name, shape, kind in whosmat(path)}
    shape, kind = arrays.get("X", ((), ""))
    if "y" not in arrays or kind != "uint8" or shape[:3] != SHAPE:
        raise RobenchError(
            f"{path} is not laid out as SVHN is, with X of [32, 32, 3, images] bytes and y. Save it as .npz."
        )

    def unpack(target: Path) -> None:
        with reading(path):
            np.moveaxis(loadmat(path, variable_names=["X"])["X"].reshape(*SHAPE, -1), 3, 0).copy().tofile(target)

    with reading(path):
        labels = loadmat(path, variable_names=["y"])["y"].ravel()
    if labels.max() > LABEL_OF_ZERO or {0, LABEL_OF_ZERO} <= set(labels):
        raise RobenchError(f"The labels in {path} are not SVHN's digits, where 10 stands for 0. Save it as .npz.")
    count = shape[3] if len(shape) > 3 else 1
    reader = ArrayReader(cached(cache / f"{stamp_of(path)}.raw", unpack), 0, (count, *SHAPE), np.dtype(np.uint8), path)
    return StoredSplit(reader, labels % LABEL_OF_ZERO, count)


LAYOUTS.add(Layout("svhn", _open))
