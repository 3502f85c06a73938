"""Reports from stored results. Nothing here imports torch."""

from robench.core.errors import RobenchError
from robench.core.workspace import PathLike, Workspace
from robench.paper.report import PAPER, write_published
from robench.reporting.writer import Report, write_reports
from robench.results.query import checked_choice


def report(
    data: PathLike | None = None,
    *,
    published: bool = False,
    preset: str | None = None,
    flavor: str | None = None,
    limit: int | None = None,
    root: PathLike | None = None,
) -> list[Report]:
    """Write Tables 1-8, the figures and index.html for each data set with results, or for `data` alone.

    Where results were measured in several ways, `preset`, `flavor` and `limit` choose among them. With `published`,
    the report is of the FDT paper's own numbers.
    """
    choice = checked_choice(preset, flavor, limit)
    if published and (data or preset or flavor or limit):
        raise RobenchError("`published=True` reports the paper's numbers, to which no choice of results applies.")
    workspace = Workspace.at(root)
    return [write_published(workspace)] if published else write_reports(workspace, data, choice, PAPER)
