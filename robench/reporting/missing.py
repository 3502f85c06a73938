"""The commands that would fill a report's empty cells."""

from collections.abc import Sequence
from dataclasses import dataclass

from robench.core.commands import command_line
from robench.core.suites import FLAVOR_NAMES, PRESETS
from robench.reporting.supplement import Supplement
from robench.results.footing import Footing
from robench.results.grid import ACCURACY, ALL_ATTACKS, ALL_CORRUPTIONS, Key
from robench.results.query import Selection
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
    Need("corruption", "corrupt", ALL_CORRUPTIONS, "flavor", FLAVOR_NAMES[0]),
)


def missing_commands(selection: Selection, supplement: Supplement) -> list[str]:
    grid, results = selection.grid, selection.grid.results()
    uncorrupted = [result for result in results if not result.identity.condition.severity]
    data = next(filter(None, (result.details.provenance.data for result in uncorrupted)), grid.data)
    measured = {model.run for model, _ in selection.configs}
    known = {run for run in measured if run.seed is not None} | {training.run for training in grid.trainings}
    untrained = sorted(supplement.counterparts(known) - known, key=str)
    commands = [run.train_command(data=data) for run in untrained]

    for need in NEEDS:
        settings = _repeating(need, selection.footings.get(need.kind), results)
        for restricted in (False, True):
            lacking = [
                model.name
                for (model, narrowed), config in selection.configs.items()
                if narrowed == restricted
                and not grid.entries.get(config, {}).get(model.seed, {}).keys() >= set(need.keys)
            ]
            if not restricted:  # training ends by storing the clean result
                lacking += map(str, [*(known - measured), *(untrained if need.kind != "clean" else [])])
            if lacking:
                commands.append(
                    command_line(
                        need.command,
                        all=bool(need.variant),
                        model=sorted(lacking),
                        data=data,
                        **settings,
                        restrict_classes=restricted,
                    )
                )
    return commands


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
