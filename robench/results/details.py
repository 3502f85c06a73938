"""What a result says beside its rows. docs/formats.md describes the stored form."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from robench.core.files import parse_stored
from robench.core.flags import Audit, Radii
from robench.core.model_spec import ModelSpec
from robench.results.inputs import Input
from robench.results.provenance import Provenance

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
