"""The user's own code and data that an object reaches, wherever they are kept."""

import hashlib
import inspect
import sys
from argparse import Namespace
from collections.abc import Iterator, Set
from contextlib import suppress
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robench.core.hashing import digest
from robench.core.user_code import is_users_file
from robench.models.weights import tensor_digest

PLAIN = (int, float, complex, str, bytes, type(None), PurePath, Enum, np.generic, range, slice)
# Of a module's own bookkeeping, only these bear on what it computes.
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
BOOKKEEPING = frozenset(vars(nn.Module())) - set(HOOKS)
MOST_ITEMS = 20_000  # of one container; a longer one is a log or a data set, and only its length counts
DEEPEST = 40


class Reachable:
    """`code` is a digest of every function, and `values` has one for each named piece of data."""

    def __init__(self, root: object) -> None:
        self._functions: set[str] = set()
        self._seen: dict[int, object] = {}
        self._named: dict[str, list[object]] = {}
        self._network = {id(module) for module in root.modules()} if isinstance(root, nn.Module) else set()
        self._name("self", root, 0)
        self.code = digest(sorted(self._functions))
        self.values = {name: digest(content) for name, content in self._named.items()}

    def _name(self, name: str, value: object, depth: int) -> None:
        if (content := self._visit(name, value, depth + 1)) not in (None, []):
            self._named.setdefault(name, []).append(content)

    def _visit(self, name: str, value: Any, depth: int) -> object:
        """Returns the plain data in `value`. What has a name of its own is filed under that."""
        if isinstance(value, PLAIN):
            return repr(value)
        if id(value) in self._seen or depth > DEEPEST:
            return None
        self._seen[id(value)] = value  # kept alive, so that its id is not used again
        if isinstance(value, Tensor):
            return tensor_digest({"": value}) if value.layout == torch.strided and not value.is_meta else None
        if isinstance(value, np.ndarray):
            return None if value.dtype.hasobject else hashlib.sha256(value.tobytes()).hexdigest()
        if isinstance(value, dict | list | tuple | set | frozenset):
            items = (
                value.items()
                if isinstance(value, dict)
                else sorted(value, key=repr)
                if isinstance(value, Set)
                else value
            )
            return [len(value), *(self._visit(name, item, depth + 1) for item in items if len(value) <= MOST_ITEMS)]
        if isinstance(value, partial):
            return self._visit(name, (value.func, value.args, value.keywords), depth + 1)
        if inspect.ismethod(value):
            return self._visit(name, (value.__func__, value.__self__), depth + 1)
        if isinstance(value, property | staticmethod | classmethod):
            return self._visit(name, getattr(value, "fget", None) or value.__func__, depth + 1)  # type: ignore[union-attr]
        if inspect.isfunction(value) and is_users_file(value.__code__.co_filename):
            self._function(value, depth)
        elif inspect.isclass(value):
            self._class(value, depth)
        elif inspect.isroutine(value):
            self._visit(name, getattr(value, "__wrapped__", None), depth + 1)
        elif isinstance(value, nn.Module | Namespace | SimpleNamespace) or _is_users(type(value)):
            self._instance(name, value, depth)
            return None
        return getattr(value, "__qualname__", None) if inspect.isroutine(value) or inspect.isclass(value) else None

    def _function(self, function: FunctionType, depth: int) -> None:
        codes = list(_with_inner(function.__code__))
        constants = [[_constant(each) for each in code.co_consts if not inspect.iscode(each)] for code in codes]
        self._functions.add(
            digest(function.__qualname__, [(code.co_code.hex(), code.co_names) for code in codes], constants)
        )
        self._name(f"{function.__qualname__}()", (function.__defaults__, function.__kwdefaults__), depth)
        names, outer = [name for code in codes for name in code.co_names], _closed_over(function)
        imported = {name: sys.modules[name] for name in names if name in sys.modules}  # inside the function
        used = imported | {name: function.__globals__[name] for name in names if name in function.__globals__}
        for name, value in (used | outer).items():
            self._used(f"{function.__qualname__}.{name}", value, names, depth)

    def _used(self, name: str, value: object, names: list[str], depth: int) -> None:
        if not inspect.ismodule(value):
            self._name(name, value, depth)
        elif depth < DEEPEST and any(
            map(is_users_file, filter(None, [getattr(value, "__file__", None), *vars(value).get("__path__", ())]))
        ):
            for inner in dict.fromkeys(each for each in names if each in vars(value)):
                self._used(f"{name}.{inner}", vars(value)[inner], [each for each in names if each != inner], depth + 1)

    def _class(self, kind: type, depth: int) -> None:
        for base in filter(_is_users, kind.__mro__):
            for name, member in vars(base).items():
                if not name.startswith("__") or callable(member):
                    self._name(f"{base.__qualname__}.{name}", member, depth)

    def _instance(self, name: str, instance: object, depth: int) -> None:
        self._visit(name, type(instance), depth + 1)
        attributes = dict(getattr(instance, "__dict__", {}))
        if isinstance(instance, nn.Module):
            attributes = {key: value for key, value in attributes.items() if key not in BOOKKEEPING}
            attributes |= {key: list(attributes[key].values()) or None for key in HOOKS}  # their keys are counters
            if not _is_users(type(instance)):  # a library's settings are many, and the model's digest has them
                attributes = {key: value for key, value in attributes.items() if not isinstance(value, (*PLAIN, tuple))}
            if id(instance) not in self._network:  # so no digest has its weights
                attributes["weights"] = [*instance.parameters(recurse=False), *instance.buffers(recurse=False)]
            attributes |= dict(instance.named_children())
        for key, value in attributes.items():
            self._name(f"{name}.{key}", value, depth)


def _is_users(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    file = getattr(module, "__file__", None)
    # A file that robench ran, or a notebook, is no module that can be looked up.
    return is_users_file(file) if file else module is None or kind.__module__ == "__main__"


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _with_inner(inner)


def _constant(value: object) -> str:
    return repr(sorted(value, key=repr) if isinstance(value, frozenset) else value)  # a set's order varies by process


def _closed_over(function: FunctionType) -> dict[str, object]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is not assigned yet
            values[name] = cell.cell_contents
    return values
