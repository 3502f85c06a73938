"""An .npz file with `images` and `labels`."""

import logging
import shutil
import zipfile
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from robench.core.errors import RobenchError, some
from robench.core.files import cached, stamp_of
from robench.core.hashing import digest
from robench.data.arrays import ArrayReader, ArraySet, StoredSplit, read_npy_header, reading
from robench.data.dataset import DataSet
from robench.data.layout import LAYOUTS, Layout, Location
from robench.data.split_column import is_split_header, rows_by_split

log = logging.getLogger(__name__)


NAMES = {
    "train": (("train_images", "train_labels"), ("x_train", "y_train"), ("train_x", "train_y")),
    "val": tuple(
        pair
        for word in ("test", "val", "valid", "validation")
        for pair in ((f"{word}_images", f"{word}_labels"), (f"x_{word}", f"y_{word}"), (f"{word}_x", f"{word}_y"))
    ),
}
"""The names of each split's image and label arrays, the likeliest first. Keras and MedMNIST use some of them."""
UNSPLIT_NAMES = (("images", "labels"), ("x", "y"))


def _pairs(path: Path, members: Collection[str]) -> dict[str, tuple[str, str]]:
    """The names of the image and label arrays of each split. Arrays named after no split are "val", or else "train"."""

    def first(names: Sequence[tuple[str, str]]) -> tuple[str, str] | None:
        return next((pair for pair in names if set(pair) <= set(members)), None)

    pairs = {split: found for split, names in NAMES.items() if (found := first(names))}
    if unsplit := first(UNSPLIT_NAMES):
        if len(pairs) == 2:
            raise RobenchError(f"{path} has both {unsplit[0]} and {pairs['val'][0]} to evaluate on. Keep one.")
        pairs["train" if "val" in pairs else "val"] = unsplit
    if not pairs:
        raise RobenchError(f"{path} needs arrays called images and labels, and has {some(members, 6) or 'none'}.")
    return dict(sorted(pairs.items()))


def _open(location: Location) -> DataSet | None:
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
        with raw.open("rb") as file:
            shape, dtype = read_npy_header(file, path)
            reader = ArrayReader(raw, file.tell(), shape, dtype, path)
        with reading(path), np.load(path) as arrays:
            return StoredSplit(reader, arrays[labels], shape[0], rows=rows[split] if rows else None)

    return ArraySet(location, dict.fromkeys(pairs, (path,)), read)


LAYOUTS.add(Layout("npz", _open))
