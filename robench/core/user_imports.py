"""Running a user's Python file so that it imports the modules that lie beside it.

Python keeps one module for each name, so two folders that both have a `model.py` would share the first one. Each file
therefore gets an `Imports`, which swaps its own modules into `sys.modules` and its folder into `sys.path`.
"""

import importlib
import inspect
import runpy
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

from robench.core.errors import RobenchError
from robench.core.opened_files import OpenedFiles
from robench.core.user_code import blamed_on, is_users_file


class Imports:
    """The modules that one run of a user's file has imported. Its code must run inside `active()`."""

    _current: ClassVar["Imports | None"] = None
    """The one whose modules are in place. It stays after its code has run, so that its classes can be pickled."""
    _running: ClassVar["Imports | None"] = None

    def __init__(self, file: Path) -> None:
        self.file = file
        self._absolute = file.absolute()
        self._folder = str(file.resolve().parent)
        self._modules: dict[str, ModuleType] = {}
        self._hidden: dict[str, ModuleType] = {}
        """The calling program's modules that have the name of one in this folder."""
        self._files: set[Path] = set()
        self._opened = OpenedFiles()
        self._seen: set[str] = set()
        self._paths_before: list[str] = []
        self._added_paths: list[str] = []
        """What its code has put on sys.path."""

    @classmethod
    def running(cls) -> "Imports | None":
        """Return the one whose code is being run at this moment, if any."""
        return cls._running

    @property
    def files(self) -> list[Path]:
        """The file itself, and the user's other source files that it has used so far."""
        return [self._absolute, *sorted(self._files)]

    @property
    def other_files(self) -> list[Path]:
        """The files other than source files that its code has read so far, such as weights."""
        return self._opened.inputs(self.files)

    def run(self) -> dict[str, Any]:
        """Run the file, and return what it defines."""
        if not self.file.is_file():
            raise RobenchError(f"There is no Python file at {self.file}.")
        with self.active(), blamed_on(str(self.file)):
            definitions = runpy.run_path(str(self.file), run_name=f"robench_user_{self.file.stem}")
            self._files |= source_files(definitions.values())  # of modules that were imported already
        return definitions

    @contextmanager
    def active(self) -> Iterator[None]:
        """Within the block, this file's modules are in place, and what it imports and reads is recorded."""
        outer, writes_no_bytecode = Imports._running, sys.dont_write_bytecode
        _switch_to(self)
        # A cached compilation would hide an edit that keeps a file's size within one second.
        Imports._running, sys.dont_write_bytecode = self, True
        if len(self._seen) != len(sys.modules):  # the calling program has imported since
            self._seen, self._paths_before = set(sys.modules), list(sys.path)
        try:
            with self._opened.watching():
                yield
        finally:
            Imports._running, sys.dont_write_bytecode = outer, writes_no_bytecode
            self._collect()
            if outer or self._hidden:
                _switch_to(outer)

    def _collect(self) -> None:
        """Record the modules and `sys.path` entries that have appeared since the last look."""
        if len(self._seen) != len(sys.modules):
            known = {*self._paths_before, self._folder, *self._added_paths}
            self._added_paths += [path for path in sys.path if path not in known and is_users_file(str(path))]
            new = {name: module for name, module in sys.modules.copy().items() if name not in self._seen}
            self._modules |= {name: module for name, module in new.items() if self._is_own(name)}
            self._files |= {Path(file) for module in new.values() if (file := _users_file_of(module))}
            self._seen = set(sys.modules)

    def _is_own(self, name: str) -> bool:
        """Whether the module was found through this file's folder. One that is importable anyway is shared by all."""
        top = sys.modules.get(name.partition(".")[0])
        roots = {_import_root(place) for place in _places_of(top) if is_users_file(place)} if top else set()
        return not roots.isdisjoint([self._folder, *(str(Path(path).resolve()) for path in self._added_paths)])

    def _install(self) -> None:
        """Put this file's folder and modules in place, and hide other modules of the same names."""
        self._paths_before = list(sys.path)
        sys.path[:0] = dict.fromkeys([self._folder, *self._added_paths])
        importlib.invalidate_caches()
        beside = {path.stem for path in Path(self._folder).glob("*.py")}
        beside |= {path.parent.name for path in Path(self._folder).glob("*/__init__.py")} | self._modules.keys()
        clashing = {
            name
            for name in (beside & sys.modules.keys()) - {"__main__"}
            if (places := _places_of(sys.modules[name]))
            and all(is_users_file(place) and _import_root(place) != self._folder for place in places)
        }
        self._hidden = {name: sys.modules.pop(name) for name in [*sys.modules] if name.partition(".")[0] in clashing}
        sys.modules.update(self._modules)
        self._seen = set(sys.modules)

    def _remove(self) -> None:
        """Undo `_install`."""
        if Imports._running is self:
            self._collect()
        for path in {self._folder, *self._added_paths} & set(sys.path):
            sys.path.remove(path)
        for name, module in self._modules.items():
            if sys.modules.get(name) is module:
                del sys.modules[name]
        sys.modules.update(self._hidden)
        self._hidden = {}


def _switch_to(imports: Imports | None) -> None:
    if Imports._current is not imports:
        if Imports._current:
            Imports._current._remove()
        Imports._current = imports
        if imports:
            imports._install()


def source_files(definitions: Iterable[object]) -> set[Path]:
    """Return the user's files that define these objects, and all that those import, except the main script."""
    found: set[Path] = set()
    waiting = list(definitions)
    while waiting:
        value = waiting.pop()
        if inspect.isclass(value) or inspect.isfunction(value):
            value = sys.modules.get(value.__module__)
        if not inspect.ismodule(value) or value.__name__ == "__main__" or not (file := _users_file_of(value)):
            continue
        if Path(file) not in found:
            found.add(Path(file))
            waiting += vars(value).values()
    return found


def _users_file_of(module: ModuleType) -> str | None:
    file = getattr(module, "__dict__", {}).get("__file__")
    return file if isinstance(file, str) and Path(file).is_absolute() and is_users_file(file) else None


def _places_of(module: ModuleType) -> list[str]:
    """Return the module's file or, for a namespace package, its folders."""
    known = getattr(module, "__dict__", {})
    places = [known["__file__"]] if known.get("__file__") else getattr(known.get("__path__"), "_path", [])
    return [place for place in places if isinstance(place, str) and Path(place).is_absolute()]


def _import_root(place: str) -> str:
    """The entry of sys.path under which a top-level module was found."""
    path = Path(place).resolve()
    return str(path.parents[1] if path.name == "__init__.py" else path.parent)
