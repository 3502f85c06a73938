"""A user's own table: any models by any conditions and data sets, tested against a baseline."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from robench.core.errors import RobenchError, some
from robench.core.zoo import RunName
from robench.reporting.formats import MARK
from robench.reporting.labels import Labels
from robench.reporting.own_columns import measured_columns
from robench.reporting.table import Column, Contrast, Row, Table
from robench.results.grid import Config, number_format_for
from robench.results.measurement import Measurement
from robench.results.metric import Metric
from robench.results.paired_tests import PairedTest, with_holm
from robench.results.query import Choice
from robench.results.selector import ConditionSelector
from robench.results.statistics import ALPHA
from robench.results.stored_results import StoredResults, require_results, results_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TableRequest:
    """Where it names no models or no conditions, the table has all that are measured."""

    models: Sequence[str]
    conditions: Sequence[ConditionSelector]
    baseline: str | None
    metric: Metric | None
    labels: Labels
    choice: Choice


def own_table(stored_sets: Sequence[StoredResults], request: TableRequest) -> tuple[Table, str]:
    """Return the table, and the names of its data sets."""
    rows = _rows(stored_sets, request.models)
    _warn_of_what_is_left_out(stored_sets, request.models)
    baseline = rows[0] if request.baseline is None else _baseline(stored_sets, request.baseline)
    if baseline not in rows:
        rows.insert(0, baseline)
    measured, unshown = measured_columns(stored_sets, rows, request.conditions, request.metric, request.choice)

    data = list(dict.fromkeys(each.data for each in measured))
    metrics = list(dict.fromkeys(each.metric for each in measured))
    titles = [each.title(names_metric=len(metrics) > 1) for each in measured]
    renamed = request.labels.resolve(rows, data, list(zip(titles, (each.asked_as for each in measured), strict=True)))
    data_names = ", ".join(renamed[name] for name in data)
    what = metrics[0].heading if len(metrics) == 1 else "Results"
    table = Table(f"{what} on {data_names}", "", ("Model",), counts_images=True)

    methods: dict[str, list[str]] = {}
    tests: dict[tuple[Row, Column], PairedTest] = {}
    for each, title in zip(measured, titles, strict=True):
        column = (renamed[each.data] if len(data) > 1 else "", renamed[title])
        methods.setdefault(each.method, []).append(" ".join(column).strip())
        cells = {row: each.cell(row) for row in rows}
        table.metrics[column] = each.metric
        for row, cell in cells.items():
            table.set((renamed[row],), column, cell, number_format_for(each.metric, list(cells.values())))
            if row != baseline and (own := each.average(row)) and (theirs := each.average(baseline)):
                tests[(renamed[row],), column] = PairedTest.between(own, theirs)
    _warn_of_empty_cells(table)

    table.best = {(row, column) for column in table.columns for row in _winners(table, column)}
    table.contrasts = dict(zip(tests, map(_contrast, with_holm(list(tests.values()))), strict=True))
    table.caption = _caption(table, renamed[baseline])
    table.legend = [metric.meaning for metric in metrics if metric.meaning] + _unshown_in_words(unshown)
    table.settings = [f"{', '.join(names)}: {method}." for method, names in methods.items()]
    if tests:
        table.settings.append(
            f"{MARK}: p < {ALPHA}, Holm-adjusted for {len(tests)} comparisons, in a paired test over the images and, "
            "given two seeds a side, over the seeds too."
        )
    return table, data_names


def _caption(table: Table, baseline: str) -> str:
    parts = ["the best of each column is in bold"] * bool(table.best)
    if table.contrasts:
        parts.append(f"{MARK} marks a significant difference from {baseline}")
    text = ", and ".join(parts)
    return text and f"{text[0].upper()}{text[1:]}."


def _unshown_in_words(measurements: Sequence[Measurement]) -> list[str]:
    titles = [measurement.title.lower() for measurement in measurements]
    return [f"Also measured, but in another metric and not shown here: {', '.join(titles)}."] if titles else []


def _winners(table: Table, column: Column) -> list[Row]:
    """Nobody, unless some trusted cell is worse."""
    best = table.best_rows(column)
    return best if len(best) < sum(not cell.flags for cell in table.cells_of(column).values()) else []


def _contrast(test: PairedTest) -> Contrast:
    return Contrast(test.overall.mean, test.images_p, test.seeds_p, test.is_significant, test.p)


def _rows(stored_sets: Sequence[StoredResults], models: Sequence[str]) -> list[str]:
    """In the order asked for. A name that fits several configurations, such as fdt-s, gives a row for each."""
    current = [result for stored_set in stored_sets for result in stored_set.current]
    if not current and not models:
        if notes := [note for stored_set in stored_sets for note in stored_set.notes()]:
            raise RobenchError(f"{notes[0]}\nMeasure again.")
        raise RobenchError("There are no stored results. Run `robench evaluate`, `attack` or `corrupt` first.")
    rows: list[str] = []
    for name in models or [""]:
        found = require_results(name, stored_sets) if models else current
        runs = sorted({each.identity.model.run for each in found}, key=lambda run: (Config.of(run).order, str(run)))
        names_one_seed = RunName.parse(name).seed is not None
        rows += [str(run) if names_one_seed else run.configuration for run in runs]
    return list(dict.fromkeys(rows))


def _baseline(stored_sets: Sequence[StoredResults], name: str) -> str:
    if len(rows := _rows(stored_sets, [name])) > 1:
        raise RobenchError(f"`baseline={name}` could be {some(rows, 9)}. Name one of them.")
    return rows[0]


def _warn_of_what_is_left_out(stored_sets: Sequence[StoredResults], models: Sequence[str]) -> None:
    for stored_set in stored_sets:
        named = [result for name in models for result in results_of(name, stored_set.results)]
        for note in stored_set.problems + replace(stored_set, results=named if models else stored_set.results).notes():
            log.warning("%s", note)


def _warn_of_empty_cells(table: Table) -> None:
    empty = [(row, column) for row in table.rows for column in table.columns if (row, column) not in table.cells]
    if places := [f"{row[0]} under {' '.join(column).strip()}" for row, column in empty]:
        log.warning("Not measured, or not like the rest of its column: %s.", some(places, 6))
