"""Layouts: the ways of storing a data set. Each is a function that opens a `Location`, or returns None."""

from collections.abc import Callable

from robench.core.errors import RobenchError
from robench.data.dataset import DataSet, Location
from robench.data.layouts import arrays, image_files, parquet, released

LAYOUTS: list[Callable[[Location], DataSet | None]] = [
    released.open_cifar,
    released.open_cifar_c,
    image_files.open_corrupted_tree,
    released.open_idx,
    image_files.open_natural_shift,
    arrays.open_npz,
    parquet.open_parquet,
    released.open_svhn,
    arrays.open_npy,
    image_files.open_folders,  # it takes any folder
]
"""In the order in which they are tried."""


def open_location(location: Location) -> DataSet:
    """Open a data set with the first layout that recognises it."""
    for layout in LAYOUTS:
        if dataset := layout(location):
            dataset.cache = location.cache
            return dataset
    if location.path.exists():
        raise RobenchError(f"{location.path} is no folder, .npz, .npy, .parquet or .mat file. Unpack archives first.")
    raise RobenchError(f"There is no folder or file at {location.path}.")
