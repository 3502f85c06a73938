"""What a result says beside its rows: what identifies it, and its details. docs/formats.md has the stored form."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

from robench.core.condition import SMALL_FLAVORS, Condition, Settings
from robench.core.files import parse_stored
from robench.core.flags import Audit, Radii
from robench.core.hashing import digest
from robench.core.model_spec import ModelSpec
from robench.core.zoo import RunName
from robench.results.inputs import Input
from robench.results.measurement import measurement_of
from robench.results.provenance import Provenance


@dataclass(frozen=True)
class ModelInfo:
    """Which model was measured: its name's parts, and digests of what it is."""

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
class Sample:
    """The images that were scored."""

    data: str
    digest: str
    count: int
    available: int
    """How many images the split has."""
    classes: int
    skipped: int = 0
    """How many were left out as unreadable."""
    arrays: bool = field(default=False, compare=False)
    """Whether they came as the model's finished input, which no preprocessing resizes or crops."""


@dataclass(frozen=True)
class Identity:
    """All that a result's numbers depend on."""

    model: ModelInfo
    sample: Sample
    condition: Condition
    preprocessing: Settings
    outputs: int
    """How many classes competed."""
    restricted: bool
    """Whether only the data set's classes competed, and not all of the model's."""
    seed: int
    precision: str
    batch_size: int | None = None
    """Set where the result depends on it, as for attacks."""

    def same_input_as(self, other: "Identity") -> bool:
        """Whether, from the same clean images, its model gets the same pixels and has the same outputs."""

        def inputs(identity: Identity) -> str:
            condition = identity.condition
            crop = condition.variant if condition.variant in SMALL_FLAVORS else measurement_of(condition.kind).own_crop
            return digest(identity.preprocessing, identity.outputs, identity.precision, crop)

        return inputs(self) == inputs(other)

    @cached_property
    def key(self) -> str:
        """Written out, because stored results are found by it: a field that is not listed here moves no key."""
        model = ("model", "budget", "tinted", "seed", "digest", "trained_on", "recipe")
        sample = ("data", "digest", "count", "available", "classes", "skipped")
        condition = ["kind", "name", "severity", "variant", "settings", "changes"]
        if self.condition.version > 1:
            condition.append("version")
        return digest(
            _fields(self, ("preprocessing", "outputs", "restricted", "seed", "precision", "batch_size"))
            | {
                "model": _fields(self.model, model),
                "sample": _fields(self.sample, sample),
                "condition": _fields(self.condition, condition),
            }
        )


def _fields(value: object, names: Iterable[str]) -> dict[str, object]:
    return {name: getattr(value, name) for name in names}


METADATA_KEY = b"PANDAS_ATTRS"  # pandas.read_parquet shows it as DataFrame.attrs


@dataclass(frozen=True)
class Fingerprint:
    """What a user's own model, attack or corruption answered to fixed inputs when it made a result."""

    circumstances: str
    """Of the `responses`, which can be compared only under the same."""
    responses: list[float]


@dataclass(frozen=True)
class DataState:
    """The whole split that a result's images were drawn from."""

    edition: str | None
    """Changes with its images and labels."""
    paths: tuple[str, ...] = ()
    """This and `files`, a digest of what they held, stand for `Details.inputs` in results of earlier releases."""
    files: str = ""
    training_copies: int = 0
    """How many of its files were left out, being copies of training images."""


@dataclass(frozen=True)
class Details:
    provenance: Provenance
    flags: tuple[str, ...] = ()
    """Why the result cannot be trusted."""
    skipped_because: str | None = None
    audit: Audit | None = None
    radii: Radii | None = None
    spec: ModelSpec | None = None
    """What loads the model again."""
    model_fingerprint: Fingerprint | None = None
    """On a fixed pattern."""
    replay: Fingerprint | None = None
    """What its own scorer got on two of its images."""
    data_state: DataState | None = None
    inputs: tuple[Input, ...] = ()
    norm: str | None = None
    """That bounds an attack."""
    fresh_draws: bool = True
    """Whether a random model was scored on draws that no attack had seen."""
    other_classes: dict[int, str] | None = None
    """The names of the outputs that were predicted and are no image's label, as far as they are known."""

    def stored(self) -> dict[str, object]:
        """An audit's fields stand beside the others."""
        fields = {key: value for key, value in asdict(self).items() if value is not None}
        return fields.pop("audit", {}) | fields

    @classmethod
    def from_stored(cls, content: Mapping[str, object], path: Path) -> Self:
        return parse_stored({**content, "audit": content if "stages" in content else None}, cls, path)
