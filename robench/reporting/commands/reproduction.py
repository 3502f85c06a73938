"""The commands that make results again from an empty folder."""

import json
import os
import shlex
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise

from robench.core.commands import command_line, values_of
from robench.core.condition import Settings
from robench.core.data_names import DOWNLOADABLE, NamedSet, read_named_sets
from robench.core.errors import RobenchError
from robench.core.files import slug
from robench.core.model_spec import ModelSpec, find_saved
from robench.core.places import map_paths
from robench.core.workspace import Workspace
from robench.reporting.commands.calls import Call, commands_for, sample_keywords
from robench.results.store import Result
from robench.results.study_records import StudyRecord
from robench.results.trainings import WEIGHTS_FILE, describe_weights, run_folder

FILE_FLAGS = ("--model", "--checkpoint", "--data", "--labels", "--class-list", "--plugin", "--init", "--transfer-from")


class _NoCommand(Exception):
    """Why none can be given."""


@dataclass(frozen=True)
class _Source:
    """A data set or a model: what provides it, and the keywords that then name it."""

    lines: tuple[str, ...]
    keywords: Settings


@dataclass(frozen=True)
class _Step:
    preparation: tuple[str, ...]
    call: Call | None
    """None for a result of a study, whose command is part of the preparation."""


class Reproduction:
    """Knows the commands for any of these results."""

    def __init__(self, workspace: Workspace, results: Sequence[Result], studies: Sequence[StudyRecord] = ()) -> None:
        self._workspace = workspace
        self._by_digest = {result.identity.model.digest: result for result in results}
        self._study_of = {key: study for study in studies for key in study.keys}
        self._places = workspace.places()
        self._steps: dict[str, _Step | str] = {}
        self._sources: dict[object, _Source] = {}
        self._sets: dict[str, NamedSet] = {}
        with suppress(RobenchError):  # a report needs no data
            self._sets = read_named_sets(workspace).sets

    def commands(self, results: Iterable[Result]) -> list[str]:
        """Lines for a POSIX shell. What no command can make gets a comment."""
        found = [self._step(part) for result in results for part in result.stored_parts]
        steps = [step for step in found if isinstance(step, _Step)]
        lost = dict.fromkeys(step for step in found if isinstance(step, str))
        preparation = dict.fromkeys(line for step in steps for line in step.preparation)
        calls = [step.call for step in steps if step.call]
        measuring = commands_for(calls)
        plugins = dict.fromkeys(file for call in calls for file in call.keywords["plugin"] if call.measurement.origin)
        report = [command_line("report", plugin=list(plugins))] if calls else []
        comments = [f"# {' '.join(reason.splitlines())}" for reason in lost]
        if files := self._files_in([*preparation, *measuring]):
            comments.append(f"# First put these here: {' '.join(shlex.join(files).splitlines())}")
        return [*comments, *preparation, *measuring, *report]

    def _step(self, result: Result) -> _Step | str:
        if (key := result.identity.key) not in self._steps:
            try:
                study = self._study_of.get(key)
                self._steps[key] = self._study_step(study, result) if study else self._own_step(result)
            except (_NoCommand, RobenchError) as error:
                self._steps[key] = f"No command makes this again: {error}"
        return self._steps[key]

    def _study_step(self, study: StudyRecord, result: Result) -> _Step:
        """A study trains and measures by itself. It needs only its data, and any model that was saved by name."""
        data, spec = self._data(result.details.provenance.data), result.details.spec
        is_saved = spec and spec.model and find_saved(self._workspace, spec.model)
        saving = self._model(result).lines if is_saved else ()
        given_data = data.keywords["data"] if study.data else None
        return _Step((*data.lines, *saving, command_line("study", study.name, data=given_data)), None)

    def _own_step(self, result: Result) -> _Step:
        data, model = self._data(result.details.provenance.data), self._model(result)
        surrogates = [self._model(each) for each in self._transferred_from(result)]
        keywords = {**model.keywords, **data.keywords, **self._options(result)}
        keywords["transfer_from"] = [_as_one_word(surrogate) for surrogate in surrogates]
        lines = tuple(line for source in (data, model, *surrogates) for line in source.lines)
        return _Step(lines, Call(result.measurement, [result.identity.condition], keywords.pop("model"), keywords))

    def _transferred_from(self, result: Result) -> list[Result]:
        settings = result.identity.condition.settings
        digests = [*settings.get("sources", ()), *filter(None, [settings.get("source_digest")])]
        if not set(digests) <= self._by_digest.keys():
            raise _NoCommand("the model that its attack was made on has no result here.")
        return [self._by_digest[digest] for digest in digests]

    def _options(self, result: Result) -> Settings:
        identity = result.identity
        settings = identity.condition.settings
        needs_plugin = "code" in settings or ("attacks" in settings and result.details.plugin_fingerprint)
        plugins = _values_of("--plugin", result.details.provenance.command) if needs_plugin else []
        if needs_plugin and not plugins:
            raise _NoCommand(f"{identity.condition.name} was registered from Python.")
        return {
            "plugin": [self._places.shareable(each) for each in plugins],
            **sample_keywords(result),
            "batch_size": identity.batch_size,
            "restrict_classes": identity.restricted,
        }

    def _data(self, name: str | None) -> _Source:
        if name is None:
            raise _NoCommand("its images were passed from Python.")
        if (entry := self._sets.get(name)) is None:
            return _Source((), {"data": name if name == "demo" else self._places.shareable(name)})
        if entry == NamedSet(f"datasets/{name}", None, None, None) and name.lower().replace("-", "") in DOWNLOADABLE:
            return _Source((command_line("data", "get", name),), {"data": name})
        path, labels = (each and self._places.shareable(each) for each in (entry.path, entry.labels))
        classes = entry.classes and f"{name}-classes.txt"
        add = command_line(
            "data", "add", name, path, classes=classes, labels=labels, first_label=entry.first_label, bits=entry.bits
        )
        return _Source((*_writing(classes, entry.classes), add), {"data": name})

    def _model(self, result: Result) -> _Source:
        if (key := (result.identity.model, result.details.spec)) not in self._sources:
            self._sources[key] = self._trained(result) or self._brought(result)
        return self._sources[key]

    def _trained(self, result: Result) -> _Source | None:
        """For a model that robench trained, and whose weights are here to tell the recipe."""
        info, spec = result.identity.model, result.details.spec or ModelSpec(None)
        weights = run_folder(self._workspace, info.trained_on or "", info.run) / WEIGHTS_FILE
        run = describe_weights(weights) if info.trained_on and weights.exists() else None
        if not run or run.recipe_digest != info.recipe:
            return None
        own_data = run.data == result.identity.sample.data
        opened_as = next(iter(_values_of("--data", run.provenance.command)), run.data)
        data = self._data(run.data if run.data in self._sets else opened_as)
        init = (
            [self._places.shareable(each) for each in _values_of("--init", run.provenance.command)] if run.init else []
        )
        if run.init and not init:
            raise _NoCommand(f"{info.name} was started from weights that were given in Python.")
        recipe = f"recipe-{info.recipe[:6]}.toml"
        settings = [f"{key} = {json.dumps(value)}" for key, value in {"format": 1, **run.recipe}.items()]
        options = {"recipe": recipe, "precision": run.precision, "init": init, "skip_unreadable": bool(run.skipped)}
        lines = (
            *data.lines,
            *_writing(recipe, settings),
            run.train_command(weights.parent, self._places, **data.keywords, **options),
        )
        name = info.name if own_data else f"model_zoo/runs/{slug(run.data)}/{slug(info.name)}"
        flags = self._flags(replace(spec, model=None), info.name)
        return _Source(lines + flags.lines, {"model": name, **flags.keywords})

    def _brought(self, result: Result) -> _Source:
        """For a model that a user brought."""
        spec, name = result.details.spec, result.identity.model.name
        if spec is None or spec.model is None:
            raise _NoCommand(f"{name} was passed from Python, or measured before its source was stored.")
        if spec.model == name and result.identity.model.trained_on:
            raise _NoCommand(f"the weights of {name}, which hold its recipe, are not in this workspace.")
        own, lines = self._flags(spec, name), tuple[str, ...]()
        if saved := find_saved(self._workspace, spec.model):
            stored = self._flags(saved.spec, saved.name)
            keywords = {
                **stored.keywords,
                "checkpoint": [self._places.shareable(p) for p in saved.checkpoints],
            }
            lines = (*stored.lines, command_line("models", "add", saved.name, keywords.pop("model"), **keywords))
        return _Source(lines + own.lines, {**own.keywords, **({"model": spec.model} if saved else {})})

    def _flags(self, spec: ModelSpec, name: str) -> _Source:
        keywords, listed = spec.keywords(), spec.class_list if isinstance(spec.class_list, tuple) else None
        for key in keywords.keys() & {"model", "checkpoint", "class_list"}:
            if isinstance(value := keywords[key], str):
                keywords[key] = self._places.shareable(value)
        if listed:
            keywords["class_list"] = f"{slug(name)}-classes.txt"
        return _Source(_writing(f"{slug(name)}-classes.txt", listed), keywords)

    def _files_in(self, lines: Iterable[str]) -> list[str]:
        """The files that these commands read, and that none of them makes."""
        found: dict[str, None] = {}

        def note(place: str) -> str:
            is_made = place in ("", ".") or place.startswith(("model_zoo/runs/", "-")) or place in written
            if not is_made and os.path.exists(self._places.runnable(place)):  # noqa: PTH110 - any text
                found[place] = None
            return place

        commands = [shlex.split(line) for line in lines]
        written = {words[-1] for words in commands if words[0] == "printf"}
        for words in commands:
            for before, word in pairwise(words if words[0] == "robench" else ()):
                is_added = words[2:3] == ["add"] and word is words[4]
                is_study_file = before == "study" and word.endswith(".toml")
                if (before in FILE_FLAGS and word not in self._sets) or is_added or is_study_file:
                    map_paths(word, note)
        return list(found)


def _as_one_word(model: _Source) -> str:
    if model.keywords.keys() - {"model", "checkpoint"}:
        raise _NoCommand("the model that its attack was made on needs flags of its own.")
    return "@".join(model.keywords.values())


def _values_of(flag: str, command: str) -> list[str]:
    return values_of(flag, shlex.split(command))


def _writing(file: object, lines: Sequence[str] | None) -> tuple[str, ...]:
    return (f"printf '%s\\n' {shlex.join(lines)} > {shlex.quote(str(file))}",) if lines else ()
