"""An .npz file with `images` and `labels`."""

import logging
import shutil
import zipfile
from pathlib import Path

import numpy as np

from robench.core.cache import cached, stamp_of
from robench.core.errors import RobenchError, some
from robench.core.hashing import digest
from robench.data.arrays import ArraySet, Part, RawImages, read_npy_header, reading
from robench.data.dataset import DataSet
from robench.data.layout import LAYOUTS, Layout, Location

log = logging.getLogger(__name__)


# The names of each split's two arrays: ours, then those of Keras and of MedMNIST.
NAMES = {
    "train": (("train_images", "train_labels"), ("x_train", "y_train")),
    "val": (
        ("images", "labels"),
        ("x", "y"),
        ("test_images", "test_labels"),
        ("x_test", "y_test"),
        ("val_images", "val_labels"),
    ),
}


def _open(location: Location) -> DataSet | None:
    path = location.path
    if path.suffix.lower() != ".npz" or not path.is_file():
        return None
    with reading(path), zipfile.ZipFile(path) as archive:
        members = {name.lower().removesuffix(".npy"): name for name in archive.namelist()}
    pairs = {
        split: found[0]
        for split, names in NAMES.items()
        if (found := [pair for pair in names if set(pair) <= members.keys()])
    }
    if not pairs:
        raise RobenchError(f"{path} needs arrays called images and labels, and has {some(members, 6) or 'none'}.")

    def read(split: str) -> Part:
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
            reader = RawImages(raw, file.tell(), shape, dtype, path)
        with reading(path), np.load(path) as arrays:
            return Part(reader, arrays[labels], shape[0])

    return ArraySet(location, dict.fromkeys(pairs, (path,)), read)


LAYOUTS.add(Layout("npz", _open))
