"""A table as CSV, as Markdown and for a terminal, and the notes that all formats share. Users' names stay text."""

import re
import textwrap
from collections.abc import Iterable, Sequence
from itertools import groupby

import pandas as pd

from robench.core.flags import plain_flag
from robench.reporting.table import WORDS, Column, Row, Table
from robench.results.grid import Cell
from robench.results.selector import condition_title
from robench.results.worst_case import revision_note

FLAG = "†"
ADAPTED = "‡"
MARK = "*"
TERMINAL_WIDTH = 100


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
    meanings = {
        FLAG: "Not to be trusted",
        ADAPTED: "Reached by an adaptive attack, and fit to be used. Plain attacks fail on this model",
    }
    for mark, meaning in meanings.items():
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


def to_markdown(table: Table) -> str:
    def text(row: Row, column: Column) -> str:
        plain = _cell_text(table, row, column, "**")
        return markdown_text(plain) if table.is_text(column) else plain

    titles = [" ".join(filter(None, column)).removeprefix("Accuracy ") for column in table.columns]
    header = [*table.row_titles, *map(markdown_text, titles)]
    rows = [[*map(markdown_text, row), *(text(row, column) for column in table.columns)] for row in table.rows]
    if table.counts_images:
        rows.append(image_counts(table, table.columns))
    parts = [f"## {markdown_text(table.title)}", markdown_text(table.caption)]
    if rows:
        parts.append(aligned(header, rows, len(table.row_titles)))
    parts += [markdown_text(" ".join(notes)) for notes in ([*table.legend, footnote(table)], table.settings)]
    return "\n\n".join(filter(None, parts)) + "\n"


def to_terminal(table: Table) -> str:
    """Its title, its columns in plain text, and its legend. A column that is empty in every row is dropped."""
    columns = [([title, *(row[place] for row in table.rows)], True) for place, title in enumerate(table.row_titles)]
    for column, digits in table.columns.items():
        cells = [_cell_text(table, row, column) for row in table.rows]
        columns.append(([" ".join(column).strip(), *cells], digits is WORDS))
    padded = []
    for texts, is_words in columns:
        if any(texts[1:]) or not table.rows:
            width = max(map(len, texts))
            padded.append([text.ljust(width) if is_words else text.rjust(width) for text in texts])
    lines = ["  ".join(line).rstrip() for line in zip(*padded, strict=True)]
    legend = [textwrap.fill(sentence, TERMINAL_WIDTH) for sentence in table.legend]
    return "\n".join([*[table.title] * bool(table.title), *lines, *legend])
