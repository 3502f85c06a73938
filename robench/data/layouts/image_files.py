"""Data sets of image files: class folders or a label file, trees of corrupted images, and ImageNet's natural shifts.

- `train/CLASS/` and `val/CLASS/`. `val` may also be called `valid` or `validation`, or `test` if there is no other.
  Classes are sorted over both splits.
- `CLASS/` alone, for evaluation only. A class may be called `train` or `valid`.
- Flat images, or an `images` folder, with `labels.csv`, `val.txt`, `LOC_val_solution.csv`, `val_annotations.txt`, any
  other file there that labels them, or the one given to `data add --labels`.
- Flat images with a WordNet id (ImageNet's class id) in each name, as in `n01440764_tench.JPEG`.
- Kaggle's ImageNet, which is `ILSVRC/Data/CLS-LOC` with `LOC_val_solution.csv`, and Kaggle's ImageNet-100, which is
  `train.X1` to `train.X4` with `val.X`.
- `CORRUPTION/SEVERITY/CLASS/`, which is the released ImageNet-C or a built set. `corrupt` scores it without cropping
  again.
- ImageNet-A, -R, -Sketch and ImageNetV2, as they unpack. On A and R the prediction is taken among their 200 classes, as
  their authors prescribe.

Clutter such as `__MACOSX` is ignored. Any other file that is left out is counted in a warning. A loop of links is an
error.
"""

import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from importlib.resources import files
from pathlib import Path

import numpy as np

from robench.core.class_names import as_text, imagenet_classes, refuse_lookalike_names, spelt_as
from robench.core.condition import CORRUPTION_SUITE, EXTRA_CORRUPTIONS, FAMILIES, SEVERITIES
from robench.core.data_names import source_of_corrupted
from robench.core.errors import RobenchError, some
from robench.core.labels import DEVKIT_ADVICE
from robench.data.dataset import CorruptedSet, DataSet, Location
from robench.data.images import FileReader, ImageSet
from robench.data.layouts.folders import SplitFolder, find_splits, subfolders
from robench.data.manifest import MANIFEST_FILE, finished_manifest, read_manifest

log = logging.getLogger(__name__)

FIRST_IMAGES_CLASS = 66
"""Of ImageNet's first validation image, a sea snake, in the models' order and counted from 1."""


RESTRICTED = ("a", "r")
"""ImageNet-A and -R are scored among their own 200 classes only, as their authors do. timm has both lists."""
WORDNET_ID = re.compile(r"n\d{8}")


class FolderSet(DataSet):
    """A data set of image files. A split is listed only when it is needed."""

    def __init__(
        self,
        name: str,
        folders: dict[str, SplitFolder],
        selection: Sequence[str] | None,
        first_label: int | None,
        bits: int | None = None,
        built_from_indices: bool = False,
    ) -> None:
        """`built_from_indices` says that robench named the class folders after the integer labels of their source."""
        self._built_from_indices = built_from_indices
        self._bits = bits
        self.name = name
        self._folders = folders
        self._selection = selection
        self._first_label = first_label

    @property
    def splits(self) -> list[str]:
        return list(self._folders)

    def paths(self, split: str) -> list[Path]:
        folder = self._folders[split]
        return [*folder.folders, *filter(None, [folder.label_file])]

    @cached_property
    def _names(self) -> dict[str, dict[str, str]]:
        """For each split, a map from the labels as that split spells them to the class names."""
        numbered = {
            split: folder
            for split, folder in self._folders.items()
            if folder.label_file and all(label.isdecimal() for label in folder.classes)
        }
        names: dict[str, dict[str, str]] = {}
        for split, folder in self._folders.items():  # training first, since a model has its classes in that order
            if split not in numbered:
                if self._selection is None:  # a list of classes says which are meant
                    refuse_lookalike_names(folder.classes, folder.folders[0])
                earlier = {name for labels in names.values() for name in labels.values()} - set(folder.classes)
                names[split] = {own: spelt_as(own, earlier) or own for own in folder.classes}
        if numbered:
            named_classes = sorted({name for labels in names.values() for name in labels.values()})
            names |= self._names_of_numbers(numbered, named_classes)
        return names

    def _names_of_numbers(self, numbered: dict[str, SplitFolder], known: Sequence[str]) -> dict[str, dict[str, str]]:
        """`_names` for the splits whose label files hold integers. `known` are the class names of the other splits."""
        label_file = next(iter(numbered.values())).label_file
        numbers = {int(label) for folder in numbered.values() for label in folder.classes}
        if known and {str(number) for number in numbers} <= set(known):  # class folders named by the same numbers
            return {split: {label: label for label in folder.classes} for split, folder in numbered.items()}
        if self._first_label is None and min(numbers) > 0:
            raise RobenchError(
                f"The labels in {label_file} run from {min(numbers)} to {max(numbers)}, so they could count from 0 or "
                "from 1. Say which: register it by `robench data add` with `first_label=0` (or 1)."
            )
        first = self._first_label or 0
        if first and _may_be_devkit_ids(numbered.values(), numbers):
            raise RobenchError(f"The labels in {label_file} may be the ids of ImageNet's devkit.\n{DEVKIT_ADVICE}")
        if not known and self._selection and set(self._selection) <= set(imagenet_classes()):
            known = imagenet_classes() if max(numbers) - first >= len(self._selection) else sorted(self._selection)
        if min(numbers) < first or (known and max(numbers) - first >= len(known)):
            raise RobenchError(
                f"The labels in {label_file} run from {min(numbers)} to {max(numbers)}, which does not fit "
                f"{len(known) or 'the'} classes counted from {first}."
            )

        def name_of(label: str) -> str:
            index = int(label) - first
            return known[index] if known else str(index)

        return {split: {label: name_of(label) for label in folder.classes} for split, folder in numbered.items()}

    @cached_property
    def _indexed(self) -> bool:
        """Whether all labels were given as integers, and so are taken as a model's output indices."""
        labelled = self._built_from_indices or all(folder.label_file for folder in self._folders.values())
        return labelled and all(name.isdecimal() for names in self._names.values() for name in names.values())

    @cached_property
    def classes(self) -> tuple[str, ...]:
        """The classes of all splits together, so that a class that one split lacks does not shift its labels."""
        per_split = [set(names.values()) for names in self._names.values()]
        present = set.union(*per_split)
        if not set.intersection(*per_split):
            raise RobenchError(f"The splits of {self.name} share no class: {some(sorted(s)[0] for s in per_split)}.")
        columns = [folder.one_hot_columns for folder in self._folders.values() if folder.one_hot_columns]
        is_unsorted = any(list(each) != sorted(each, key=int if self._indexed else str) for each in columns)
        if is_unsorted and self._selection is None:
            raise RobenchError(
                f"The one-hot columns of {self.name} are not in alphabetical order, and a model may have either.\n"
                "Register the data by `robench data add` with `classes=FILE`, which lists them in the model's order."
            )
        if self._selection is not None:
            if absent := [name for name in self._selection if not spelt_as(name, present)]:
                raise RobenchError(f"{self.name} lacks {len(absent)} of the listed classes: {some(absent)}.")
            listed = dict.fromkeys(spelt_as(name, present) or name for name in self._selection)
            if is_unsorted:
                return tuple(listed)
            present = set(listed)
        return tuple(sorted(present, key=int) if self._indexed else sorted(present))

    def _open(self, split: str) -> ImageSet:
        own_label = {name: label for label, name in self._names[split].items()}
        ids, sources, labels = [], [], []
        for index, name in enumerate(self.classes):
            files = self._folders[split].files(own_label[name]) if name in own_label else []
            ids += [as_text(f"{name}/{file}") for file, _ in files]
            sources += [path for _, path in files]
            labels += [index] * len(files)
        if left_out := sorted(set(self._folders[split].left_out)):
            log.warning(
                "Leaving out %d files or folders that are hidden, of an unknown kind or in no class: %s.",
                len(left_out),
                some(left_out),
            )
        if not ids:
            raise RobenchError(f"The {split} split of {self.name} has no image of the listed classes.")
        return ImageSet(ids, np.array(labels), self.classes, sources, FileReader(self._bits), self._indexed)


def _may_be_devkit_ids(folders: Iterable[SplitFolder], numbers: set[int]) -> bool:
    """For labels that count from 1. A few classes without a gap are the owner's own numbering."""
    files = [(name.upper(), label) for each in folders for label in each.classes for name, _ in each.files(label)]
    if max(numbers) == len(numbers) < len(imagenet_classes()) or not any("ILSVRC" in name for name, _ in files):
        return False
    return not any("ILSVRC2012_VAL_00000001." in name and int(label) == FIRST_IMAGES_CLASS for name, label in files)


def open_folders(location: Location) -> DataSet | None:
    if not location.path.is_dir():
        return None
    manifest, splits = (
        finished_manifest(location.path),
        find_splits(location.path, location.label_file, location.selection or ()),
    )
    dataset = FolderSet(
        manifest.source if manifest else location.name,
        splits,
        location.selection,
        location.first_label,
        location.bits,
        built_from_indices=bool(manifest and manifest.indexed),
    )
    dataset.tinted = manifest is not None and manifest.kind == "tinted"
    return dataset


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


def open_corrupted_tree(location: Location) -> DataSet | None:
    cells = _corruption_cells(location.path) if location.path.is_dir() else None
    return CorruptedTree(location, cells) if cells else None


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


def open_natural_shift(location: Location) -> DataSet | None:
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
