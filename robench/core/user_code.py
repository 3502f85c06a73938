"""Running the Python files that users bring."""

import os
import runpy
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from robench.core.device_errors import is_out_of_memory
from robench.core.errors import RobenchError, first_line


def run_python_file(path: Path) -> dict[str, Any]:
    """Run a user's file, which may import its neighbours, and return what it defines."""
    if not path.is_file():
        raise RobenchError(f"There is no Python file at {path}.")
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.insert(0, folder)
    with blamed_on(str(path)):
        return runpy.run_path(str(path), run_name=f"robench_user_{path.stem}")


@contextmanager
def blamed_on(culprit: str) -> Iterator[None]:
    """A failure in a user's code becomes two lines. In Python, the original is the error's cause."""
    try:
        yield
    except RobenchError:
        raise
    except (Exception, SystemExit) as error:
        if is_out_of_memory(error):
            raise
        own = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users_file(frame.filename)]
        place = f"\nSee line {own[-1].lineno} of {own[-1].filename}." if own else ""
        raise RobenchError(f"{culprit} failed with {type(error).__name__}: {first_line(error)}{place}") from error


def is_users_file(file: str) -> bool:
    """As opposed to a file of Python, of robench or of an installed package."""
    ours = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]) + os.sep, "<frozen")
    return not file.startswith(ours) and not {"site-packages", "dist-packages"} & set(Path(file).parts)
