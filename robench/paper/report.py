"""`robench.report`, with the paper's part where it belongs, and the report of the paper's own numbers."""

import re
from collections.abc import Iterator
from dataclasses import asdict, replace

import pandas as pd

from robench.core.commands import Call
from robench.core.data_names import is_imagenet100
from robench.core.errors import RobenchError
from robench.core.files import write_derived
from robench.core.workspace import PathLike, Workspace
from robench.core.zoo import in_zoo
from robench.paper.figures import PAPER_FIGURES
from robench.paper.published import agreement_notes, agreements, published_grid
from robench.paper.tables import (
    PAPER_TABLES,
    add_difficulty,
    baseline_of,
    counterparts,
    headline,
    main_size,
    unequal_recipes,
)
from robench.reporting.formats import safe_csv
from robench.reporting.page import Term
from robench.reporting.writer import Report, Supplement, write_report, write_reports
from robench.results.grid import Grid
from robench.results.query import Selection, checked_choice


def report(
    data: PathLike | None = None,
    *,
    images: bool = False,
    paper: bool = False,
    published: bool = False,
    preset: str | None = None,
    flavor: str | None = None,
    limit: int | None = None,
    root: PathLike | None = None,
) -> list[Report]:
    """Write a page, tables and figures of the stored results, into the workspace's `reports/DATA/`.

    Args:
        data: The data set. By default each one with results gets a report.
        images: Put the wrong images on the page, with their file names, and list them in wrong_images.csv.
        paper: Add the FDT paper's tables and figures. By default only a report with DeiT or FDT has them.
        published: Report the numbers that the FDT paper published instead, and check its arithmetic.
        preset: Which to show, where attacks were run with several.
        flavor: Likewise for corruptions.
        limit: Prefer the results on this many images.
        root: The workspace. By default `$ROBENCH_ROOT`, or the working directory.

    Returns:
        A `Report` for each data set. `page` is the path of its index.html, `tables` has each table as a DataFrame,
        and `missing` lists the commands that would fill the empty cells. It also has a `summary` and `notes`.

    Example:
        >>> import robench, torch
        >>> data = torch.eye(3).view(3, 3, 1, 1), torch.arange(3)
        >>> _ = robench.evaluate(torch.nn.Flatten(), data, name="brightest", root=".")
        >>> (written,) = robench.report()
        >>> written.page.name, written.tables["leaderboard"]["mean"].tolist()
        ('index.html', [100.0])
    """
    choice = checked_choice(preset, flavor, limit)
    if published and (data or preset or flavor or limit or images):
        raise RobenchError("`published=True` reports the paper's numbers, to which no choice of results applies.")
    workspace = Workspace.at(root)
    if published:
        return [write_published(workspace)]
    return write_reports(workspace, data, choice, replace(PAPER, concerns=lambda _: True) if paper else PAPER, images)


PAPER_TERMS = (
    Term("DeiT", "A standard vision transformer, and the baseline. nano, T, S and B are ever larger sizes.", True),
    Term(
        "FDT",
        "The Foveated Dynamic Transformer, which skips most work on the image patches that it does not fixate. The "
        "number after its name, such as 0.5, is its budget: the share of patches that it was trained to fixate.",
        True,
    ),
    Term("Eff. fix.", "Effective fixation: the share of patches that a model really fixates. 1 is all of them."),
    Term(
        "Gain",
        "The change from DeiT of the same size and training, in percent of DeiT's value and not in points. "
        "Gain in Acc. averages that over every accuracy in its row. A negative gain in GMACs is a saving.",
    ),
    Term("Adv.", "The mean accuracy under the 13 attacks."),
    Term("Corr.", "The mean accuracy under 15 corruptions at 5 severities."),
    Term("Shct.", "Shortcut: the accuracy on plain images of the same model when it is trained on tinted ones."),
)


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


def _has_its_models(grid: Grid) -> bool:
    """Those of the zoo, or the trained ones that robench ships."""
    names = [*(config.model for config in grid.entries), *(each.run.model for each in grid.trainings)]
    return any(in_zoo(name) or re.match(r"imagenette-(deit|fdt)\b", name) for name in names)


def _limits(grid: Grid) -> Iterator[str]:
    if main_size(grid) == "nano" and grid.data != "demo":
        yield (
            "The nano models are tiny, so that they train on a CPU. The FDT paper's are about 45 times as large, and "
            "what holds here need not hold for them."
        )


PAPER = Supplement(
    origin="the FDT paper",
    concerns=_has_its_models,
    request=Call.of("report", paper=True),
    tables=PAPER_TABLES,
    replaces=("attacks", "corruptions"),
    figures=PAPER_FIGURES,
    prepare=_prepare,
    counterparts=counterparts,
    published=_published_beside,
    baseline=baseline_of,
    terms=PAPER_TERMS,
    limits=_limits,
    study_times={"imagenette-64": "an estimated 20 hours of one CPU core"},
)


def write_published(workspace: Workspace) -> Report:
    grid, folder = published_grid(), workspace.reports / "published"
    checked = agreements(grid)
    grid.notes = agreement_notes(checked)
    write_derived(
        folder / "agreement.csv", safe_csv(pd.DataFrame([asdict(each) | {"holds": each.holds} for each in checked]))
    )
    return write_report(grid, workspace, folder, PAPER_TABLES, PAPER, method=METHOD)
