"""Filling the templates."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import jinja2

from robench.core.commands import with_flags
from robench.reporting import formats
from robench.reporting.commands import Reproduction
from robench.reporting.page import answer, files
from robench.reporting.page.files import Exported
from robench.reporting.page.flag_evidence import FlagEvidence
from robench.reporting.page.origins import FACTS, Origins
from robench.reporting.pairs import Pair
from robench.reporting.style import Chart
from robench.reporting.supplement import Supplement
from robench.reporting.table import Column, Table
from robench.reporting.terms import Term, all_terms, terms_in
from robench.results.grid import Grid

LETTERS_ACROSS_A4 = 112
LETTERS_IN_A_CELL = 6


@dataclass(frozen=True)
class Page:
    grid: Grid
    supplement: Supplement
    reproduction: Reproduction
    board: Exported
    pairs: Sequence[tuple[Pair, list[Exported]]]
    tables: Sequence[Exported]
    charts: Sequence[Chart]
    absent: Sequence[str]
    """A line for each table or figure that has nothing to show."""
    missing: Sequence[str]
    method: str | None
    """For numbers that were not measured, how they were made."""

    def render(self) -> str:
        environment = jinja2.Environment(
            loader=jinja2.FileSystemLoader(Path(__file__).parent),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
        environment.globals |= {"formats": formats, "files": files, "parts": _parts, "terms_of": self._terms_of}
        environment.globals |= {
            "pieces": _pieces,
            "flagged": FlagEvidence(self.grid),
            "origins": Origins(self.reproduction),
        }
        grid, results = self.grid, self.grid.results()
        shown = [self.board, *self.tables, *(each for _, tables in self.pairs for each in tables)]
        return environment.get_template("page.html").render(
            **vars(self),
            cards=list(answer.cards(self.board.table)),
            limits=list(answer.limits(grid)),
            notes=list(map(with_flags, grid.notes)),
            terms=self._terms_of(*(each.table for each in shown)),
            accounts=[(result, account) for result in results if (account := result.measurement.account(result))],
            facts={name: list(describe(results)) for name, describe in FACTS.items()},
            commands=self.reproduction.commands(results),
        )

    def _terms_of(self, *tables: Table) -> list[Term]:
        words = (
            word
            for table in tables
            for part in (
                [table.title, table.caption],
                table.legend,
                table.settings,
                *table.rows,
                *table.columns,
                table.remarks.values(),
            )
            for word in part
        )
        return terms_in(" ".join(words) + " seed", [*self.supplement.terms, *all_terms()])


def _parts(table: Table) -> list[list[Column]]:
    """Its columns, in as few parts as fit across A4. A group stays together."""

    def width(*texts: str, least: int = 0) -> int:
        return 2 + max(least, *(len(piece) for text in texts for piece in _pieces(text)), 0)

    names = (name for row in (table.row_titles, *table.rows) for name in row)
    room = LETTERS_ACROSS_A4 - width(*names, least=8) - (width(*table.remarks.values()) if table.remarks else 0)
    parts, used = list[list[Column]](), room
    for _, run in groupby(table.columns, lambda column: column[0] or column):
        group = list(run)
        needed = sum(width(name, least=LETTERS_IN_A_CELL) for _, name in group)
        if (used := used + needed) > room:
            parts, used = [*parts, []], needed
        parts[-1] += group
    return parts


def _pieces(name: str) -> list[str]:
    """Between which a line may break."""
    return re.findall(r"[^\s_/]{12}(?=[^\s_/]{3})|[^\s_/]*[\s_/]|[^\s_/]+", name)
