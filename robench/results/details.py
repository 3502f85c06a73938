"""What a result says beside its rows. docs/formats.md describes the stored form."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, Self

from robench.core.files import parse_stored
from robench.core.model_spec import ModelSpec
from robench.results.inputs import Input
from robench.results.provenance import Provenance

UNKNOWN = "no gradient works, so this is only an upper bound"
EXPECTED_LOSS = "expected loss"
"""The one stage of a random model's audit."""


@dataclass(frozen=True)
class Stage:
    stage: str
    removed: int
    left: int


@dataclass(frozen=True)
class Check:
    name: str
    verdict: Literal["flag", "pass", "n/a"]
    """`n/a` where there is nothing to judge by."""
    evidence: str
    advice: str


@dataclass(frozen=True)
class CurvePoint:
    eps: float
    accuracy: float


@dataclass(frozen=True)
class ComputeAttack:
    clean_fixation: float
    clean_gmacs: float | None
    attacked_fixation: float
    attacked_gmacs: float | None


@dataclass(frozen=True)
class SelfCheck:
    """How many of a fast audit's survivors each attack was tried on, and how many it broke."""

    square_tried: int
    square_broke: int
    autoattack_tried: int
    autoattack_broke: int
    widened_because: list[str]


@dataclass(frozen=True)
class Audit:
    threat: str
    clean_accuracy: float
    stages: list[Stage]
    checks: list[Check]
    curve: list[CurvePoint]
    compute: ComputeAttack | None
    fast: bool = False
    self_check: SelfCheck | None = None
    passes: int | None = None
    """Of one image, forward or backward, checks included."""
    repair: str | None = None
    unknown: bool = False
    """Whether no gradient worked, so that the accuracy is a mere upper bound."""

    @property
    def remarks(self) -> list[str]:
        found = [f"Repair: the attacks went through {self.repair}."] if self.repair else []
        if any(stage.stage == EXPECTED_LOSS for stage in self.stages):
            found.append("The model is random. This is its expected accuracy, on draws that no attack had seen.")
        if check := self.self_check:
            widened = f" It widened, as {' and '.join(check.widened_because)}." if check.widened_because else ""
            found.append(
                "Fast audit. Self-check on the survivors nearest to falling: "
                f"a short Square broke {check.square_broke} of {check.square_tried}, "
                f"and standard AutoAttack {check.autoattack_broke} of {check.autoattack_tried}.{widened}"
            )
        return found


@dataclass(frozen=True)
class Radii:
    largest: float
    """The distance from a black image to a white one."""
    passes: int
    gradients: list[str]
    repair: str | None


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
    image_fingerprint: Fingerprint | None = None
    """On a few of the result's images."""
    plugin_fingerprint: Fingerprint | None = None
    data_state: DataState | None = None
    inputs: tuple[Input, ...] = ()
    norm: str | None = None
    """That bounds an attack."""
    fresh_draws: bool = True
    """Whether a random model was scored on draws that no attack had seen."""

    def stored(self) -> dict[str, object]:
        """An audit's fields stand beside the others."""
        fields = {key: value for key, value in asdict(self).items() if value is not None}
        return fields.pop("audit", {}) | fields

    @classmethod
    def from_stored(cls, content: Mapping[str, object], path: Path) -> Self:
        return parse_stored(
            {"fresh_draws": False, **content, "audit": content if "stages" in content else None}, cls, path
        )
