"""The commands that make results again in an empty folder, and those that would fill a report's empty cells.

They are printed from the request that each result stores, so a report made from `reports/results/` alone has them too.
For a study's number the command is `robench study NAME`. What was passed or registered from Python as an object has no
command. For results of earlier releases they are inferred, and there are none for a plug-in, for an audit with further
attacks or models, or for a run whose weights are gone.
"""

import posixpath
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path

from robench.core.commands import Call, with_flags
from robench.core.condition import ATTACK_SUITE, CORRUPTION_SUITE, SEVERITIES, Key
from robench.core.definitions import read_toml
from robench.core.errors import RobenchError
from robench.core.files import slug
from robench.core.keywords import group_by, one_or_more
from robench.core.model_spec import ModelSpec
from robench.core.places import Places
from robench.core.threat import DEFAULT_KIND, exact_eps
from robench.core.workspace import Workspace
from robench.core.zoo import ZOO, RunName, size_of
from robench.results.grid import Grid
from robench.results.measurement import Measurement, all_measurements
from robench.results.old_formats import request_of, training_request
from robench.results.provenance import narrowed, portable
from robench.results.query import EvaluationProtocol, Selection, run_key
from robench.results.store import Result, newest
from robench.results.trainings import WEIGHTS_FILE, StudyRecord, Training, read_trainings, run_folder
from robench.results.worst_case import bound_of

SAMPLE_KEYWORDS = ("limit", "eval_seed", "precision", "skip_unreadable")
MOST_SUGGESTED = 1000
"""Images, for a first audit or radius."""
SUITES = {"attack": set(ATTACK_SUITE), "corrupt": set(CORRUPTION_SUITE)}


class Reproduction:
    """Prints the commands for any of a data set's results, from the requests that they store."""

    def __init__(
        self,
        workspace: Workspace,
        studies: Sequence[StudyRecord] = (),
        times: Mapping[str, str] | None = None,
        report: Call | None = None,
    ) -> None:
        """`times` says in words how long some studies take, and `report` is the call that writes such a page."""
        self.report = report or Call.of("report")
        self.times = {study.name: times[study.name] for study in studies if times and study.name in times}
        self._workspace, self._places = workspace, workspace.places()
        self._study_of = {key: study for study in studies for key in study.keys}
        self._steps: dict[object, list[Call]] = {}
        self._trainings = cache(lambda data: read_trainings(workspace.results / slug(data))[0])
        self._training = cache(self._find_training)

    def commands(self, results: Iterable[Result]) -> list[str]:
        """Lines for a POSIX shell. What no command can make gets a comment."""
        stored = [part for result in results for part in result.stored_parts]
        corrupted = {result.identity.model for result in stored if result.identity.condition.severity}
        obstacles, preparation, measuring = [], [], []
        for result in stored:
            if result.identity.condition.severity == 0 and result.identity.model in corrupted:
                continue  # it comes with any corruption
            *earlier, last = steps = self._steps_of(result)
            if obstacle := next((step.obstacle for step in steps if step.obstacle), None):
                obstacles.append(f"# No command for a result of {result.identity.model.name}: {with_flags(obstacle)}")
            else:
                preparation += earlier
                measuring.append(last)
        calls = [*_unique(preparation), *merged(measuring)]
        files = dict.fromkeys(posixpath.normpath(file) for call in (*preparation, *measuring) for file in call.files)
        comments = [*dict.fromkeys(obstacles), *[f"# First put these here: {shlex.join(files)}"] * bool(files)]
        studies = dict.fromkeys(call.words[1] for call in measuring if call.words[0] == "study")
        comments += [f"# The study {name} takes {self.times[name]}." for name in studies if name in self.times]
        if own := [call for call in measuring if call.words[0] != "study"]:  # a study ends with its report
            plugins = dict.fromkeys(file for call in own for file in call.flags.get("plugin", ()))
            calls.append(self.report.given(plugin=list(plugins)))
        lines = dict.fromkeys(line for call in calls for line in call.lines)
        return [*(" ".join(comment.splitlines()) for comment in comments), *lines]

    def _steps_of(self, result: Result) -> list[Call]:
        """The calls that end in this result, in order."""
        study, made = self._study_of.get(result.identity.key), result.details.provenance
        key = (study.name, result.details.spec, made.data) if study else result.identity.key
        if key not in self._steps:
            call = self._study(study, result) if study else request_of(result.identity, result.details, self._places)
            self._steps[key] = list(_in_order(call if study or call.obstacle else self._after_training(call, result)))
        return self._steps[key]

    def _study(self, study: StudyRecord, result: Result) -> Call:
        """It trains and measures by itself, given its data, its recipe and the user's models."""
        made, spec = result.details.provenance, result.details.spec or ModelSpec(None)
        own = made.request or portable(Call.of("evaluate", **spec.keywords(), data=made.data), self._places)
        whole = portable(Call.of("study", study.name, data=study.data and made.data), self._places)
        recipe = _recipe_of(study, self._workspace) or ""
        files = [*whole.files, *[self._places.shareable(recipe)] * recipe.endswith(".toml"), *own.files]
        return replace(whole, files=[file for file in files if not file.startswith("model_zoo/runs/")], after=own.after)

    def _after_training(self, call: Call, result: Result) -> Call:
        """With the trainings of the runs that it measures or attacks from, in place of their files."""
        model, data = result.identity.model, result.identity.sample.data
        weights = run_folder(Workspace(Path()), model.trained_on or "", model.run) / WEIGHTS_FILE
        trainings = []
        is_here = weights.as_posix() in {each.place for each in result.details.inputs}
        if model.trained_on and (is_here or call.flags["model"] == model.name):
            trainings.append(self._training(model.trained_on, model.run))
            files = [file for file in call.files if file != call.flags["model"]]
            name = model.name if model.trained_on == data else weights.parent.as_posix()
            call = replace(call.given(model=name), files=files)
        for source in one_or_more(call.flags.get("transfer_from")):
            runs = filter(RunName.parse(source.lower()).matches, (each.run for each in self._trainings(data)))
            trainings += [self._training(data, run) for run in runs]
        is_defined = any(each.words[0] == "models" for each in call.after)
        if not (trainings or is_defined or call.files or re.search(r"[/:]|\.[A-Za-z]\w*$", call.flags["model"])):
            return replace(call, obstacle=f"what {model.name} stands for is not stored in this workspace.")
        return replace(call, after=[*call.after, *trainings])

    def _find_training(self, data: str, run: RunName) -> Call:
        found = _training_request(self._workspace, self._trainings(data), data, run)
        return found or Call(["train"], obstacle=f"the recipe of {run} is not stored in this workspace.")


def _training_request(workspace: Workspace, trainings: Iterable[Training], data: str, run: RunName) -> Call | None:
    stored = next((each.request for each in trainings if each.run == run), None)
    with suppress(RobenchError):  # a report needs no weights
        return stored or training_request(run_folder(workspace, data, run), workspace.places())
    return None


def _in_order(call: Call) -> Iterator[Call]:
    for earlier in call.after:
        yield from _in_order(earlier)
    yield call


def _unique(calls: Iterable[Call]) -> list[Call]:
    return list({call.lines[-1]: call for call in calls}.values())


def merged(calls: Iterable[Call]) -> list[Call]:
    """As few as it takes: those that differ only in severities, in attacks or corruptions, or in models, become one."""
    calls = _joined(_unique(calls), "severities")
    calls = [call.given(severities=None) if call.flags.get("severities") == [*SEVERITIES] else call for call in calls]
    by_flags = group_by(
        calls, lambda call: (call.words[0] in SUITES or call.lines[-1], call.words[0], repr(call.flags))
    )
    calls = []
    for first, *others in by_flags.values():
        command, names = first.words[0], dict.fromkeys(name for call in (first, *others) for name in call.words[1:])
        if (suite := SUITES.get(command)) and ("--all" in names or suite <= names.keys()):
            names = dict.fromkeys(["--all", *(name for name in names if name not in suite)])
        calls.append(replace(first, words=[command, *names]))
    return _joined(calls, "model")


def _joined(calls: Iterable[Call], keyword: str) -> list[Call]:
    def all_else(call: Call) -> str:
        fits_one_model = keyword == "model" and call.flags.keys() & {"checkpoint", "name"}
        return (call if fits_one_model else call.given(**{keyword: bool(call.flags.get(keyword))})).lines[-1]

    return [
        same[0].given(**{keyword: sorted({value for call in same for value in one_or_more(call.flags.get(keyword))})})
        for same in group_by(calls, all_else).values()
    ]


def missing_commands(
    selection: Selection, counterparts: Callable[[set[RunName]], set[RunName]], workspace: Workspace
) -> list[str]:
    """For the workspace as it is. `counterparts` gives the runs that the tables would set beside those that exist."""
    grid, places = selection.grid, workspace.places()
    results = grid.results()
    uncorrupted = [result for result in results if not _is_prebuilt(result)]
    data = newest(uncorrupted).details.provenance.data if uncorrupted else None if results else grid.data
    trained = {model.run for model, _ in selection.configs if model.trained_on == grid.data}
    trained |= {training.run for training in grid.trainings}
    untrained, lines = [], []
    for run in sorted(counterparts(trained) - trained, key=str) if data else ():
        if recipe := _recipe_for(run, trained, grid, workspace):
            untrained.append(run)
            options = {"data": places.runnable(str(data)), "recipe": recipe.flags["recipe"], "root": workspace.argument}
            lines += [*recipe.lines[:-1], run.train_command(**options)]
        else:
            lines.append(f"# No command trains {run} like the others: their recipe is not stored here.")
    unmeasured = sorted(trained - {model.run for model, _ in selection.configs}, key=str)
    calls = [
        call
        for suite in all_measurements()
        if suite.is_suite
        # Training ends by storing the clean result.
        for call in _lacking(suite, selection, [*unmeasured, *(untrained if suite.means else [])], data, places)
    ]
    calls += _lacking_singles(selection, data, places)
    calls = [call.with_paths(places.runnable).given(root=workspace.argument) for call in calls]
    return list(dict.fromkeys([*lines, *(line for call in merged(calls) for line in call.lines)]))


def _is_prebuilt(result: Result) -> bool:
    return "files" in result.identity.condition.settings


def _lacking(
    suite: Measurement, selection: Selection, new_runs: Sequence[RunName], data: str | None, places: Places
) -> Iterator[Call]:
    """A call for each run that lacks any of the suite's conditions, on the images that the others have."""
    grid, protocol = selection.grid, selection.protocols.get(suite.kind)
    results = sorted(grid.results(), key=lambda result: result.last_used)
    own = [each for each in results if each.measurement is suite and EvaluationProtocol.of(each.identity) == protocol]
    keys: Sequence[Key] = next(iter(suite.means.values()), [(suite.kind,)])
    call = Call.of(suite.name, *["--all"] * bool(suite.means))
    if prebuilt := list(filter(_is_prebuilt, own)):  # a corrupted set may have only some
        keys, data = [result.identity.condition.key for result in prebuilt], prebuilt[0].details.provenance.data
    elif protocol and suite.variant_setting:
        default = getattr(suite.settings(), suite.variant_setting)
        call = call.given(**{suite.variant_setting: None if protocol.variant == default else protocol.variant})
    if own:
        asked = request_of(own[-1].identity, own[-1].details, places).flags
        call = call.given(**{keyword: asked.get(keyword) for keyword in SAMPLE_KEYWORDS})
    specs = {run_key(result): _spec(result) for result in results}
    lacking = [(ModelSpec(str(run)), False) for run in new_runs]
    for (model, restricted), config in selection.configs.items():
        measured = grid.entries.get(config, {}).get(model.seed, {})
        if (spec := specs.get((model, restricted))) and not measured.keys() >= set(keys):
            lacking.append((spec, restricted))
    for spec, restricted in lacking:
        if not (one := narrowed(call, spec, data)).obstacle:
            yield one.given(restrict_classes=restricted)


def _lacking_singles(selection: Selection, data: str | None, places: Places) -> Iterator[Call]:
    """A call for each run that lacks an audit, a radius or the like that another has, or that none has."""
    grid = selection.grid
    results = sorted(grid.results(), key=lambda result: result.last_used)
    wanted: dict[tuple[Key, bool], Call] = {}
    for config, runs in grid.entries.items():
        for key, entry in (each for run in runs.values() for each in run.items()):
            if (result := entry.result) and not (result.measurement.is_suite or result.is_derived):
                request, spec = request_of(result.identity, result.details, places), _spec(result) or ModelSpec(None)
                flags = {name: value for name, value in request.flags.items() if name not in spec.keywords()}
                wanted[key, config.tinted] = Call(request.words, flags, obstacle=request.obstacle)
    for call in _first_adaptive(results, places) if results else ():
        if not grid.keys(kind := call.words[0]):
            wanted[(kind,), False] = call
    specs = {run_key(result): _spec(result) for result in results}
    for ((key, tinted), call), ((model, restricted), config) in product(wanted.items(), selection.configs.items()):
        if config.tinted == tinted and key not in grid.entries.get(config, {}).get(model.seed, {}):
            one = narrowed(call, specs.get((model, restricted)), data)
            yield from [one.given(restrict_classes=restricted)] * (not one.obstacle)


def _first_adaptive(results: Sequence[Result], places: Places) -> list[Call]:
    """An audit and a radius, on the images of the attacks and, if those have only one, at their bound."""
    attacks = [result for result in results if result.identity.condition.kind == "attack"]
    example = (attacks or results)[-1]
    asked = request_of(example.identity, example.details, places).flags
    sample = {keyword: asked.get(keyword) for keyword in SAMPLE_KEYWORDS}
    if example.identity.sample.count > MOST_SUGGESTED:
        sample["limit"] = MOST_SUGGESTED
    bounds = {bound.eps for bound in map(bound_of, attacks) if bound and bound.norm == DEFAULT_KIND and bound.eps}
    eps = exact_eps(bounds.pop()) if len(bounds) == 1 else None
    return [Call.of("audit", fast=True, eps=eps, **sample), Call.of("radius", **sample)]


def _spec(result: Result) -> ModelSpec | None:
    """A run of the zoo needs no more than its name."""
    model = result.identity.model
    is_run = model.trained_on == result.identity.sample.data and model.model in ZOO
    return result.details.spec or (ModelSpec(model.name) if is_run else None)


def _recipe_for(run: RunName, trained: set[RunName], grid: Grid, workspace: Workspace) -> Call | None:
    """A call whose `recipe` trains `run` as the most similar run was trained. None if that is not known."""

    def is_alike(other: RunName) -> bool:
        both_in_zoo = run.model in ZOO and other.model in ZOO
        return other.model == run.model or (both_in_zoo and size_of(other.model) == size_of(run.model))

    alike = sorted(
        filter(is_alike, trained), key=lambda other: (other.model != run.model, other.seed != run.seed, str(other))
    )
    for other in alike:
        if (run_folder(workspace, grid.data, other) / WEIGHTS_FILE).exists():
            return Call.of("train", recipe=str(other))  # its weights hold its recipe
    for other in alike:
        if request := _training_request(workspace, grid.trainings, grid.data, other):
            return request
    keys = {result.identity.key for result in grid.results() if result.identity.model.run in alike}
    recipes = (_recipe_of(study, workspace) for study in grid.studies if not keys.isdisjoint(study.keys))
    return next((Call.of("train", recipe=recipe) for recipe in recipes if recipe), None)


def _recipe_of(study: StudyRecord, workspace: Workspace) -> str | None:
    with suppress(RobenchError):  # its file may be gone
        return read_toml(workspace.definition("studies", workspace.places().runnable(study.name))).get("recipe")
    return None
