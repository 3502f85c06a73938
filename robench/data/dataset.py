"""A named data set: its classes and its splits."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from robench.core.data_names import source_of_corrupted
from robench.core.errors import RobenchError, some
from robench.core.files import read_json
from robench.core.suites import CORRUPTIONS
from robench.data.folders import SplitFolder, find_splits, subfolders
from robench.data.imagenet import imagenet_classes
from robench.data.images import FileReader, ImageSet

MANIFEST_FILE = "manifest.json"
MANIFEST_FORMAT = 1


class DataSet(ABC):
    name: str
    """The name that its runs and results are filed under."""
    argument: str | None = None
    """What --data takes to open it again."""
    tinted: bool = False
    """Whether the training images are tinted already."""
    attack_limit: int | None = None
    """How many images to attack when the user does not say."""

    @property
    @abstractmethod
    def splits(self) -> Sequence[str]: ...

    @abstractmethod
    def _open(self, split: str) -> ImageSet: ...

    def split(self, split: str) -> ImageSet:
        if split not in self.splits:
            raise RobenchError(f"{self.name} has no {split} split. Lay it out as train/CLASS/... and val/CLASS/...")
        return self._open(split)


class FolderSet(DataSet):
    """Image files. Only the split that is asked for gets listed."""

    def __init__(
        self, name: str, folders: dict[str, SplitFolder], selection: Sequence[str] | None, first_label: int | None
    ) -> None:
        self.name, self._folders, self._selection, self._first_label = name, folders, selection, first_label

    @property
    def splits(self) -> list[str]:
        return list(self._folders)

    @cached_property
    def _names(self) -> dict[str, dict[str, str]]:
        """For each split, the class that each of its own labels stands for."""
        numbered = {
            split: folder
            for split, folder in self._folders.items()
            if folder.label_file and all(label.isdecimal() for label in folder.classes)
        }
        names = {
            split: {c: c for c in folder.classes} for split, folder in self._folders.items() if split not in numbered
        }
        if not numbered:
            return names
        label_file = next(iter(numbered.values())).label_file
        numbers = {int(label) for folder in numbered.values() for label in folder.classes}
        known: Sequence[str] = sorted({name for labels in names.values() for name in labels})
        if known and {str(number) for number in numbers} <= set(known):  # class folders named by the same numbers
            return names | {split: {c: c for c in folder.classes} for split, folder in numbered.items()}
        if self._first_label is None and min(numbers) > 0:
            raise RobenchError(
                f"The labels in {label_file} run from {min(numbers)} to {max(numbers)}, so they could count from 0 or "
                "from 1. Say which: `robench data add NAME PATH --first-label 0` (or 1)."
            )
        first = self._first_label or 0
        if not known and self._selection and set(self._selection) <= set(imagenet_classes()):
            known = imagenet_classes() if max(numbers) - first >= len(self._selection) else sorted(self._selection)
        if min(numbers) < first or (known and max(numbers) - first >= len(known)):
            raise RobenchError(
                f"The labels in {label_file} run from {min(numbers)} to {max(numbers)}, which does not fit "
                f"{len(known) or 'the'} classes counted from {first}."
            )
        for split, folder in numbered.items():
            names[split] = {c: known[int(c) - first] if known else str(int(c) - first) for c in folder.classes}
        return names

    @cached_property
    def _indexed(self) -> bool:
        labelled = all(folder.label_file for folder in self._folders.values())
        return labelled and all(name.isdecimal() for names in self._names.values() for name in names.values())

    @cached_property
    def classes(self) -> tuple[str, ...]:
        """Over all splits, so that a class missing from one shifts no label."""
        per_split = [set(names.values()) for names in self._names.values()]
        present = set.union(*per_split)
        if not set.intersection(*per_split):
            raise RobenchError(f"The splits of {self.name} share no class: {some(sorted(s)[0] for s in per_split)}.")
        if self._selection is not None:
            if absent := [name for name in self._selection if name not in present]:
                raise RobenchError(f"{self.name} lacks {len(absent)} of the listed classes: {some(absent)}.")
            present = set(self._selection)
        return tuple(sorted(present, key=int) if self._indexed else sorted(present))

    def _open(self, split: str) -> ImageSet:
        own_label = {name: label for label, name in self._names[split].items()}
        ids, sources, labels = [], [], []
        for index, name in enumerate(self.classes):
            files = self._folders[split].files(own_label[name]) if name in own_label else []
            ids += [f"{name}/{file}" for file, _ in files]
            sources += [path for _, path in files]
            labels += [index] * len(files)
        if not ids:
            raise RobenchError(f"The {split} split of {self.name} has no image of the listed classes.")
        return ImageSet(ids, np.array(labels), self.classes, sources, FileReader(), self._indexed)


class CorruptedSet(DataSet):
    """A tree of `corruption/severity/class/`, such as ImageNet-C. Each cell is a split called `corruption/severity`."""

    def __init__(self, name: str, cells: dict[str, Path], selection: Sequence[str] | None, manifest: dict) -> None:
        self.name, self._cells, self._selection, self.manifest = name, cells, selection, manifest

    @property
    def splits(self) -> list[str]:
        return list(self._cells)

    def split(self, split: str) -> ImageSet:
        if split not in self._cells:
            raise RobenchError(
                f"This folder holds corrupted images only, and no '{split}'. It suits `robench corrupt`."
            )
        return self._open(split)

    def _open(self, split: str) -> ImageSet:
        cell = FolderSet(self.name, {"val": SplitFolder((self._cells[split],), None)}, self._selection, None)
        return with_manifest_classes(cell.split("val"), self.manifest, self._selection)


class TintedSet(FolderSet):
    """Built from another set, whose name its runs are filed under."""

    tinted = True


def with_manifest_classes(images: ImageSet, manifest: dict, selection: Sequence[str] | None) -> ImageSet:
    """A built set keeps its source's class order, even where a sample left some folders out."""
    if "classes" not in manifest or selection is not None:
        return images
    classes = tuple(manifest["classes"])
    position = {name: index for index, name in enumerate(classes)}
    if strangers := [name for name in images.classes if name not in position]:
        raise RobenchError(f"The class folder {some(strangers)} is not in the built set's {MANIFEST_FILE}.")
    labels = np.array([position[name] for name in images.classes])[images.labels]
    return ImageSet(images.ids, labels, classes, images.sources, images.reader, manifest["indexed"])


def open_folder(
    name: str,
    root: Path,
    selection: Sequence[str] | None = None,
    label_file: Path | None = None,
    first_label: int | None = None,
) -> DataSet:
    if not root.is_dir():
        raise RobenchError(f"There is no folder at {root}. Unpack archives first.")
    manifest = read_manifest(root)
    if manifest and not manifest["complete"]:
        raise RobenchError(f"{root} is only partly built. Repeat its `robench data build` command to finish it.")
    if cells := _corruption_cells(root):
        source = manifest["source"] if manifest else source_of_corrupted(name)
        return CorruptedSet(source, cells, selection, manifest)
    kind = TintedSet if manifest else FolderSet
    return kind(manifest.get("source", name), find_splits(root, label_file), selection, first_label)


def read_manifest(root: Path) -> dict:
    """The manifest of a set that robench built, or nothing."""
    path = root / MANIFEST_FILE
    ours = path.is_file() and b'"built_by": "robench' in path.read_bytes()
    return read_json(path, MANIFEST_FORMAT) if ours else {}


def _corruption_cells(root: Path) -> dict[str, Path]:
    # ImageNet-C comes as one archive per family, and many keep a folder for each.
    children = subfolders(root)
    families = [child for child in children if child.name in ("noise", "blur", "weather", "digital")]
    return {
        f"{folder.name}/{level.name}": level
        for folder in [*children, *(inner for family in families for inner in subfolders(family))]
        if folder.name in CORRUPTIONS
        for level in subfolders(folder)
        if level.name in ("1", "2", "3", "4", "5")
    }
