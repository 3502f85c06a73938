"""Stable identities and seeds, derived from content."""

import hashlib
import inspect
import json
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

SMALL_FILE = 2**26


def digest(*content: object) -> str:
    """16 hex digits that identify JSON-like content."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def derive_seed(*content: object) -> int:
    """A 32-bit seed, the widest that every generator in use takes whole."""
    return int(digest(*content)[:8], 16)


def source_of(definition: Any) -> str:
    """The source of a class or function or, where it has none, its compiled code."""
    try:
        return inspect.getsource(definition)
    except (OSError, TypeError):
        members = vars(definition).values() if isinstance(definition, type) else [definition]
        codes = [member.__code__ for member in members if hasattr(member, "__code__")]
        return re.sub(r" at 0x\w+", "", repr([(code.co_code, code.co_consts, code.co_names) for code in codes]))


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


def files_digest(paths: Iterable[str]) -> str:
    """Of the content of those that are small files, and of the names and sizes in those that are folders."""
    found: list[object] = []
    for path in map(Path, paths):
        if path.is_file():
            status = path.stat()
            found.append(
                hashlib.sha256(path.read_bytes()).hexdigest() if status.st_size < SMALL_FILE else status.st_size
            )
        for folder, inner, names in os.walk(path):
            inner[:] = sorted(name for name in inner if not name.startswith("."))
            sizes = [(name, os.lstat(f"{folder}/{name}").st_size) for name in sorted(names) if not name.startswith(".")]
            found.append((os.path.relpath(folder, path), sizes))
    return digest(found)
