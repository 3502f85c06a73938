"""What an audit and a radius search store beside their rows. docs/formats.md describes the stored form."""

from dataclasses import dataclass
from typing import Literal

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
