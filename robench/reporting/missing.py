"""The commands that would fill a report's empty cells."""

import shlex
from dataclasses import replace

from robench.core.zoo import DEFAULT_BUDGET, RunName, size_of
from robench.reporting.grid import ALL_ATTACKS, ALL_CORRUPTIONS, CLEAN, Key
from robench.reporting.measured import Measured

NEEDS: dict[str, tuple[list[str], list[Key], str]] = {
    "clean": (["evaluate"], [CLEAN], ""),
    "attack": (["attack", "--all"], ALL_ATTACKS, "--preset"),
    "corruption": (["corrupt", "--all"], ALL_CORRUPTIONS, "--flavor"),
}


def missing_commands(measured: Measured) -> list[str]:
    grid = measured.grid
    uncorrupted = [result for result in measured.results if not result.identity.condition.severity]
    data = ["--data", next(filter(None, (r.details.provenance.data for r in uncorrupted)), grid.data)]
    known = {model.run for model, _ in measured.configs if model.seed is not None}
    known |= {training.run for training in measured.trainings}
    untrained = sorted({other for run in known for other in _counterparts(run, known)} - known, key=str)
    commands = [shlex.split(run.train_command(data=data[1])) for run in untrained]

    for kind, (command, keys, option) in NEEDS.items():
        flags = list(data)
        if protocol := measured.protocols.get(kind):
            sample = next(r.identity.sample for r in measured.results if r.identity.sample.digest == protocol.images)
            asked = sample.count + sample.skipped
            # The demo set limits attacks by itself.
            flags += ["--limit", str(asked)] * (asked < sample.available or (grid.data, kind) == ("demo", "attack"))
            flags += ["--skip-unreadable"] * bool(sample.skipped)
            flags += [option, str(protocol.variant)] * (protocol.variant in ("standard", "imagecorruptions"))
            flags += ["--eval-seed", str(protocol.eval_seed)] * bool(protocol.eval_seed)
            flags += ["--precision", protocol.precision] * (protocol.precision != "fp32")
        for restricted in (False, True):
            lacking = [
                model.name
                for (model, narrowed), config in measured.configs.items()
                if narrowed == restricted and not grid.entries.get(config, {}).get(model.seed, {}).keys() >= set(keys)
            ]
            if not restricted:  # training ends by storing the clean result
                unmeasured = known - {model.run for model, _ in measured.configs}
                lacking += map(str, [*unmeasured, *(untrained if kind != "clean" else [])])
            if lacking:
                models = [part for name in sorted(lacking) for part in ("--model", name)]
                commands.append(["robench", *command, *models, *flags, *["--restrict-classes"] * restricted])
    return [shlex.join(command) for command in commands]


def _counterparts(run: RunName, known: set[RunName]) -> list[RunName]:
    """The runs that the paper's tables set beside this one: the other architecture, and both tints."""
    family = [run]
    if size := size_of(run.model):
        has_fdt = any(other.model == f"fdt-{size}" for other in known)
        family.append(replace(run, model=f"deit-{size}", budget=None))
        family += [replace(run, model=f"fdt-{size}", budget=DEFAULT_BUDGET)] * (not has_fdt)
    return [replace(each, tinted=tinted) for each in family for tinted in (False, True)]
