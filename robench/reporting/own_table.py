"""`robench.table`: any models by any conditions and data sets, tested against a baseline. It needs no matplotlib."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any, Self, TypedDict, Unpack, overload

import pandas as pd

from robench.core.commands import command_line
from robench.core.errors import RobenchError, some, unknown
from robench.core.keywords import checked_keywords, group_by, one_or_more
from robench.core.workspace import PathLike, Workspace
from robench.core.zoo import RunName
from robench.reporting.formats import MARK, cell_fields, safe_csv, to_markdown, to_terminal
from robench.reporting.latex import to_latex
from robench.reporting.table import NUMERALS, Column, Row, Table, best_of
from robench.results.comparison import one_configuration, why_unpaired
from robench.results.current import StoredResults, read_sets, require_results, results_of
from robench.results.grid import Average, Cell, Config, Grid, number_format_for
from robench.results.groups import CLASS, ImageFacts, group_title
from robench.results.measurement import Measurement, all_measurements
from robench.results.metric import METRICS, THREE_DIGITS, Metric, metric_named, too_old_for
from robench.results.paired_tests import PairedTest, with_holm
from robench.results.query import Choice, EvaluationProtocol, Selection, checked_choice, query
from robench.results.selector import ConditionSelector, TableColumn, columns_for, condition_title, everything_in
from robench.results.statistics import ALPHA
from robench.results.store import Result

log = logging.getLogger(__name__)


Labelling = Mapping[str, str] | str | Iterable[str] | None
Sides = Mapping[str, list[Result]]
"""Each row's results on one data set."""
Averages = Mapping[str, Average | None]
"""By the model."""


Names = str | Iterable[str] | None
Paths = PathLike | Iterable[PathLike] | None
FORMATS = ("text", "md", "csv", "tex")
MOST_GROUPS_SHOWN = 20
WORST_GROUPS_SHOWN = 10
"""Under each condition, where there are more than that."""


class TableOptions(TypedDict, total=False):
    by: str | None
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
        format: "md", "csv", "tex", or "text" as for a terminal. By default it returns a DataFrame.
        by: "class", or a column of the label file, for a row for each group of images. Of many groups, all but
            "csv" and the DataFrame show the worst few.
        metric: Such as "top5", "ece", "worst_class_accuracy", "mce", "gmacs", "fixation" or "mean_radius". By
            default the accuracy, and for radii their median.
        label: New names for rows, columns and data sets, as in `{"fdt-s-b0.5": "Ours"}`.
        baseline: The model that the others are tested against. By default the first.
        preset: Which to show, where attacks were run with several.
        flavor: Likewise for corruptions.
        limit: Prefer the results on this many images.
        root: The workspace. By default `$ROBENCH_ROOT`, or the working directory.

    Returns:
        The text, or one row for each cell: `model`, `column`, `metric`, the `mean` and `std` over `seeds`, the 95%
        interval from `ci_low` to `ci_high` over `images`, `flags`, `best`, and against the baseline `difference`,
        the adjusted `p` and `significant`. With `by`, also `group`.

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
        by=options.get("by"),
    )
    built = OwnTable(read_sets(workspace, one_or_more(data)), request)
    if format in (None, "csv"):
        return safe_csv(built.frame()) if format else built.frame()
    if format == "text":
        return to_terminal(built.table(has_bold=False)) + "\n"
    return to_markdown(built.table()) if format == "md" else to_latex(built.table(), "robustness")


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
    baseline: str | None = None
    metric: Metric | None = None
    labels: Labels = field(default_factory=lambda: Labels(()))
    choice: Choice = field(default_factory=Choice)
    by: str | None = None


@dataclass
class Number:
    """One model's number under one condition, on all images or on a group."""

    column: Column
    """The data set, where there are several, and the condition."""
    group: str | None
    model: str
    metric: Metric
    cell: Cell | None
    test: PairedTest | None = None
    """Against the baseline."""
    is_best: bool = False


class OwnTable:
    """The numbers that a request asks for, as a frame of them all or as a table to read."""

    def __init__(self, stored_sets: Sequence[StoredResults], request: TableRequest) -> None:
        rows = _rows(stored_sets, request.models)
        _warn_of_what_is_left_out(stored_sets, request.models)
        baseline = rows[0] if request.baseline is None else _baseline(stored_sets, request.baseline)
        if baseline not in rows:
            rows.insert(0, baseline)
        measured, self._unshown = measured_columns(
            stored_sets, rows, request.conditions, request.metric, request.choice
        )

        data = list(dict.fromkeys(each.data for each in measured))
        self._metrics = list(dict.fromkeys(each.metric for each in measured))
        titles = [each.title(names_metric=len(self._metrics) > 1) for each in measured]
        renamed = request.labels.resolve(
            rows, data, list(zip(titles, (each.asked_as for each in measured), strict=True))
        )
        self._data = ", ".join(renamed[name] for name in data)
        self._baseline, self._by = renamed[baseline], request.by

        facts = {each.data: ImageFacts(each) for each in stored_sets}
        self._methods: dict[str, list[str]] = {}
        self._numbers: list[Number] = []
        empty = []
        for each, title in zip(measured, titles, strict=True):
            column = (renamed[each.data] if len(data) > 1 else "", renamed[title])
            measured_as = f" [{title}]" * (renamed[title] != title)  # a label may drop the bound, or "fast"
            self._methods.setdefault(each.method, []).append(_name(column) + measured_as)
            averages = {renamed[row]: each.average(row) for row in rows}
            empty += [f"{model} under {_name(column)}" for model, average in averages.items() if average is None]
            for group, own in self._in_groups(averages, facts[each.data]).items():
                self._numbers += self._side_by_side(column, group, each.metric, own)
        if empty:
            log.warning("Not measured, or not like the rest of its column: %s.", some(empty, 6))
        self._tested = [number for number in self._numbers if number.test]
        for number, test in zip(
            self._tested, with_holm([each.test for each in self._tested if each.test]), strict=True
        ):
            number.test = test

    def _in_groups(self, averages: Averages, facts: ImageFacts) -> Mapping[Any, Averages]:
        if self._by is None:
            return {None: averages}
        measured = {model: average for model, average in averages.items() if average}
        groups = facts.groups(next(iter(measured.values())).sources[0], self._by) if measured else {}
        parts = {model: average.by_group(groups) for model, average in measured.items()}
        return {name: {model: parts.get(model, {}).get(name) for model in averages} for name in groups}

    def _side_by_side(self, column: Column, group: str | None, metric: Metric, averages: Averages) -> list[Number]:
        numbers = [
            Number(column, group, model, metric, each.cell() if each else None) for model, each in averages.items()
        ]
        for number in numbers:
            if (
                number.model != self._baseline
                and (own := averages[number.model])
                and (theirs := averages[self._baseline])
            ):
                number.test = PairedTest.between(own, theirs)
        cells = {number.model: number.cell for number in numbers if number.cell}
        best = best_of(cells, metric, number_format_for(metric, list(cells.values())))
        if len(best) < sum(not cell.is_doubtful for cell in cells.values()):  # nobody wins, unless somebody loses
            for number in numbers:
                number.is_best = number.model in best
        return numbers

    def frame(self) -> pd.DataFrame:
        """A line for each number, model by model."""
        samples = {(each.model, each.cell.sample) for each in self._numbers if each.cell}
        sample_counts = Counter(model for model, _ in samples)
        lines = []
        for own in group_by(self._numbers, lambda number: number.model).values():
            for number in own:
                test = number.test
                line = {"data": number.column[0] or self._data, "model": number.model, "column": number.column[1]}
                lines.append(
                    line
                    | ({} if number.group is None else {"group": number.group})
                    | cell_fields(number.cell)
                    | {
                        "same_images_in_row": sample_counts[number.model] <= 1,
                        "best": number.is_best,
                        "difference": test and test.overall.mean,
                        "images_p": test and test.images_p,
                        "seeds_p": test and test.seeds_p,
                        "significant": test and test.is_significant,
                        "p": test and test.p,
                        "metric": number.metric.name,
                    }
                )
        return pd.DataFrame(lines)

    def table(self, has_bold: bool = True) -> Table:
        """Models by conditions or, with groups, those by models."""
        what = self._metrics[0].heading if len(self._metrics) == 1 else "Results"
        table = Table(f"{what} on {self._data}", "", ("Model",), always_counts_images=self._by is None)
        table.legend = [metric.meaning for metric in self._metrics if metric.meaning]
        if titles := [measurement.title.lower() for measurement in self._unshown]:
            table.legend.append(f"Also measured, but in another metric and not shown here: {', '.join(titles)}.")
        places = self._fill_with_groups(table, self._by) if self._by else self._fill(table)
        table.best = {place for place, number in places.items() if number.is_best and has_bold}
        table.significant = {place for place, number in places.items() if number.test and number.test.is_significant}

        parts = [f"the best of each {'row' if self._by else 'column'} is in bold"] * bool(table.best)
        parts += [f"{MARK} marks a significant difference from {self._baseline}"] * bool(self._tested)
        text = ", and ".join(parts)
        table.caption = text and f"{text[0].upper()}{text[1:]}."
        table.settings = [f"{', '.join(names)}: {method}." for method, names in self._methods.items()]
        if self._tested:
            table.settings.append(
                f"{MARK}: p < {ALPHA}, Holm-adjusted for {len(self._tested)} comparisons, in a paired test over the "
                "images and, given two seeds a side, over the seeds too."
            )
        return table

    def _fill(self, table: Table) -> dict[tuple[Row, Column], Number]:
        for column, numbers in group_by(self._numbers, lambda number: number.column).items():
            digits = number_format_for(numbers[0].metric, [number.cell for number in numbers])
            for number in numbers:
                table.set((number.model,), column, number.cell, digits)
        return {((number.model,), number.column): number for number in self._numbers}

    def _fill_with_groups(self, table: Table, by: str) -> dict[tuple[Row, Column], Number]:
        """Under each condition, the worst group comes first."""
        table.title, table.row_titles = f"{table.title}, by {by}", ("Condition", by)
        table.legend.insert(0, "In brackets is the 95% interval over a group's images.")
        places: dict[tuple[Row, Column], Number] = {}
        digits = number_format_for(self._metrics[0], [number.cell for number in self._numbers])
        most = 0
        for column, numbers in group_by(self._numbers, lambda number: number.column).items():
            groups = [same for same in group_by(numbers, lambda each: each.group).values() if any(n.cell for n in same)]
            most = max(most, len(groups))
            for same in sorted(groups, key=_badness)[: WORST_GROUPS_SHOWN if len(groups) > MOST_GROUPS_SHOWN else None]:
                row = (_name(column), group_title(str(same[0].group)))
                table.say(row, "Images", str(next(each.cell.images for each in same if each.cell)), NUMERALS)
                for number in same:
                    table.set(row, ("", number.model), number.cell, digits if len(self._metrics) == 1 else THREE_DIGITS)
                    places[row, ("", number.model)] = number
        table.with_intervals = table.number_columns
        if most > MOST_GROUPS_SHOWN:
            table.legend.append(
                f"These are the {WORST_GROUPS_SHOWN} worst of {most:,} groups, and among so many, some are low by "
                f"chance. {command_line('table', by=by, format='csv')} has all."
            )
        return places


def _name(column: Column) -> str:
    return " ".join(column).strip()


def _badness(numbers: Sequence[Number]) -> tuple[float, int]:
    """Sorts a group by the model that does worst on it. Of equal ones the larger comes first."""
    sign = -1 if numbers[0].metric.higher_is_better is False else 1
    return min((sign * number.cell.mean, -(number.cell.images or 0)) for number in numbers if number.cell)


def class_table(stored_set: StoredResults, results: Sequence[Result]) -> Table | None:
    """What `table` shows by class of these results alone, which are of one run. None if they have no values."""
    results = [each for each in results if each.measurement.columns and not each.details.skipped_because]
    if not results:
        return None
    conditions = [result.identity.condition for result in results]
    before = [each.shown_name for each in conditions if each.severity == 0]
    asked = [*map(ConditionSelector, before), *everything_in(conditions, all_measurements())]
    has_accuracy = all("correct" in result.measurement.columns for result in results)
    request = TableRequest((), asked, metric=METRICS["accuracy"] if has_accuracy else None, by=CLASS)
    return OwnTable([replace(stored_set, results=results, outdated={}, problems=[])], request).table(False)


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
    if metric and (lacking := too_old_for(metric, (each for column in columns for each in column.grid.results()))):
        log.warning("%s", lacking)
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
