"""The columns of a user's own table. Within each, all models were measured alike."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

from robench.core.errors import RobenchError, some, unknown
from robench.results.columns import columns_for, everything_in
from robench.results.comparability import EvaluationProtocol
from robench.results.comparison import one_configuration, why_unpaired
from robench.results.grid import Average, Cell, Config, Grid
from robench.results.measurement import Measurement, TableColumn, all_measurements
from robench.results.metric import METRICS, Metric
from robench.results.query import Choice, Selection, query
from robench.results.selector import ConditionSelector
from robench.results.store import Result
from robench.results.stored_results import StoredResults

log = logging.getLogger(__name__)

Sides = Mapping[str, list[Result]]
"""Each row's results on one data set."""


@dataclass(frozen=True)
class MeasuredColumn:
    data: str
    asked_as: str
    """The condition as the user named it."""
    measurement: Measurement
    column: TableColumn
    metric: Metric
    grid: Grid
    """With a configuration for each row."""
    method: str

    def title(self, names_metric: bool) -> str:
        is_plain = not names_metric or self.column.metric is not None
        return self.column.title if is_plain else f"{self.column.title}, {self.metric.heading.lower()}"

    def average(self, row: str) -> Average | None:
        return self.grid.average(Config(row), *self.column.keys, metric=self.metric)

    def cell(self, row: str) -> Cell | None:
        return self.grid.cell(Config(row), *self.column.keys, metric=self.metric)

    @property
    def why_empty(self) -> str | None:
        """Why its metric has no value for these results."""
        if not self.metric.applies_to(self.measurement):
            return f"It does not apply to {self.measurement.kind} results."
        results = self.grid.results()
        if reason := self.metric.why_undefined(results):
            return f"{reason}."
        has_values = any(self.average(config.model) for config in self.grid.entries)
        return None if has_values or self.metric.name == self.measurement.metric else self.metric.requirement


def measured_columns(
    stored_sets: Sequence[StoredResults],
    rows: Sequence[str],
    asked: Sequence[ConditionSelector],
    metric: Metric | None,
    choice: Choice,
) -> tuple[list[MeasuredColumn], list[Measurement]]:
    """Return the columns in the order asked for, and the measurements that a table of everything leaves out."""
    sides = [
        {row: one_configuration(row, own) for row in rows if (own := _own(row, each.current))} for each in stored_sets
    ]
    results = [result for own in sides for side in own.values() for result in side]
    stored = [each for each in all_measurements() if any(result.measurement is each for result in results)]
    if metric:
        shown = [each for each in stored if metric.applies_to(each)]
    else:
        shown = [each for each in stored if each.metric == Measurement.metric] or stored

    columns = [
        column
        for stored_set, own in zip(stored_sets, sides, strict=True)
        for column in _columns_of_set(stored_set, own, asked, shown, metric, choice)
    ]
    for selector in asked:
        if not any(selector.matches(result.identity.condition) for result in results):
            names = sorted({result.identity.condition.name for result in results})
            raise unknown("condition with results for these models", str(selector), names)
    empty = [(column, reason) for column in columns if (reason := column.why_empty)]
    if empty and (asked or len(empty) == len(columns)):
        column, reason = empty[0]
        raise RobenchError(f"The metric '{column.metric.name}' has no value for {column.column.title}. {reason}")
    if not columns:
        in_metric = f" the metric '{metric.name}'. {metric.requirement}" if metric else " those conditions."
        raise RobenchError(f"No stored result of these models has{in_metric}")
    for column, reason in empty:
        log.warning("%s is left out: '%s' has no value for it. %s", column.column.title, column.metric.name, reason)
    for note in dict.fromkeys(f"{column.column.title}: {note}" for column in columns for note in column.grid.notes):
        log.warning("%s", note)
    unshown = [] if asked or metric else [each for each in stored if each not in shown]
    return [column for column in columns if not any(column is each for each, _ in empty)], unshown


def _own(row: str, results: list[Result]) -> list[Result]:
    return [each for each in results if row in (each.identity.model.name, each.identity.model.run.configuration)]


def _columns_of_set(
    stored_set: StoredResults,
    sides: Sides,
    asked: Sequence[ConditionSelector],
    shown: Sequence[Measurement],
    metric: Metric | None,
    choice: Choice,
) -> Iterator[MeasuredColumn]:
    conditions = (result.identity.condition for side in sides.values() for result in side)
    measured = list({condition.comparable: condition for condition in conditions}.values())
    seen: set[TableColumn] = set()
    for selector in asked or everything_in(measured, shown):
        for measurement, column in columns_for(selector, measured):
            if metric and column.metric:  # its title names a metric, which the user's replaces
                condition = next(each for each in measured if each.key in column.keys)
                column = TableColumn(measurement.title_of(condition), column.keys)
            if column in seen or not (asked or measurement in shown):
                continue
            seen.add(column)
            grid, method = _side_by_side(stored_set, sides, measurement, column, choice)
            own_metric = metric or column.metric or METRICS[measurement.metric]
            yield MeasuredColumn(stored_set.data, str(selector), measurement, column, own_metric, grid, method)


def _side_by_side(
    stored_set: StoredResults, sides: Sides, measurement: Measurement, column: TableColumn, choice: Choice
) -> tuple[Grid, str]:
    """Return a grid with a configuration for each row, and how its results were measured."""
    covered = {
        row: [each for each in side if each.identity.condition.key in column.keys] for row, side in sides.items()
    }
    covered = {row: own for row, own in covered.items() if own}
    keys = {result.identity.key for own in covered.values() for result in own}
    models = {row: {result.identity.model for result in own} for row, own in covered.items()}
    selection = query(stored_set, replace(choice, sides=models, only=lambda result: result.identity.key in keys))
    notes = [note for note in selection.grid.notes if note not in stored_set.problems + stored_set.notes()]
    if measurement.kind not in selection.protocols:
        raise RobenchError(notes[0]) if notes else _unpaired(measurement.kind, covered)

    grid = Grid(stored_set.data, notes=notes)
    for (model, _), config in selection.configs.items():
        for key, entry in selection.grid.entries.get(config, {}).get(model.seed, {}).items():
            for row in models:
                if model in models[row] and entry.result:
                    grid.put(Config(row), model.seed, key, entry)
    return grid, _method(selection, measurement, column)


def _unpaired(kind: str, sides: Sides) -> RobenchError:
    protocols = {row: {EvaluationProtocol.of(each.identity, paired=True) for each in own} for row, own in sides.items()}
    for first, second in combinations(sides, 2):
        if not protocols[first] & protocols[second]:
            return why_unpaired(kind, {first: sides[first], second: sides[second]})
    return RobenchError(
        f"The {kind} results of {some(sides)} differ in their images or settings. Measure them with one command."
    )


def _method(selection: Selection, measurement: Measurement, column: TableColumn) -> str:
    results = selection.grid.results()
    parts = [selection.grid.protocols[measurement.kind]]
    if len(column.keys) == 1:
        parts.append(measurement.method(results[0]))
    if any(result.identity.restricted for result in results):
        parts.append(f"{results[0].identity.outputs} classes compete")
    return ", ".join(filter(None, parts))
