"""`robench.table`: any models by any conditions and data sets, tested against a baseline. It needs no matplotlib."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Self, TypedDict, Unpack, overload

import pandas as pd

from robench.core.errors import RobenchError, some, unknown
from robench.core.keywords import checked_keywords, one_or_more
from robench.core.workspace import PathLike, Workspace
from robench.core.zoo import RunName
from robench.reporting.formats import MARK, safe_csv, to_frame, to_markdown
from robench.reporting.latex import to_latex
from robench.reporting.table import Column, Contrast, Row, Table
from robench.results.comparison import one_configuration, why_unpaired
from robench.results.current import StoredResults, read_sets, require_results, results_of
from robench.results.grid import Average, Cell, Config, Grid, number_format_for
from robench.results.measurement import Measurement, all_measurements
from robench.results.metric import METRICS, Metric, metric_named
from robench.results.paired_tests import PairedTest, with_holm
from robench.results.query import Choice, EvaluationProtocol, Selection, checked_choice, query
from robench.results.selector import ConditionSelector, TableColumn, columns_for, condition_title, everything_in
from robench.results.statistics import ALPHA
from robench.results.store import Result

log = logging.getLogger(__name__)


Labelling = Mapping[str, str] | str | Iterable[str] | None
Sides = Mapping[str, list[Result]]
"""Each row's results on one data set."""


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


@dataclass(frozen=True)
class Labels:
    readings: Sequence[Sequence[tuple[str, str]]]
    """For each label, the ways to read it as an old and a new name. Both may hold "=", as in `pgd (eps=2/255)`."""

    @classmethod
    def parse(cls, given: Labelling) -> Self:
        """From a mapping, or from texts `OLD=NEW`."""
        if isinstance(given, Mapping):
            return cls([[(str(old), str(new))] for old, new in given.items()])
        readings = []
        for text in [given] if isinstance(given, str) else given or ():
            signs = [index for index, character in enumerate(text) if character == "="]
            if not signs:
                raise RobenchError(f"`label=` takes OLD=NEW, and not '{text}'.")
            readings.append([(text[:index].strip(), text[index + 1 :].strip()) for index in signs])
        return cls(readings)

    def resolve(self, rows: Sequence[str], data: Sequence[str], columns: Sequence[tuple[str, str]]) -> dict[str, str]:
        """Return the name to show for each row, data set and column title.

        `columns` are pairs of a title and the condition as the user named it. A label may use either.
        """
        titles = list(dict.fromkeys(title for title, _ in columns))
        meanings: dict[str, set[str]] = {}
        for title, asked_as in columns:
            meanings.setdefault(asked_as.lower(), set()).add(title)
        meanings |= {name.lower(): {name} for name in (*titles, *data, *rows)}
        meanings |= {name: {name} for name in (*titles, *data, *rows)}

        shown = {name: name for name in (*rows, *data, *titles)}
        for readings in self.readings:
            known = [(meanings.get(old) or meanings.get(old.lower()), old, new) for old, new in readings]
            meant, old, new = next((each for each in reversed(known) if each[0]), known[0])
            if not meant:
                raise unknown("row, column or data set to label", old, shown)
            if len(meant) > 1:
                raise RobenchError(
                    f"'{old}' stands for several columns: {some(sorted(meant))}. Label each by its title."
                )
            if not new:
                raise RobenchError(f"`label=` gives '{old}' an empty name.")
            shown[next(iter(meant))] = new
        for names in (rows, data, titles):
            if twice := [name for name, count in Counter(shown[name] for name in names).items() if count > 1]:
                raise RobenchError(f"`label=` gives two things the name '{twice[0]}'.")
        return shown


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
                column = TableColumn(condition_title(condition), column.keys)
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
        parts.append(results[0].method)
    if any(result.identity.restricted for result in results):
        parts.append(f"{results[0].identity.outputs} classes compete")
    return ", ".join(filter(None, parts))
