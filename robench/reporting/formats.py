"""A table as CSV, as Markdown and for a terminal, and the notes that all formats share. Users' names stay text."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby, product, zip_longest

import pandas as pd

from robench.core.flags import ADAPTED, FLAG, VERDICTS, plain_flag
from robench.core.terminal import INDENT, WIDTH, fold, is_verbose, width_of, wrap
from robench.reporting.table import WORDS, Column, Row, Table
from robench.results.grid import Cell
from robench.results.selector import condition_title
from robench.results.worst_case import revision_note

MARK = "*"

# For a table that is too wide for a terminal.
GAP = 2
HEADING_WIDTHS = (WIDTH, 24, 16, 12)
NARROW, NARROWEST = 30, 20
"""Cells are folded to the first to save a block, and to the second to keep the table in one."""


def safe_csv(frame: pd.DataFrame) -> str:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""

    def as_text(value: object) -> object:
        if not isinstance(value, str):
            return value
        value = value.replace("\r", " ")  # the writer would not quote it, and readers end the row there
        return f"'{value}" if value.startswith(("=", "+", "-", "@", "\t")) else value

    frame = frame.rename(columns=as_text)
    for name in frame.columns[[not pd.api.types.is_numeric_dtype(kind) for kind in frame.dtypes]]:
        frame[name] = frame[name].map(as_text)
    return str(frame.to_csv(index=False, float_format="%.6g", lineterminator="\n"))


def flag_mark(cell: Cell) -> str:
    """One mark for a number that is in doubt, and another for one that an adaptive attack reached."""
    if not cell.flags:
        return ""
    return ADAPTED if cell.is_adapted else FLAG


def suffix(table: Table, row: Row, cell: Cell) -> str:
    """What follows a number: its seeds and images where those vary, and the mark of a flag."""
    seeds = f" ({cell.seeds})" if cell.seeds and table.seeds is None else ""
    images = f" [n={cell.images}]" if cell.sample and table.mixes_samples(row) and not table.counts_images else ""
    return seeds + flag_mark(cell) + images


def footnote(table: Table) -> str:
    """Explain the deviations and marks, and say which cells other results have revised."""
    if not table.cells:
        return "Nothing in this table is measured."
    seeds = table.seeds
    text = {
        None: "Mean ± standard deviation over seeds, with their number in brackets.",
        1: "One run each (1 seed).",
    }.get(seeds, f"Mean ± standard deviation over {seeds} seeds.")
    if not any(cell.seeds for cell in table.cells.values()):
        text = ""
    if table.counts_images and any(map(table.mixes_samples, table.rows)):
        text += " The columns were not all measured on the same images."
    elif any(map(table.mixes_samples, table.rows)):
        text += (
            " A row with [n=...] was not measured on the same images throughout, and n is each cell's number of images."
        )
    for mark, meaning in VERDICTS.items():
        marked = [cell for cell in table.cells.values() if flag_mark(cell) == mark]
        if flags := dict.fromkeys(plain_flag(flag) for cell in marked for flag in cell.flags):
            text += f" {mark} {meaning}: {'; '.join(flags)}."
    caveats = (result.caveat for cell in table.cells.values() for result in cell.sources)
    return " ".join([text, *filter(None, dict.fromkeys(caveats)), *_revisions(table)]).strip()


def _revisions(table: Table) -> list[str]:
    sources = (result for cell in table.cells.values() for result in cell.sources if result.revised_by)
    return list(
        dict.fromkeys(
            f"For {result.identity.model.name}, {condition_title(result.identity.condition)} is {note}."
            for result in sources
            if (note := revision_note(result))
        )
    )


def column_groups(columns: Iterable[Column]) -> list[tuple[str, int]]:
    """Each group with its width, or nothing if no column has a group."""
    groups = [(group, len(list(members))) for group, members in groupby(column[0] for column in columns)]
    return groups if any(group for group, _ in groups) else []


def cell_fields(cell: Cell | None) -> dict[str, object]:
    return {key: getattr(cell, key, None) for key in ("mean", "std", "seeds", "images")} | {
        "ci_low": cell and cell.low,
        "ci_high": cell and cell.high,
        "flags": cell and "; ".join(cell.flags),
        "adapted": cell and cell.is_adapted,
    }


def to_frame(table: Table, data: str, published: Table | None = None) -> pd.DataFrame:
    """Long form: one line per cell, at full precision."""
    lines = []
    for row in table.rows:
        for column in table.number_columns:
            cell = table.cells.get((row, column))
            line: dict[str, object] = {"data": data}
            line |= {title.lower(): name for title, name in zip(table.row_titles, row, strict=True)}
            line["column"] = " ".join(filter(None, column))
            line |= cell_fields(cell)
            line["same_images_in_row"] = not table.mixes_samples(row)
            line |= {each[1].lower(): table.texts.get((row, each)) for each in filter(table.is_text, table.columns)}
            if published:
                line["published"] = getattr(published.cells.get((row, column)), "mean", None)
            lines.append(line)
    return pd.DataFrame(lines, columns=None if lines else ["data", "column", "mean", "std", "seeds"])


def markdown_text(text: str) -> str:
    # An underscore inside a word is no markup, and names are full of them.
    return re.sub(r"[\\`*\[\]<>|&$~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.splitlines()))


def aligned(header: Sequence[str], rows: Sequence[Sequence[str]], left: int) -> str:
    """A Markdown table that also reads well as plain text. The first `left` columns are not numbers."""
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * width if index < left else "-" * (width - 1) + ":" for index, width in enumerate(widths)]
    return "\n".join(
        "| "
        + " | ".join(text.ljust(widths[i]) if i < left else text.rjust(widths[i]) for i, text in enumerate(line))
        + " |"
        for line in (header, rule, *rows)
    )


def image_counts(table: Table, columns: Iterable[Column]) -> list[str]:
    """The last row of a table that `counts_images`."""
    return ["Images", *[""] * (len(table.row_titles) - 1), *(str(table.images(each) or "") for each in columns)]


def _cell_text(table: Table, row: Row, column: Column, bold: str = "") -> str:
    """`bold` goes round the best of a column."""
    if (cell := table.cells.get((row, column))) is None:
        return table.texts.get((row, column), "")
    digits = table.columns[column]
    mean = f"{bold}{digits.mean(cell.mean)}{bold}" if (row, column) in table.best else digits.mean(cell.mean)
    mark = f" {MARK}" if (row, column) in table.significant else ""
    text = " ± ".join(filter(None, (mean, digits.deviation(cell.mean, cell.std)))) + mark + suffix(table, row, cell)
    interval = column in table.with_intervals and table.interval(row, column)
    return f"{text} ({interval})" if interval else text


def _heading(column: Column) -> str:
    return " ".join(column).strip().removeprefix("Accuracy ")


def to_markdown(table: Table) -> str:
    def text(row: Row, column: Column) -> str:
        plain = _cell_text(table, row, column, "**")
        return markdown_text(plain) if table.is_text(column) else plain

    header = [*table.row_titles, *(markdown_text(_heading(column)) for column in table.columns)]
    rows = [[*map(markdown_text, row), *(text(row, column) for column in table.columns)] for row in table.rows]
    if table.counts_images:
        rows.append(image_counts(table, table.columns))
    parts = [f"## {markdown_text(table.title)}", markdown_text(table.caption)]
    if rows:
        parts.append(aligned(header, rows, len(table.row_titles)))
    parts += [markdown_text(" ".join(notes)) for notes in ([*table.legend, footnote(table)], table.settings)]
    return "\n\n".join(filter(None, parts)) + "\n"


def to_terminal(table: Table) -> str:
    """As plain text that fits a screen. A column that is empty in every row is dropped."""
    rows = [
        [*row[: len(table.row_titles)], *(_cell_text(table, row, column) for column in table.columns)]
        for row in table.rows
    ]
    if table.counts_images:
        rows.append(image_counts(table, table.columns))
    headings = [(title, True) for title in table.row_titles]
    headings += [(_heading(column), digits is WORDS) for column, digits in table.columns.items()]
    columns = [
        _TextColumn(heading, [" ".join(row[place].split()) for row in rows], is_words)
        for place, (heading, is_words) in enumerate(headings)
        if not rows or any(row[place] for row in rows)
    ]
    blocks = "\n\n".join(map(_block_text, _fitted(columns, names=len(table.row_titles) or 1)))
    marks = re.sub(f" (?=[{FLAG}{ADAPTED}] )", "\n", footnote(table)) if table.cells else ""
    notes = [*table.legend, marks, *table.settings * is_verbose()]
    return "\n".join(filter(None, [wrap(table.title), wrap(table.caption), blocks, *map(wrap, notes)]))


@dataclass(frozen=True)
class _TextColumn:
    heading: str
    cells: Sequence[str]
    is_words: bool


Block = list[tuple[_TextColumn, int]]
"""Columns that stand side by side, each with its width."""


def _fitted(columns: Sequence[_TextColumn], names: int) -> list[Block]:
    """Fold the headings, and then the cells, no more than it takes. What is still too wide goes on in further blocks,
    which repeat the first `names` columns."""
    widest = [max(map(width_of, column.cells), default=1) for column in columns]
    headings = {
        most: [max(map(width_of, fold(column.heading, most, ""))) for column in columns] for most in HEADING_WIDTHS
    }
    layouts = []
    for most_for_cells, most in product(range(WIDTH, 10, -1), HEADING_WIDTHS):
        widths = [max(min(cells, most_for_cells), own) for cells, own in zip(widest, headings[most], strict=True)]
        sized = list(zip(columns, widths, strict=True))
        blocks = [sized[: names + 1]]
        for each in sized[names + 1 :]:
            if _width([*blocks[-1], each]) > WIDTH:
                blocks.append(sized[:names])
            blocks[-1].append(each)
        is_cramped = most_for_cells < (NARROW if len(blocks) > 1 else NARROWEST)
        layouts.append(((max(WIDTH, *map(_width, blocks)), is_cramped, len(blocks)), blocks))
    return min(layouts, key=lambda layout: layout[0])[1]


def _width(block: Block) -> int:
    return sum(width + GAP for _, width in block) - GAP


def _block_text(block: Block) -> str:
    def line(texts: Iterable[str]) -> str:
        padded = []
        for text, (column, width) in zip(texts, block, strict=True):
            padding = " " * (width - width_of(text))
            padded.append(text + padding if column.is_words else padding + text)
        return (" " * GAP).join(padded).rstrip()

    headings = [fold(column.heading, width, "")[::-1] for column, width in block]  # they end in the same line
    lines = [texts for texts in zip_longest(*headings, fillvalue="") if any(texts)][::-1]
    for row in zip(*([fold(cell, width, INDENT) for cell in column.cells] for column, width in block), strict=True):
        lines += zip_longest(*row, fillvalue="")
    return "\n".join(map(line, lines))
