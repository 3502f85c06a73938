"""What a reader sees first: who leads, and what the numbers do not cover."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from robench.core.errors import some
from robench.core.grouping import group_by
from robench.reporting.table import COST, Table
from robench.results.grid import ALL_ATTACKS, ALL_CORRUPTIONS, BEFORE_ATTACK, Cell, Config, Grid, Key
from robench.results.statistics import interval

FEW_IMAGES = 100


@dataclass(frozen=True)
class Leader:
    title: str
    model: str
    value: str
    cell: Cell
    rivals: int
    """How many others were measured."""
    is_close: bool
    """Whether its interval overlaps another's."""

    @property
    def rests_on_few(self) -> bool:
        return self.cell.images is not None and self.cell.images < FEW_IMAGES


def leaders(board: Table) -> Iterator[Leader]:
    for column, digits in board.columns.items():
        cells = [(row[0], board.cells[row, column]) for row in board.rows if (row, column) in board.cells]
        name, best = (min if digits is COST else max)(cells, key=lambda pair: pair[1].mean)
        close = any(best.low is not None and (cell.high or 0) >= best.low for _, cell in cells if cell is not best)
        yield Leader(column[1], name, digits.mean(best.mean) + "%" * (digits is not COST), best, len(cells) - 1, close)


def limits(grid: Grid) -> Iterator[str]:
    if grid.published or not grid.configs():
        return
    yield from _not_run(grid, "attacks", ALL_ATTACKS)
    yield from _not_run(grid, "corruption cells", ALL_CORRUPTIONS)
    if unaudited := [config for config in grid.configs() if not grid.keys("audit", [config])]:
        whom = f"Not audited: {_names(unaudited)}." if grid.keys("audit") else "Nothing was audited."
        yield f"{whom} Accuracy under attack can then be far too high, if a model hides its gradient."
    yield from _few_images(grid)
    if single := [config for config in grid.configs() if len(grid.entries[config]) == 1]:
        whom = "Each model is" if single == grid.configs() else f"{_names(single)}: each is"
        yield f"{whom} one set of weights, so nothing shows how much another training would differ."


def _few_images(grid: Grid) -> Iterator[str]:
    results = [
        result
        for runs in grid.entries.values()
        for run in runs.values()
        for key, entry in run.items()
        if (result := entry.result) and key != BEFORE_ATTACK and result.identity.sample.count < FEW_IMAGES
    ]
    for count, same in group_by(results, lambda result: result.identity.sample.count).items():
        kinds, (low, high) = (
            sorted({each.identity.condition.kind for each in same}),
            interval(np.arange(count) < count / 2),
        )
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
