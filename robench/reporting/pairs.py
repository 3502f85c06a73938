"""Which model beats which: the paired tests of `robench compare`, on the results of a report."""

from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from robench.core.grouping import group_by
from robench.core.suites import FAMILIES
from robench.reporting.supplement import Supplement
from robench.reporting.table import PERCENT, Digits, Table
from robench.reporting.tables.radii import LENGTH
from robench.results.comparison import paired_rows, with_verdicts
from robench.results.grid import ACCURACY, ALL_ATTACKS, ALL_CORRUPTIONS, Cell, Config, Grid, Key
from robench.results.query import KINDS

MOST_FOR_ALL_PAIRS = 4
UNCLEAR = "no clear difference"
MEANS = {"attack": ("Attacks", tuple(ALL_ATTACKS)), "corruption": ("Corruptions", tuple(ALL_CORRUPTIONS))}
POINTS = Digits("{:+.1f}".format)
SIGNED_LENGTH = Digits(lambda value: "+" * bool(value > 0) + LENGTH.mean(value))
CAPTION = (
    "Both on the same images, with 95% intervals for the difference: over images, were others drawn, and over seeds, "
    "were both trained again. One is called better only if every test that applies gives p < 0.05, after Holm's "
    "adjustment for all the conditions that they share."
)


@dataclass(frozen=True)
class Pair:
    first: str
    second: str
    tables: list[Table]
    """Of accuracies, and of radii."""

    @property
    def summary(self) -> str:
        verdicts = [(row[0], verdict) for table in self.tables for row, verdict in table.remarks.items()]
        groups = group_by(sorted(verdicts, key=lambda each: each[1].startswith(UNCLEAR)), lambda each: each[1])
        sentences = [f"{verdict}: {'; '.join(name for name, _ in same)}." for verdict, same in groups.items()]
        return " ".join(text[0].upper() + text[1:] if text.startswith(UNCLEAR) else text for text in sentences)


def pairs(grid: Grid, supplement: Supplement) -> list[Pair]:
    """Each against its baseline. The others against one another or, if they are many, against the first."""
    baselines = {config: supplement.baseline(grid, config) for config in grid.configs()}
    matched = [(config, baseline) for config, baseline in baselines.items() if baseline and baseline != config]
    rest = [config for config in baselines if config not in dict(matched)]
    others = [(b, a) for a, b in combinations(rest, 2) if len(rest) <= MOST_FOR_ALL_PAIRS or a == rest[0]]
    chosen = sorted(matched, key=lambda pair: pair[0] not in grid.featured) + others
    return [] if grid.published else [pair for sides in chosen if (pair := _pair(grid, *sides)).tables]


def _pair(grid: Grid, first: Config, second: Config) -> Pair:
    title = f"{first.label} against {second.label} ({grid.source})"
    accuracies = Table(title, f"Accuracy (%), and its difference in points. {CAPTION}", ("Condition",))
    radii = Table(f"{title}: mean radius", "The same test on the mean radius, on pixels from 0 to 1.", ("Condition",))
    for keys, row in _tested(grid, first, second).items():
        if name := _headline(keys, grid, first, second):
            _add(radii if keys[0][0] == "radius" else accuracies, name, row, keys, grid, first, second)
    if row := _tested(grid, first.tinted_twin, second.tinted_twin).get((ACCURACY,)):
        _add(accuracies, "Tinted training", row, (ACCURACY,), grid, first.tinted_twin, second.tinted_twin)
    return Pair(first.label, second.label, [table for table in (accuracies, radii) if table.cells])


def _tested(grid: Grid, *sides: Config) -> dict[tuple[Key, ...], Any]:
    rows = {
        keys: row
        for kind in KINDS
        for keys, row in paired_rows(kind, grid, [{side} for side in sides]).items()
        # With other classes competing, they did not face one task.
        if len({each.identity.outputs for side in sides for each in _cell(grid, side, keys).sources}) == 1
    }
    if not rows:
        return {}
    return dict(zip(rows, with_verdicts(rows.values(), *(side.label for side in sides)).itertuples(), strict=True))


def _cell(grid: Grid, config: Config, keys: tuple[Key, ...]) -> Cell:
    cell = grid.cell(config, *keys)
    assert cell is not None
    return cell


def _headline(keys: tuple[Key, ...], grid: Grid, *sides: Config) -> str | None:
    """A row's name. None for a part of a mean that is shown."""
    kind, *words = keys[0]
    if kind not in MEANS:
        name = {"clean": "Clean", "audit": "Worst case", "radius": "Radius"}[str(kind)]
        twins = sum(other[1:2] == keys[0][1:2] for other in grid.keys(str(kind))) > 1
        return ", ".join(map(str, [name, *words[: 1 + twins]]))
    name, whole = MEANS[str(kind)]
    if keys == whole:
        return name
    if keys[0] in whole and all(grid.average(side, *whole) for side in sides):
        return None
    family = next((family for family, names in FAMILIES.items() if words[0] in names), "")
    return f"{family} corruptions" if len(keys) > 1 else " ".join(map(str, words))


def _add(table: Table, name: str, row: Any, keys: tuple[Key, ...], grid: Grid, *sides: Config) -> None:
    first, second = (_cell(grid, side, keys) for side in sides)
    value, change = (LENGTH, SIGNED_LENGTH) if keys[0][0] == "radius" else (PERCENT, POINTS)
    for side, cell in zip(sides, (first, second), strict=True):
        measured = Cell(cell.mean, cell.std, cell.seeds, cell.images, flags=cell.flags, sources=cell.sources)
        table.set((name,), ("", side.label), measured if value is LENGTH else replace(cell, sample=None), value)
    both, flags = first.sources + second.sources, tuple(dict.fromkeys(first.flags + second.flags))
    table.set((name,), ("", "Difference"), Cell(row.difference, images=row.n, flags=flags, sources=both), change)
    for over in ("images", "seeds"):
        for end, column in (("low", "from"), ("high", "to")):
            if np.isfinite(bound := getattr(row, f"{over}_{end}")):
                table.set((name,), (f"Over {over}", column), Cell(bound, sources=both), change)
    table.set((name,), ("", "Images"), Cell(row.n, sources=both), Digits("{:.0f}".format))
    table.columns["", "Images"] = table.columns.pop(("", "Images"))  # last, also after columns that came later
    caveats = {
        "flagged": flags,
        "these weights only": pd.isna(row.seeds_p) and pd.notna(row.better),
        "input sizes differ": any(flag.startswith("the input sizes") for flag in row.flags),
    }
    verdict = UNCLEAR if pd.isna(row.better) else f"{row.better} is better"
    noted = ", ".join(caveat for caveat, holds in caveats.items() if holds)
    table.remark_title, table.remarks[name,] = "Verdict", f"{verdict} ({noted})" if noted else verdict
