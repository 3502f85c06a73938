"""Finding splits, classes and files in a folder, in the layouts that data sets are downloaded in."""

import logging
import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from robench.core.data_names import IMAGE_SUFFIXES, LABEL_SUFFIXES
from robench.core.errors import RobenchError, some
from robench.core.files import read_text
from robench.core.labels import JSON_SUFFIXES, MAX_MEGABYTES, Labels, files_by_split, read_labels

log = logging.getLogger(__name__)


SPLIT_NAMES = {"train": r"train(ing)?(\.x\d+)?", "val": r"val(id|idation)?(\.x\d*)?"}
"""Patterns for each split's folder. Kaggle's ImageNet-100 has train.X1 to train.X4, and val.X."""
NOT_VALID = re.compile(r"(in|un|non|not)[-_ ]?valid", re.IGNORECASE)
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
OTHER_TABLES = (".xlsx", ".xls", ".ods", ".npy", ".mat", ".pkl", ".parquet")
"""Files beside images that may hold their labels, and that robench does not read."""
FILES_LOOKED_FOR = 20
"""A text file that has none of this many images' names is not meant as their labels."""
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
        if not found or (len(found) == 1 and next(iter(found)).lower() in IMAGE_FOLDER_NAMES):
            _refuse_unusable_labels(self.folders[0])
        if not found:
            tried = [file.name for file in _files_ending(self.folders[0], (*LABEL_SUFFIXES, *JSON_SUFFIXES))]
            labels = f"{some(tried)} names no image there" if tried else "no label file"
            raise RobenchError(
                f"{self.folders[0]} has no class folders with images, and {labels}. Flat images need a labels.csv "
                "(columns file,label), LOC_val_solution.csv, or `robench data add` with `labels=FILE`."
            )
        for entry in (entry for folder in self.folders for entry in entries(folder, self.left_out)):
            if is_image(entry.name) or not Path(entry.path).exists():  # in no class, or a broken link
                self.left_out.append(entry.path)
            elif entry.name not in found and is_folder(entry):
                list(images_under(entry.path, self.left_out))  # it has no images, but may have files to report
        return found

    @cached_property
    def _labels(self) -> Labels:
        """From the label file, or else from the file names. There are none if folders are the classes."""
        if not self.label_file:
            return Labels(_wordnet_ids(self.folders[0], self.left_out), ())
        files = list(images_under(self.folders[0], self.left_out))
        labels, columns = read_labels(self.label_file, files)
        if unlisted := sorted(set(files) - labels.keys()):
            log.warning("Leaving out %d images that %s omits: %s.", len(unlisted), self.label_file, some(unlisted))
        return Labels({file: labels[file] for file in labels if self.only is None or file in self.only}, columns)

    @property
    def one_hot_columns(self) -> Sequence[str]:
        return self._labels.columns

    @cached_property
    def _files_by_label(self) -> dict[str, list[tuple[str, str]]]:
        """Each label's images as (name, path)."""
        labels = self._labels.of_files
        by_class: dict[str, list[tuple[str, str]]] = {name: [] for name in self.one_hot_columns}
        for file, label in labels.items():
            by_class.setdefault(label, []).append((file.removeprefix(f"{label}/"), f"{self.folders[0]}/{file}"))
        return by_class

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


def find_splits(root: Path, label_file: Path | None = None, classes: Collection[str] = ()) -> dict[str, SplitFolder]:
    """Find the "train" and "val" splits under `root`, as far as they exist. A folder without splits is "val".

    `classes` are those that the user has listed.
    """
    base = next((root / inner for inner in KAGGLE_IMAGENET if (root / inner).is_dir()), root)
    # An archive often unpacks into one more folder.
    while len(children := subfolders(base)) == 1 and _split_folders(children[0], "val"):
        base = children[0]
    folders = {split: found for split in SPLIT_NAMES if (found := _split_folders(base, split))}
    if folders and _are_classes(folders, root, label_file, classes):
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


def _are_classes(
    folders: dict[str, tuple[Path, ...]], root: Path, label_file: Path | None, classes: Collection[str]
) -> bool:
    """Whether folders with the names of splits are classes, as "train" is in CIFAR-100, or "valid" beside "invalid"."""
    split, (first, *_) = next(iter(folders.items()))
    any_split = "|".join([*SPLIT_NAMES.values(), "test(ing)?"])
    neighbours = [each for each in subfolders(first.parent) if not re.fullmatch(any_split, each.name, re.IGNORECASE)]
    if not (neighbours := [each for each in neighbours if any(images_under(each))]):
        return False
    if label_file and "val" in folders:
        return not _is_label_file(label_file, folders["val"][0]) and _is_label_file(label_file, first.parent)
    if _holds_images(first):  # and no class folders, so as a split it would need labels
        if own := _find_label_file(first, split, root):
            return not _is_label_file(own, first) and _is_label_file(own, first.parent)
        if _wordnet_ids(first) or not any(map(_holds_images, neighbours)):
            return False
        _refuse_unusable_labels(first)
        return True
    if first.name.lower() != "valid" or _named(first.parent, "test(ing)?"):
        return False
    if first.name in classes or any(NOT_VALID.fullmatch(each.name) for each in neighbours):
        return True
    if classes:
        return False
    raise RobenchError(
        f"{first} could be the validation split, or a class beside {some(each.name for each in neighbours)}.\n"
        "Point `data=` at it if it is the split, or list the classes by `robench data add` with `classes=FILE`."
    )


def _holds_images(folder: Path) -> bool:
    return any(is_image(entry.name) for entry in entries(folder))


def _wordnet_ids(folder: Path, left_out: list[str] | None = None) -> dict[str, str]:
    """The WordNet id in each file's name. Empty unless every file has one and there are no class folders."""
    if any(child.name.lower() not in IMAGE_FOLDER_NAMES for child in _image_folders(folder)):
        return {}
    found = {file: re.search(r"(?<![^\W_])n\d{8}(?!\d)", file) for file in images_under(folder, left_out)}
    return {file: match[0] for file, match in found.items() if match} if all(found.values()) else {}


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
        if found := [
            file for file in _files_ending(place, LABEL_SUFFIXES) if re.fullmatch(names, file.stem, re.IGNORECASE)
        ]:
            break
    else:
        # A lone folder may be a real class, unless a file of any name says otherwise.
        found = _label_files_among(folder, LABEL_SUFFIXES) if is_flat else []
        if is_flat and not found and _files_ending(folder, JSON_SUFFIXES) and not _wordnet_ids(folder):
            found = _label_files_among(folder, JSON_SUFFIXES)
    if len(found) > 1:
        raise RobenchError(f"{some(found)} could each label {folder}. Choose by `robench data add` with `labels=FILE`.")
    return next(iter(found), None)


def _files_ending(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """Those with the first suffix come first."""
    files = sorted(Path(entry.path) for entry in entries(folder) if entry.name.lower().endswith(suffixes))
    return sorted(files, key=lambda file: suffixes.index(file.suffix.lower()))


def _label_files_among(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    return [file for file in _files_ending(folder, suffixes)[:MAX_LABEL_FILES_TRIED] if _is_label_file(file, folder)]


def _refuse_unusable_labels(folder: Path) -> None:
    """Say what is wrong with a file that seems meant as the labels of the images in `folder`, if there is one."""
    images = list(images_under(folder))
    for file in _files_ending(folder, (*LABEL_SUFFIXES, *JSON_SUFFIXES))[:MAX_LABEL_FILES_TRIED] if images else ():
        text = read_text(file, MAX_MEGABYTES)
        if any(Path(image).stem in text for image in images[:FILES_LOOKED_FOR]):
            read_labels(file, images)
    if images and (others := _files_ending(folder, OTHER_TABLES)):
        raise RobenchError(
            f"robench cannot take the labels of image files from {others[0]}. "
            "Save them beside it as labels.csv, with the columns file and label."
        )


def _is_label_file(file: Path, folder: Path) -> bool:
    """Whether `file` can be read as the labels of the images in `folder`."""
    try:
        return bool(read_labels(file, list(images_under(folder))).of_files)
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
