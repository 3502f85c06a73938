"""The per-image rows of stored results."""

from collections.abc import Callable, Iterable

import pandas as pd

from robench.core.errors import RobenchError, unknown
from robench.core.workspace import PathLike, Workspace
from robench.results.query import Choice, query
from robench.results.stock import read_stocks, results_of
from robench.results.store import Result


def records(
    model: str | Iterable[str] | None = None,
    data: PathLike | None = None,
    condition: str | Iterable[str] | None = None,
    *,
    root: PathLike | None = None,
) -> pd.DataFrame:
    """One row per image of each current result, after the columns that say which result it is.

    A model is named as for `compare`, and a condition as in `pgd`, `fog` or `fog:3`. Where a condition was measured
    in several ways, `key` tells them apart and `in_tables` marks the one that a report uses.
    """
    stocks = list(read_stocks(Workspace.at(root), data))
    results = [result for stock in stocks for result in stock.current]
    if not results:
        raise RobenchError("There are no stored results. A measurement stores its own when it is given `root=`.")
    results = _narrowed(
        results, model, "measured model", results_of, lambda result: result.identity.model.run.configuration
    )
    results = _narrowed(
        results, condition, "measured condition", results_under, lambda result: result.identity.condition.name
    )
    used = {summary.key for stock in stocks for summary, in_tables in query(stock, Choice()).summaries if in_tables}
    return pd.concat([_rows(result, result.identity.key in used) for result in results], ignore_index=True).astype(
        {"severity": "Int64"}
    )


def results_under(condition: str, results: Iterable[Result]) -> list[Result]:
    name, _, severity = condition.lower().partition(":")
    return [
        r for r in results if r.identity.condition.name == name and severity in ("", str(r.identity.condition.severity))
    ]


def _narrowed(
    results: list[Result],
    names: str | Iterable[str] | None,
    kind: str,
    matching: Callable[[str, list[Result]], list[Result]],
    name_of: Callable[[Result], str],
) -> list[Result]:
    if names is None:
        return results
    kept: dict[str, Result] = {}
    for name in [names] if isinstance(names, str) else names:
        if not (found := matching(name, results)):
            raise unknown(kind, name, sorted(set(map(name_of, results))))
        kept |= {result.identity.key: result for result in found}
    return list(kept.values())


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
        "changes": condition.changes,
        "key": identity.key,
        "in_tables": in_tables,
    }
    return pd.DataFrame(labels | more, index=rows.index).join(rows)
