"""Running the Python code that users bring: among the modules that lie beside it, with its failures cut to two lines.

Python keeps one module for each name, so two folders that both have a `model.py` would share the first one. Each file
therefore gets an `Imports`, which swaps its own modules into `sys.modules` and its folder into `sys.path`.
"""

import importlib
import inspect
import os
import re
import runpy
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

from robench.core.errors import RobenchError, first_line, is_out_of_memory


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


NOT_INPUTS = re.compile(r"^/(proc|sys|dev|etc|run)/|[/\\](\.cache|__pycache__)[/\\]")
# safetensors opens its files outside Python, so they are found by their names in the source.
NAMED_IN_SOURCE = re.compile(rb"""["']([^"'\n]+\.safetensors)["']""")

_watcher: ContextVar["OpenedFiles | None"] = ContextVar("watcher", default=None)


class OpenedFiles:
    """The files that some code has opened, as Python's audit hook reports them."""

    def __init__(self) -> None:
        self._read: set[str] = set()
        self._written: set[str] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Record the files that this thread opens within the block."""
        _listen()
        token = _watcher.set(self)
        try:
            yield
        finally:
            _watcher.reset(token)

    def inputs(self, sources: Iterable[Path]) -> list[Path]:
        """Return the user's files that the code in `sources` has read but not written, as it would a log or a cache."""
        sources = list(sources)
        paths = {
            Path(file) for file in self._read - self._written if is_users_file(file) and not NOT_INPUTS.search(file)
        }
        for source in sources:
            with suppress(OSError):
                names = map(os.fsdecode, NAMED_IN_SOURCE.findall(source.read_bytes()))
                paths |= {folder / name for name in names for folder in (Path.cwd(), source.parent)}
        return sorted(filter(os.path.isfile, paths - set(sources)))

    def note(self, file: str, flags: int) -> None:
        (self._written if flags & (os.O_WRONLY | os.O_RDWR) else self._read).add(file)


@cache
def _listen() -> None:
    """Install the audit hook. It is cached because Python cannot remove one again."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and (watcher := _watcher.get()) and not isinstance(arguments[0], int):
            watcher.note(os.path.abspath(os.fsdecode(arguments[0])), arguments[2])  # noqa: PTH100 - keeps links

    sys.addaudithook(hook)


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


@dataclass(frozen=True)
class Origin:
    context: Callable[[], AbstractContextManager[None]]
    """In which it must run, to find the modules beside it."""
    files: Callable[[], list[Path]]
    """Lists its source files."""


def origin_of(code: object) -> Origin:
    """For a function or class that is being registered now."""
    if imports := Imports.running():  # by a --plugin file
        return Origin(imports.active, lambda: imports.files)
    files = sorted(source_files([code]))
    return Origin(nullcontext, lambda: files)
