"""How much of an image classifier's accuracy survives attacks, corruptions and shortcuts."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from robench.core.errors import RobenchError

if TYPE_CHECKING:
    from robench.api.measurements import attack, audit, corrupt, evaluate, radius
    from robench.api.models import load_model
    from robench.api.plugins import register_attack, register_corruption
    from robench.api.reports import report
    from robench.api.tables import table
    from robench.results.comparison import compare
    from robench.results.records import records
    from robench.studies.run import study
    from robench.training.run import train

# Imported on first use, so that `robench --help` does not wait for torch.
_MODULES = {
    "attack": "api.measurements",
    "audit": "api.measurements",
    "compare": "results.comparison",
    "corrupt": "api.measurements",
    "evaluate": "api.measurements",
    "load_model": "api.models",
    "radius": "api.measurements",
    "records": "results.records",
    "register_attack": "api.plugins",
    "register_corruption": "api.plugins",
    "report": "api.reports",
    "study": "studies.run",
    "table": "api.tables",
    "train": "training.run",
}
__all__ = [
    "RobenchError",
    "attack",
    "audit",
    "compare",
    "corrupt",
    "evaluate",
    "load_model",
    "radius",
    "records",
    "register_attack",
    "register_corruption",
    "report",
    "study",
    "table",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'robench' has no attribute '{name}'")
    return getattr(import_module(f"robench.{_MODULES[name]}"), name)
