"""A study's TOML file."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from robench.core.definitions import AnyCase, Definition, read_toml, validate
from robench.core.errors import RobenchError, unknown
from robench.core.model_spec import find_saved
from robench.core.user_code import Imports
from robench.core.workspace import PathLike, Workspace
from robench.results.measurement import all_measurements
from robench.results.metric import metric_named
from robench.results.selector import ConditionSelector
from robench.studies.sections import OneOrMore, Section, read_sections
from robench.training.recipe import Count

# Primary comparisons are not adjusted for one another, which is honest only while they are few.
MOST_PRIMARY = 10


class ModelEntry(Definition):
    model: str
    budgets: OneOrMore[float] | None = None
    tinted: OneOrMore[bool] = [False]  # noqa: RUF012 - pydantic copies defaults
    adversarial: Annotated[str, AnyCase] | None = None
    eps: float | str | None = None
    augmix: bool | None = None
    noise: float | None = None
    pretrained: bool = False
    """Measure it as it is, without training."""


class PrimaryEntry(Definition):
    """A comparison that is named before the results are seen."""

    first: str
    second: str
    condition: str
    metric: str | None = None


class StudyKeys(Definition):
    """All but the sections of the measurements."""

    data: Annotated[str, Field(min_length=1)] | None = None
    seeds: OneOrMore[Annotated[int, Field(ge=0)]] = [0]  # noqa: RUF012
    recipe: Annotated[str, Field(min_length=1)] | None = None
    epochs: Count | None = None
    restrict_classes: bool = False
    plugins: OneOrMore[str] | None = None
    models: OneOrMore[ModelEntry]
    primary: Annotated[list[PrimaryEntry], Field(max_length=MOST_PRIMARY)] = []  # noqa: RUF012


@dataclass(frozen=True)
class Study:
    path: Path
    keys: StudyKeys
    """With the files that lie beside the study named by their whole paths."""
    sections: Sequence[Section]


def read_study(workspace: Workspace, name: PathLike) -> Study:
    """Read and check all of it, so that mistakes surface now and not after days of training."""
    path = workspace.definition("studies", name)
    values = read_toml(path)
    if "plugins" in values:
        values["plugins"] = _run_plugins(values["plugins"], path)
    measurements = {measurement.name: measurement for measurement in all_measurements()}
    for key in values:
        if key not in measurements and key not in StudyKeys.model_fields:
            raise RobenchError(f"{path}: {unknown('key', key, [*StudyKeys.model_fields, *measurements])}")
    sections = [
        section
        for key, measurement in measurements.items()
        if key in values
        for section in read_sections(measurement, values.pop(key), str(path))
    ]
    if isinstance(values.get("models"), list):
        tables = [entry if isinstance(entry, dict) else {"model": entry} for entry in values["models"]]
        values["models"] = [validate(ModelEntry, table, f"{path}, [[models]]") for table in tables]
    keys = validate(StudyKeys, values, path)
    _check_models(keys, workspace, path)
    for primary in keys.primary:
        ConditionSelector.parse(primary.condition)
        metric_named(primary.metric or "accuracy")
    return Study(path, _with_files_beside(keys, path), sections)


def _run_plugins(names: Any, study: Path) -> list[str]:
    """Return their whole paths. They run first, since they may define measurements that have sections."""
    files = [str((study.parent / str(name)).resolve()) for name in (names if isinstance(names, list) else [names])]
    for file in files:
        Imports(Path(file)).run()
    return files


def _check_models(keys: StudyKeys, workspace: Workspace, path: Path) -> None:
    for entry in keys.models:
        is_trained_already = entry.pretrained or find_saved(workspace, entry.model)
        if is_trained_already and (
            entry.budgets or any(entry.tinted) or entry.adversarial or entry.eps or entry.augmix or entry.noise
        ):
            raise RobenchError(
                f"{path}: {entry.model} is pretrained, so budgets, tinted and methods of training cannot apply to it."
            )


def _with_files_beside(keys: StudyKeys, study: Path) -> StudyKeys:
    found = {}
    for key in ("recipe", "data"):
        value = getattr(keys, key)
        if value and ("/" in value or value.endswith(".toml")) and (study.parent / value).exists():
            found[key] = str((study.parent / value).resolve())
    return keys.model_copy(update=found)
