"""A table as CSV, Markdown and LaTeX. Names that users chose stay text in each."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import fields
from itertools import groupby

import pandas as pd

from robench.core.condition import ABOUT_THE_RUN, Settings
from robench.core.threat import format_eps
from robench.reporting.table import Column, Contrast, Row, Table
from robench.results.flags import plain_flag
from robench.results.grid import Cell
from robench.results.norms import norm_of
from robench.results.store import Result

FLAG, MARK = "†", "*"
LATEX_ESCAPES = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    FLAG: r"$\dagger$",
}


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


def seed_count(table: Table) -> int | None:
    """The number of seeds, if all cells share it."""
    counts = {cell.seeds for cell in table.cells.values() if cell.seeds}
    return counts.pop() if len(counts) == 1 else None


def suffix(table: Table, row: Row, cell: Cell, table_seeds: int | None) -> str:
    seeds = f" ({cell.seeds})" if cell.seeds and table_seeds is None else ""
    images = f" [n={cell.images}]" if cell.sample and table.mixes_samples(row) and not table.counts_images else ""
    return seeds + (FLAG if cell.flags else "") + images


def footnote(table: Table) -> str:
    if not table.cells:
        return "Nothing in this table is measured."
    seeds = seed_count(table)
    text = {
        None: "Mean ± standard deviation over seeds, with their number in brackets.",
        1: "One run each (1 seed).",
    }.get(seeds, f"Mean ± standard deviation over {seeds} seeds.")
    if table.counts_images and any(map(table.mixes_samples, table.rows)):
        text += " The columns were not all measured on the same images."
    elif any(map(table.mixes_samples, table.rows)):
        text += (
            " A row with [n=...] was not measured on the same images throughout, and n is each cell's number of images."
        )
    if flags := dict.fromkeys(plain_flag(flag) for cell in table.cells.values() for flag in cell.flags):
        text += f" {FLAG} Not to be trusted: {'; '.join(flags)}."
    return text


def column_groups(columns: Iterable[Column]) -> list[tuple[str, int]]:
    """Each group with its width, or nothing if no column has a group."""
    groups = [(group, len(list(members))) for group, members in groupby(column[0] for column in columns)]
    return groups if any(group for group, _ in groups) else []


def to_frame(table: Table, data: str, published: Table | None = None) -> pd.DataFrame:
    """Long form: one line per cell, at full precision."""
    lines = []
    for row in table.rows:
        for column in table.columns:
            cell = table.cells.get((row, column))
            line: dict[str, object] = {"data": data}
            line |= {title.lower(): name for title, name in zip(table.row_titles, row, strict=True)}
            line["column"] = " ".join(filter(None, column))
            line |= {key: getattr(cell, key, None) for key in ("mean", "std", "seeds", "images")}
            line |= {
                "ci_low": cell and cell.low,
                "ci_high": cell and cell.high,
                "flags": cell and "; ".join(cell.flags),
            }
            line["same_images_in_row"] = not table.mixes_samples(row)
            if table.remarks:
                line[table.remark_title.lower()] = table.remarks.get(row)
            if table.counts_images:
                contrast = table.contrasts.get((row, column))
                line |= {"data": column[0] or data, "column": column[1], "best": (row, column) in table.best}
                line |= {each.name: getattr(contrast, each.name, None) for each in fields(Contrast)}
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


def _counts(table: Table) -> list[str]:
    return ["Images", *[""] * (len(table.row_titles) - 1), *(str(table.images(each) or "") for each in table.columns)]


def to_markdown(table: Table) -> str:
    seeds = seed_count(table)

    def text(row: Row, column: Column) -> str:
        if (cell := table.cells.get((row, column))) is None:
            return ""
        mean = table.columns[column].mean(cell.mean)
        parts = f"**{mean}**" if (row, column) in table.best else mean, table.columns[column].deviation(cell)
        mark = f" {MARK}" if table.is_significant(row, column) else ""
        return " ± ".join(filter(None, parts)) + mark + suffix(table, row, cell, seeds)

    titles = [" ".join(filter(None, column)).removeprefix("Accuracy ") for column in table.columns]
    header = [*table.row_titles, *map(markdown_text, titles)]
    rows = [[*map(markdown_text, row), *(text(row, column) for column in table.columns)] for row in table.rows]
    if table.remarks:
        header.append(table.remark_title)
        rows = [[*line, markdown_text(table.remarks.get(row, ""))] for line, row in zip(rows, table.rows, strict=True)]
    if table.counts_images:
        rows.append(_counts(table))
    parts = [f"## {markdown_text(table.title)}", markdown_text(table.caption)]
    if rows:
        parts.append(aligned(header, rows, len(table.row_titles)))
    return "\n\n".join([*parts, markdown_text(footnote(table))]) + "\n"


def latex_text(text: str) -> str:
    return "".join(LATEX_ESCAPES.get(character, character) for character in " ".join(text.splitlines()))


def to_latex(table: Table, label: str) -> str:
    """Needs booktabs and graphicx."""
    seeds, left = seed_count(table), len(table.row_titles)

    def text(row: Row, column: Column) -> str:
        if (cell := table.cells.get((row, column))) is None:
            return ""
        spread = rf"{{\scriptstyle\pm{table.columns[column].deviation(cell)}}}" if cell.std is not None else ""
        mean, mark = table.columns[column].mean(cell.mean), f"^{{{MARK}}}" if table.is_significant(row, column) else ""
        mean = rf"\mathbf{{{mean}}}" if (row, column) in table.best else mean
        return f"${mean}{spread}{mark}${latex_text(suffix(table, row, cell, seeds))}"

    lines = [rf"\begin{{tabular}}{{{'l' * left}{'r' * len(table.columns)}{'l' * bool(table.remarks)}}}", r"\toprule"]
    if groups := column_groups(table.columns):
        spans, rules, start = [], "", left + 1
        for group, width in groups:
            spans.append(rf"\multicolumn{{{width}}}{{c}}{{{latex_text(group)}}}")
            if group:
                rules += rf"\cmidrule(lr){{{start}-{start + width - 1}}}"
            start += width
        lines += [" & ".join([""] * left + spans) + r" \\", rules]
    titles = [*table.row_titles, *(name for _, name in table.columns), *[table.remark_title] * bool(table.remarks)]
    lines.append(" & ".join(map(latex_text, titles)) + r" \\")
    for index, row in enumerate(table.rows):
        continues = index > 0 and left > 1 and row[0] == table.rows[index - 1][0]
        if index == 0 or (left > 1 and not continues):
            lines.append(r"\midrule")
        names = ["" if continues else row[0], *row[1:]]
        values = [text(row, column) for column in table.columns]
        remark = [latex_text(table.remarks.get(row, ""))] * bool(table.remarks)
        lines.append(" & ".join([*map(latex_text, names), *values, *remark]) + r" \\")
    if table.counts_images:
        lines += [r"\midrule", " & ".join(_counts(table)) + r" \\"]
    caption = latex_text(f"{re.sub(r'^Table [0-9]+[.] ', '', table.title)}. {table.caption} {footnote(table)}")
    return "\n".join(
        [
            r"% \usepackage{booktabs,graphicx}",
            r"\begin{table*}[tp]",
            r"\centering",
            rf"\caption{{{caption}}}",
            rf"\label{{tab:{label.replace('_', '-')}}}",
            r"\smallskip",
            r"\sbox0{%",
            *lines,
            r"\bottomrule",
            r"\end{tabular}}",
            "% Shrink to the page, but never enlarge.",
            r"\ifdim\wd0>\linewidth\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi",
            r"\ifdim\dimexpr\ht0+\dp0>0.85\textheight\sbox0{\resizebox*{!}{0.85\textheight}{\usebox0}}\fi",
            r"\usebox0",
            r"\end{table*}",
            "",
        ]
    )


def settings_text(settings: Settings) -> str:
    return " ".join(
        f"{key}={value:.6g}" if isinstance(value, float) else f"{key}={value}" for key, value in settings.items()
    )


def attack_settings(result: Result) -> str:
    """Those that decide the accuracy, the bound first."""
    settings, norm = result.identity.condition.settings, norm_of(result)
    shown = {key: value for key, value in settings.items() if key not in ABOUT_THE_RUN}
    lengths = {
        key: format_eps(float(shown[key]), norm) for key in ("eps", "alpha") if isinstance(shown.get(key), int | float)
    }
    return settings_text(lengths | {key: value for key, value in shown.items() if key not in lengths})
