"""Plain text in columns, for a terminal."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from robench.results.measurement import measurement_of
from robench.results.metric import METRICS
from robench.results.number_formats import three_digits

SCORE_HEADINGS = ("correct", "accuracy", "95% interval", "GMACs", "fixation")


def in_columns(header: Sequence[str], rows: Sequence[Sequence[Any]], left: Sequence[int] = (0,)) -> Iterator[str]:
    """Align a table. `left` lists the columns of text. A column that is empty in every row is dropped."""
    lines = [[str(value) for value in line] for line in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    shown = [index for index in range(len(header)) if not rows or any(line[index] for line in lines[1:])]
    for line in lines:
        cells = (line[i].ljust(widths[i]) if i in left else line[i].rjust(widths[i]) for i in shown)
        yield "  ".join(cells).rstrip()


def number(value: float | None, pattern: str = ".1f") -> str:
    """Empty for a value that is missing."""
    return "" if value is None or pd.isna(value) else format(value, pattern)


def scores(row: Any) -> list[str]:
    """The cells of a measurement's row under SCORE_HEADINGS."""
    if not row.n:
        return [""] * len(SCORE_HEADINGS)
    interval = f"{row.ci_low:.1f} to {row.ci_high:.1f}"
    costs = number(row.gmacs, ".4g"), number(row.fixation, ".2f")
    return [f"{row.correct}/{row.n}", number(row.accuracy), interval, *costs]


def remark(row: Any) -> str:
    if pd.notna(row.skipped_because):
        return f"skipped: {row.skipped_because}"
    return f"FLAGGED: {'; '.join(row.flags)}" if row.flags else ""


def explained_columns(rows: pd.DataFrame) -> Iterator[str]:
    """Explain the column that only some models have."""
    if rows["fixation"].notna().any():
        yield f"Fixation: {METRICS['fixation'].meaning[0].lower()}{METRICS['fixation'].meaning[1:]}"


def plain_table(rows: pd.DataFrame) -> Iterator[str]:
    """A line for each row, for a measurement that has no text of its own."""
    metric = METRICS[measurement_of(rows["kind"].iloc[-1]).metric]
    if metric.name in SCORE_HEADINGS:
        headings, values = SCORE_HEADINGS, [scores(row) for row in rows.itertuples()]
    else:
        headings = ("images", metric.heading.lower())  # type: ignore[assignment]
        values = [[str(n), three_digits(value)] for n, value in zip(rows["n"], rows[metric.name], strict=True)]
    lines = [
        [row.model, row.data, row.changes, *own, remark(row)]
        for row, own in zip(rows.itertuples(), values, strict=True)
    ]
    yield from in_columns(["model", "data", "settings", *headings, ""], lines, left=(0, 1, 2, 3 + len(headings)))
    yield from explained_columns(rows)
