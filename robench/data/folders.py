"""Finding splits, classes and files in a folder, in the layouts that data sets are downloaded in."""

import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from robench.core.errors import RobenchError, some
from robench.data.decoding import SUFFIXES
from robench.data.labels import read_labels

log = logging.getLogger(__name__)

SPLIT_NAMES = {"train": r"train(ing)?(\.x\d+)?", "val": r"val(id|idation)?(\.x\d*)?"}
KAGGLE_IMAGENET = ("ILSVRC/Data/CLS-LOC", "Data/CLS-LOC")
LABEL_SUFFIXES = (".csv", ".tsv", ".txt")
UNSUPPORTED_SUFFIXES = (".heic", ".heif", ".jxl", ".dng", ".cr2", ".nef", ".dcm")


@dataclass(frozen=True)
class SplitFolder:
    """One split: class folders, or images with a label file."""

    folders: tuple[Path, ...]
    label_file: Path | None

    @cached_property
    def _class_folders(self) -> dict[str, list[Path]]:
        found: dict[str, list[Path]] = {}
        for folder in self.folders:
            for child in subfolders(folder):
                if any(images_under(child)):
                    found.setdefault(child.name, []).append(child)
        if not found:
            raise RobenchError(
                f"{self.folders[0]} has no class folders with images, and no label file. Flat images need a labels.csv "
                "(columns file,label), LOC_val_solution.csv, or `robench data add` with `labels=FILE`."
            )
        if loose := [entry.path for folder in self.folders for entry in _entries(folder) if _is_image(entry.name)]:
            log.warning("Leaving out %d images that lie in no class folder: %s.", len(loose), some(loose, 1))
        return found

    @cached_property
    def _labelled(self) -> dict[str, list[tuple[str, str]]]:
        assert self.label_file is not None
        files = list(images_under(self.folders[0]))
        labels = read_labels(self.label_file, files)
        if len(labels) < len(files):
            unlisted = sorted(set(files) - labels.keys())
            log.warning("Leaving out %d images that %s omits: %s.", len(unlisted), self.label_file, some(unlisted))
        by_class: dict[str, list[tuple[str, str]]] = {}
        for file, label in labels.items():
            by_class.setdefault(label, []).append((file.removeprefix(f"{label}/"), f"{self.folders[0]}/{file}"))
        return by_class

    @property
    def classes(self) -> list[str]:
        return list(self._labelled if self.label_file else self._class_folders)

    def files(self, label: str) -> list[tuple[str, str]]:
        """The name within its class, and the path, of each image, by name."""
        if self.label_file:
            return sorted(self._labelled[label])
        files = sorted((name, f"{home}/{name}") for home in self._class_folders[label] for name in images_under(home))
        if len(dict(files)) < len(files):
            raise RobenchError(f"{some(self._class_folders[label])} hold files of the same name. Keep one of each.")
        return files


def find_splits(root: Path, label_file: Path | None = None) -> dict[str, SplitFolder]:
    """`train` and `val`, as far as they exist. A folder without splits is one validation split."""
    base = next((root / inner for inner in KAGGLE_IMAGENET if (root / inner).is_dir()), root)
    # An archive often unpacks into one more folder.
    while len(children := subfolders(base)) == 1 and _split_folders(children[0], "val"):
        base = children[0]
    folders = {split: found for split in SPLIT_NAMES if (found := _split_folders(base, split))}
    if "val" not in folders and "train" in folders and (test := _named(base, "test(ing)?")):
        log.info("%s has no val folder; evaluating on %s.", root, test[0].name)
        folders["val"] = test
    if len(folders.get("val", ())) > 1:
        raise RobenchError(f"{base} has several validation folders: {some(folders['val'])}. Point at one.")
    # CIFAR-100 has a class called train.
    if not folders or (set(folders) == {"train"} and len(subfolders(base)) > 3):
        folders = {"val": (base,)}
    return {
        split: SplitFolder(found, (split == "val" and label_file) or _find_label_file(found[0], split, root))
        for split, found in folders.items()
    }


def subfolders(folder: Path) -> list[Path]:
    return sorted(Path(entry.path) for entry in _entries(folder) if entry.is_dir())


def images_under(folder: Path | str, prefix: str = "") -> Iterator[str]:
    """Relative paths, lazily and as strings: ImageNet has 1.3 million."""
    for entry in _entries(folder):
        if entry.is_dir():
            yield from images_under(entry.path, f"{prefix}{entry.name}/")
        # Formats that Pillow lacks are listed too, so that they fail by name and are not dropped unseen.
        elif _is_image(entry.name):
            yield prefix + entry.name


def _is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES + UNSUPPORTED_SUFFIXES)


def _entries(folder: Path | str) -> Iterator[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            yield from (entry for entry in entries if not entry.name.startswith((".", "__", "@eaDir")))
    except OSError as error:
        raise RobenchError(f"Cannot list {folder}: {error.strerror}.") from error


def _named(base: Path, pattern: str) -> tuple[Path, ...]:
    return tuple(folder for folder in subfolders(base) if re.fullmatch(pattern, folder.name, re.IGNORECASE))


def _split_folders(base: Path, split: str) -> tuple[Path, ...]:
    return _named(base, SPLIT_NAMES[split])


def _find_label_file(folder: Path, split: str, root: Path) -> Path | None:
    pattern = rf"(loc_)?({split}|{re.escape(folder.name)})(_solution|_labels|_annotations|_map)?"
    # Beside class folders, only a file within the split counts, since lists such as val.txt are often leftovers.
    places = [folder] if len(subfolders(folder)) > 1 else dict.fromkeys([folder, folder.parent, root])
    for place in places:
        names = f"labels?|{pattern}" if place == folder or split == "val" else pattern
        found = sorted(
            Path(entry.path)
            for entry in _entries(place)
            if entry.name.lower().endswith(LABEL_SUFFIXES) and re.fullmatch(names, entry.name[:-4], re.IGNORECASE)
        )
        if len(found) > 1:
            raise RobenchError(
                f"{some(found)} could each label {folder}. Choose by `robench data add` with `labels=FILE`."
            )
        if found:
            return found[0]
    return None
