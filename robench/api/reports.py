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
    """Write a page, tables and figures of the stored results, into the workspace's `reports/DATA/`.

    Args:
        data: The data set. By default each one with results gets a report.
        published: Report the numbers that the FDT paper published instead, and check its arithmetic.
        preset: Which to show, where attacks were run with several.
        flavor: Likewise for corruptions.
        limit: Prefer the results on this many images.
        root: The workspace. By default `$ROBENCH_ROOT`, or the working directory.

    Returns:
        A `Report` for each data set. `page` is the path of its index.html, `tables` has each table as a DataFrame,
        and `missing` lists the commands that would fill the empty cells.

    Example:
        >>> import robench, torch
        >>> data = torch.eye(3).view(3, 3, 1, 1), torch.arange(3)
        >>> _ = robench.evaluate(torch.nn.Flatten(), data, name="brightest", root=".")
        >>> (written,) = robench.report()
        >>> written.page.name, written.tables["leaderboard"]["mean"].tolist()
        ('index.html', [100.0])
    """
    choice = checked_choice(preset, flavor, limit)
    if published and (data or preset or flavor or limit):
        raise RobenchError("`published=True` reports the paper's numbers, to which no choice of results applies.")
    workspace = Workspace.at(root)
    return [write_published(workspace)] if published else write_reports(workspace, data, choice, PAPER)
