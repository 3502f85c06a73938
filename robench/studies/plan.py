"""A study's TOML file, and the jobs that it stands for. Every job is an ordinary robench command."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, Field

from robench.attacks.conditions import attack_conditions
from robench.core.definitions import Definition, read_toml, validate
from robench.core.errors import RobenchError, unknown
from robench.core.suites import FAMILIES
from robench.core.threat import NORM_NAMES, parse_eps
from robench.core.workspace import PathLike, Workspace
from robench.core.zoo import RunName
from robench.corruptions.conditions import corruption_conditions
from robench.training.network import name_run
from robench.training.recipe import Count, Recipe, load_recipe

T = TypeVar("T")
OneOrMore = Annotated[list[T], BeforeValidator(lambda v: v if isinstance(v, list) else [v]), Field(min_length=1)]


class ModelEntry(Definition):
    model: str
    budgets: OneOrMore[float] | None = None
    tinted: OneOrMore[bool] = [False]  # noqa: RUF012 - pydantic copies defaults
    pretrained: bool = False
    """Measure it as it is, without training."""


class Section(Definition):
    limit: Count | None = None
    batch_size: Count | None = None


class AttackSection(Section):
    attacks: OneOrMore[str] = ["all"]  # noqa: RUF012
    preset: str = "paper"
    eps: float | str | None = None
    stop_early: bool = False


class CorruptSection(Section):
    corruptions: OneOrMore[str] = ["all"]  # noqa: RUF012
    severities: OneOrMore[Annotated[int, Field(ge=1, le=5)]] | None = None
    flavor: str = "imagenet-c"
    together: bool = False
    """Corrupt each image once for all models, in one job per family of corruptions."""


class AuditSection(Section):
    eps: float | str | None = None
    norm: str = "linf"
    only: OneOrMore[str] | None = None
    """Configurations, such as fdt-s-b0.5. By default all are audited."""


class Study(Definition):
    data: str | None = None
    seeds: OneOrMore[Annotated[int, Field(ge=0)]] = [0]  # noqa: RUF012
    recipe: str | None = None
    epochs: Count | None = None
    restrict_classes: bool = False
    models: OneOrMore[ModelEntry]
    attack: AttackSection | None = None
    corrupt: CorruptSection | None = None
    audit: AuditSection | None = None


SECTIONS: dict[str, type[Definition]] = {"attack": AttackSection, "corrupt": CorruptSection, "audit": AuditSection}


@dataclass(frozen=True)
class Job:
    kind: str
    model: str
    """Or the family of corruptions, in a job for all models."""
    arguments: tuple[str, ...]

    @property
    def name(self) -> str:
        return f"{self.kind}-{self.model}"


@dataclass(frozen=True)
class Chain:
    """One model's jobs. The first trains it, or evaluates it if it is pretrained, and the others need only that."""

    run: RunName
    recipe: Recipe | None
    jobs: tuple[Job, ...]


def read_study(workspace: Workspace, name: PathLike) -> tuple[Path, Study]:
    path = workspace.definition("studies", name)
    values = read_toml(path)
    for key, kind in SECTIONS.items():
        if isinstance(values.get(key), dict):
            values[key] = validate(kind, values[key], f"{path}, [{key}]")
    if isinstance(values.get("models"), list):
        tables = [entry if isinstance(entry, dict) else {"model": entry} for entry in values["models"]]
        values["models"] = [validate(ModelEntry, table, f"{path}, [[models]]") for table in tables]
    study = validate(Study, values, path)
    # Mistakes surface now, and not after days of training.
    if study.attack:
        attack_conditions(study.attack.attacks, study.attack.preset, study.attack.eps, None)
    if study.corrupt:
        corruption_conditions(study.corrupt.corruptions, study.corrupt.severities, study.corrupt.flavor)
    if study.audit and study.audit.norm not in NORM_NAMES:
        raise unknown("norm", study.audit.norm, NORM_NAMES)
    if study.audit and study.audit.eps is not None:
        parse_eps(study.audit.eps, study.audit.norm)
    beside = {key: path.parent / value for key in ("recipe", "data") if (value := getattr(study, key))}
    found = {
        key: str(file.resolve()) for key, file in beside.items() if file.exists() and _is_path(getattr(study, key))
    }
    return path, study.model_copy(update=found)


def _is_path(text: str) -> bool:
    return "/" in text or text.endswith(".toml")


def plan(workspace: Workspace, study: Study, data: str, data_name: str) -> list[Chain]:
    """`data` is what --data takes, and `data_name` the name that the set goes by."""
    runs: dict[RunName, bool] = {}
    for entry in study.models:
        if entry.pretrained:
            runs[RunName(entry.model)] = False
        else:
            budgets: Sequence[float | None] = entry.budgets or (None,)
            combinations = product(budgets, entry.tinted, study.seeds)
            runs |= {name_run(entry.model, *combination): True for combination in combinations}
    configurations = list(dict.fromkeys(run.configuration for run in runs))
    for name in (study.audit and study.audit.only) or ():
        if name not in configurations:
            raise RobenchError(f"[audit] only: {unknown('configuration', name, configurations)}")

    chains = []
    for run, is_trained in runs.items():
        model = _model_flags(study, [run])
        commands = {"evaluate": ["evaluate", *model]}
        recipe = None
        if is_trained:
            recipe = load_recipe(workspace, study.recipe, run.model, data_name, study.epochs)
            commands = {
                "train": [
                    *shlex.split(run.train_command())[1:],
                    *_flags(recipe=study.recipe, epochs=study.epochs),
                    "--json",
                ]
            }
        if attack := study.attack:
            commands["attack"] = ["attack", *attack.attacks, *model, *_flags(**attack.model_dump(exclude={"attacks"}))]
        if (corrupt := study.corrupt) and not corrupt.together:
            commands["corrupt"] = ["corrupt", *corrupt.corruptions, *model, *_corrupt_flags(corrupt)]
        if (audit := study.audit) and run.configuration in (audit.only or configurations):
            commands["audit"] = ["audit", *model, *_flags(**audit.model_dump(exclude={"only"}))]
        jobs = (Job(kind, str(run), (*arguments, "--data", data)) for kind, arguments in commands.items())
        chains.append(Chain(run, recipe, tuple(jobs)))
    return chains


def shared_jobs(study: Study, chains: Sequence[Chain], data: str) -> list[Job]:
    """The jobs that measure all models at once, and so need the first job of every chain."""
    if not (corrupt := study.corrupt) or not corrupt.together:
        return []
    asked = {condition.name for condition in corruption_conditions(corrupt.corruptions, None, corrupt.flavor)}
    flags = [*_model_flags(study, [chain.run for chain in chains]), *_corrupt_flags(corrupt), "--data", data]
    return [
        Job("corrupt", family, ("corrupt", *names, *flags))
        for family, members in FAMILIES.items()
        if (names := [name for name in members if name in asked])
    ]


def _model_flags(study: Study, runs: Sequence[RunName]) -> list[str]:
    return _flags(model=list(runs), restrict_classes=study.restrict_classes, json=True)


def _corrupt_flags(corrupt: CorruptSection) -> list[str]:
    options = corrupt.model_dump(exclude={"corruptions", "severities", "together"})
    return _flags(**options, severity=corrupt.severities)


def _flags(**options: Any) -> list[str]:
    return [
        part
        for key, values in options.items()
        for value in (values if isinstance(values, list) else [values])
        if value is not None and value is not False
        for part in (f"--{key.replace('_', '-')}", *[str(value)] * (value is not True))
    ]
