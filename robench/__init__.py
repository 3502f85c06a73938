"""How much of an image classifier's accuracy survives attacks, corruptions and shortcuts."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from robench.core.errors import RobenchError

if TYPE_CHECKING:
    from robench.api.measurements import attack, audit, corrupt, evaluate
    from robench.api.plugins import register_attack, register_corruption
    from robench.results.comparison import compare
    from robench.training.run import train

# Imported on first use, so that `robench --help` does not wait for torch.
_MODULES = {
    "attack": "robench.api.measurements",
    "audit": "robench.api.measurements",
    "compare": "robench.results.comparison",
    "corrupt": "robench.api.measurements",
    "evaluate": "robench.api.measurements",
    "register_attack": "robench.api.plugins",
    "register_corruption": "robench.api.plugins",
    "train": "robench.training.run",
}
__all__ = [
    "RobenchError",
    "attack",
    "audit",
    "compare",
    "corrupt",
    "evaluate",
    "register_attack",
    "register_corruption",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'robench' has no attribute '{name}'")
    return getattr(import_module(_MODULES[name]), name)
