"""How much of an image classifier's accuracy survives attacks, corruptions and shortcuts."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from robench.core.errors import GateFailed, RobenchError
from robench.core.keywords import setting

if TYPE_CHECKING:
    from robench.api.measurements import attack, audit, certify, corrupt, evaluate, radius, spatial
    from robench.api.models import load_model
    from robench.api.plugins import register_attack, register_corruption
    from robench.auditing.perturb import perturb
    from robench.paper.report import report
    from robench.reporting.own_table import table
    from robench.results.comparison import compare
    from robench.results.listing import records
    from robench.results.measurement import Measurement, register_measurement
    from robench.results.metric import register_metric
    from robench.studies.run import study
    from robench.training.methods import register_training_method
    from robench.training.run import train

__version__ = "0.4.0"
"""Results record it. An editable install's metadata would keep the version at which it was installed."""

# Imported on first use, so that `robench --help` does not wait for torch.
_MODULES = {
    "Measurement": "results.measurement",
    "attack": "api.measurements",
    "audit": "api.measurements",
    "certify": "api.measurements",
    "compare": "results.comparison",
    "corrupt": "api.measurements",
    "evaluate": "api.measurements",
    "load_model": "api.models",
    "perturb": "auditing.perturb",
    "radius": "api.measurements",
    "records": "results.listing",
    "register_attack": "api.plugins",
    "register_corruption": "api.plugins",
    "register_measurement": "results.measurement",
    "register_metric": "results.metric",
    "register_training_method": "training.methods",
    "report": "paper.report",
    "spatial": "api.measurements",
    "study": "studies.run",
    "table": "reporting.own_table",
    "train": "training.run",
}
__all__ = [
    "GateFailed",
    "Measurement",
    "RobenchError",
    "attack",
    "audit",
    "certify",
    "compare",
    "corrupt",
    "evaluate",
    "load_model",
    "perturb",
    "radius",
    "records",
    "register_attack",
    "register_corruption",
    "register_measurement",
    "register_metric",
    "register_training_method",
    "report",
    "setting",
    "spatial",
    "study",
    "table",
    "train",
]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(import_module(f"robench.{_MODULES[name]}"), name)
    if not name.startswith("_"):
        measurements = import_module("robench.results.measurement").MEASUREMENTS
        if name in measurements:  # one without a function of its own, such as a plug-in
            return import_module("robench.api.measurements").function_for(measurements[name])
    raise AttributeError(f"module 'robench' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
