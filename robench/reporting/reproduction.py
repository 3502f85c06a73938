"""The commands that make results again from an empty folder."""

import json
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from operator import itemgetter

from robench.core.commands import command_line
from robench.core.condition import STOP_EARLY, Settings
from robench.core.data_names import DOWNLOADABLE
from robench.core.errors import RobenchError
from robench.core.files import slug
from robench.core.grouping import group_by
from robench.core.model_spec import ModelSpec
from robench.core.places import map_paths
from robench.core.saved_models import find_saved
from robench.core.set_registry import NamedSet, read_named_sets
from robench.core.suites import ATTACK_SUITE, CORRUPTION_SUITE, FLAVOR_NAMES, SEVERITIES
from robench.core.threat import exact_eps
from robench.core.workspace import Workspace
from robench.results.store import Result
from robench.results.trainings import WEIGHTS_FILE, describe_weights, run_folder

COMMANDS = {"clean": "evaluate", "corruption": "corrupt"}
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
    result: Result
    preparation: tuple[str, ...]
    model: str
    keywords: Settings

    @cached_property
    def command(self) -> str:
        """The same for the steps that one command can take."""
        return repr((self.result.identity.condition.kind, self.model, self.keywords))


class Reproduction:
    def __init__(self, workspace: Workspace, results: Sequence[Result]) -> None:
        self._workspace, self._by_digest = workspace, {result.identity.model.digest: result for result in results}
        self._places = workspace.places()
        self._steps: dict[str, _Step | str] = {}
        self._sources: dict[object, _Source] = {}
        self._sets: dict[str, NamedSet] = {}
        with suppress(RobenchError):  # a report needs no data
            self._sets = read_named_sets(workspace).sets

    def commands(self, results: Iterable[Result]) -> list[str]:
        """Lines for a POSIX shell. What no command can make gets a comment."""
        found = [self._step(result) for result in results]
        steps = [step for step in found if isinstance(step, _Step)]
        lost = dict.fromkeys(step for step in found if isinstance(step, str))
        preparation = dict.fromkeys(line for step in steps for line in step.preparation)
        # One command for each model's conditions, and then one for all models that take the same.
        models: dict[str, tuple[list[str], Settings, list[str]]] = {}
        for same in group_by(steps, lambda step: step.command).values():
            model, keywords = same[0].model, same[0].keywords
            for words, more in _conditions([step.result for step in same]):
                shared = repr((words, keywords, more, model if keywords.keys() & {"checkpoint", "name"} else None))
                models.setdefault(shared, (words, {**more, **keywords}, []))[2].append(model)
        measuring = [command_line(*words, model=names, **keywords) for words, keywords, names in models.values()]
        comments = [f"# {' '.join(reason.splitlines())}" for reason in lost]
        if files := self._files_in([*preparation, *measuring]):
            comments.append(f"# First put these here: {' '.join(shlex.join(files).splitlines())}")
        return [*comments, *preparation, *measuring, *["robench report"] * bool(measuring)]

    def _step(self, result: Result) -> _Step | str:
        if (key := result.identity.key) not in self._steps:
            try:
                data, model = self._data(result.details.provenance.data), self._model(result)
                guides = [self._model(each) for each in self._transferred_from(result)]
                keywords = {**model.keywords, **data.keywords, **self._options(result)}
                keywords["transfer_from"] = [_as_one_word(guide) for guide in guides]
                lines = tuple(line for source in (data, model, *guides) for line in source.lines)
                self._steps[key] = _Step(result, lines, keywords.pop("model"), keywords)
            except (_NoCommand, RobenchError) as error:
                self._steps[key] = f"No command makes this again: {error}"
        return self._steps[key]

    def _transferred_from(self, result: Result) -> list[Result]:
        settings = result.identity.condition.settings
        digests = [*settings.get("sources", ()), *filter(None, [settings.get("source_digest")])]
        if not set(digests) <= self._by_digest.keys():
            raise _NoCommand("the model that its attack was made on has no result here.")
        return [self._by_digest[digest] for digest in digests]

    def _options(self, result: Result) -> Settings:
        identity, sample, condition = result.identity, result.identity.sample, result.identity.condition
        asked, changed = sample.count + sample.skipped, set(re.findall(r"(\w+)=", condition.changes.split("from ")[0]))
        own = {key: value for key, value in condition.settings.items() if key in changed or condition.kind != "attack"}
        options = {key: own.get(key) for key in ("norm", "eps", "alpha", "steps", "fast", "own_gradients")}
        options |= {key: exact_eps(float(own[key])) for key in ("eps", "alpha") if key in own}
        plugins = _values_of("--plugin", result.details.provenance.command) if "code" in condition.settings else []
        if "code" in condition.settings and not plugins:
            raise _NoCommand(f"{condition.name} was registered from Python.")
        return options | {
            "preset": condition.variant if condition.kind == "attack" else None,
            "flavor": condition.variant if condition.variant in FLAVOR_NAMES else None,
            "targeted": condition.settings.get("targeted"),
            "plugin": [self._places.shareable(each) for each in plugins],
            "limit": asked if asked < sample.available or (sample.data, condition.kind) == ("demo", "attack") else None,
            "batch_size": identity.batch_size,
            "eval_seed": identity.seed or None,
            "precision": None if identity.precision == "fp32" else identity.precision,
            "restrict_classes": identity.restricted,
            "skip_unreadable": bool(sample.skipped),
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
                if (before in FILE_FLAGS and word not in self._sets) or (words[2:3] == ["add"] and word is words[4]):
                    map_paths(word, note)
        return list(found)


def _conditions(results: Sequence[Result]) -> Iterator[tuple[list[str], Settings]]:
    """The words and the further keywords of the commands that measure them."""
    conditions = [result.identity.condition for result in results]
    command = COMMANDS.get(conditions[0].kind, conditions[0].kind)
    if command == "attack":
        early = any(each.settings.get(STOP_EARLY) for each in conditions)
        yield [command, *_names({each.name for each in conditions}, ATTACK_SUITE)], {"stop_early": early}
    elif command == "corrupt":
        # Any corruption brings the untouched crop with it.
        cells = {(each.name, each.severity or 0) for each in conditions if each.severity} or {("brightness", 1)}
        levels = {
            name: tuple(level for _, level in same) for name, same in group_by(sorted(cells), itemgetter(0)).items()
        }
        for own, names in group_by(levels, levels.__getitem__).items():
            yield [command, *_names(set(names), CORRUPTION_SUITE)], {"severities": [] if own == SEVERITIES else [*own]}
    else:
        yield [command], {}


def _names(names: set[str], suite: Sequence[str]) -> list[str]:
    return ["--all"] if names == set(suite) else sorted(names)


def _as_one_word(model: _Source) -> str:
    if model.keywords.keys() - {"model", "checkpoint"}:
        raise _NoCommand("the model that its attack was made on needs flags of its own.")
    return "@".join(model.keywords.values())


def _values_of(flag: str, command: str) -> list[str]:
    words = [part for word in shlex.split(command) for part in (word.split("=", 1) if word[:2] == "--" else [word])]
    return [value for word, value in pairwise(words) if word == flag]


def _writing(file: object, lines: Sequence[str] | None) -> tuple[str, ...]:
    return (f"printf '%s\\n' {shlex.join(lines)} > {shlex.quote(str(file))}",) if lines else ()
