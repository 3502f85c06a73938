"""The paper's own numbers, run through the same aggregation as measured ones."""

import csv
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from robench.core.condition import ACCURACY, BEFORE_ATTACK, Key
from robench.core.zoo import RunName
from robench.paper.tables import FIXATION, PAPER_TABLES, headline
from robench.results.grid import GMACS, Config, Entry, Grid

SEEDS = 3
TOLERANCE = 0.1
METRIC_COLUMNS = {
    "acc": ("Accuracy", "Acc."),
    "adv": ("Accuracy", "Adv."),
    "corr": ("Accuracy", "Corr."),
    "shct": ("Accuracy", "Shct."),
    "rel_gain_acc": ("Gain", "Acc."),
    "rel_gain_gmac": ("Gain", "GMACs"),
}


@dataclass(frozen=True)
class Agreement:
    table: int
    model: str
    quantity: str
    printed: float
    derived: float

    @property
    def holds(self) -> bool:
        return abs(self.printed - self.derived) <= TOLERANCE + 1e-9


def _printed(number: int) -> Iterator[tuple[Config, str, Entry]]:
    lines = (Path(__file__).with_name("printed") / f"table{number}.csv").read_text().splitlines()
    for row in csv.DictReader(lines[1:]):
        name = row.pop("row")
        for column, text in row.items():
            run, (mean, *std) = RunName.parse(column), map(float, text.split())
            yield (
                Config.of(run),
                name,
                Entry(mean, seeds=SEEDS, std=std[0] if std else None),
            )


def published_grid() -> Grid:
    """Tables 5-8, with what cannot be derived from them: GMACs, fixation and Table 4."""
    grid = Grid("ImageNet-100", published=True)
    for number in (2, 3, 4, 5, 6, 7, 8):
        for config, row, entry in _printed(number):
            name, _, rest = row.partition(" ")
            keys: list[Key]
            if number <= 3:
                keys = {"gmac": [GMACS], "eff_fix": [FIXATION]}.get(name, [])
            elif number == 4:
                keys = [("difficulty", name, rest)]
            elif number <= 6:
                keys = [BEFORE_ATTACK, ACCURACY] if name == "clean" else [("attack", name)]
            else:
                keys = [("corruption", name, int(rest))]
            for key in keys:
                grid.put(config, None, key, entry)
    grid.featured = headline(grid)
    return grid


def agreements(grid: Grid) -> list[Agreement]:
    """Each derived cell of Tables 1-3 beside the value that the paper prints."""
    found = []
    for number, table in enumerate((kind.build(grid) for kind in PAPER_TABLES[:3]), start=1):
        for config, name, entry in _printed(number):
            if number == 1:
                corruption, level = name.split()
                place = next(row for row in table.rows if row[1] == corruption), (config.label, level)
            elif name in METRIC_COLUMNS:
                place, name = (
                    ((config.label,), METRIC_COLUMNS[name]),
                    " ".join(METRIC_COLUMNS[name]).removeprefix("Accuracy "),
                )
            else:
                continue
            found.append(Agreement(number, config.label, name, entry.value or 0.0, table.cells[place].mean))
    return found


def agreement_notes(checked: list[Agreement]) -> list[str]:
    off = [each for each in checked if not each.holds]
    notes = [f"{len(checked) - len(off)} of the {len(checked)} derived cells of Tables 1-3 agree within {TOLERANCE}."]
    for each in off:
        twins = [
            other.model
            for other in off
            if other is not each
            and (other.table, other.quantity) == (each.table, each.quantity)
            and max(abs(each.printed - other.derived), abs(other.printed - each.derived)) <= TOLERANCE
        ]
        swap = f" It is swapped with that of {twins[0]}." if twins else ""
        notes.append(
            f"Table {each.table} prints {each.printed:g} as {each.quantity} of {each.model}, "
            f"but Tables 5-8 give {each.derived:.2f}.{swap}"
        )
    return notes
