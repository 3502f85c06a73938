"""The commands that would fill a report's empty cells."""

from collections.abc import Sequence
from dataclasses import dataclass

from robench.core.commands import command_line
from robench.core.files import slug
from robench.core.grouping import group_by
from robench.core.model_spec import ModelSpec
from robench.core.places import Places
from robench.core.suites import FLAVOR_NAMES, PRESETS
from robench.core.workspace import Workspace
from robench.core.zoo import ZOO, RunName, size_of
from robench.reporting.supplement import Supplement
from robench.results.comparability import Footing
from robench.results.grid import ACCURACY, ALL_ATTACKS, ALL_CORRUPTIONS, Key, key_of
from robench.results.query import Selection, run_key
from robench.results.staleness import newest
from robench.results.store import Result


@dataclass(frozen=True)
class Need:
    kind: str
    command: str
    keys: list[Key]
    variant: str | None = None
    """The keyword that chooses its variant."""
    default_variant: str | None = None


NEEDS = (
    Need("clean", "evaluate", [ACCURACY]),
    Need("attack", "attack", ALL_ATTACKS, "preset", PRESETS[0]),
    Need("corruption", "corrupt", ALL_CORRUPTIONS, "flavor"),
)


def missing_commands(selection: Selection, supplement: Supplement, workspace: Workspace) -> list[str]:
    """Each loads its models and data as they were loaded before. What came from Python as an object gets none."""
    grid, results = selection.grid, selection.grid.results()
    uncorrupted = [result for result in results if "files" not in result.identity.condition.settings]
    data = newest(uncorrupted).details.provenance.data if uncorrupted else None if results else grid.data
    places = workspace.places()
    data = data and places.runnable(data)
    measured = {model.run for model, _ in selection.configs}
    known = {model.run for model, _ in selection.configs if model.trained_on == grid.data} | {
        each.run for each in grid.trainings
    }
    untrained = sorted(supplement.counterparts(known) - known, key=str) if data else []
    commands = [
        run.train_command(data=data, recipe=_neighbour(run, known, workspace, grid.data), root=workspace.argument)
        for run in untrained
    ]

    specs = {run_key(result): _spec(result, places) for result in sorted(results, key=lambda result: result.last_used)}
    for need in NEEDS:
        footing, keys, source = selection.footings.get(need.kind), need.keys, data
        if built := [
            r for r in results if r.identity.condition.kind == need.kind and "files" in r.identity.condition.settings
        ]:
            keys, source = (
                [key_of(result.identity.condition) for result in built],
                places.runnable(built[0].details.provenance.data or ""),
            )
        lacking = [
            (spec, run[1])
            for run, config in selection.configs.items()
            if (spec := specs.get(run)) and not grid.entries.get(config, {}).get(run[0].seed, {}).keys() >= set(keys)
        ]
        # Training ends by storing the clean result.
        lacking += [
            (ModelSpec(str(run)), False) for run in (*(known - measured), *(untrained if need.kind != "clean" else []))
        ]
        # Models that need no flags of their own share a command.
        groups = group_by(
            lacking if source else [], lambda each: (each[0] if len(each[0].keywords()) > 1 else None, each[1])
        )
        for (own, restricted), same in groups.items():
            keywords = own.keywords() if own else {"model": sorted(str(spec.model) for spec, _ in same)}
            keywords |= {
                "data": source,
                **_repeating(need, footing, results),
                "restrict_classes": restricted,
                "root": workspace.argument,
            }
            commands.append(command_line(need.command, all=bool(need.variant), **keywords))
    return commands


def _spec(result: Result, places: Places) -> ModelSpec | None:
    spec, model = result.details.spec, result.identity.model
    if spec is None:  # from before specs were stored, when only a run's name says all
        return ModelSpec(model.name) if model.trained_on == result.identity.sample.data and model.model in ZOO else None
    return spec.with_paths(places.runnable) if spec.model and not isinstance(spec.class_list, tuple) else None


def _neighbour(run: RunName, known: set[RunName], workspace: Workspace, data: str) -> str | None:
    """The trained run whose recipe `run` should share."""
    trained = [
        other
        for other in sorted(known, key=str)
        if any((workspace.runs / slug(data) / slug(str(other))).glob("model.*"))
    ]
    alike = [
        other
        for other in trained
        if other.model == run.model
        or (run.model in ZOO and other.model in ZOO and size_of(other.model) == size_of(run.model))
    ]
    return str(max(alike, key=lambda other: (other.model == run.model, other.seed == run.seed))) if alike else None


def _repeating(need: Need, footing: Footing | None, results: Sequence[Result]) -> dict[str, object]:
    """The keywords that measure on `footing` again."""
    if footing is None:
        return {}
    sample = next(result.identity.sample for result in results if result.identity.sample.digest == footing.images)
    asked = sample.count + sample.skipped
    limits_itself = (sample.data, need.kind) == ("demo", "attack")
    settings: dict[str, object] = {
        "limit": asked if asked < sample.available or limits_itself else None,
        "skip_unreadable": bool(sample.skipped),
    }
    if need.variant and footing.variant in {*PRESETS, *FLAVOR_NAMES} - {need.default_variant}:
        settings[need.variant] = footing.variant
    return settings | {
        "eval_seed": footing.eval_seed or None,
        "precision": None if footing.precision == "fp32" else footing.precision,
    }
