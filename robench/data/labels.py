"""Reading label files and class lists, in the forms in which people save them."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path, PurePosixPath

import numpy as np

from robench.core.data_names import IMAGE_SUFFIXES
from robench.core.errors import RobenchError, some, unknown
from robench.core.files import read_text
from robench.data.class_names import as_meant, refuse_lookalike_names, visible_text

MAX_MEGABYTES = 256
SEPARATORS = ",;\t| "
FILE_COLUMNS = (
    "file",
    "filename",
    "filepath",
    "path",
    "imagepath",
    "image",
    "imagename",
    "imageid",
    "img",
    "id",
    "name",
)
"""Headers of the column of file names, the likeliest first, without case, spaces or punctuation."""
LABEL_COLUMNS = (
    "label",
    "labels",
    "truelabel",
    "wnid",
    "synset",
    "class",
    "classname",
    "classid",
    "category",
    "target",
)
"""Headers of the column of labels, likewise."""
KAGGLE_COLUMN = "predictionstring"
SPLITS = {"train": r"train(ing)?", "val": r"val(id|idation)?|dev", "test": r"test(ing)?"}
SPLIT_HEADERS = ("split", "splits")
"""Headers, without case or punctuation, of a column that names each row's split."""
AMBIGUOUS_HEADERS = ("subset", "partition", "set", "usage", "phase")
"""Headers of a column that does so only if some of its values are names of splits."""
BOOLEAN_HEADERS = {
    **dict.fromkeys(("isvalid", "isval", "isvalidation"), ("val", "train")),
    **dict.fromkeys(("istest",), ("test", "train")),
    **dict.fromkeys(("istrain", "istraining", "istrainingimg", "istrainingimage"), ("train", "test")),
}
"""Headers of a yes-or-no column, each with the splits that yes and no stand for."""
DEVKIT_FIRST_IDS = (["490", "361"], ["489", "360"])
"""The labels of ImageNet's first two validation images in the devkit's class order, counted from 1 and from 0."""
DEVKIT_ADVICE = (
    "The devkit's class order is not the one that models use. Label by WordNet id, as LOC_val_solution.csv does."
)
CLASS_LISTS = ("kaggle", "cmc")


@dataclass(frozen=True)
class _TableFormat:
    """How a label file is laid out."""

    separator: str
    first_row: int
    """The index of the first row of data, after any title and header."""
    file_column: int
    label_column: int
    label_is_first_word: bool = False
    """Kaggle's ImageNet files follow the label with bounding boxes, in the same cell."""


def read_labels(path: Path, files: Sequence[str]) -> dict[str, str]:
    """Read a label file, and return the label of each of `files` that it lists. `files` are relative image paths."""
    text = read_text(path, MAX_MEGABYTES)
    finder = _FileFinder(files)
    table = _detect_format(text, finder, path)
    labels: dict[str, str] = {}
    first_spelling: dict[str, str] = {}
    ambiguous_number = None  # such as 1.000, which is 1 or 1000
    has_plain_numbers = False
    for line, row in _rows(text, table.separator, path)[table.first_row :]:
        name = _cell(row, table.file_column)
        label = _cell(row, table.label_column)
        if (file := finder.find(name)) is None:
            raise RobenchError(f"{path}, line {line}: '{name}' names no single image in the folder.")
        if not label:
            raise RobenchError(f"{path}, line {line}: '{name}' has no label.")
        if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", label):
            ambiguous_number = ambiguous_number or (line, label)
        elif label.isdecimal():
            has_plain_numbers = True
        label = _normal_label(label.split()[0] if table.label_is_first_word else label)
        label = first_spelling.setdefault(visible_text(label), label)
        if labels.setdefault(file, label) != label:
            raise RobenchError(f"{path}, line {line}: '{name}' is labelled both '{labels[file]}' and '{label}'.")
    if not labels:
        raise RobenchError(f"{path} has a header but no labels.")
    if ambiguous_number and has_plain_numbers:
        line, label = ambiguous_number
        raise RobenchError(f"{path}, line {line}: '{label}' may have a thousands separator. Write digits alone.")
    refuse_lookalike_names(set(labels.values()), path)
    _refuse_devkit_ids(labels, path)
    return labels


def files_by_split(path: Path, files: Sequence[str]) -> dict[str, frozenset[str]] | None:
    """Divide `files` into "train" and "val" by a column of the label file. None if it has no such column."""
    text = read_text(path, MAX_MEGABYTES)
    finder = _FileFinder(files)
    table = _detect_format(text, finder, path)
    rows = [row for _, row in _rows(text, table.separator, path)]
    headers = rows[table.first_row - 1] if table.first_row else []
    rows = rows[table.first_row :]
    for column, header in enumerate(headers):
        if not rows or not is_split_header(header):
            continue
        if splits := rows_by_split(header, [_cell(row, column) for row in rows], path):
            paths = [finder.find(_cell(row, table.file_column)) or "" for row in rows]
            return {split: frozenset(paths[index] for index in indices) for split, indices in splits.items()}
    return None


def one_hot_indices(labels: np.ndarray) -> np.ndarray | None:
    """The class of each row of [images, classes], or None unless every row has one 1 among zeros."""
    if labels.ndim != 2 or labels.shape[1] < 2 or labels.dtype.kind not in "uifb":
        return None
    is_one_hot = ((labels == 1).sum(axis=1) == 1) & ((labels != 0).sum(axis=1) == 1)
    return labels.argmax(axis=1) if is_one_hot.all() else None


def _cell(row: Sequence[str], column: int) -> str:
    return row[column] if column < len(row) else ""


def _refuse_devkit_ids(labels: Mapping[str, str], path: Path) -> None:
    """Refuse labels in the class order of ImageNet's devkit, under which every model would seem to be wrong."""
    first = {
        file: label for file, label in labels.items() if re.search(r"ILSVRC2012_val_0000000[12]\.", file, re.IGNORECASE)
    }
    if [label for _, label in sorted(first.items())] in DEVKIT_FIRST_IDS:
        raise RobenchError(f"{path} has the ids of ImageNet's devkit. {DEVKIT_ADVICE}")


def read_class_list(name_or_path: str) -> tuple[str, ...]:
    """Read class names from a file with one on each line. "kaggle" and "cmc" name the two ImageNet-100 lists."""
    path = Path(name_or_path).expanduser()
    if name_or_path.lower() in CLASS_LISTS:
        path = Path(__file__).with_name(f"imagenet100-{name_or_path.lower()}.txt")
    elif not path.is_file():
        raise unknown("class list or file", name_or_path, CLASS_LISTS)
    lines = [line.strip(' \t,;"') for line in read_text(path, MAX_MEGABYTES).splitlines()]
    lines = [line for line in lines if visible_text(line) and not line.startswith("#")]
    # Lists of WordNet ids often carry a header, and words after each id.
    ids = [match[0].lower() for line in lines if (match := re.match(r"n\d{8}\b", visible_text(line), re.IGNORECASE))]
    names = ids if ids and len(ids) >= len(lines) - 1 and as_meant(lines[-1]).startswith(ids[-1]) else lines
    if names and normal_header(names[0]) in ("class", "classes", "classname", "label", "labels"):
        names = names[1:]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise RobenchError(f"{path} lists {some(repeated)} more than once.")
    if not names:
        raise RobenchError(f"{path} lists no classes.")
    return tuple(names)


class _FileFinder:
    """Matches a row's name to a file: by path, else by a unique name or stem, in any letter case."""

    def __init__(self, files: Iterable[str]) -> None:
        self.exact = set(files)
        self.loose: dict[str, str | None] = {}
        for file in self.exact:
            name = file.lower().rpartition("/")[2]
            for key in {file.lower(), name, name.rpartition(".")[0]}:
                self.loose[key] = None if key in self.loose else file

    def find(self, name: str) -> str | None:
        name = name.replace("\\", "/")
        if name in self.exact:
            return name
        parts = PurePosixPath(name.lower()).parts
        tails = ("/".join(parts[start:]) for start in range(len(parts)))
        return next((self.loose[tail] for tail in tails if tail in self.loose), None)


def _rows(text: str, separator: str, path: Path) -> list[tuple[int, list[str]]]:
    """The line number and the cells of each row that is neither empty nor a comment."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise RobenchError(f"{path}, line {reader.line_num}: {error}.") from error
    return [(line, row) for line, row in rows if any(row) and not row[0].startswith("# ")]


def _detect_format(text: str, finder: _FileFinder, path: Path) -> _TableFormat:
    """Find the separator and the columns from the file's first lines: by a header, or else by a row that names an
    image.
    """
    if not text.strip():
        raise RobenchError(f"{path} is empty. Put the labels into it, or delete it.")
    top = "\n".join(text.lstrip().split("\n", 200)[:200])
    for separator in SEPARATORS:
        for index, (line, row) in enumerate(_rows(top, separator, path)):
            header = [normal_header(cell) for cell in row]
            files = [header.index(name) for name in FILE_COLUMNS if name in header]
            labels = [header.index(name) for name in (*LABEL_COLUMNS, KAGGLE_COLUMN) if name in header]
            # With spaces for separators, a title's words could pass for a header.
            if files and labels and (separator != " " or len(row) == 2):
                if header.count(header[labels[0]]) > 1:
                    raise RobenchError(f"{path}, line {line}: two columns are called '{row[labels[0]]}'. Keep one.")
                return _TableFormat(
                    separator,
                    first_row=index + 1,
                    file_column=files[0],
                    label_column=labels[0],
                    label_is_first_word=header[labels[0]] == KAGGLE_COLUMN,
                )
            if len(row) >= 2 and (finder.find(row[0]) or _looks_like_image(row[0], separator)):
                # Tiny ImageNet follows a WordNet id with a box.
                if sum(map(bool, row)) > 2 and not re.fullmatch(r"n\d{8}", row[1]):
                    raise RobenchError(f"{path} has more than two columns. Call two of them 'file' and 'label'.")
                return _TableFormat(separator, first_row=index, file_column=0, label_column=1)
    if all(word.isdecimal() for word in top.split()):
        raise RobenchError(
            f"{path} has numbers alone, like ImageNet's devkit, and not two columns with file names.\n{DEVKIT_ADVICE}"
        )
    raise RobenchError(
        f"{path} does not pair images with labels. It needs two columns, the file name and then the label, "
        "or a header with 'file' and 'label'."
    )


def _looks_like_image(cell: str, separator: str) -> bool:
    return cell.lower().endswith(IMAGE_SUFFIXES) and not set(cell) & set(SEPARATORS.replace(separator, "").strip(" "))


def _normal_label(label: str) -> str:
    """One spelling for labels that mean the same, such as "3", "3.0" and "3.0e+00"."""
    if re.fullmatch(r"n\d{8}", seen := visible_text(label), re.IGNORECASE):
        return seen.lower()
    if re.fullmatch(r"\d{1,3}([ ']\d{3})+", seen):
        return re.sub(r"\D", "", seen)
    if re.fullmatch(r"\d+([.,]\d+)?([eE]\+?\d{1,2})?", seen):  # spreadsheets turn 3 into 3.0, numpy into 3.0e+00
        number = Decimal(seen.replace(",", "."))
        return str(int(number)) if number == int(number) else label
    return label if label.isprintable() else seen  # invisible characters must not affect the class order


def is_split_header(header: str) -> bool:
    """Whether a column with this header may say which split each row belongs to."""
    return normal_header(header) in (*SPLIT_HEADERS, *AMBIGUOUS_HEADERS, *BOOLEAN_HEADERS)


def rows_by_split(header: str, values: Sequence[object], origin: object) -> dict[str, np.ndarray] | None:
    """The row indices of "train" and "val", or None if the column turns out to mean something else.

    The test rows serve as "val" if there are no validation rows.
    """
    header = normal_header(header)
    words = np.array([str(value).strip().lower() for value in values])
    meaning = {word: _split_meant(word, header) for word in map(str, np.unique(words))}
    if header in AMBIGUOUS_HEADERS and not any(meaning.values()):
        return None
    if unclear := [repr(word) for word, split in meaning.items() if split is None]:
        raise RobenchError(
            f"{origin} has {some(unclear)} in its column '{header}', so it is not clear which rows are for training.\n"
            "Mark each row train, val or test, or take the column out."
        )
    found = {
        split: np.flatnonzero(np.isin(words, [word for word in meaning if meaning[word] == split]))
        for split in SPLITS
        if split in meaning.values()
    }
    if "test" in found:
        found.setdefault("val", found.pop("test"))
    return found


def _split_meant(word: str, header: str) -> str | None:
    if header not in BOOLEAN_HEADERS:
        return next((split for split, pattern in SPLITS.items() if re.fullmatch(pattern, word)), None)
    if_yes, if_no = BOOLEAN_HEADERS[header]
    if word in ("true", "1", "yes"):
        return if_yes
    return if_no if word in ("false", "0", "no") else None


def normal_header(header: str) -> str:
    """A header in lower case, with its letters only."""
    return re.sub(r"[^a-z]", "", header.lower())
