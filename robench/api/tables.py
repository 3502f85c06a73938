"""A user's own table. Nothing here imports torch or matplotlib."""

from collections.abc import Callable, Iterable
from typing import TypedDict, Unpack, overload

import pandas as pd

from robench.core.errors import unknown
from robench.core.keywords import checked_keywords, one_or_more
from robench.core.workspace import PathLike, Workspace
from robench.reporting.formats import safe_csv, to_frame, to_latex, to_markdown
from robench.reporting.own_table import own_table
from robench.reporting.table import Table
from robench.results.query import checked_choice
from robench.results.stored_results import read_named_sets

Names = str | Iterable[str] | None
Paths = PathLike | Iterable[PathLike] | None
FORMATS: dict[str, Callable[[Table, str], str]] = {
    "md": lambda table, _: to_markdown(table),
    "csv": lambda table, data: safe_csv(to_frame(table, data)),
    "tex": lambda table, _: to_latex(table, "robustness"),
}


class TableOptions(TypedDict, total=False):
    baseline: str | None
    preset: str | None
    flavor: str | None
    limit: int | None
    root: PathLike | None


@overload
def table(
    model: Names = None,
    condition: Names = None,
    data: Paths = None,
    *,
    format: None = None,
    **options: Unpack[TableOptions],
) -> pd.DataFrame: ...


@overload
def table(
    model: Names = None, condition: Names = None, data: Paths = None, *, format: str, **options: Unpack[TableOptions]
) -> str: ...


def table(
    model: Names = None,
    condition: Names = None,
    data: Paths = None,
    *,
    format: str | None = None,
    **options: Unpack[TableOptions],
) -> pd.DataFrame | str:
    """Models by conditions, from stored results: one row per cell, or text in the `format` "md", "csv" or "tex".

    A condition is named as in `clean`, `pgd`, `pgd:8/255`, `fog:3`, `noise`, `corruptions` or `worst_case`. Each
    model is tested against the `baseline`, which is the first by default.
    """
    options = checked_keywords(options, TableOptions.__annotations__)
    if format is not None and format not in FORMATS:
        raise unknown("format", format, FORMATS)
    choice = checked_choice(options.get("preset"), options.get("flavor"), options.get("limit"))
    workspace = Workspace.at(options.get("root"))
    stored_sets, named = read_named_sets(workspace, one_or_more(data)), workspace.places(remember=False).shareable
    models, baseline = [named(str(each)) for each in one_or_more(model)], options.get("baseline")
    built = own_table(stored_sets, models, one_or_more(condition), baseline and named(baseline), choice)
    return FORMATS[format](*built) if format else to_frame(*built)
