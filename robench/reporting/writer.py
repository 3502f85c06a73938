"""Writing a data set's report to its folder.

- `index.html` is the page.
- The tables `leaderboard`, `attacks`, `corruptions`, `confusions`, `worst_case`, `radii`, `certified` and
  `corruption_error` are written where they have anything to show. A table's CSV has a line for each cell, with its
  mean, standard deviation, seeds, interval and flags. Text that a spreadsheet would run as a formula gets a leading
  apostrophe.
- The figures `severity`, `heat_map`, `per_class`, `compute` and `training` show accuracy by severity, corruption,
  class, GMACs and epoch. `radius`, `sweep`, `epsilon`, `certified` and `queries` are the curves below.
- `results.csv` lists every stored result, and whether the tables use it.
- With `images`, `wrong_images.csv` has each model's wrong images: clean, and under its hardest attack and corruption.

Names in Chinese, Japanese or another script that matplotlib's font lacks are drawn in an installed font that has them.
If there is none, a warning names the characters. On Debian and Ubuntu, install `fonts-noto-cjk`.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

import pandas as pd

from robench.core.commands import Call
from robench.core.errors import RobenchError
from robench.core.files import remove_derived, write_derived
from robench.core.keywords import settings_text
from robench.core.workspace import PathLike, Workspace
from robench.core.zoo import RunName
from robench.reporting.commands import Reproduction, missing_commands
from robench.reporting.figure import FIGURES, Chart, FigureKind, styled
from robench.reporting.formats import safe_csv, to_frame, to_markdown
from robench.reporting.page import Exported, Page, Term
from robench.reporting.pairs import pairs
from robench.reporting.table import TABLES, Table, TableKind, omission
from robench.reporting.tables.built_in import leaderboard
from robench.reporting.weaknesses import WrongImages, opening, wrong_images
from robench.results.current import read_all_sets
from robench.results.grid import Config, Grid
from robench.results.groups import ImageFacts
from robench.results.query import Choice, Selection, query
from robench.results.summary import condition_of, preprocessing_in_words


@dataclass(frozen=True)
class Supplement:
    """What a particular line of work adds to the reports that concern it."""

    origin: str = ""
    """Whose work it is, as a sentence would name it."""
    concerns: Callable[[Grid], bool] = lambda grid: False
    request: Call | None = None
    """The call that adds it to any report."""
    tables: Sequence[TableKind] = ()
    replaces: Collection[str] = ()
    """The names of the usual tables that its own make needless."""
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
    limits: Callable[[Grid], Iterable[str]] = lambda grid: ()
    """What a reader must know before the numbers."""
    study_times: Mapping[str, str] = field(default_factory=dict)
    """How long each of its studies takes, in words."""

    @property
    def files(self) -> list[str]:
        """Without their suffixes."""
        return [*(kind.name for kind in self.tables), *(kind.name for kind in self.figures)]


@dataclass(frozen=True)
class Report:
    data: str
    page: Path
    """index.html. The tables and figures lie beside it."""
    tables: dict[str, pd.DataFrame]
    """By the name of their files, with one row per cell."""
    opening: str
    """Which model holds up best, and where each is weakest."""
    headlines: list[Table]
    """The leaderboard, and then the other main tables."""
    notes: list[str]
    missing: list[str]
    """The commands that would fill the empty cells."""

    @property
    def summary(self) -> str:
        """The opening and the main tables, in Markdown."""
        return "\n".join([f"{self.opening}\n", *map(to_markdown, self.headlines)])


def write_reports(
    workspace: Workspace, data: PathLike | None, choice: Choice, offered: Supplement, with_images: bool
) -> list[Report]:
    """One for each data set with results, or for `data` alone."""
    reports = []
    for stored_set in read_all_sets(workspace, data):
        selection, folder = query(stored_set, choice), workspace.report_folder(stored_set.data)
        supplement = offered if offered.concerns(selection.grid) else Supplement()
        supplement.prepare(selection)
        identities = {result.identity.key: result.identity for result in stored_set.results}
        rows = [
            vars(summary)
            | {
                "condition": condition_of(summary).shown_name,
                "flags": "; ".join(summary.flags),
                "settings": settings_text(summary.settings),
                "preprocessing": preprocessing_in_words(identities[summary.key]),
                "in_tables": used,
            }
            for summary, used in selection.summaries
        ]
        write_derived(folder / "results.csv", safe_csv(pd.DataFrame(rows)))
        wrong = list(wrong_images(selection.grid, ImageFacts(stored_set))) if with_images else None
        _write_wrong_images(folder / "wrong_images.csv", wrong)
        kinds = [*supplement.tables, *(kind for kind in TABLES if kind.name not in supplement.replaces)]
        for name in offered.replaces if supplement is offered else offered.files:
            _remove(folder, name)
        missing = missing_commands(selection, supplement.counterparts, workspace)
        reports.append(write_report(selection.grid, workspace, folder, kinds, supplement, missing, wrong=wrong))
    if not reports:
        raise RobenchError(
            f"There are no results in {workspace.results}. Run `robench evaluate`, `attack`, `corrupt` or `demo`."
        )
    return reports


def _write_wrong_images(path: Path, wrong: Sequence[WrongImages] | None) -> None:
    if not wrong:
        remove_derived(path)
        return
    parts = {(each.result.identity.model.name, each.result.identity.condition.label): each.rows for each in wrong}
    write_derived(path, safe_csv(pd.concat(parts, names=["model", "condition"]).reset_index([0, 1])))


def _remove(folder: Path, name: str) -> None:
    """A table or figure from earlier results must not outlive them."""
    for suffix in ("csv", "md", "tex", "png", "pdf"):
        remove_derived(folder / f"{name}.{suffix}")


def write_report(
    grid: Grid,
    workspace: Workspace,
    folder: Path,
    kinds: Sequence[TableKind],
    supplement: Supplement,
    missing: Sequence[str] = (),
    method: str | None = None,
    wrong: Sequence[WrongImages] | None = None,
) -> Report:
    """Write one grid's tables, figures and page. `method` says how numbers that were not measured came about."""
    theirs = supplement.published(grid)
    published = {kind.name: kind.build(theirs) for kind in supplement.tables} if theirs else {}
    frames: dict[str, pd.DataFrame] = {}

    def write(name: str, table: Table) -> Exported:
        if table.cells and (left_out := omission(grid, (cell.config for cell in table.cells.values()), table.kinds)):
            table.legend.append(left_out)
        frames[name] = to_frame(table, grid.source, published.get(name))
        exported = Exported.of(name, table, frames[name], published.get(name))
        if not table.cells and name not in supplement.files:
            _remove(folder, name)
            return exported
        for suffix, text in exported.texts.items():
            write_derived(folder / f"{name}.{suffix}", text)
        return exported

    tables = [(kind, write(kind.name, kind.build(grid))) for kind in kinds]
    filled = [(kind, each) for kind, each in tables if each.table.cells]
    numbers = count(1)
    compared = [
        (
            pair,
            [Exported.of(f"comparison{next(numbers)}", table, to_frame(table, grid.source)) for table in pair.tables],
        )
        for pair in pairs(grid, supplement.baseline)
    ]
    figures = [(kind, chart) for kind, chart in _draw(grid, folder, [*supplement.figures, *FIGURES]) if kind.on_page]
    absent = [f"{each.table.title}. {kind.why_empty}" for kind, each in tables if not each.table.cells]
    absent += [kind.why_absent for kind, chart in figures if kind.why_absent and not chart and not grid.published]
    places = workspace.places()
    page = Page(
        grid=replace(grid, notes=list(map(places.shareable_text, grid.notes))),
        opening=opening(grid),
        origin=supplement.origin,
        own_limits=list(supplement.limits(grid)),
        own_terms=supplement.terms,
        reproduction=Reproduction(workspace, grid.studies, supplement.study_times, supplement.request),
        board=write("leaderboard", leaderboard(grid)),
        pairs=compared,
        tables=[each for _, each in filled],
        charts=[chart for _, chart in figures if chart],
        absent=absent,
        missing=[places.shareable_command(line) if line.startswith("robench") else line for line in missing],
        method=method,
        wrong=wrong,
    )
    write_derived(folder / "index.html", page.render())
    headlines = [page.board.table, *(each.table for kind, each in filled if kind.headline)]
    return Report(grid.data, folder / "index.html", frames, page.opening, headlines, grid.notes, list(missing))


def _draw(grid: Grid, folder: Path, kinds: Sequence[FigureKind]) -> Iterator[tuple[FigureKind, Chart | None]]:
    for kind in kinds:
        with styled():
            chart = kind.draw(grid)
        if chart:
            chart.save(folder)
        else:
            _remove(folder, kind.name)
        yield kind, chart
