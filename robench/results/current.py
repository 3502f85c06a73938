"""Everything that is stored on one data set, and which of it is current.

A result stores a digest of its checkpoint, of the user's source files that were imported or called, of the files that a
factory's code read, of a class list, of the listing of the data, of the names, labels and splits in its label file, and
of the images that were scored. A file is read again only if its size or times have changed.

A result is current while every name in it stands for what it did then. A file's name stands for what the file holds
today. The name of a data set, a model or a plug-in stands for the images and labels, the weights and preprocessing, or
the code of the last measurement that used it. A result that is not current keeps its file, and has the flag `outdated`
in `results.csv`. One that `fresh` has replaced is renamed to `*.outdated`.
"""

import logging
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from filelock import FileLock

from robench.core.data_names import name_of_path, source_of_corrupted
from robench.core.errors import RobenchError, unknown
from robench.core.files import read_json, slug, write_json
from robench.core.hashing import digest, files_digest
from robench.core.keywords import group_by
from robench.core.places import Places
from robench.core.workspace import PathLike, Workspace
from robench.core.zoo import RunName
from robench.results.inputs import DATA_CHANGED, Input, Inputs
from robench.results.measurement import UnloadedMeasurement
from robench.results.metadata import DataState, Details
from robench.results.old_formats import data_has_changed, without_private_paths
from robench.results.provenance import now
from robench.results.store import Result, Store, correction_of
from robench.results.trainings import StudyRecord, Training, read_study_records, read_trainings
from robench.results.worst_case import lowered_by_others, unions

log = logging.getLogger(__name__)


USES_FILE = "uses.json"
USES_FORMAT = 1
LISTING_ROLES = ("labels", "registration")
MODEL_CHANGED = "its name has stood for other weights or preprocessing since; `name=` keeps models apart"


@dataclass(frozen=True)
class StoredResults:
    data: str
    results: list[Result]
    """Outdated ones too, and those that only follow from others."""
    outdated: dict[str, str]
    """The reason for each outdated result, by its key."""
    trainings: list[Training]
    studies: list[StudyRecord]
    problems: list[str]
    """A message for each file that cannot be read."""
    files: Inputs

    @property
    def places(self) -> Places:
        return self.files.places

    @property
    def current(self) -> list[Result]:
        return [result for result in self.results if result.identity.key not in self.outdated]

    def notes(self) -> list[str]:
        """Say how many results of each model no table shows, and why."""
        left_out: Counter[tuple[str, str]] = Counter()
        for result in self.results:
            if reason := self.outdated.get(result.identity.key):
                left_out[result.identity.model.name, reason] += 1
            elif isinstance(result.measurement, UnloadedMeasurement):
                reason = f"the measurement '{result.identity.condition.kind}' is a plug-in that is not loaded"
                left_out[result.identity.model.name, reason] += 1
        return [f"{name}: {count} results are left out, as {reason}." for (name, reason), count in left_out.items()]


@dataclass(frozen=True)
class _Use:
    """When a measurement last found a result to hold, and where its files were then."""

    at: str
    data_state: DataState | None
    inputs: tuple[Input, ...] | None = None


@dataclass(frozen=True)
class _Uses:
    by_key: dict[str, _Use]


def read_all_sets(workspace: Workspace, data: PathLike | None = None) -> Iterator[StoredResults]:
    """Read the results of each data set that has some, or of `data` alone."""
    folders = {folder.name: folder for folder in Store(workspace.results).data_folders()}
    if data is None or not folders:
        yield from filter(None, map(read_set, folders.values()))
        return
    own_name = name_of_path(Path(data))
    for name in (str(data), own_name, source_of_corrupted(own_name)):
        if (stored_set := slug(name) in folders and read_set(folders[slug(name)])) and (
            name == str(data) or any(measured_on(data, result, stored_set.places) for result in stored_set.results)
        ):
            yield stored_set
            return
    raise unknown("data set with results", str(data), folders)


def measured_on(data: PathLike, result: Result, places: Places) -> bool:
    """Whether `data`, as a name or a path, means this result's images and not only others that are filed with them."""
    name, own_name = result.identity.sample.data, name_of_path(Path(data))
    if slug(str(data)) == slug(name):
        return True
    if slug(own_name) != slug(name):  # it is a corrupted version of that set
        return slug(source_of_corrupted(own_name)) == slug(name) and "files" in result.identity.condition.settings
    asked = Path(data).expanduser().resolve()
    used = [places.path_of(each.place).resolve() for each in result.details.inputs if each.role in ("images", "labels")]
    return not any(path.exists() for path in used) or any(path.is_relative_to(asked) for path in used)


def read_sets(workspace: Workspace, names: Sequence[PathLike]) -> list[StoredResults]:
    """Read the results of each named data set once, in that order. With no names, of all."""
    stored_sets = (
        (stored_set for name in names for stored_set in read_all_sets(workspace, name))
        if names
        else read_all_sets(workspace)
    )
    return list({stored_set.data: stored_set for stored_set in stored_sets}.values())


def read_set(folder: Path, model: str = "*") -> StoredResults | None:
    """Read the folder of one data set's results. `model` is the pattern for the folders of the models to read."""
    results, problems = Store.scan_folder(folder, f"{model}/*")
    trainings, training_problems = read_trainings(folder)
    studies, study_problems = read_study_records(folder)
    problems += training_problems + study_problems
    if not results and not trainings:
        if problems:
            raise RobenchError(problems[0])
        return None
    try:
        results = _as_last_used(results, _read_uses(folder))
    except RobenchError as error:
        problems.append(str(error))
    with Inputs(Workspace(folder.absolute().parents[2])) as files:
        results = [_shareable(result, files.places) for result in results]
        reasons = outdated(results, files)
    data = results[0].identity.sample.data if results else trainings[0].data
    return StoredResults(data, _as_shown(results, reasons), reasons, trainings, studies, problems, files)


def outdated(results: list[Result], files: Inputs) -> dict[str, str]:
    """The reason for each outdated result, by its key.

    A result holds while every name in it stands for what it stood for then. What a file's name stands for today is on
    the disk. Any other name stands for what it did in the result that used it last.
    """
    today: dict[Hashable, Hashable] = {}
    reasons, digest_of = {}, cache(files_digest)
    for result in sorted(results, key=lambda result: result.last_used, reverse=True):
        changes = [why for name, meant, why in _names_in(result) if today.setdefault(name, meant) != meant]
        if changed := files.changed(result.details.inputs):
            changes.append(changed.change)
        if data_has_changed(result.details.data_state, digest_of):
            changes.append(DATA_CHANGED)
        if reason := correction_of(result) or next(iter(changes), None):
            reasons[result.identity.key] = reason
    return reasons


def _names_in(result: Result) -> Iterator[tuple[Hashable, Hashable, str]]:
    """Each name, with what it stood for, and what to say if that has changed."""
    identity, state = result.identity, result.details.data_state
    model, sample, condition, settings = (
        identity.model,
        identity.sample,
        identity.condition,
        identity.condition.settings,
    )

    # A corrupted set is filed under its source's name. It has a folder for each cell, and may be smaller.
    cell = (condition.label, condition.variant) if "files" in settings else None
    if result.details.provenance.data and not cell:
        yield "size of the data", (sample.available, sample.classes), DATA_CHANGED
    if state and state.edition:
        yield "data", state.edition, DATA_CHANGED
    limit = sample.count + sample.skipped
    sampling = (cell, limit, identity.seed if limit < sample.available else None)
    yield ("sample", sampling), (sample.digest, settings.get("files")), DATA_CHANGED

    yield ("model", model.name), model, MODEL_CHANGED
    crop = (condition.kind, condition.variant) if result.measurement.own_crop else None
    yield (
        ("input", model, crop),
        digest(identity.preprocessing),
        "the images have reached the model in another way since",
    )
    if source := settings.get("source_digest"):
        yield ("source", settings["source"]), source, "the model that the attack was made on has changed since"
    if code := settings.get("code"):
        yield ("plug-in", condition.kind, condition.name), code, "the plug-in has changed since"


def _shareable(result: Result, places: Places) -> Result:
    identity, details = without_private_paths(result.identity, result.details, places)
    return replace(result, identity=identity, details=details)


def _as_shown(results: list[Result], outdated_keys: Collection[str]) -> list[Result]:
    """With each current worst case as low as is known, and with the unions of their threats."""
    shown = {result.identity.key: result for result in results}
    current = [result for result in results if result.identity.key not in outdated_keys]
    for same_model in group_by(current, lambda result: result.identity.model).values():
        audits = [result for result in same_model if result.is_audit]
        for audit in audits:
            with suppress(RobenchError):  # a damaged file is reported where it is read for its own sake
                shown[audit.identity.key] = lowered_by_others(audit, same_model)
        with suppress(RobenchError):
            shown |= {union.identity.key: union for union in unions([shown[each.identity.key] for each in audits])}
    return list(shown.values())


def make_current(folder: Path, reused: Mapping[str, Details]) -> None:
    """Note the use of the results with these keys, and where their files are today, if a report would differ."""
    stored_set = read_set(folder)
    assert stored_set is not None
    changes = {
        result.identity.key: _Use(now(), today.data_state, today.inputs)
        for result in stored_set.results
        if (today := reused.get(result.identity.key))
        and (result.identity.key in stored_set.outdated or _origin(result.details) != _origin(today))
    }
    changes |= {
        key: use for key, use in _with_todays_listing(stored_set, next(iter(reused.values()))) if key not in reused
    }
    if changes:
        with FileLock(folder / ".uses.lock"):
            try:
                uses = _read_uses(folder)
            except RobenchError as error:
                log.warning("%s It is started afresh.", error)
                uses = {}
            write_json(folder / USES_FILE, _Uses(uses | changes), USES_FORMAT)


def _origin(details: Details) -> object:
    return details.data_state, details.inputs


def _with_todays_listing(stored_set: StoredResults, today: Details) -> Iterator[tuple[str, _Use]]:
    """A new stray file changes a listing too. Other results of the same images and labels need no new command."""
    listing = [each for each in today.inputs if each.role in LISTING_ROLES]
    for result in stored_set.results:
        state = result.details.data_state
        same_images = state and today.data_state and state.edition and state.edition == today.data_state.edition
        if same_images and stored_set.outdated.get(result.identity.key) == DATA_CHANGED:
            inputs = (*(each for each in result.details.inputs if each.role not in LISTING_ROLES), *listing)
            yield result.identity.key, _Use(result.last_used, today.data_state, inputs)


def _read_uses(folder: Path) -> dict[str, _Use]:
    return read_json(folder / USES_FILE, _Uses, USES_FORMAT).by_key if (folder / USES_FILE).exists() else {}


def _as_last_used(results: list[Result], uses: Mapping[str, _Use]) -> list[Result]:
    return [
        replace(result, reused_at=use.at, details=_with_use(result.details, use))
        if (use := uses.get(result.identity.key)) and use.at >= result.created
        else result
        for result in results
    ]


def _with_use(details: Details, use: _Use) -> Details:
    return replace(details, data_state=use.data_state, inputs=details.inputs if use.inputs is None else use.inputs)


def results_of(name: str, results: Iterable[Result]) -> list[Result]:
    """Select by `name`: a run, a configuration with all its seeds, or a model as its results name it."""
    results, wanted = list(results), RunName.parse(name)
    spellings = {r.identity.model.model for r in results if r.identity.model.model.lower() == wanted.model.lower()}
    model = spellings.pop() if len(spellings) == 1 else wanted.model
    wanted = replace(wanted, model=model, tinted=bool(wanted.tinted))
    return [
        r
        for r in results
        if name == r.identity.model.name
        or (wanted.matches(r.identity.model.run) and wanted.budget in (None, r.identity.model.budget))
    ]


def require_results(name: str, stored_sets: Sequence[StoredResults]) -> list[Result]:
    """The current results of that model, or an error that says why there are none."""
    everything = [result for stored_set in stored_sets for result in stored_set.current]
    if found := results_of(name, everything):
        return found
    for stored_set in stored_sets:
        if stale := results_of(name, stored_set.results):
            reason = stored_set.outdated[stale[0].identity.key]
            raise RobenchError(f"The results of {name} are outdated, as {reason}. Measure it again.")
    if not everything:
        raise RobenchError("There are no stored results. Run `robench evaluate`, `attack` or `corrupt` first.")
    raise unknown("measured model", name, sorted({r.identity.model.run.configuration for r in everything}))
