"""Reporting failures in the Python code that users bring."""

import os
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from robench.core.device_errors import is_out_of_memory
from robench.core.errors import RobenchError, first_line


@contextmanager
def blamed_on(culprit: str) -> Iterator[None]:
    """Turn an exception in the block into a two-line `RobenchError` that names `culprit`, and the user's line."""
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


@cache
def is_users_file(file: str) -> bool:
    """Whether `file` is the user's own, and not one of Python, of robench or of an installed package."""
    ours = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]) + os.sep, "<frozen")
    return not file.startswith(ours) and not {"site-packages", "dist-packages"} & set(Path(file).parts)
