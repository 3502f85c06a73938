"""Reading label files and class lists, in the forms in which people save them.

A label file has two columns, file and label, or a header that names them. The separator, the header's letter case,
blank rows, a title and a byte order mark make no difference. It has at most 256 MB of UTF-8. Here and in Parquet, a
column such as `split` or `is_valid` says which images are for validation.

If integer labels could count from 0 or from 1, `data add --first-label` must say which. The ids of ImageNet's devkit
are in another order than models use, so label by WordNet id instead.

A header may also name a class over each column of ones and zeros, as in Roboflow's `_classes.csv`. If those columns are
not in alphabetical order, give the model's order with `data add --classes FILE`. The same records may be in JSON or
JSON Lines, as in Hugging Face's `metadata.jsonl`, or be one object from file names to labels.

Class names that differ only in letter case, Unicode form or invisible characters count as one class across splits and
class lists. Within one split they are an error, unless they are single letters or `data add --classes FILE` lists both.
"""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from robench.core.class_names import as_meant, refuse_lookalike_names, visible_text
from robench.core.data_names import IMAGE_SUFFIXES
from robench.core.errors import RobenchError, some, unknown
from robench.core.files import read_text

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
KAGGLE_COLUMN = "predictionstring"
"""Kaggle's ImageNet files follow the label with bounding boxes, in the same cell."""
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
    KAGGLE_COLUMN,
)
"""Headers of the column of labels, likewise."""
YES_OR_NO = {"true": 1, "yes": 1, "1": 1, "false": 0, "no": 0, "0": 0, "": 0}
"""The cells of a column that stands for one class."""
ROBOFLOW_NO_LABEL = "Unlabeled"
"""The one-hot column in which Roboflow marks the images that have no class."""
NO_NUMBER = re.compile(r"nan|-?inf(inity)?|<?n/?a>?|null|none|#.+|[-?]", re.IGNORECASE)
"""What spreadsheets and pandas write for a missing number."""
JSON_SUFFIXES = (".json", ".jsonl")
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


Rows = list[tuple[int, list[str]]]
"""The line number and the cells of each row."""


class Labels(NamedTuple):
    """What a label file says."""

    of_files: dict[str, str]
    columns: Sequence[str]
    """The classes of a one-hot file, in its order. Some may have no image."""


@dataclass(frozen=True)
class _Table:
    """The rows of a label file after any title and header, with the name and the label in each."""

    header: Sequence[str]
    rows: Rows
    names: Sequence[str]
    labels: Sequence[str]
    used: Collection[int]
    """The places of the columns that those come from."""
    class_columns: Sequence[str] = ()

    def column(self, place: int) -> list[str]:
        return [_cell(row, place) for _, row in self.rows]


def read_labels(path: Path, files: Sequence[str]) -> Labels:
    """Read the label of each of `files` that a label file lists. `files` are relative image paths."""
    finder = _FileFinder(files)
    table = _read_table(path, finder)
    labels: dict[str, str] = {}
    # Of several spellings the plain one names the class, and so decides its place in the order.
    spelling = {label: label for label in map(_normal_label, set(table.labels)) if label == visible_text(label)}
    present = [label for label in spelling if label and not NO_NUMBER.fullmatch(label)]
    are_numbers = bool(present) and all(map(str.isdecimal, present))
    ambiguous_number = None  # such as 1.000, which is 1 or 1000
    has_plain_numbers = False
    for (line, _), name, label in zip(table.rows, table.names, table.labels, strict=True):
        if (file := finder.find(name)) is None:
            raise RobenchError(f"{path}, line {line}: '{name}' names no single image in the folder.")
        if not label or (are_numbers and NO_NUMBER.fullmatch(label)):
            raise RobenchError(f"{path}, line {line}: '{name}' has no label.")
        if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", label):
            ambiguous_number = ambiguous_number or (line, label)
        elif label.isdecimal():
            has_plain_numbers = True
        label = _normal_label(label)
        label = spelling.setdefault(visible_text(label), label)
        if labels.setdefault(file, label) != label:
            raise RobenchError(f"{path}, line {line}: '{name}' is labelled both '{labels[file]}' and '{label}'.")
    if not labels:
        raise RobenchError(f"{path} has a header but no labels.")
    if ambiguous_number and has_plain_numbers:
        line, label = ambiguous_number
        raise RobenchError(f"{path}, line {line}: '{label}' may have a thousands separator. Write digits alone.")
    refuse_lookalike_names(set(labels.values()), path)
    _refuse_devkit_ids(labels, path)
    return Labels(labels, [spelling.get(visible_text(name), name) for name in table.class_columns])


def files_by_split(path: Path, files: Sequence[str]) -> dict[str, frozenset[str]] | None:
    """Divide `files` into "train" and "val" by a column of the label file. None if it has no such column."""
    finder = _FileFinder(files)
    table = _read_table(path, finder)
    for column, header in enumerate(table.header):
        if not table.rows or not is_split_header(header):
            continue
        if splits := rows_by_split(header, table.column(column), path):
            paths = [finder.find(name) or "" for name in table.names]
            return {split: frozenset(paths[index] for index in indices) for split, indices in splits.items()}
    return None


def what_is_scored(path: Path) -> object:
    """All that a measurement takes from a label file: not its other columns, nor the order of its rows.

    None where only the images could tell which columns those are.
    """
    try:
        table = _read_table(path, _FileFinder(()))
    except RobenchError:
        return None
    file_columns = _columns_called(table.header, FILE_COLUMNS)
    if table.header and not file_columns:  # that may be a row whose name has no suffix
        return None
    deciding = [place for place, header in enumerate(table.header) if is_split_header(header)]
    deciding += [0, *file_columns] if table.class_columns else []  # any of which may name the images
    cells = zip(table.names, table.labels, *map(table.column, deciding), strict=True)
    return sorted(cells), table.class_columns, [table.header[place] for place in deciding]


def listed_for(files: Sequence[str], classes: Sequence[str], path: Path) -> tuple[list[str], dict[str, list[str]]]:
    """Each image's name as a label file spells it, and the file's other columns by their headers."""
    table = _read_table(path, _FileFinder(files))
    places = [place for place in _places_of(files, table.names) if place is not None]
    pairs = {(table.labels[place], name) for place, name in zip(places, classes, strict=False)}
    labels = {(as_meant(_normal_label(label)), name) for label, name in pairs}
    if len(set(places)) < len(files) or len(labels) > len(set(classes)):
        raise RobenchError(f"The rows of {path.name} cannot be matched to the scored images. Measure on it again.")
    others: dict[str, list[str]] = {}
    for column, header in enumerate(table.header):
        if header and column not in table.used:
            others.setdefault(header, [_cell(table.rows[place][1], column) for place in places])
    return [table.names[place] for place in places], others


def _places_of(files: Sequence[str], names: Sequence[str]) -> list[int | None]:
    """Each file's row. The files may be a sample, in which `_FileFinder` would take another folder's 1.jpg too."""
    names = [name.replace("\\", "/") for name in names]
    places = {name: place for place, name in enumerate(names)}
    plain = [places.get(file, places.get(file.partition("/")[2])) for file in files]
    if None not in plain:
        return plain
    longest_first = sorted(enumerate(names), key=lambda each: -each[1].count("/"))  # so that the shortest is kept
    places = {ending: place for place, name in longest_first for ending in _endings(name)} | places
    return [next((places[key] for key in (file, *_endings(file)) if key in places), None) for file in files]


def _endings(name: str) -> list[str]:
    """The ends of a path in lower case, the longest first, each with and without its suffix."""
    parts = name.lower().split("/")
    endings = ["/".join(parts[start:]) for start in range(len(parts))]
    if not parts[-1].endswith(IMAGE_SUFFIXES):
        return endings
    return [form for ending in endings for form in (ending, ending.rpartition(".")[0])]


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

    @cached_property
    def loose(self) -> dict[str, str | None]:
        found: dict[str, str | None] = {}
        for file in self.exact:
            name = file.lower().rpartition("/")[2]
            for key in {file.lower(), name, name.rpartition(".")[0]}:
                found[key] = None if key in found else file
        return found

    def find(self, name: str) -> str | None:
        name = name.replace("\\", "/")
        if name in self.exact:
            return name
        parts = PurePosixPath(name.lower()).parts
        tails = ("/".join(parts[start:]) for start in range(len(parts)))
        return next((self.loose[tail] for tail in tails if tail in self.loose), None)


def _rows(text: str, separator: str, path: Path) -> Rows:
    """The rows that are neither empty nor a comment."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        rows = [(reader.line_num, list(map(str.strip, row))) for row in reader]
    except csv.Error as error:
        raise RobenchError(f"{path}, line {reader.line_num}: {error}.") from error
    return [(line, row) for line, row in rows if any(row) and not row[0].startswith("# ")]


def _json_rows(text: str, path: Path) -> Rows:
    """A header and the rows of JSON Lines, of a list of records, or of an object from file names to labels."""
    try:
        is_lines = path.suffix.lower() == ".jsonl"
        content = [json.loads(line) for line in text.splitlines() if line.strip()] if is_lines else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RobenchError(f"{path} is not valid JSON: {error}.") from error
    records = (
        [{"file": key, "label": value} for key, value in content.items()] if isinstance(content, dict) else content
    )
    if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
        return []
    keys = list(dict.fromkeys(key for record in records for key in record))
    cells = [[record.get(key) for key in keys] for record in records]
    rows = [[str(cell).strip() if isinstance(cell, str | int | float) else "" for cell in row] for row in cells]
    return list(enumerate([keys, *rows]))


def _read_table(path: Path, finder: _FileFinder) -> _Table:
    """Find the separator and the columns from the file's first lines: by a header, or by a row that names an image."""
    text = read_text(path, MAX_MEGABYTES)
    if not text.strip():
        raise RobenchError(f"{path} is empty. Put the labels into it, or delete it.")
    top = "\n".join(text.lstrip().split("\n", 200)[:200])
    if path.suffix.lower() in JSON_SUFFIXES:
        rows = _json_rows(text, path)
        if (first := _first_row_of_data(rows, ",", finder)) is not None:
            return _with_columns(rows[:first], rows[first:], finder, path)
    else:
        for separator in SEPARATORS:
            if (first := _first_row_of_data(_rows(top, separator, path), separator, finder)) is not None:
                rows = _rows(text, separator, path)
                return _with_columns(rows[:first], rows[first:], finder, path)
    if all(word.isdecimal() for word in top.split()):
        raise RobenchError(
            f"{path} has numbers alone, like ImageNet's devkit, and not two columns with file names.\n{DEVKIT_ADVICE}"
        )
    raise RobenchError(
        f"{path} does not pair images with labels. It needs two columns, the file name and then the label, "
        "or a header with 'file' and 'label'."
    )


def _columns_called(header: Sequence[str], names: Sequence[str]) -> list[int]:
    normal = [normal_header(cell) for cell in header]
    return [normal.index(name) for name in names if name in normal]


def _first_row_of_data(rows: Rows, separator: str, finder: _FileFinder) -> int | None:
    """The place of the first row after a header, or else of the first that names an image."""
    file_columns: list[int] = []
    for index, (_, row) in enumerate(rows):
        names = [_cell(row, column) for column in (0, *file_columns)]
        file_columns = _columns_called(row, FILE_COLUMNS)
        # With spaces for separators, a title's words could pass for a header.
        if file_columns and _columns_called(row, LABEL_COLUMNS) and (separator != " " or len(row) == 2):
            return index + 1
        below = rows[index + 1][1] if index + 1 < len(rows) else []
        if file_columns and separator != " " and sum(_yes_or_no(cell) >= 0 for cell in below if cell) > 1:
            return index + 1
        if len(row) >= 2 and any(finder.find(cell) or _looks_like_image(cell, separator) for cell in names):
            return index
    return None


def _with_columns(above: Rows, rows: Rows, finder: _FileFinder, path: Path) -> _Table:
    """Choose the columns of the file names and the labels, by the header that is the last row `above`."""
    line, header = above[-1] if above else (0, [])
    file_columns, label_columns = _columns_called(header, FILE_COLUMNS), _columns_called(header, LABEL_COLUMNS)
    first = rows[0][1] if rows else []
    # A column called "image" or "id" may be a class, or a running number.
    naming = (column for column in (*file_columns, 0) if finder.find(_cell(first, column)))
    file_column = file_columns[0] if file_columns and label_columns else next(naming, (*file_columns, 0)[0])

    def column(index: int) -> list[str]:
        return [_cell(row, index) for _, row in rows]

    classes = _class_columns(header, rows, file_column)
    marks = np.array(list(classes.values())).T
    if len(classes) > 2 and one_hot_indices(marks) is not None:
        label_columns = []  # one of the classes is called "target" or the like
    if file_columns and label_columns:
        name = normal_header(header[label_columns[0]])
        if list(map(normal_header, header)).count(name) > 1:
            raise RobenchError(f"{path}, line {line}: two columns are called '{header[label_columns[0]]}'. Keep one.")
        labels = column(label_columns[0])
        if name == KAGGLE_COLUMN:
            labels = [label.split()[0] if label else "" for label in labels]
        return _Table(header, rows, column(file_column), labels, (file_column, label_columns[0]))
    if len(classes) > 1:
        names = [_normal_label(header[index]) for index in classes]
        refuse_lookalike_names(names, path)
        for (line, row), count in zip(rows, marks.sum(axis=1), strict=True):
            if count != 1:
                raise RobenchError(
                    f"{path}, line {line}: '{_cell(row, file_column)}' is marked in {count} of the one-hot columns "
                    f"({some(names)}). Each image needs exactly one class."
                )
        names = ["" if name == ROBOFLOW_NO_LABEL else name for name in names]
        labels = [names[index] for index in marks.argmax(axis=1)]
        return _Table(header, rows, column(file_column), labels, (file_column, *classes), list(filter(None, names)))
    # Tiny ImageNet follows a WordNet id with a box.
    if sum(map(bool, first)) > 2 and not re.fullmatch(r"n\d{8}", first[1]):
        raise RobenchError(
            f"{path} has more than two columns. Call two of them 'file' and 'label', or name a class over each "
            "one-hot column."
        )
    if file_column:  # what comes before the name may be a running number
        raise RobenchError(f"{path} has no column called 'label'. Give that name to the one with the classes.")
    return _Table(header, rows, column(0), column(1), (0, 1))


def _class_columns(header: Sequence[str], rows: Rows, file_column: int) -> dict[int, list[int]]:
    """The columns that have a name and hold only yes and no, as ones and zeros."""
    found = {}
    for index, name in enumerate(header if rows else ()):
        if index == file_column or not name or normal_header(name) in BOOLEAN_HEADERS:
            continue
        cells = [_cell(row, index) for _, row in rows]
        marks = {cell: _yes_or_no(cell) for cell in set(cells)}
        if -1 not in marks.values() and any(marks):
            found[index] = [marks[cell] for cell in cells]
    return found


def _yes_or_no(cell: str) -> int:
    """1 or 0, or -1 for any other value."""
    return YES_OR_NO.get(_normal_label(cell).lower(), -1)


def _looks_like_image(cell: str, separator: str) -> bool:
    return cell.lower().endswith(IMAGE_SUFFIXES) and not set(cell) & set(SEPARATORS.replace(separator, "").strip(" "))


def _normal_label(label: str) -> str:
    """One spelling for labels that mean the same, such as "3", "3.0" and "3.0e+00"."""
    if re.fullmatch(r"n\d{8}", seen := visible_text(label), re.IGNORECASE):
        return seen.lower()
    if re.fullmatch(r"\d{1,3}([ ']\d{3})+", seen):
        return re.sub(r"\D", "", seen)
    if re.fullmatch(r"\d+([.,]\d+)?([eE][+-]?\d{1,2})?", seen):  # spreadsheets turn 3 into 3.0, numpy into 3.0e+00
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
