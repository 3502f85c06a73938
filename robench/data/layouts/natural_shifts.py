"""ImageNet-A, -R and -Sketch, and ImageNetV2, as their archives unpack."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

import numpy as np

from robench.data.dataset import DataSet
from robench.data.folders import SplitFolder
from robench.data.images import ImageSet
from robench.data.layout import LAYOUTS, Layout, Location
from robench.data.layouts.image_files import FolderSet
from robench.data.listing import subfolders
from robench.data.manifest import read_manifest

log = logging.getLogger(__name__)


RESTRICTED = ("a", "r")
"""ImageNet-A and -R are scored among their own 200 classes only, as their authors do. timm has both lists."""
WORDNET_ID = re.compile(r"n\d{8}")


class NaturalShift(FolderSet):
    """Class folders named by WordNet id or by ImageNet index.

    Predictions are taken among `competing`, if it is given.
    """

    def __init__(self, location: Location, folder: Path, competing: Sequence[str] | None) -> None:
        super().__init__(location.name, {"val": SplitFolder((folder,), None)}, location.selection, None)
        self._competing = competing

    def _open(self, split: str) -> ImageSet:
        images = super()._open(split)
        ids = images.classes
        if self._competing is None:
            return replace(images, indexed=images.classes[0].isdecimal(), all_classes=False)
        classes = tuple(self._competing if set(ids) <= set(self._competing) and self._selection is None else ids)
        log.info("%s is scored with only its %d classes competing, as its authors do.", self.name, len(classes))
        return replace(
            images,
            labels=np.array([classes.index(name) for name in ids])[images.labels],
            classes=classes,
            restricts=True,
        )


def _open(location: Location) -> DataSet | None:
    if not location.path.is_dir() or location.label_file or read_manifest(location.path):
        return None
    folder = location.path
    for _ in range(2):  # the archive's own folder
        if len(inner := subfolders(folder)) == 1 and re.search("imagenet|sketch", inner[0].name, re.IGNORECASE):
            folder = inner[0]
    names = {each.name for each in subfolders(folder)}
    called = re.sub(r"[-_ ]", "", f"/{location.name}/{location.path.name}/{folder.name}/").lower()
    if names and all(name.isdecimal() and int(name) < 1000 for name in names) and "imagenetv2" in called:
        return NaturalShift(location, folder, None)
    if not names or not all(map(WORDNET_ID.fullmatch, names)):
        return None
    for letter in RESTRICTED:
        listed = (files("timm.data") / "_info" / f"imagenet_{letter}_synsets.txt").read_text().split()
        if names == set(listed) or f"/imagenet{letter}/" in called:
            return NaturalShift(location, folder, sorted(listed))
    return NaturalShift(location, folder, None) if folder != location.path else None


LAYOUTS.add(Layout("natural shift", _open))
