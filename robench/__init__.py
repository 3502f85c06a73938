"""How much of an image classifier's accuracy survives attacks, corruptions and shortcuts."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from robench.core.errors import RobenchError

if TYPE_CHECKING:
    from robench.api import attack, audit, corrupt, evaluate
    from robench.attacks.catalog import register_attack
    from robench.corruptions.catalog import register_corruption
    from robench.results.comparison import compare
    from robench.training.run import train

# Imported on first use, so that `robench --help` does not wait for torch.
_MODULES = {
    "attack": "robench.api",
    "audit": "robench.api",
    "compare": "robench.results.comparison",
    "corrupt": "robench.api",
    "evaluate": "robench.api",
    "register_attack": "robench.attacks.catalog",
    "register_corruption": "robench.corruptions.catalog",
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
