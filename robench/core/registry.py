"""Definitions by name. Built-in ones and users' own sit side by side."""

import pkgutil
from collections.abc import Iterator
from importlib import import_module
from typing import Generic, Protocol, TypeVar

from robench.core.errors import unknown


class Named(Protocol):
    @property
    def name(self) -> str: ...


T = TypeVar("T", bound=Named)


class Registry(Generic[T]):
    """Every module of `package` is imported on first use, so that a new definition needs no list to be edited."""

    def __init__(self, kind: str, package: str) -> None:
        self.kind, self._package = kind, package
        self._definitions: dict[str, T] = {}
        self._aliases: dict[str, str] = {}
        self._discovered = False

    def add(self, definition: T) -> T:
        self._definitions[definition.name] = definition
        return definition

    def replace(self, definition: T) -> None:
        """Adds a user's definition, which takes the place of any other of its name."""
        self._all()[definition.name] = definition

    def alias(self, alias: str, name: str) -> None:
        """Let another spelling find the definition `name`."""
        self._aliases[alias] = name

    def __getitem__(self, name: str) -> T:
        if name not in self and name not in self._aliases:
            raise unknown(self.kind, name, sorted(self._definitions))
        return self._definitions[name if name in self else self._aliases[name]]

    def __contains__(self, name: str) -> bool:
        return name in self._all()

    def __iter__(self) -> Iterator[T]:
        return iter(self._all().values())

    def _all(self) -> dict[str, T]:
        if not self._discovered:
            for module in pkgutil.iter_modules(import_module(self._package).__path__):
                import_module(f"{self._package}.{module.name}")
            self._discovered = True
        return self._definitions
