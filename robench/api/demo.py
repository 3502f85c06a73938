"""`robench demo`: the whole pipeline on the built-in data set."""

import logging

from robench.api.measurements import attack, corrupt, evaluate
from robench.api.reports import report
from robench.core.workspace import PathLike
from robench.reporting.writer import Report
from robench.training.run import train

log = logging.getLogger(__name__)


MODELS = ("deit-nano", "fdt-nano")


def run_demo(device: str | None, root: PathLike) -> list[Report]:
    """Run the whole pipeline on the built-in data set, as `robench demo` does, in about five minutes on a CPU.

    It trains the two nano models with and without the tint, and measures all four runs clean, attacked and corrupted.
    Finished work is not repeated.

    Args:
        device: Such as "cpu" or "cuda:1". None chooses a GPU if there is one.
        root: The workspace, which gets the runs, the results and the report.

    Returns:
        A list with the demo set's report. Its `page` is the HTML file to open.

    Example:
        >>> from robench.api.demo import run_demo
        >>> run_demo("cpu", ".")[0].page.as_posix()  # doctest: +SKIP
        'reports/demo/index.html'
    """
    log.info("Data set: the built-in demo. For your own, see `robench data add`.")
    runs = [
        train(model, "demo", tinted=tinted, device=device, root=root) for model in MODELS for tinted in (False, True)
    ]
    for measure in (evaluate, attack, corrupt):
        measure(runs, "demo", device=device, root=root)
    return report("demo", root=root)
