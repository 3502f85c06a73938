"""A tree of `corruption/severity/class/`, such as ImageNet-C or a set that robench built."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from robench.core.condition import CORRUPTION_SUITE, EXTRA_CORRUPTIONS, FAMILIES, SEVERITIES
from robench.core.data_names import source_of_corrupted
from robench.core.errors import RobenchError, some
from robench.data.dataset import CorruptedSet, DataSet
from robench.data.folders import SplitFolder
from robench.data.images import ImageSet
from robench.data.layout import LAYOUTS, Layout, Location
from robench.data.layouts.image_files import FolderSet
from robench.data.listing import subfolders
from robench.data.manifest import MANIFEST_FILE, finished_manifest


class CorruptedTree(CorruptedSet):
    """A corrupted data set of image files. `cells` has the folder of each `corruption/severity`."""

    def __init__(self, location: Location, cells: dict[str, Path]) -> None:
        self._cells = cells
        self._selection = location.selection
        self._manifest = finished_manifest(location.path)
        self.name = self._manifest.source if self._manifest else source_of_corrupted(location.name)
        self.flavor = (self._manifest and self._manifest.flavor) or (
            "tiny-imagenet-c" if re.match("tiny.?imagenet", location.path.name, re.IGNORECASE) else "imagenet-c"
        )

    @property
    def splits(self) -> list[str]:
        return list(self._cells)

    def paths(self, split: str) -> list[Path]:
        return [self._cells[split]]

    def _open(self, split: str) -> ImageSet:
        cell = FolderSet(self.name, {"val": SplitFolder((self._cells[split],), None)}, self._selection, None)
        images = cell.split("val")
        if self._manifest is None or self._selection is not None:
            return images
        # A built set keeps its source's class order, even where a sample left some folders out.
        position = {name: index for index, name in enumerate(self._manifest.classes)}
        if unlisted := [name for name in images.classes if name not in position]:
            raise RobenchError(f"The class folder {some(unlisted)} is not in the built set's {MANIFEST_FILE}.")
        labels = np.array([position[name] for name in images.classes])[images.labels]
        return replace(images, labels=labels, classes=tuple(position), indexed=self._manifest.indexed)


def _corruption_cells(root: Path) -> dict[str, Path]:
    """Find the folder of each `corruption/severity` under `root`."""
    # ImageNet-C comes as one archive per family, and many keep a folder for each.
    children = subfolders(root)
    families = [child for child in children if child.name in (*FAMILIES, "extra")]
    return {
        f"{folder.name}/{level.name}": level
        for folder in [*children, *(inner for family in families for inner in subfolders(family))]
        if folder.name in (*CORRUPTION_SUITE, *EXTRA_CORRUPTIONS)
        for level in subfolders(folder)
        if level.name in map(str, SEVERITIES)
    }


def _open(location: Location) -> DataSet | None:
    cells = _corruption_cells(location.path) if location.path.is_dir() else None
    return CorruptedTree(location, cells) if cells else None


LAYOUTS.add(Layout("corrupted tree", _open))
