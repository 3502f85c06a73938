"""Finding splits, classes and files in a folder, in the layouts that data sets are downloaded in."""

import logging
import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from robench.core.errors import RobenchError, some
from robench.core.suffixes import LABEL_SUFFIXES
from robench.data.labels import files_by_split, read_labels
from robench.data.listing import entries, images_under, is_folder, is_image, subfolders

log = logging.getLogger(__name__)

SPLIT_NAMES = {"train": r"train(ing)?(\.x\d+)?", "val": r"val(id|idation)?(\.x\d*)?"}
KAGGLE_IMAGENET = ("ILSVRC/Data/CLS-LOC", "Data/CLS-LOC")
NO_CLASS_NAMES = ("images", "image", "imgs", "img", "photos", "pictures", "jpegimages")
MOST_CANDIDATES = 8  # some sets keep a text file for every image


@dataclass(frozen=True)
class SplitFolder:
    """One split: class folders, images with a label file, or images with a WordNet id in their names."""

    folders: tuple[Path, ...]
    label_file: Path | None
    only: frozenset[str] | None = None
    """The files of this split, where the label file has those of others too."""
    left_out: list[str] = field(default_factory=list, compare=False)
    """The files and folders that were passed over so far."""

    @cached_property
    def _class_folders(self) -> dict[str, list[Path]]:
        found: dict[str, list[Path]] = {}
        for child in (child for folder in self.folders for child in _image_folders(folder)):
            found.setdefault(child.name, []).append(child)
        if not found:
            raise RobenchError(
                f"{self.folders[0]} has no class folders with images, and no label file. Flat images need a labels.csv "
                "(columns file,label), LOC_val_solution.csv, or `robench data add` with `labels=FILE`."
            )
        for entry in (entry for folder in self.folders for entry in entries(folder, self.left_out)):
            if is_image(entry.name) or not Path(entry.path).exists():  # the second is a link to nothing
                self.left_out.append(entry.path)
            elif entry.name not in found and is_folder(entry):
                list(images_under(entry.path, self.left_out))
        return found

    @cached_property
    def _labelled(self) -> dict[str, list[tuple[str, str]]] | None:
        """None where the folders are the classes."""
        if self.label_file:
            files = list(images_under(self.folders[0], self.left_out))
            labels = read_labels(self.label_file, files)
            if unlisted := sorted(set(files) - labels.keys()):
                log.warning("Leaving out %d images that %s omits: %s.", len(unlisted), self.label_file, some(unlisted))
            labels = labels if self.only is None else {file: labels[file] for file in labels if file in self.only}
        elif not (labels := self._wordnet_ids()):
            return None
        by_class: dict[str, list[tuple[str, str]]] = {}
        for file, label in labels.items():
            by_class.setdefault(label, []).append((file.removeprefix(f"{label}/"), f"{self.folders[0]}/{file}"))
        return by_class

    def _wordnet_ids(self) -> dict[str, str]:
        if any(child.name.lower() not in NO_CLASS_NAMES for child in _image_folders(self.folders[0])):
            return {}
        found = {
            file: re.search(r"(?<![^\W_])n\d{8}(?!\d)", file) for file in images_under(self.folders[0], self.left_out)
        }
        return {file: match[0] for file, match in found.items() if match} if all(found.values()) else {}

    @property
    def classes(self) -> list[str]:
        return list(self._labelled or self._class_folders)

    def files(self, label: str) -> list[tuple[str, str]]:
        """The name within its class, and the path, of each image, by name."""
        if self._labelled:
            return sorted(self._labelled[label])
        homes = self._class_folders[label]
        files = sorted((name, f"{home}/{name}") for home in homes for name in images_under(home, self.left_out))
        if len(dict(files)) < len(files):
            raise RobenchError(f"{some(homes)} hold files of the same name. Keep one of each.")
        return files


def find_splits(root: Path, label_file: Path | None = None) -> dict[str, SplitFolder]:
    """`train` and `val`, as far as they exist. A folder without splits is one validation split."""
    base = next((root / inner for inner in KAGGLE_IMAGENET if (root / inner).is_dir()), root)
    # An archive often unpacks into one more folder.
    while len(children := subfolders(base)) == 1 and _split_folders(children[0], "val"):
        base = children[0]
    folders = {split: found for split in SPLIT_NAMES if (found := _split_folders(base, split))}
    if "train" in folders and _is_a_class(folders["train"][0], root) and not (label_file and "val" in folders):
        folders = {}
    if "val" not in folders and "train" in folders and (test := _named(base, "test(ing)?")):
        log.info("%s has no val folder; evaluating on %s.", root, test[0].name)
        folders["val"] = test
    if len(folders.get("val", ())) > 1:
        raise RobenchError(f"{base} has several validation folders: {some(folders['val'])}. Point at one.")
    folders = folders or {"val": (base,)}
    splits = {
        split: SplitFolder(found, (split == "val" and label_file) or _find_label_file(found[0], split, root))
        for split, found in folders.items()
    }
    (first, *others) = splits.values()
    if not others and first.label_file:
        by_column = files_by_split(first.label_file, list(images_under(first.folders[0])))
        return {split: replace(first, only=files, left_out=[]) for split, files in (by_column or {}).items()} or splits
    return splits


def _is_a_class(train: Path, root: Path) -> bool:
    """CIFAR-100 has a class called train. Unlike a split, it holds images that nothing labels, as its neighbours do."""

    def holds_images(folder: Path) -> bool:
        return any(is_image(entry.name) for entry in entries(folder))

    neighbours = [folder for folder in subfolders(train.parent) if folder != train]
    named_as_splits = all(
        re.fullmatch(rf"{SPLIT_NAMES['val']}|test(ing)?", each.name, re.IGNORECASE) for each in neighbours
    )
    if named_as_splits or not holds_images(train) or not any(map(holds_images, neighbours)):
        return False
    return _find_label_file(train, "train", root) is None


def _named(base: Path, pattern: str) -> tuple[Path, ...]:
    return tuple(folder for folder in subfolders(base) if re.fullmatch(pattern, folder.name, re.IGNORECASE))


def _split_folders(base: Path, split: str) -> tuple[Path, ...]:
    return _named(base, SPLIT_NAMES[split])


def _image_folders(folder: Path) -> list[Path]:
    return [child for child in subfolders(folder) if any(images_under(child))]


def _find_label_file(folder: Path, split: str, root: Path) -> Path | None:
    pattern = rf"(loc_)?({split}|{re.escape(folder.name)})(_solution|_labels|_annotations|_map)?"
    inner = [child.name.lower() for child in _image_folders(folder)]
    # Beside class folders, only a file within the split counts, since lists such as val.txt are often leftovers.
    is_flat = len(inner) < 2 or not set(inner).isdisjoint(NO_CLASS_NAMES)
    for place in dict.fromkeys([folder, folder.parent, root]) if is_flat else [folder]:
        names = f"labels?|{pattern}" if place == folder or split == "val" else pattern
        if found := [file for file in _text_files(place) if re.fullmatch(names, file.stem, re.IGNORECASE)]:
            break
    else:
        # A lone folder may be a real class, unless a file of any name says otherwise.
        found = (
            [file for file in _text_files(folder)[:MOST_CANDIDATES] if _labels_images(file, folder)] if is_flat else []
        )
    if len(found) > 1:
        raise RobenchError(f"{some(found)} could each label {folder}. Choose by `robench data add` with `labels=FILE`.")
    return next(iter(found), None)


def _text_files(folder: Path) -> list[Path]:
    return sorted(Path(entry.path) for entry in entries(folder) if entry.name.lower().endswith(LABEL_SUFFIXES))


def _labels_images(file: Path, folder: Path) -> bool:
    try:
        return bool(read_labels(file, list(images_under(folder))))
    except RobenchError:
        return False
