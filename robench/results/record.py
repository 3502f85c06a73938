"""What identifies a result. docs/formats.md describes the stored form."""

from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, Literal, Self

from robench.core.hashing import digest
from robench.core.zoo import RunName

FORMAT = 1
Kind = Literal["clean", "attack", "corruption", "audit"]


@dataclass(frozen=True)
class ModelInfo:
    model: str
    budget: float | None = None
    tinted: bool = False
    seed: int | None = None
    digest: str = ""
    """Of the weights, preprocessing and class list."""
    trained_on: str | None = None
    recipe: str | None = None
    """A digest. Only runs that share it are seeds of one configuration."""

    @property
    def run(self) -> RunName:
        return RunName(self.model, self.budget, self.tinted, self.seed)

    @property
    def name(self) -> str:
        return str(self.run)


@dataclass(frozen=True)
class Condition:
    kind: Kind
    name: str
    severity: int | None = None
    variant: str | None = None
    """The preset of an attack, or the flavor of a corruption."""
    settings: dict[str, Any] = field(default_factory=dict)
    changes: str = ""
    """How the settings depart from the preset, such as `eps=2/255`. Only unchanged attacks count towards Adv."""

    @property
    def label(self) -> str:
        severity = f" {self.severity}" if self.severity is not None else ""
        return f"{self.name}{severity}" + (f" ({self.changes})" if self.changes else "")


@dataclass(frozen=True)
class Sample:
    """The images that were scored."""

    data: str
    digest: str
    count: int
    available: int
    classes: int
    skipped: int = 0


@dataclass(frozen=True)
class Identity:
    model: ModelInfo
    sample: Sample
    condition: Condition
    preprocessing: dict[str, Any]
    outputs: int
    """How many classes competed."""
    restricted: bool
    seed: int
    precision: str
    batch_size: int | None = None
    """Set where the result depends on it, as for attacks."""

    @cached_property
    def key(self) -> str:
        return digest(asdict(self))

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        parts: dict[str, Any] = {
            "model": ModelInfo(**values["model"]),
            "sample": Sample(**values["sample"]),
            "condition": Condition(**values["condition"]),
        }
        return cls(**(values | parts))


def format_eps(eps: float, norm: str | None) -> str:
    """In 255ths where that is how people would write it."""
    levels = eps * 255
    return f"{levels:g}/255" if norm == "linf" and eps and abs(levels * 40 - round(levels * 40)) < 1e-9 else f"{eps:g}"
