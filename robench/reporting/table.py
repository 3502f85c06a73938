"""What a table is, and the registry of those in every report."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Self

from robench.core.registry import Registry
from robench.results.grid import Cell, Grid
from robench.results.metric import Metric
from robench.results.number_formats import PERCENT, NumberFormat

Row = tuple[str, ...]
Column = tuple[str, str]  # a group, which may be empty, and a name


@dataclass(frozen=True)
class Contrast:
    """A cell against the baseline's. The p-values are adjusted."""

    difference: float
    images_p: float
    seeds_p: float
    significant: bool
    p: float
    """Over images and seeds together, which decides `significant`."""


@dataclass
class Table:
    title: str
    caption: str
    """One sentence."""
    row_titles: Row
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
    contrasts: dict[tuple[Row, Column], Contrast] = field(default_factory=dict)
    counts_images: bool = False
    """Whether each column has one sample, whose size a last row gives."""
    remark_title: str = ""
    remarks: dict[Row, str] = field(default_factory=dict)
    """A last column of text."""

    @classmethod
    def about(cls, grid: Grid, title: str, caption: str, row_titles: Row, *kinds: str) -> Self:
        """An empty one, which says how its `kinds` of results were measured."""
        settings = [f"{kind.capitalize()}: {grid.protocols[kind]}." for kind in kinds if kind in grid.protocols]
        return cls(f"{title} ({grid.source})", caption, row_titles, settings=settings, kinds=kinds)

    def mixes_samples(self, row: Row) -> bool:
        cells = filter(None, (self.cells.get((row, column)) for column in self.columns))
        return len({cell.sample for cell in cells} - {None}) > 1

    def cells_of(self, column: Column) -> dict[Row, Cell]:
        return {row: self.cells[row, column] for row in self.rows if (row, column) in self.cells}

    def images(self, column: Column) -> int | None:
        return next((cell.images for cell in self.cells_of(column).values()), None)

    def is_significant(self, row: Row, column: Column) -> bool:
        return (row, column) in self.contrasts and self.contrasts[row, column].significant

    def best_rows(self, column: Column) -> list[Row]:
        """Those with the column's best value. Cells that print alike tie, and a flagged one cannot be the best."""
        higher_is_better = self.metrics[column].higher_is_better
        trusted = {row: cell.mean for row, cell in self.cells_of(column).items() if not cell.flags}
        if higher_is_better is None or not trusted:
            return []
        written = self.columns[column].mean
        best = (max if higher_is_better else min)(trusted.values())
        return [row for row, value in trusted.items() if written(value) == written(best)]

    def set(self, row: Row, column: Column, cell: Cell | None, digits: NumberFormat = PERCENT) -> None:
        """An unmeasured cell still gets its row and column, and stays empty."""
        if row not in self.rows:
            self.rows.append(row)
        self.columns.setdefault(column, digits)
        if cell:
            self.cells[row, column] = cell


@dataclass(frozen=True)
class TableKind:
    name: str
    """Of its files."""
    build: Callable[[Grid], Table]
    why_empty: str = "Nothing in it is measured."
    headline: bool = False
    """Whether the command prints it too."""


TABLES: Registry[TableKind] = Registry("table", "robench.reporting.tables")
