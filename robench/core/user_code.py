"""Running the Python files that users bring."""

import runpy
import sys
from pathlib import Path
from typing import Any

from robench.core.errors import RobenchError, first_line


def run_python_file(path: Path) -> dict[str, Any]:
    """Run a user's file, which may import its neighbours, and return what it defines."""
    if not path.is_file():
        raise RobenchError(f"There is no Python file at {path}.")
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.insert(0, folder)
    try:
        return runpy.run_path(str(path), run_name=f"robench_user_{path.stem}")
    except RobenchError:
        raise
    except Exception as error:
        raise RobenchError(f"{path} failed with {type(error).__name__}: {first_line(error)}") from error
