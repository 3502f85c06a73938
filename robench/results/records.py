"""The per-image rows of stored results."""

from collections.abc import Iterable

import pandas as pd

from robench.core.errors import RobenchError
from robench.core.keywords import one_or_more
from robench.core.workspace import PathLike, Workspace
from robench.results.classes import classes_of
from robench.results.listing import find_results
from robench.results.query import Choice, query
from robench.results.store import Result


def records(
    model: str | Iterable[str] | None = None,
    data: PathLike | None = None,
    condition: str | Iterable[str] | None = None,
    *,
    root: PathLike | None = None,
) -> pd.DataFrame:
    """Read the per-image records of the current stored results.

    Args:
        model: One or more models, named as for `compare`. By default all.
        data: The data set's name or path. By default all.
        condition: One or more conditions, as in "pgd", "fog" or "fog:3". By default all.
        root: The workspace. By default `$ROBENCH_ROOT`, or the working directory.

    Returns:
        One row for each image of each result. `model`, `data`, `kind`, `condition`, `severity`, `variant` and
        `changes` say which result it is. Where a condition was measured in several ways, `key` tells them apart, and
        `in_tables` marks the one that a report uses. Then come `image`, `class`, `label`, `prediction`, `correct`,
        `confidence` and the measurement's own columns, which docs/formats.md lists.

    Example:
        >>> import robench, torch
        >>> images = torch.rand(20, 3, 1, 1, generator=torch.Generator().manual_seed(0))
        >>> labels = images.flatten(1).argmax(dim=1)  # the brightest channel
        >>> _ = robench.evaluate(torch.nn.Flatten(), (images, labels), name="exact", root=".")
        >>> int(robench.records("exact", condition="clean")["correct"].sum())
        20
    """
    found = find_results(
        Workspace.at(root), one_or_more(model), one_or_more(data), one_or_more(condition), current=True
    )
    stored_sets = found.stored_sets
    if not (results := found.results):
        notes = " ".join(note for stored_set in stored_sets for note in stored_set.notes())
        raise RobenchError(
            f"There are no such stored results. {notes or 'A measurement stores its own when it is given `root=`.'}"
        )
    used = {
        summary.key
        for stored_set in stored_sets
        for summary, in_tables in query(stored_set, Choice()).summaries
        if in_tables
    }
    return pd.concat([_rows(result, result.identity.key in used) for result in results], ignore_index=True).astype(
        {"severity": "Int64"}
    )


def _rows(result: Result, in_tables: bool) -> pd.DataFrame:
    identity, condition, rows = result.identity, result.identity.condition, result.rows()
    labels = {
        "model": identity.model.name,
        "data": identity.sample.data,
        "kind": condition.kind,
        "condition": condition.name,
    }
    more = {
        "severity": condition.severity,
        "variant": condition.variant,
        "changes": condition.shown_changes,
        "key": identity.key,
        "in_tables": in_tables,
    }
    return pd.DataFrame(labels | more, index=rows.index).join(rows.assign(**{"class": classes_of(result)}))
