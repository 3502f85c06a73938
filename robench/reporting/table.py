"""The one `Table` that every format is written from, and the registry of those in every report."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self, TypeVar

from robench.core.errors import some
from robench.core.registry import Registry
from robench.results.grid import Cell, Config, Grid
from robench.results.metric import PERCENT, Metric, NumberFormat

MOST_NAMED = 12


Name = TypeVar("Name")
Row = tuple[str, ...]
Column = tuple[str, str]  # a group, which may be empty, and a name


WORDS, NUMERALS = NumberFormat(str), NumberFormat(repr)
"""The formats of columns of text: aligned as words, or as numbers, like 30/40."""


@dataclass
class Table:
    title: str
    caption: str
    """One sentence."""
    row_titles: Row
    """In a terminal, further names of a row are not shown, and only tell it from others."""
    legend: list[str] = field(default_factory=list)
    """Sentences that stand under the table: what its columns and marks mean, and what it leaves out."""
    settings: list[str] = field(default_factory=list)
    """Sentences on how it was measured. LaTeX has them in a comment."""
    kinds: tuple[str, ...] = ()
    """Of the results that it is about."""
    rows: list[Row] = field(default_factory=list)
    columns: dict[Column, NumberFormat] = field(default_factory=dict)
    metrics: dict[Column, Metric] = field(default_factory=dict)
    """Where a column is in one metric."""
    cells: dict[tuple[Row, Column], Cell] = field(default_factory=dict)
    best: Collection[tuple[Row, Column]] = ()
    significant: Collection[tuple[Row, Column]] = ()
    """The cells that differ from a baseline's."""
    always_counts_images: bool = False
    with_intervals: Collection[Column] = ()
    """The columns whose cells show their 95% interval."""
    texts: dict[tuple[Row, Column], str] = field(default_factory=dict)
    """The cells of the columns whose format is WORDS or NUMERALS."""

    @classmethod
    def about(cls, grid: Grid, title: str, caption: str, row_titles: Row, *kinds: str) -> Self:
        """An empty one, which says how its `kinds` of results were measured."""
        settings = [f"{kind.capitalize()}: {grid.protocols[kind]}." for kind in kinds if kind in grid.protocols]
        return cls(f"{title} ({grid.source})", caption, row_titles, settings=settings, kinds=kinds)

    @classmethod
    def listing(cls, header: Sequence[str], lines: Iterable[Sequence[object]], words: Collection[int] = (0,)) -> Self:
        """Lines of text under a header. The columns at the places `words` hold no numbers."""
        table = cls("", "", ())
        # A heading may occur twice, or be empty.
        columns = [(" " * place, name) for place, name in enumerate(header)]
        table.columns = {column: WORDS if place in words else NUMERALS for place, column in enumerate(columns)}
        for number, line in enumerate(lines):
            table.rows.append(row := (str(number),))
            table.texts |= {(row, column): str(value) for column, value in zip(columns, line, strict=True)}
        return table

    @property
    def number_columns(self) -> list[Column]:
        return [column for column in self.columns if not self.is_text(column)]

    @cached_property
    def seeds(self) -> int | None:
        """Their number, if all cells share it. Ask only once the table is filled."""
        counts = {cell.seeds for cell in self.cells.values() if cell.seeds}
        return counts.pop() if len(counts) == 1 else None

    @cached_property
    def counts_images(self) -> bool:
        """Whether a last row gives each column's number of images. Likewise."""
        samples = ({cell.sample for cell in self.cells_of(column).values()} - {None} for column in self.columns)
        return self.always_counts_images or (
            any(map(self.mixes_samples, self.rows)) and all(len(own) <= 1 for own in samples)
        )

    def is_text(self, column: Column) -> bool:
        return self.columns[column] in (WORDS, NUMERALS)

    def mixes_samples(self, row: Row) -> bool:
        cells = filter(None, (self.cells.get((row, column)) for column in self.columns))
        return len({cell.sample for cell in cells} - {None}) > 1

    def cells_of(self, column: Column) -> dict[Row, Cell]:
        return {row: self.cells[row, column] for row in self.rows if (row, column) in self.cells}

    def images(self, column: Column) -> int | None:
        return next((cell.images for cell in self.cells_of(column).values() if cell.sample), None)

    def interval(self, row: Row, column: Column) -> str:
        """As in "61.2 to 70.4". Empty for a cell without one."""
        cell, written = self.cells.get((row, column)), self.columns[column].mean
        return (
            f"{written(cell.low)} to {written(cell.high)}"
            if cell and cell.low is not None and cell.high is not None
            else ""
        )

    def best_rows(self, column: Column) -> list[Row]:
        return best_of(self.cells_of(column), self.metrics[column], self.columns[column])

    def set(self, row: Row, column: Column, cell: Cell | None, digits: NumberFormat = PERCENT) -> None:
        """An unmeasured cell still gets its row and column, and stays empty."""
        if row not in self.rows:
            self.rows.append(row)
        self.columns.setdefault(column, digits)
        if cell:
            self.cells[row, column] = cell

    def say(self, row: Row, name: str, text: str, aligned: NumberFormat = WORDS) -> None:
        """Put text into the column `name`."""
        self.set(row, ("", name), None, aligned)
        self.texts[row, ("", name)] = text


def best_of(cells: Mapping[Name, Cell], metric: Metric, digits: NumberFormat) -> list[Name]:
    """Those with the best value. Cells that print alike tie, and a doubtful one cannot be the best."""
    trusted = {name: cell.mean for name, cell in cells.items() if not cell.is_doubtful}
    if metric.higher_is_better is None or not trusted:
        return []
    best = digits.mean((max if metric.higher_is_better else min)(trusted.values()))
    return [name for name, value in trusted.items() if digits.mean(value) == best]


@dataclass(frozen=True)
class TableKind:
    name: str
    """Of its files."""
    build: Callable[[Grid], Table]
    why_empty: str = "Nothing in it is measured."
    headline: bool = False
    """Whether `report --verbose` prints it too."""


TABLES: Registry[TableKind] = Registry("table", "robench.reporting.tables")


def omission(grid: Grid, shown: Iterable[Config | None], kinds: Iterable[str]) -> str:
    """A sentence that names the configurations which have results of these kinds, and are not among those shown."""
    present = {config for config in shown if config}
    kinds = list(kinds)
    absent = [
        each for each in grid.all_configs() if each not in present and any(grid.keys(kind, [each]) for kind in kinds)
    ]
    names = []
    for tinted, whole_group in ((False, "the models trained without a tint"), (True, "the models trained with a tint")):
        own = [config.full_label for config in absent if config.tinted == tinted]
        names += own if any(config.tinted == tinted for config in present) or not own else [whole_group]
    listed = some([name.replace(", tinted", " (tinted)") for name in names], MOST_NAMED)
    return f"Also {'published' if grid.published else 'measured'}, but not shown here: {listed}." if names else ""
