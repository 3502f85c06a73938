"""What a table is, and the registry of those in every report."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Self

from robench.core.registry import Registry
from robench.results.grid import Cell, Grid

Row = tuple[str, ...]
Column = tuple[str, str]  # a group, which may be empty, and a name


@dataclass(frozen=True)
class Digits:
    """How the numbers of a column are written."""

    mean: Callable[[float], str]
    precise_below: float = 0
    """A smaller mean has its deviation written like itself."""

    def deviation(self, cell: Cell) -> str:
        return (
            ""
            if cell.std is None
            else self.mean(cell.std)
            if 0 <= cell.mean < self.precise_below
            else f"{cell.std:.2f}"
        )


PERCENT = Digits("{:.1f}".format)
RATIO = Digits("{:.2f}".format)
CHANGE = Digits(lambda value: f"{value:+.2f}" if value else "0")
COST = Digits(lambda value: f"{value:.2f}" if value >= 0.1 else f"{value:.4f}", precise_below=0.1)


@dataclass(frozen=True)
class Contrast:
    """A cell against the baseline's. The p-values are adjusted."""

    difference: float
    images_p: float
    seeds_p: float
    significant: bool


@dataclass
class Table:
    title: str
    caption: str
    row_titles: Row
    rows: list[Row] = field(default_factory=list)
    columns: dict[Column, Digits] = field(default_factory=dict)
    cells: dict[tuple[Row, Column], Cell] = field(default_factory=dict)
    best: Collection[tuple[Row, Column]] = ()
    contrasts: dict[tuple[Row, Column], Contrast] = field(default_factory=dict)
    counts_images: bool = False
    """Whether each column has one sample, whose size a last row gives."""
    remark_title: str = ""
    remarks: dict[Row, str] = field(default_factory=dict)
    """A last column of text."""

    @classmethod
    def about(cls, grid: Grid, title: str, text: str, row_titles: Row, *kinds: str) -> Self:
        """An empty one, whose caption says how its `kinds` of results were measured."""
        protocols = [f"{kind.capitalize()}: {grid.protocols[kind]}." for kind in kinds if kind in grid.protocols]
        return cls(f"{title} ({grid.source})", " ".join([text, *protocols]), row_titles)

    def mixes_samples(self, row: Row) -> bool:
        cells = filter(None, (self.cells.get((row, column)) for column in self.columns))
        return len({cell.sample for cell in cells} - {None}) > 1

    def images(self, column: Column) -> int | None:
        return next((cell.images for row in self.rows if (cell := self.cells.get((row, column)))), None)

    def is_significant(self, row: Row, column: Column) -> bool:
        return (row, column) in self.contrasts and self.contrasts[row, column].significant

    def set(self, row: Row, column: Column, cell: Cell | None, digits: Digits = PERCENT) -> None:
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
