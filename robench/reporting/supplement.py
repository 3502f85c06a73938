"""What a particular line of work adds to every report."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from robench.core.zoo import RunName
from robench.reporting.figure import FigureKind
from robench.reporting.table import TableKind
from robench.reporting.terms import Term
from robench.results.grid import Config, Grid
from robench.results.query import Selection


@dataclass(frozen=True)
class Supplement:
    origin: str = ""
    """Whose work it is, as a sentence would name it."""
    tables: Sequence[TableKind] = ()
    figures: Sequence[FigureKind] = ()
    prepare: Callable[[Selection], None] = lambda selection: None
    """Adds what they need to the grid."""
    counterparts: Callable[[set[RunName]], set[RunName]] = lambda runs: runs
    """The runs that its tables set beside these."""
    published: Callable[[Grid], Grid | None] = lambda grid: None
    """Its own numbers, where the grid was measured on the same data."""
    baseline: Callable[[Grid, Config], Config | None] = lambda grid, config: None
    """What a configuration is tested against."""
    terms: Sequence[Term] = ()
