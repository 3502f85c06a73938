"""Label files and class lists, as people save them."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from pathlib import Path, PurePosixPath

from robench.core.errors import RobenchError, some, unknown
from robench.core.files import read_text
from robench.core.suffixes import IMAGE_SUFFIXES
from robench.data.spelling import as_meant, as_seen, refuse_twins
from robench.data.split_column import may_tell_splits, plain_header, rows_by_split

MAX_MEGABYTES = 256
SEPARATORS = ",;\t| "
# Header names without case, spaces or punctuation, the likeliest first.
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
KAGGLE_COLUMN = "predictionstring"
DEVKIT_FIRST_IDS = (["490", "361"], ["489", "360"])  # of the first two validation images, from 1 and from 0
DEVKIT_ADVICE = (
    "The devkit's class order is not the one that models use. Label by WordNet id, as LOC_val_solution.csv does."
)
CLASS_LISTS = ("kaggle", "cmc")


def read_labels(path: Path, files: Sequence[str]) -> dict[str, str]:
    """The label of each of `files` (paths relative to the image folder) that the label file lists."""
    text = read_text(path, MAX_MEGABYTES)
    finder = _FileFinder(files)
    separator, start, file_column, label_column, first_word = _layout(text, finder, path)
    labels: dict[str, str] = {}
    spelling: dict[str, str] = {}
    grouped, has_plain_numbers = None, False
    for line, row in _rows(text, separator, path)[start:]:
        name, label = (row[column] if column < len(row) else "" for column in (file_column, label_column))
        if (file := finder.find(name)) is None:
            raise RobenchError(f"{path}, line {line}: '{name}' names no single image in the folder.")
        if not label:
            raise RobenchError(f"{path}, line {line}: '{name}' has no label.")
        if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", label):
            grouped = grouped or (line, label)
        elif label.isdecimal():
            has_plain_numbers = True
        label = _normal_label(label.split()[0] if first_word else label)
        label = spelling.setdefault(as_seen(label), label)
        if labels.setdefault(file, label) != label:
            raise RobenchError(f"{path}, line {line}: '{name}' is labelled both '{labels[file]}' and '{label}'.")
    if not labels:
        raise RobenchError(f"{path} has a header but no labels.")
    if grouped and has_plain_numbers:
        raise RobenchError(
            f"{path}, line {grouped[0]}: '{grouped[1]}' may have a thousands separator. Write digits alone."
        )
    refuse_twins(set(labels.values()), path)
    _refuse_devkit_ids(labels, path)
    return labels


def files_by_split(path: Path, files: Sequence[str]) -> dict[str, frozenset[str]] | None:
    """Those of `files` that a column of the label file puts into `train` and `val`. None without such a column."""
    text, finder = read_text(path, MAX_MEGABYTES), _FileFinder(files)
    separator, start, file_column, *_ = _layout(text, finder, path)
    rows = [row for _, row in _rows(text, separator, path)]
    for column, header in enumerate(rows[start - 1] if start else ()):
        values = [row[column] if column < len(row) else "" for row in rows[start:]] if may_tell_splits(header) else []
        if values and (found := rows_by_split(header, values, path)):
            names = [row[file_column] if file_column < len(row) else "" for row in rows[start:]]
            return {split: frozenset(finder.find(names[index]) or "" for index in own) for split, own in found.items()}
    return None


def _refuse_devkit_ids(labels: Mapping[str, str], path: Path) -> None:
    first = {
        file: label for file, label in labels.items() if re.search(r"ILSVRC2012_val_0000000[12]\.", file, re.IGNORECASE)
    }
    if [label for _, label in sorted(first.items())] in DEVKIT_FIRST_IDS:
        raise RobenchError(f"{path} has the ids of ImageNet's devkit. {DEVKIT_ADVICE}")


def read_class_list(name_or_path: str) -> tuple[str, ...]:
    """Class names in order, one a line. `kaggle` and `cmc` are the two ImageNet-100 lists."""
    path = Path(name_or_path).expanduser()
    if name_or_path.lower() in CLASS_LISTS:
        path = Path(__file__).with_name(f"imagenet100-{name_or_path.lower()}.txt")
    elif not path.is_file():
        raise unknown("class list or file", name_or_path, CLASS_LISTS)
    lines = [line.strip(' \t,;"') for line in read_text(path, MAX_MEGABYTES).splitlines()]
    lines = [line for line in lines if as_seen(line) and not line.startswith("#")]
    # Lists of WordNet ids often carry a header, and words after each id.
    ids = [match[0].lower() for line in lines if (match := re.match(r"n\d{8}\b", as_seen(line), re.IGNORECASE))]
    names = ids if ids and len(ids) >= len(lines) - 1 and as_meant(lines[-1]).startswith(ids[-1]) else lines
    if names and plain_header(names[0]) in ("class", "classes", "classname", "label", "labels"):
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
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise RobenchError(f"{path}, line {reader.line_num}: {error}.") from error
    return [(line, row) for line, row in rows if any(row) and not row[0].startswith("# ")]


def _layout(text: str, finder: _FileFinder, path: Path) -> tuple[str, int, int, int, bool]:
    """Separator, first data row, file column, label column, and whether the label is its cell's first word."""
    if not text.strip():
        raise RobenchError(f"{path} is empty. Put the labels into it, or delete it.")
    top = "\n".join(text.lstrip().split("\n", 200)[:200])
    for separator in SEPARATORS:
        for index, (line, row) in enumerate(_rows(top, separator, path)):
            header = [plain_header(cell) for cell in row]
            files = [header.index(name) for name in FILE_COLUMNS if name in header]
            labels = [header.index(name) for name in (*LABEL_COLUMNS, KAGGLE_COLUMN) if name in header]
            # With spaces for separators, a title's words could pass for a header.
            if files and labels and (separator != " " or len(row) == 2):
                if header.count(header[labels[0]]) > 1:
                    raise RobenchError(f"{path}, line {line}: two columns are called '{row[labels[0]]}'. Keep one.")
                return separator, index + 1, files[0], labels[0], header[labels[0]] == KAGGLE_COLUMN
            if len(row) >= 2 and (finder.find(row[0]) or _looks_like_image(row[0], separator)):
                # Tiny ImageNet follows a WordNet id with a box.
                if sum(map(bool, row)) > 2 and not re.fullmatch(r"n\d{8}", row[1]):
                    raise RobenchError(f"{path} has more than two columns. Call two of them 'file' and 'label'.")
                return separator, index, 0, 1, False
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
    if re.fullmatch(r"n\d{8}", seen := as_seen(label), re.IGNORECASE):
        return seen.lower()
    if re.fullmatch(r"\d{1,3}([ ']\d{3})+", seen):
        return re.sub(r"\D", "", seen)
    if re.fullmatch(r"\d+([.,]\d+)?([eE]\+?\d{1,2})?", seen):  # spreadsheets turn 3 into 3.0, numpy into 3.0e+00
        number = Decimal(seen.replace(",", "."))
        return str(int(number)) if number == int(number) else label
    return label if label.isprintable() else seen  # what cannot be seen must not decide the classes' order
