"""Digests and seeds derived from content. Stored keys depend on them, so their outputs must never change."""

import hashlib
import inspect
import json
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

SEED_STRIDE = 1_000_003  # a prime, so that the batches of nearby seeds share no draws
MAX_HASHED_FILE_BYTES = 2**26
"""`files_digest` identifies a file of this size (64 MB) or more by its size, to stay quick."""


def digest(*content: object) -> str:
    """16 hex digits that identify JSON-like content."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def derive_seed(*content: object) -> int:
    """A seed that depends only on `content`. It has 32 bits, the most that NumPy's global generator accepts."""
    return int(digest(*content)[:8], 16)


def later_seed(seed: int, start: int) -> int:
    """The seed of the batch that starts this many images further on."""
    return (seed + SEED_STRIDE * start) % 2**32


def source_of(definition: Any) -> str:
    """The source code of a class or function, or a dump of its bytecode if there is none, as in a REPL."""
    try:
        return inspect.getsource(definition)
    except (OSError, TypeError):
        members = vars(definition).values() if isinstance(definition, type) else [definition]
        codes = [member.__code__ for member in members if hasattr(member, "__code__")]
        return _without_addresses(repr([(code.co_code, code.co_consts, code.co_names) for code in codes]))


def code_digest(function: Callable[..., Any]) -> str:
    """A digest of a function's source, and of the numbers, strings and tuples in its closure, defaults and globals."""
    code = getattr(function, "__code__", None)
    if code is None:  # a partial, or an object with __call__
        wrapped = getattr(function, "func", type(function))
        state = f"{function!r}{getattr(function, '__dict__', '')}"
        return digest(source_of(wrapped), _without_addresses(state))
    values = [cell.cell_contents for cell in function.__closure__ or ()]
    values += function.__defaults__ or ()
    values += [function.__globals__.get(name) for name in code.co_names]
    plain_values = [repr(value) for value in values if isinstance(value, int | float | str | tuple)]
    return digest(source_of(function), plain_values)


def files_digest(paths: Iterable[str]) -> str:
    """A digest of files and folders: a small file's content, a large file's size, and a folder's names and sizes.

    Hidden files and folders within a folder are ignored.
    """
    parts: list[object] = []
    for path in map(Path, paths):
        if path.is_file():
            size = path.stat().st_size
            parts.append(hashlib.sha256(path.read_bytes()).hexdigest() if size < MAX_HASHED_FILE_BYTES else size)
        for folder, subfolders, names in os.walk(path):
            subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
            sizes = [(name, os.lstat(f"{folder}/{name}").st_size) for name in sorted(names) if not name.startswith(".")]
            parts.append((os.path.relpath(folder, path), sizes))
    return digest(parts)


def _without_addresses(text: str) -> str:
    """Remove the memory addresses from a repr, since they differ between processes."""
    return re.sub(r" at 0x\w+", "", text)
