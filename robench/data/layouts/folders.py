"""Finding splits, classes and files in a folder, in the layouts that data sets are downloaded in."""

import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from robench.core.data_names import IMAGE_SUFFIXES, LABEL_SUFFIXES
from robench.core.errors import RobenchError, some
from robench.data.labels import files_by_split, read_labels

log = logging.getLogger(__name__)


SPLIT_NAMES = {"train": r"train(ing)?(\.x\d+)?", "val": r"val(id|idation)?(\.x\d*)?"}
"""Patterns for each split's folder. Kaggle's ImageNet-100 has train.X1 to train.X4, and val.X."""
KAGGLE_IMAGENET = ("ILSVRC/Data/CLS-LOC", "Data/CLS-LOC")
IMAGE_FOLDER_NAMES = ("images", "image", "imgs", "img", "photos", "pictures", "jpegimages")
"""A folder with one of these names holds images of all classes, and is not a class."""
UNSUPPORTED_SUFFIXES = (".heic", ".heif", ".jxl", ".dng", ".cr2", ".nef", ".dcm")
"""Image formats that Pillow cannot read. They are listed, so that they cause an error and are not silently skipped."""
CLUTTER = re.compile(
    r"\._.*|__MACOSX|__pycache__|@eaDir|\.(ipynb_checkpoints|git\w*|cache|DS_Store)|Thumbs\.db|README.*|LICEN[CS]E.*"
    r"|.*\.(txt|csv|tsv|jsonl?|xml|md|ini|ya?ml|lock|partial|xmp)",
    re.IGNORECASE,
)
"""Files that systems and tools leave beside images. Skipping any other file causes a warning."""
MAX_LABEL_FILES_TRIED = 8
"""Limits the search for a label file, since some sets keep a text file for every image."""


@dataclass(frozen=True)
class SplitFolder:
    """The folders of one split. They hold class folders, images with a label file, or images named by WordNet id."""

    folders: tuple[Path, ...]
    label_file: Path | None
    only: frozenset[str] | None = None
    """The files of this split, if the label file lists other splits too."""
    left_out: list[str] = field(default_factory=list, compare=False)
    """Collects the files and folders that were skipped while listing, for a warning."""

    @cached_property
    def _class_folders(self) -> dict[str, list[Path]]:
        """Each class's folders, by its name."""
        found: dict[str, list[Path]] = {}
        for child in (child for folder in self.folders for child in _image_folders(folder)):
            found.setdefault(child.name, []).append(child)
        if not found:
            raise RobenchError(
                f"{self.folders[0]} has no class folders with images, and no label file. Flat images need a labels.csv "
                "(columns file,label), LOC_val_solution.csv, or `robench data add` with `labels=FILE`."
            )
        for entry in (entry for folder in self.folders for entry in entries(folder, self.left_out)):
            if is_image(entry.name) or not Path(entry.path).exists():  # in no class, or a broken link
                self.left_out.append(entry.path)
            elif entry.name not in found and is_folder(entry):
                list(images_under(entry.path, self.left_out))  # it has no images, but may have files to report
        return found

    @cached_property
    def _files_by_label(self) -> dict[str, list[tuple[str, str]]] | None:
        """Each label's images as (name, path), from a label file or the file names. None if folders are the classes."""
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
        """The WordNet id in each file's name. Empty unless every file has one and there are no class folders."""
        if any(child.name.lower() not in IMAGE_FOLDER_NAMES for child in _image_folders(self.folders[0])):
            return {}
        found = {
            file: re.search(r"(?<![^\W_])n\d{8}(?!\d)", file) for file in images_under(self.folders[0], self.left_out)
        }
        return {file: match[0] for file, match in found.items() if match} if all(found.values()) else {}

    @property
    def classes(self) -> list[str]:
        return list(self._files_by_label or self._class_folders)

    def files(self, label: str) -> list[tuple[str, str]]:
        """The images of one class, sorted, each as its name within the class and its path."""
        if self._files_by_label:
            return sorted(self._files_by_label[label])
        class_folders = self._class_folders[label]
        files = sorted(
            (name, f"{folder}/{name}") for folder in class_folders for name in images_under(folder, self.left_out)
        )
        if len(dict(files)) < len(files):
            raise RobenchError(f"{some(class_folders)} hold files of the same name. Keep one of each.")
        return files


def find_splits(root: Path, label_file: Path | None = None) -> dict[str, SplitFolder]:
    """Find the "train" and "val" splits under `root`, as far as they exist. A folder without splits is "val"."""
    base = next((root / inner for inner in KAGGLE_IMAGENET if (root / inner).is_dir()), root)
    # An archive often unpacks into one more folder.
    while len(children := subfolders(base)) == 1 and _split_folders(children[0], "val"):
        base = children[0]
    folders = {split: found for split in SPLIT_NAMES if (found := _split_folders(base, split))}
    if (
        "train" in folders
        and _is_class_named_train(folders["train"][0], root)
        and not (label_file and "val" in folders)
    ):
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
    first, *others = splits.values()
    if not others and first.label_file:
        by_column = files_by_split(first.label_file, list(images_under(first.folders[0])))
        if by_column:
            return {split: replace(first, only=files, left_out=[]) for split, files in by_column.items()}
    return splits


def _is_class_named_train(train: Path, root: Path) -> bool:
    """Whether a folder called "train" is a class, as in CIFAR-100, and not a split.

    A class folder holds images without a label file, as the folders beside it do.
    """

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
    """The subfolders whose name matches `pattern`, in any letter case."""
    return tuple(folder for folder in subfolders(base) if re.fullmatch(pattern, folder.name, re.IGNORECASE))


def _split_folders(base: Path, split: str) -> tuple[Path, ...]:
    return _named(base, SPLIT_NAMES[split])


def _image_folders(folder: Path) -> list[Path]:
    """The subfolders that have an image somewhere in them."""
    return [child for child in subfolders(folder) if any(images_under(child))]


def _find_label_file(folder: Path, split: str, root: Path) -> Path | None:
    """Look for a split's label file in its folder, in that folder's parent and in `root`."""
    pattern = rf"(loc_)?({split}|{re.escape(folder.name)})(_solution|_labels|_annotations|_map)?"
    inner = [child.name.lower() for child in _image_folders(folder)]
    # Beside class folders, only a file within the split counts, since lists such as val.txt are often leftovers.
    is_flat = len(inner) < 2 or not set(inner).isdisjoint(IMAGE_FOLDER_NAMES)
    for place in dict.fromkeys([folder, folder.parent, root]) if is_flat else [folder]:
        names = f"labels?|{pattern}" if place == folder or split == "val" else pattern
        if found := [file for file in _text_files(place) if re.fullmatch(names, file.stem, re.IGNORECASE)]:
            break
    else:
        # A lone folder may be a real class, unless a file of any name says otherwise.
        found = (
            [file for file in _text_files(folder)[:MAX_LABEL_FILES_TRIED] if _is_label_file(file, folder)]
            if is_flat
            else []
        )
    if len(found) > 1:
        raise RobenchError(f"{some(found)} could each label {folder}. Choose by `robench data add` with `labels=FILE`.")
    return next(iter(found), None)


def _text_files(folder: Path) -> list[Path]:
    return sorted(Path(entry.path) for entry in entries(folder) if entry.name.lower().endswith(LABEL_SUFFIXES))


def _is_label_file(file: Path, folder: Path) -> bool:
    """Whether `file` can be read as the labels of the images in `folder`."""
    try:
        return bool(read_labels(file, list(images_under(folder))))
    except RobenchError:
        return False


def entries(folder: Path | str, left_out: list[str] | None = None) -> Iterator[os.DirEntry[str]]:
    """Yield a folder's entries that are not hidden. Hidden ones are appended to `left_out`, unless they are clutter."""
    try:
        with os.scandir(folder) as found:
            for entry in found:
                if not entry.name.startswith((".", "__", "@eaDir")):
                    yield entry
                elif left_out is not None and not CLUTTER.fullmatch(entry.name):
                    left_out.append(entry.path)
    except OSError as error:
        raise RobenchError(f"Cannot list {folder}: {error.strerror}.") from error


def subfolders(folder: Path) -> list[Path]:
    return sorted(Path(entry.path) for entry in entries(folder) if is_folder(entry))


def images_under(folder: Path | str, left_out: list[str] | None = None) -> Iterator[str]:
    """Yield the relative path of each image below `folder`.

    They are strings, as Paths are slow for ImageNet's 1.3 million.
    """
    return _walk(folder, "", left_out, ())


def _walk(folder: Path | str, prefix: str, left_out: list[str] | None, ancestors: tuple[Path, ...]) -> Iterator[str]:
    real = Path(folder).resolve()
    if any(each.is_relative_to(real) for each in ancestors):
        raise RobenchError(f"{folder} is a link to a folder that it lies in, which makes a loop. Remove that link.")
    for entry in entries(folder, left_out):
        if is_folder(entry):
            yield from _walk(entry.path, f"{prefix}{entry.name}/", left_out, (*ancestors, real))
        elif is_image(entry.name):
            yield prefix + entry.name
        elif left_out is not None and not CLUTTER.fullmatch(entry.name):
            left_out.append(entry.path)


def is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError as error:
        raise RobenchError(f"Cannot follow the link {entry.path}: {error.strerror}. Remove it.") from error


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES + UNSUPPORTED_SUFFIXES)
