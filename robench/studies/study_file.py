"""A study's TOML file."""

from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import BeforeValidator, Field

from robench.attacks.conditions import attack_conditions
from robench.core.condition import Settings
from robench.core.definitions import AnyCase, Definition, read_toml, validate
from robench.core.errors import RobenchError
from robench.core.saved_models import find_saved
from robench.core.threat import Threat
from robench.core.workspace import PathLike, Workspace
from robench.corruptions.conditions import corruption_conditions
from robench.training.recipe import Count

T = TypeVar("T")
OneOrMore = Annotated[list[T], BeforeValidator(lambda v: v if isinstance(v, list) else [v]), Field(min_length=1)]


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


class Section(Definition):
    limit: Count | None = None
    batch_size: Count | None = None

    def keywords(self) -> Settings:
        """Of the function that measures it."""
        return self.model_dump(exclude={"together", "only"}, exclude_none=True)

    def jobs(self) -> dict[str, Settings]:
        """The keywords of each of a model's jobs, by what its name ends in."""
        return {"": self.keywords()}


class AttackSection(Section):
    attacks: OneOrMore[str] = ["all"]  # noqa: RUF012
    preset: Annotated[str, AnyCase] = "paper"
    eps: OneOrMore[float | str] | None = None
    steps: Count | None = None
    alpha: float | str | None = None
    stop_early: bool = False
    targeted: bool | None = None


class CorruptSection(Section):
    corruptions: OneOrMore[str] = ["all"]  # noqa: RUF012
    severities: OneOrMore[Annotated[int, Field(ge=1, le=5)]] | None = None
    flavor: Annotated[str, AnyCase] | None = None
    together: bool = False
    """Corrupt each image once for all models, in one job per family of corruptions."""


class AuditSection(Section):
    eps: float | str | None = None
    norm: Annotated[str, AnyCase] = "linf"
    fast: bool | None = None
    only: OneOrMore[str] | None = None
    """Configurations, such as fdt-s-b0.5. By default all are audited."""


class RadiusSection(Section):
    norm: Annotated[str, AnyCase] = "linf"
    own_gradients: OneOrMore[bool] = [False]  # noqa: RUF012
    only: OneOrMore[str] | None = None

    def jobs(self) -> dict[str, Settings]:
        own_first = sorted(self.own_gradients, reverse=True)  # the other search goes on from it
        return {"-own" * own: {**self.keywords(), "own_gradients": own} for own in own_first}


class Study(Definition):
    data: Annotated[str, Field(min_length=1)] | None = None
    seeds: OneOrMore[Annotated[int, Field(ge=0)]] = [0]  # noqa: RUF012
    recipe: Annotated[str, Field(min_length=1)] | None = None
    epochs: Count | None = None
    restrict_classes: bool = False
    models: OneOrMore[ModelEntry]
    attack: AttackSection | None = None
    corrupt: CorruptSection | None = None
    audit: AuditSection | None = None
    radius: RadiusSection | None = None


SECTIONS: dict[str, type[Definition]] = {
    "attack": AttackSection,
    "corrupt": CorruptSection,
    "audit": AuditSection,
    "radius": RadiusSection,
}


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
    for entry in study.models:
        if (entry.pretrained or find_saved(workspace, entry.model)) and (
            entry.budgets or any(entry.tinted) or entry.adversarial or entry.eps or entry.augmix or entry.noise
        ):
            raise RobenchError(
                f"{path}: {entry.model} is pretrained, so budgets, tinted and methods of training cannot apply to it."
            )
    if study.attack:
        attack_conditions(
            study.attack.attacks,
            study.attack.preset,
            study.attack.eps,
            study.attack.steps,
            alpha=study.attack.alpha,
            targeted=bool(study.attack.targeted),
        )
    if study.corrupt:
        corruption_conditions(study.corrupt.corruptions, study.corrupt.severities, study.corrupt.flavor or "imagenet-c")
    if study.audit:
        Threat.parse(study.audit.norm, study.audit.eps)
    if study.radius:
        Threat.parse(study.radius.norm, None)
    beside = {key: path.parent / value for key in ("recipe", "data") if (value := getattr(study, key))}
    found = {
        key: str(file.resolve()) for key, file in beside.items() if file.exists() and _is_path(getattr(study, key))
    }
    return path, study.model_copy(update=found)


def _is_path(text: str) -> bool:
    return "/" in text or text.endswith(".toml")
