"""Identity of the attacks and corruptions that users register."""

import re
from collections.abc import Callable, Collection
from typing import Any

from robench.errors import RobenchError
from robench.hashing import digest, source_of


def check_name(name: str, built_in: Collection[str]) -> None:
    if name in (*built_in, "all", "clean") or not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise RobenchError(f"'{name}' is taken, or is not made of lower-case letters, digits and '_'.")


def code_digest(function: Callable[..., Any]) -> str:
    """Changes with the function's source, and with the plain values that it closes over or reads."""
    code = getattr(function, "__code__", None)
    if code is None:  # a partial, or an object with __call__
        inner = getattr(function, "func", type(function))
        return digest(source_of(inner), re.sub(r" at 0x\w+", "", f"{function!r}{getattr(function, '__dict__', '')}"))
    values = [cell.cell_contents for cell in function.__closure__ or ()]
    values += [*(function.__defaults__ or ()), *(function.__globals__.get(name) for name in code.co_names)]
    return digest(
        source_of(function), [repr(value) for value in values if isinstance(value, int | float | str | tuple)]
    )
