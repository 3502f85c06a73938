"""A user's own table. Nothing here imports torch or matplotlib."""

from collections.abc import Callable, Iterable
from typing import TypedDict, Unpack, overload

import pandas as pd

from robench.core.errors import unknown
from robench.core.keywords import checked_keywords, one_or_more
from robench.core.workspace import PathLike, Workspace
from robench.reporting.formats import safe_csv, to_frame, to_markdown
from robench.reporting.labels import Labelling, Labels
from robench.reporting.latex import to_latex
from robench.reporting.own_table import TableRequest, own_table
from robench.reporting.table import Table
from robench.results.metric import metric_named
from robench.results.query import checked_choice
from robench.results.selector import ConditionSelector
from robench.results.stored_results import read_sets

Names = str | Iterable[str] | None
Paths = PathLike | Iterable[PathLike] | None
FORMATS: dict[str, Callable[[Table, str], str]] = {
    "md": lambda table, _: to_markdown(table),
    "csv": lambda table, data: safe_csv(to_frame(table, data)),
    "tex": lambda table, _: to_latex(table, "robustness"),
}


class TableOptions(TypedDict, total=False):
    metric: str | None
    label: Labelling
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
    """Build a table of models by conditions, from stored results. Rows and columns come in the order given.

    Args:
        model: The rows: models with all their seeds, or single runs. By default all.
        condition: The columns, as in "clean", "pgd", "pgd:8/255", "pgd:targeted", "fog:3", "noise", "corruptions",
            "worst_case", "worst_case:union" or "radius". By default all that have the metric.
        data: One or more data sets, each a group of columns. By default all with results.
        format: "md", "csv" or "tex" for text. By default it returns a DataFrame.
        metric: Such as "ece", "worst_class_accuracy", "mce", "gmacs", "fixation" or "mean_radius". By default the
            accuracy, and for radii their median.
        label: New names for rows, columns and data sets, as in `{"fdt-s-b0.5": "Ours"}`.
        baseline: The model that the others are tested against. By default the first.
        preset: Which to show, where attacks were run with several.
        flavor: Likewise for corruptions.
        limit: Prefer the results on this many images.
        root: The workspace. By default `$ROBENCH_ROOT`, or the working directory.

    Returns:
        The text, or one row for each cell: `model`, `column`, `metric`, the `mean` and `std` over `seeds`, the 95%
        interval from `ci_low` to `ci_high` over `images`, `flags`, `best`, and against the baseline `difference`,
        the adjusted `p` and `significant`.

    Example:
        >>> import robench, torch
        >>> data = torch.eye(3).view(3, 3, 1, 1), torch.arange(3)
        >>> _ = robench.attack(torch.nn.Flatten(), data, "fgsm", eps=0.6, name="brightest", root=".")
        >>> robench.table(condition=["fgsm", "clean"], label={"fgsm": "FGSM"})[["model", "column", "mean"]]
               model column   mean
        0  brightest   FGSM    0.0
        1  brightest  Clean  100.0
    """
    options = checked_keywords(options, TableOptions.__annotations__)
    if format is not None and format not in FORMATS:
        raise unknown("format", format, FORMATS)
    workspace = Workspace.at(options.get("root"))
    as_stored = workspace.places(remember=False).shareable  # a model's path, as its results spell it
    baseline, metric = options.get("baseline"), options.get("metric")
    request = TableRequest(
        models=[as_stored(str(each)) for each in one_or_more(model)],
        conditions=[ConditionSelector.parse(each) for each in one_or_more(condition)],
        baseline=as_stored(baseline) if baseline else None,
        metric=metric_named(metric) if metric else None,
        labels=Labels.parse(options.get("label")),
        choice=checked_choice(options.get("preset"), options.get("flavor"), options.get("limit")),
    )
    built = own_table(read_sets(workspace, one_or_more(data)), request)
    return FORMATS[format](*built) if format else to_frame(*built)
