"""A study's TOML file: its models, and a section for each measurement, whose keys are that measurement's settings.

- At the top stand `data` and `seeds`, and optionally `recipe`, `epochs`, `restrict_classes` and `plugins`.
- Each `[[models]]` has a `model`, and may have `budgets`, `tinted = [false, true]`, `adversarial`, `eps`, `augmix`,
  `noise` or a plug-in's `method`. With `pretrained = true` it is not trained. Its jobs then start every time, since
  each checks the model itself.
- `[attack]`, `[corrupt]`, `[audit]`, `[radius]`, `[certify]` and the others also take `limit`, `batch_size`, and `only`
  with a list of models. Several `[[audit]]` sections, or others, may stand side by side.
  `own_gradients = [false, true]` runs the radius once for each.
- `together = true` under `[corrupt]` corrupts each image once for all models, which must then all fit in memory. It
  pays when the models are cheaper than the corruptions, as on a CPU. Its jobs, one for each family of corruptions, wait
  until every model is trained.
- Each `[[primary]]` names a comparison in advance, by `first`, `second`, `condition` and optionally `metric`.

Trainings run first. On Slurm, jobs go through submitit, and each measurement depends on its training. Repeating the
command submits only what is neither done nor queued. The runs of `imagenette` and `imagenette-64` have the same names,
so give each a workspace of its own.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, Field, create_model

from robench.core.condition import Settings
from robench.core.definitions import AnyCase, Definition, read_toml, validate
from robench.core.errors import RobenchError, unknown
from robench.core.keywords import Bound, Setting, settings_of
from robench.core.model_spec import find_saved
from robench.core.user_code import Imports
from robench.core.workspace import PathLike, Workspace
from robench.results.measurement import Measurement, all_measurements
from robench.results.metric import metric_named
from robench.results.selector import ConditionSelector
from robench.training.recipe import Count

T = TypeVar("T")
OneOrMore = Annotated[list[T], BeforeValidator(lambda v: v if isinstance(v, list) else [v]), Field(min_length=1)]


# Primary comparisons are not adjusted for one another, which is honest only while they are few.
MOST_PRIMARY = 10


class SharedKeys(Definition):
    limit: Count | None = None
    batch_size: Count | None = None
    only: OneOrMore[str] | None = None
    """Configurations, such as fdt-s-b0.5. By default all are measured."""
    together: bool = False
    """Measure all models in the same jobs, so that each image is prepared once."""


@dataclass(frozen=True)
class Section:
    """One measurement with one set of settings."""

    measurement: Measurement
    shared: SharedKeys
    given: Settings
    """Those of the measurement's own settings that the study gives."""
    suffix: str = ""
    """Tells its jobs from those of the measurement's other sections."""

    @property
    def settings(self) -> Any:
        return self.measurement.settings(**self.given)

    @property
    def keywords(self) -> Settings:
        """Of the function that measures it."""
        return {**self.given, **self.shared.model_dump(include={"limit", "batch_size"}, exclude_none=True)}

    def covers(self, configuration: str) -> bool:
        return self.shared.only is None or configuration in self.shared.only


class ModelEntry(Definition):
    model: str
    budgets: OneOrMore[float] | None = None
    tinted: OneOrMore[bool] = [False]  # noqa: RUF012 - pydantic copies defaults
    method: Annotated[str, AnyCase] | None = None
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
        for section in _read_sections(measurement, values.pop(key), str(path))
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
        of_training = (
            entry.budgets,
            *entry.tinted,
            entry.method,
            entry.adversarial,
            entry.eps,
            entry.augmix,
            entry.noise,
        )
        if is_trained_already and any(of_training):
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


def _read_sections(measurement: Measurement, content: object, source: str) -> list[Section]:
    """From one table `[name]`, or from several `[[name]]`."""
    tables: list[Any] = content if isinstance(content, list) else [content]
    if not all(isinstance(table, dict) for table in tables):
        raise RobenchError(f"{source}: {measurement.name} must be a section, [{measurement.name}].")
    return [
        section
        for number, table in enumerate(tables, start=1)
        for section in _read_table(measurement, table, f"{source}, [{measurement.name}]", f"-{number}" * (number > 1))
    ]


def _read_table(measurement: Measurement, table: Mapping[str, Any], source: str, suffix: str) -> list[Section]:
    declared = [each for each in settings_of(measurement.settings) if each.in_studies]
    fields: dict[str, Any] = {each.name: (_annotation(each) | None, None) for each in declared}
    shared = validate(create_model("Section", __base__=SharedKeys, **fields), table, source)
    given = shared.model_dump(include=set(fields), exclude_none=True)
    for setting in declared:
        if setting.positional:
            given.setdefault(setting.name, [setting.default])
        elif setting.choices and setting.name in given:
            for value in given[setting.name] if setting.repeatable else [given[setting.name]]:
                if value not in setting.choices:
                    raise unknown(setting.name, value, setting.choices)

    # A switch that is given as [true, false] makes a job for each. `own_gradients` goes first, as it must.
    switches = {
        each.name: sorted(set(given[each.name]), reverse=True)
        for each in declared
        if each.type is bool and each.name in given
    }
    sections = []
    for values in product(*switches.values()):
        chosen = dict(zip(switches, values, strict=True))
        ending = "".join(
            f"-{name.split('_')[0]}" for name, value in chosen.items() if value and len(switches[name]) > 1
        )
        sections.append(Section(measurement, shared, given | chosen, suffix + ending))
        measurement.check_in_study(sections[-1].settings)
    return sections


def _annotation(setting: Setting) -> Any:
    value: Any = setting.type
    if setting.type is Bound:
        value = float | str
    elif setting.choices:
        value = Annotated[str, AnyCase]
    elif setting.type is int:
        value = Annotated[int, Field(ge=setting.least, le=setting.most)]
    return OneOrMore[value] if setting.repeatable or setting.type is bool else value
