"""Everything that is stored on one data set, and which of it is current."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from robench.core.errors import RobenchError
from robench.core.workspace import PathLike, Workspace
from robench.core.zoo import RunName
from robench.results.store import Result, Store
from robench.results.trainings import Training, read_trainings

K = TypeVar("K", bound=Hashable)


@dataclass(frozen=True)
class Stock:
    data: str
    stored: list[Result]
    current: list[Result]
    """Those that no later measurement has outdated."""
    trainings: list[Training]
    problems: list[str]
    """A message for each file that cannot be read."""
    notes: list[str]


def read_stocks(workspace: Workspace, data: PathLike | None = None) -> Iterator[Stock]:
    """One for each data set with results, or for `data` alone."""
    yield from filter(None, map(read_stock, Store(workspace.results).data_folders(data)))


def read_stock(folder: Path) -> Stock | None:
    (stored, problems), (trainings, more_problems) = Store.scan_folder(folder), read_trainings(folder)
    problems += more_problems
    if not stored and not trainings:
        if problems:
            raise RobenchError(problems[0])
        return None
    current, notes = _current_weights(stored)
    return Stock(
        stored[0].identity.sample.data if stored else trainings[0].data, stored, current, trainings, problems, notes
    )


def results_of(name: str, results: Iterable[Result]) -> list[Result]:
    """`name` is a run, a configuration with all its seeds, or a model as its results name it."""
    wanted = RunName.parse(name)
    wanted = replace(wanted, tinted=bool(wanted.tinted))
    return [r for r in results if name == r.identity.model.name or wanted.matches(r.identity.model.run)]


def group_by(results: Iterable[Result], key: Callable[[Result], K]) -> dict[K, list[Result]]:
    groups = defaultdict(list)
    for result in results:
        groups[key(result)].append(result)
    return dict(groups)


def newest(results: Iterable[Result]) -> Result:
    return max(results, key=lambda result: result.created)


def _current_weights(results: Iterable[Result]) -> tuple[list[Result], list[str]]:
    """Where a name has stood for several models, the results of the one measured last, and a note of that."""
    kept, notes = [], []
    for name, group in group_by(results, lambda result: result.identity.model.name).items():
        latest = newest(group).identity.model
        current = [result for result in group if result.identity.model == latest]
        kept += current
        if stale := len(group) - len(current):
            notes.append(
                f"{name}: {stale} results of earlier weights or preprocessing are left out. `name=` keeps models apart."
            )
    return kept, notes
