"""The commands that would fill a report's empty cells, in the workspace as it is."""

import shlex
from collections.abc import Iterator, Sequence

from robench.core.commands import values_of
from robench.core.condition import Condition, Key, Settings
from robench.core.files import slug
from robench.core.model_spec import ModelSpec
from robench.core.places import Places
from robench.core.workspace import Workspace
from robench.core.zoo import ZOO, RunName, size_of
from robench.reporting.commands.calls import Call, commands_for, sample_keywords
from robench.reporting.supplement import Supplement
from robench.results.measurement import Measurement, all_measurements
from robench.results.query import Selection, run_key
from robench.results.staleness import newest
from robench.results.store import Result

RECIPE_FLAGS = ("recipe", "epochs", "batch_size", "init")


def missing_commands(selection: Selection, supplement: Supplement, workspace: Workspace) -> list[str]:
    """Each loads its models and data as they were loaded before. What came from Python as an object gets none."""
    grid, places = selection.grid, workspace.places()
    results = grid.results()
    uncorrupted = [result for result in results if not _is_prebuilt(result)]
    data = newest(uncorrupted).details.provenance.data if uncorrupted else None if results else grid.data
    data = data and places.runnable(data)
    trained = {model.run for model, _ in selection.configs if model.trained_on == grid.data}
    trained |= {training.run for training in grid.trainings}

    untrained, commands = [], []
    for run in sorted(supplement.counterparts(trained) - trained, key=str) if data else ():
        if recipe := _recipe_for(run, trained, results, workspace, grid.data):
            untrained.append(run)
            commands.append(run.train_command(data=data, **recipe, root=workspace.argument))
        else:
            commands.append(f"# No command trains {run} like the others: their recipe is not stored here.")

    unmeasured = sorted(trained - {model.run for model, _ in selection.configs}, key=str)
    calls = [
        call
        for suite in all_measurements()
        if suite.is_suite
        # Training ends by storing the clean result.
        for call in _calls(suite, selection, [*unmeasured, *(untrained if suite.means else [])], data, workspace)
    ]
    return commands + commands_for(sorted(calls, key=lambda call: (call.measurement.order, call.model)))


def _is_prebuilt(result: Result) -> bool:
    return "files" in result.identity.condition.settings


def _calls(
    suite: Measurement, selection: Selection, new_runs: Sequence[RunName], data: str | None, workspace: Workspace
) -> Iterator[Call]:
    """One for each run that lacks any of the suite's conditions, on the images that the others have."""
    grid, places = selection.grid, workspace.places()
    results = sorted(grid.results(), key=lambda result: result.last_used)
    protocol = selection.protocols.get(suite.kind)
    own = [
        each
        for each in results
        if each.measurement is suite and protocol and each.identity.sample.digest == protocol.images
    ]
    keys: Sequence[Key] = next(iter(suite.means.values()), [(suite.kind,)])
    conditions = [_condition(key, protocol.variant if protocol else None) for key in keys]
    if prebuilt := list(filter(_is_prebuilt, own)):  # a corrupted set may have only some
        keys = [result.identity.condition.key for result in prebuilt]
        data = places.runnable(prebuilt[0].details.provenance.data or "")
    if not data:
        return

    specs = {run_key(result): _spec(result, places) for result in results}
    lacking = [(ModelSpec(str(run)), False) for run in new_runs]
    for (model, restricted), config in selection.configs.items():
        measured = grid.entries.get(config, {}).get(model.seed, {})
        if (spec := specs.get((model, restricted))) and not measured.keys() >= set(keys):
            lacking.append((spec, restricted))
    same_images = [each for each in own if protocol and each.identity.seed == protocol.eval_seed]
    sample = sample_keywords(same_images[-1]) if same_images else {}
    for spec, restricted in lacking:
        keywords = {
            **spec.keywords(),
            "data": data,
            **sample,
            "restrict_classes": restricted,
            "root": workspace.argument,
        }
        yield Call(suite, conditions, str(keywords.pop("model")), keywords)


def _condition(key: Key, variant: str | None) -> Condition:
    kind, *name_and_severity = key
    name, *severity = name_and_severity or [kind]
    return Condition(str(kind), str(name), int(severity[0]) if severity else None, variant)


def _spec(result: Result, places: Places) -> ModelSpec | None:
    spec, model = result.details.spec, result.identity.model
    if spec is None:  # from before specs were stored, when only a run's name says all
        return ModelSpec(model.name) if model.trained_on == result.identity.sample.data and model.model in ZOO else None
    return spec.with_paths(places.runnable) if spec.model and not isinstance(spec.class_list, tuple) else None


def _recipe_for(
    run: RunName, trained: set[RunName], results: Sequence[Result], workspace: Workspace, data: str
) -> Settings | None:
    """The keywords that train `run` as the most similar run was trained. None if that is not known."""

    def is_alike(other: RunName) -> bool:
        both_in_zoo = run.model in ZOO and other.model in ZOO
        return other.model == run.model or (both_in_zoo and size_of(other.model) == size_of(run.model))

    def dissimilarity(other: RunName) -> tuple[bool, bool, str]:
        return other.model != run.model, other.seed != run.seed, str(other)

    alike = sorted(filter(is_alike, trained), key=dissimilarity)
    for other in alike:
        if any((workspace.runs / slug(data) / slug(str(other))).glob("model.*")):
            return {"recipe": str(other)}  # its weights hold its recipe
    for other in alike:
        for result in results:
            words = shlex.split(result.details.provenance.command)
            if result.identity.model.run == other and words[1:2] == ["train"]:
                return {name: values_of(f"--{name.replace('_', '-')}", words) for name in RECIPE_FLAGS}
    return None
