"""Reports from stored results. Nothing here imports torch."""

from robench.core.errors import RobenchError, unknown
from robench.core.suites import FLAVOR_NAMES, PRESETS
from robench.core.workspace import PathLike, Workspace
from robench.paper.report import PAPER, write_published
from robench.reporting.writer import Report, write_reports
from robench.results.query import Choice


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
    for keyword, value, valid in (("preset", preset, PRESETS), ("flavor", flavor, FLAVOR_NAMES)):
        if value is not None and value not in valid:
            raise unknown(keyword, value, valid)
    if published and (data or preset or flavor or limit):
        raise RobenchError("`published=True` reports the paper's numbers, to which no choice of results applies.")
    workspace = Workspace.at(root)
    return (
        [write_published(workspace)]
        if published
        else write_reports(workspace, data, Choice(preset, flavor, limit), PAPER)
    )
