"""A user's own table: any models by any conditions and data sets, tested against a baseline."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from robench.core.condition import ABOUT_THE_RUN
from robench.core.errors import RobenchError, some, unknown
from robench.core.threat import format_eps
from robench.core.zoo import RunName
from robench.reporting.formats import MARK, settings_text
from robench.reporting.table import Column, Contrast, Row, Table
from robench.results.columns import Quantity, everything_in, quantities
from robench.results.comparability import Footing
from robench.results.comparison import one_configuration, why_unpaired
from robench.results.grid import Average, Config, Grid
from robench.results.norms import norm_of
from robench.results.query import Choice, Selection, query
from robench.results.selector import ConditionSelector
from robench.results.statistics import ALPHA, holm, paired_difference, seed_difference, significant
from robench.results.store import Result
from robench.results.stored_results import StoredResults, require_results, results_of

log = logging.getLogger(__name__)

Sides = Mapping[str, list[Result]]
"""Each row's results on one data set."""


@dataclass(frozen=True)
class _Measured:
    """One column."""

    grid: Grid
    """With a configuration for each row."""
    quantity: Quantity
    data: str
    method: str

    def average(self, row: str) -> Average | None:
        return self.grid.average(Config(row), *self.quantity.keys)


def own_table(
    stored_sets: Sequence[StoredResults],
    models: Sequence[str],
    conditions: Sequence[str],
    baseline: str | None,
    choice: Choice,
) -> tuple[Table, str]:
    """With the names of its data sets."""
    rows = _rows(stored_sets, models)
    for stored_set in stored_sets:
        named = (
            [result for name in models for result in results_of(name, stored_set.results)]
            if models
            else stored_set.results
        )
        for note in stored_set.problems + replace(stored_set, results=named).notes():
            log.warning("%s", note)
    base = rows[0] if baseline is None else _baseline(stored_sets, baseline)
    rows = list(dict.fromkeys([base, *rows])) if base not in rows else rows
    columns = list(_columns(stored_sets, rows, list(map(ConditionSelector.parse, conditions)), choice))
    data = list(dict.fromkeys(column.data for column in columns))
    table = Table(f"Accuracy (%) on {', '.join(data)}", "", ("Model",), counts_images=True)
    methods: dict[str, list[str]] = {}
    tests: dict[tuple[Row, Column], tuple[Average, Average]] = {}
    for measured in columns:
        column = (measured.data if len(data) > 1 else "", measured.quantity.title)
        methods.setdefault(measured.method, []).append(" ".join(column).strip())
        for row in rows:
            table.set((row,), column, measured.grid.cell(Config(row), *measured.quantity.keys))
            if row != base and (own := measured.average(row)) and (theirs := measured.average(base)):
                tests[(row,), column] = own, theirs
    if empty := [
        f"{row[0]} under {' '.join(c).strip()}"
        for row in table.rows
        for c in table.columns
        if (row, c) not in table.cells
    ]:
        log.warning("Not measured, or not like the rest of its column: %s.", some(empty, 6))
    table.best, table.contrasts = set(_best(table)), _contrasts(tests)
    sentences = [f"{', '.join(names)}: {method}." for method, names in methods.items()]
    if table.best:
        sentences.append("The best of each column is in bold.")
    if tests:
        sentences.append(
            f"{MARK} Differs from {base} at p < {ALPHA}, Holm-adjusted for {len(tests)} comparisons, in a paired test "
            "over the images and, given two seeds a side, in Welch's test over the seeds."
        )
    table.caption = " ".join(sentences)
    return table, ", ".join(data)


def _rows(stored_sets: Sequence[StoredResults], models: Sequence[str]) -> list[str]:
    """A name that fits several configurations, such as fdt-s, gives a row for each."""
    current = [result for stored_set in stored_sets for result in stored_set.current]
    if not current and not models:
        if notes := [note for stored_set in stored_sets for note in stored_set.notes()]:
            raise RobenchError(f"{notes[0]}\nMeasure again.")
        raise RobenchError("There are no stored results. Run `robench evaluate`, `attack` or `corrupt` first.")
    rows: list[str] = []
    for name in models or [""]:
        found = require_results(name, stored_sets) if models else current
        runs = sorted({r.identity.model.run for r in found}, key=lambda run: (Config.of(run).order, str(run)))
        one_seed = RunName.parse(name).seed is not None
        rows += [str(run) if one_seed else run.configuration for run in runs]
    return list(dict.fromkeys(rows))


def _baseline(stored_sets: Sequence[StoredResults], name: str) -> str:
    if len(rows := _rows(stored_sets, [name])) > 1:
        raise RobenchError(f"`baseline={name}` could be {some(rows, 9)}. Name one of them.")
    return rows[0]


def _columns(
    stored_sets: Sequence[StoredResults], rows: Sequence[str], wanted: Sequence[ConditionSelector], choice: Choice
) -> Iterator[_Measured]:
    unmeasured, notes, names = dict.fromkeys(wanted), [], set()
    for stored_set in stored_sets:
        sides = {row: one_configuration(row, own) for row in rows if (own := _own(row, stored_set.current))}
        measured = list(
            {r.identity.condition.comparable: r.identity.condition for side in sides.values() for r in side}.values()
        )
        names |= {condition.name for condition in measured}
        found = {each: quantities(each, measured) for each in wanted or everything_in(measured)}
        unmeasured = {each: None for each in unmeasured if not found[each]}
        for quantity in {quantity.title: quantity for group in found.values() for quantity in group}.values():
            yield (column := _measure(stored_set, sides, quantity, choice))
            notes += [f"{quantity.title}: {note}" for note in column.grid.notes]
    if unmeasured:
        raise unknown("condition with results for these models", str(next(iter(unmeasured))), sorted(names))
    for note in dict.fromkeys(notes):
        log.warning("%s", note)


def _own(row: str, results: list[Result]) -> list[Result]:
    return [r for r in results if row in (r.identity.model.name, r.identity.model.run.configuration)]


def _measure(stored_set: StoredResults, sides: Sides, quantity: Quantity, choice: Choice) -> _Measured:
    covered = {
        row: own for row, side in sides.items() if (own := [r for r in side if quantity.covers(r.identity.condition)])
    }
    keys, kind = {r.identity.key for own in covered.values() for r in own}, str(quantity.keys[0][0])
    models = {row: {r.identity.model for r in own} for row, own in covered.items()}
    selection = query(stored_set, replace(choice, sides=models, only=lambda result: result.identity.key in keys))
    notes = [note for note in selection.grid.notes if note not in stored_set.problems + stored_set.notes()]
    if kind not in selection.footings:
        raise RobenchError(notes[0]) if notes else _unpaired(kind, covered)
    grid = Grid(stored_set.data, notes=notes)
    for (model, _), config in selection.configs.items():
        for key, entry in selection.grid.entries.get(config, {}).get(model.seed, {}).items():
            for row in (row for row in models if model in models[row] and entry.result):
                grid.put(Config(row), model.seed, key, entry)
    return _Measured(grid, quantity, stored_set.data, _method(selection, kind, quantity))


def _unpaired(kind: str, sides: Sides) -> RobenchError:
    footings = {row: {Footing.of(r.identity, paired=True) for r in own} for row, own in sides.items()}
    pairs = [pair for pair in combinations(sides, 2) if not footings[pair[0]] & footings[pair[1]]]
    if not pairs:
        return RobenchError(
            f"The {kind} results of {some(sides)} differ in their images or settings. Measure them with one command."
        )
    return why_unpaired(kind, {row: sides[row] for row in pairs[0]})


def _method(selection: Selection, kind: str, quantity: Quantity) -> str:
    identity = (results := selection.grid.results())[0].identity
    parts = [selection.grid.protocols[kind]]
    if kind == "attack" and len(quantity.keys) == 1:
        settings = {key: value for key, value in identity.condition.settings.items() if key not in ABOUT_THE_RUN}
        norm = norm_of(results[0])
        bounds = {
            key: format_eps(settings[key], norm) for key in ("eps", "alpha") if isinstance(settings.get(key), float)
        }
        parts.append(settings_text(settings | bounds))
    if any(result.identity.restricted for result in results):
        parts.append(f"{identity.outputs} classes compete")
    return ", ".join(filter(None, parts))


def _best(table: Table) -> Iterator[tuple[Row, Column]]:
    """Cells that print alike tie. A flagged one may be far too high, so it cannot win."""
    for column, digits in table.columns.items():
        cells = {row: cell for row in table.rows if (cell := table.cells.get((row, column)))}
        trusted = {row: float(digits.mean(cell.mean)) for row, cell in cells.items() if not cell.flags}
        yield from (
            (row, column) for row, value in trusted.items() if len(trusted) > 1 and value == max(trusted.values())
        )


def _contrasts(tests: Mapping[tuple[Row, Column], tuple[Average, Average]]) -> dict[tuple[Row, Column], Contrast]:
    differences, over_seeds = [], []
    for own, base in tests.values():
        assert own.per_image is not None and base.per_image is not None
        differences.append(paired_difference(own.per_image, base.per_image))
        over_seeds.append(seeds.p if (seeds := seed_difference(own.per_seed, base.per_seed)) else np.nan)
    p_values = holm(np.array([each.p for each in differences])), holm(np.array(over_seeds))
    return {
        place: Contrast(difference.mean, float(images), float(seeds), bool(clear))
        for place, difference, images, seeds, clear in zip(
            tests, differences, *p_values, significant(*p_values), strict=True
        )
    }
