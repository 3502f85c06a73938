"""Everything that is stored on one data set, and which of it is current."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock

from robench.core.errors import RobenchError, unknown
from robench.core.files import read_json, write_json
from robench.core.hashing import files_digest
from robench.core.workspace import PathLike, Workspace
from robench.core.zoo import RunName
from robench.results.currency import newest, outdated
from robench.results.details import DataState
from robench.results.provenance import now
from robench.results.store import Result, Store
from robench.results.trainings import Training, read_trainings

log = logging.getLogger(__name__)


USES_FILE = "uses.json"
USES_FORMAT = 1


@dataclass(frozen=True)
class Stock:
    data: str
    stored: list[Result]
    outdated: dict[str, str]
    """The reason for each one that is, by its key."""
    trainings: list[Training]
    problems: list[str]
    """A message for each file that cannot be read."""

    @property
    def current(self) -> list[Result]:
        return [result for result in self.stored if result.identity.key not in self.outdated]

    def notes(self) -> list[str]:
        left_out = Counter(
            (r.identity.model.name, self.outdated[r.identity.key])
            for r in self.stored
            if r.identity.key in self.outdated
        )
        notes = [f"{name}: {count} results are left out, as {reason}." for (name, reason), count in left_out.items()]
        stated = [result for result in self.current if result.details.data_state]
        state = newest(stated).details.data_state if stated else None
        if state and all(map(os.path.exists, state.paths)) and files_digest(state.paths) != state.files:
            notes.append(
                f"The files of {self.data} have changed since its images and labels were measured. Measure again."
            )
        return notes


@dataclass(frozen=True)
class _Use:
    at: str
    data_state: DataState | None


@dataclass(frozen=True)
class _Uses:
    by_key: dict[str, _Use]


def read_stocks(workspace: Workspace, data: PathLike | None = None) -> Iterator[Stock]:
    """One for each data set with results, or for `data` alone."""
    yield from filter(None, map(read_stock, Store(workspace.results).data_folders(data)))


def read_named_stocks(workspace: Workspace, names: Sequence[PathLike]) -> list[Stock]:
    """Each once, in the order of `names`. With none, all."""
    stocks = (stock for name in names for stock in read_stocks(workspace, name)) if names else read_stocks(workspace)
    return list({stock.data: stock for stock in stocks}.values())


def read_stock(folder: Path) -> Stock | None:
    (stored, problems), (trainings, more_problems) = Store.scan_folder(folder), read_trainings(folder)
    problems += more_problems
    if not stored and not trainings:
        if problems:
            raise RobenchError(problems[0])
        return None
    try:
        stored = _as_last_used(stored, _read_uses(folder))
    except RobenchError as error:
        problems.append(str(error))
    return Stock(
        stored[0].identity.sample.data if stored else trainings[0].data, stored, outdated(stored), trainings, problems
    )


def make_current(reused: Sequence[Result], data_state: DataState | None) -> None:
    """Notes their use, if that changes what a report would show."""
    folder = Path(str(reused[0].source)).parents[1]
    stock, keys = read_stock(folder), {result.identity.key for result in reused}
    assert stock is not None
    states = {result.details.data_state for result in stock.stored if result.identity.key in keys}
    if keys & stock.outdated.keys() or not states <= {None, data_state}:
        with FileLock(folder / ".uses.lock"):
            try:
                uses = _read_uses(folder)
            except RobenchError as error:
                log.warning("%s It is started afresh.", error)
                uses = {}
            write_json(folder / USES_FILE, _Uses(uses | dict.fromkeys(keys, _Use(now(), data_state))), USES_FORMAT)


def _read_uses(folder: Path) -> dict[str, _Use]:
    return read_json(folder / USES_FILE, _Uses, USES_FORMAT).by_key if (folder / USES_FILE).exists() else {}


def _as_last_used(results: list[Result], uses: Mapping[str, _Use]) -> list[Result]:
    return [
        replace(result, reused_at=use.at, details=replace(result.details, data_state=use.data_state))
        if (use := uses.get(result.identity.key)) and use.at > result.created
        else result
        for result in results
    ]


def results_of(name: str, results: Iterable[Result]) -> list[Result]:
    """`name` is a run, a configuration with all its seeds, or a model as its results name it."""
    results, wanted = list(results), RunName.parse(name)
    spellings = {r.identity.model.model for r in results if r.identity.model.model.lower() == wanted.model.lower()}
    model = spellings.pop() if len(spellings) == 1 else wanted.model
    wanted = replace(wanted, model=model, tinted=bool(wanted.tinted))
    return [r for r in results if name == r.identity.model.name or wanted.matches(r.identity.model.run)]


def require_results(name: str, stocks: Sequence[Stock]) -> list[Result]:
    """The current ones of that model, or an error that says why there are none."""
    everything = [result for stock in stocks for result in stock.current]
    if found := results_of(name, everything):
        return found
    for stock in stocks:
        if stale := results_of(name, stock.stored):
            reason = stock.outdated[stale[0].identity.key]
            raise RobenchError(f"The results of {name} are outdated, as {reason}. Measure it again.")
    if not everything:
        raise RobenchError("There are no stored results. Run `robench evaluate`, `attack` or `corrupt` first.")
    raise unknown("measured model", name, sorted({r.identity.model.run.configuration for r in everything}))
