"""The released CIFAR-10-C and CIFAR-100-C: one .npy file for each corruption, with its five severities in turn."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from robench.core.condition import CORRUPTION_SUITE, EXTRA_CORRUPTIONS, SEVERITIES
from robench.core.data_names import source_of_corrupted
from robench.core.errors import RobenchError
from robench.data.arrays import ArrayReader, StoredSplit, labelled_images, read_npy_header, reading
from robench.data.dataset import CorruptedSet, DataSet
from robench.data.images import ImageSet
from robench.data.layout import LAYOUTS, Layout, Location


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
        with path.open("rb") as file:
            shape, dtype = read_npy_header(file, path)
            whole = ArrayReader(path, file.tell(), shape, dtype, path)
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


def _open(location: Location) -> DataSet | None:
    for folder in (location.path, location.path / "CIFAR-10-C", location.path / "CIFAR-100-C"):
        if names := [name for name in (*CORRUPTION_SUITE, *EXTRA_CORRUPTIONS) if (folder / f"{name}.npy").is_file()]:
            return CifarC(location, folder, names)
    return None


LAYOUTS.add(Layout("cifar-c", _open))
