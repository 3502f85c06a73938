"""The paper's part in every report, and the report of its own numbers."""

from dataclasses import asdict

import pandas as pd

from robench.core.data_names import is_imagenet100
from robench.core.files import write_derived
from robench.core.workspace import Workspace
from robench.paper.difficulty import add_difficulty
from robench.paper.figures import PAPER_FIGURES
from robench.paper.lineup import baseline_of, counterparts, headline, unequal_recipes
from robench.paper.published import agreement_notes, agreements, published_grid
from robench.paper.tables import PAPER_TABLES
from robench.paper.terms import PAPER_TERMS
from robench.reporting.formats import safe_csv
from robench.reporting.supplement import Supplement
from robench.reporting.writer import Report, write_report
from robench.results.grid import Grid
from robench.results.query import Selection

METHOD = (
    "Tables 5-8 are the paper's. Tables 1-3 are derived from them as they would be from measured results. "
    "GMACs, effective fixation and Table 4 cannot be derived, and are the paper's too."
)


def _prepare(selection: Selection) -> None:
    grid = selection.grid
    grid.featured = headline(grid)
    grid.notes += unequal_recipes(selection.configs)
    add_difficulty(grid)


def _published_beside(grid: Grid) -> Grid | None:
    same_data = is_imagenet100(grid.data) and all(result.identity.sample.classes == 100 for result in grid.results())
    return published_grid() if same_data and not grid.published else None


PAPER = Supplement(
    "the FDT paper", PAPER_TABLES, PAPER_FIGURES, _prepare, counterparts, _published_beside, baseline_of, PAPER_TERMS
)


def write_published(workspace: Workspace) -> Report:
    grid, folder = published_grid(), workspace.reports / "published"
    checked = agreements(grid)
    grid.notes = agreement_notes(checked)
    write_derived(
        folder / "agreement.csv", safe_csv(pd.DataFrame([asdict(each) | {"holds": each.holds} for each in checked]))
    )
    return write_report(grid, workspace, folder, PAPER_TABLES, PAPER, method=METHOD)
