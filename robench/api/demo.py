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
    """Train the two nano models with and without the tint, measure all four runs, and write their report."""
    log.info("Data set: the built-in demo. For your own, see `robench data add`.")
    runs = [
        train(model, "demo", tinted=tinted, device=device, root=root) for model in MODELS for tinted in (False, True)
    ]
    for measure in (evaluate, attack, corrupt):
        measure(runs, "demo", device=device, root=root)
    return report("demo", root=root)
