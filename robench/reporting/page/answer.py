"""What a reader sees first: who leads, and what the numbers do not cover."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from robench.core.condition import ALL_ATTACKS, ALL_CORRUPTIONS, BEFORE_ATTACK, Key
from robench.core.errors import some
from robench.core.keywords import group_by
from robench.reporting.table import Table
from robench.results.grid import Cell, Config, Grid
from robench.results.number_formats import NumberFormat
from robench.results.statistics import interval

FEW_IMAGES = 100


@dataclass(frozen=True)
class Card:
    """The best of one column of the leaderboard."""

    heading: str
    value: str
    cell: Cell
    who: str
    remarks: Sequence[str]

    @property
    def is_weak(self) -> bool:
        return bool(self.cell.flags) or (self.cell.images or FEW_IMAGES) < FEW_IMAGES


def cards(board: Table) -> Iterator[Card]:
    """A tie has no winner, and a flagged model is never one."""
    for column, digits in board.columns.items():
        cells, metric, title = board.cells_of(column), board.metrics[column], column[1]
        best = board.best_rows(column)
        if len(cells) == 1:
            ((row, cell),) = cells.items()
            yield Card(title, digits.mean(cell.mean) + metric.unit, cell, row[0], _interval(cell, digits))
        elif best:
            cell = cells[best[0]]
            others = {row: each for row, each in cells.items() if row not in best}
            heading = f"{'Highest' if metric.higher_is_better else 'Lowest'}: {title}"
            who = best[0][0] if len(best) == 1 else f"A tie: {some([row[0] for row in best])}"
            remarks = _interval(cell, digits) if len(best) == 1 else [f"on {_images(cell)}"] * bool(cell.images)
            if any(_overlap(cell, other) for other in others.values()):
                remarks.append("another model's interval overlaps")
            if flagged := [row[0] for row, other in others.items() if other.flags]:
                remarks.append(f"not counting the flagged {some(flagged)}")
            yield Card(heading, digits.mean(cell.mean) + metric.unit, cell, who, remarks)
        elif metric.higher_is_better is not None:
            yield Card(title, "No winner", next(iter(cells.values())), "Every model's number is flagged", ())


def _interval(cell: Cell, digits: NumberFormat) -> list[str]:
    if cell.low is None or cell.high is None:
        return []
    return [f"{digits.mean(cell.low)} to {digits.mean(cell.high)}, on {_images(cell)}"]


def _images(cell: Cell) -> str:
    return f"{'only ' if (cell.images or FEW_IMAGES) < FEW_IMAGES else ''}{cell.images} images"


def _overlap(first: Cell, second: Cell) -> bool:
    if first.low is None or first.high is None or second.low is None or second.high is None:
        return False
    return first.low <= second.high and second.low <= first.high


def limits(grid: Grid) -> Iterator[str]:
    if grid.published or not grid.configs():
        return
    yield from _not_run(grid, "attacks", ALL_ATTACKS)
    yield from _not_run(grid, "corruption cells", ALL_CORRUPTIONS)
    if unchecked := [config for config in grid.configs() if not _has_adaptive_attack(grid, config)]:
        whom = "any model" if unchecked == grid.configs() else _names(unchecked)
        yield (
            f"No adaptive attack, such as an audit, was run on {whom}. Accuracy under attack can then be far too high, "
            "if a model hides its gradient."
        )
    yield from _few_images(grid)
    if single := [config for config in grid.configs() if len(grid.entries[config]) == 1]:
        whom = "Each model is" if single == grid.configs() else f"{_names(single)}: each is"
        yield f"{whom} one set of weights, so nothing shows how much another training would differ."


def _has_adaptive_attack(grid: Grid, config: Config) -> bool:
    results = (entry.result for run in grid.entries[config].values() for entry in run.values() if entry.result)
    return any(result.measurement.adapts_to_the_model(result.identity.condition) for result in results)


def _few_images(grid: Grid) -> Iterator[str]:
    results = [
        result
        for runs in grid.entries.values()
        for run in runs.values()
        for key, entry in run.items()
        if (result := entry.result) and key != BEFORE_ATTACK and result.identity.sample.count < FEW_IMAGES
    ]
    for count, same in group_by(results, lambda result: result.identity.sample.count).items():
        kinds = sorted({each.measurement.title.lower() for each in same})
        low, high = interval(np.arange(count) < count / 2)  # it is widest at one half
        yield (
            f"The results ({', '.join(kinds)}) rest on {count} images, "
            f"which leaves a single accuracy open by up to ±{(high - low) / 2:.0f} points."
        )


def _not_run(grid: Grid, noun: str, suite: Sequence[Key]) -> Iterator[str]:
    def lacking(config: Config) -> tuple[Key, ...]:
        return tuple(key for key in suite if not any(key in run for run in grid.entries[config].values()))

    for keys, configs in group_by(grid.configs(), lacking).items():
        whom = "" if configs == grid.configs() else f" for {_names(configs)}"
        names = dict.fromkeys(str(key[1]) for key in keys)
        if len(keys) == len(suite):
            yield f"None of the {len(suite)} standard {noun} was run{whom}."
        elif keys:
            yield f"{len(keys)} of the {len(suite)} {noun} were not run{whom} ({some(names, 15)}), so there is no mean."


def _names(configs: Sequence[Config]) -> str:
    return some([config.label for config in configs], 12)
