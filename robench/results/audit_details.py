"""What an audit and a radius search store beside their rows. docs/formats.md describes the stored form."""

from dataclasses import dataclass
from typing import Literal

UNKNOWN = "no gradient works, so this is only an upper bound"
NO_GRADIENT = "the model gives no gradient"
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
    """How many of a fast audit's survivors each attack was tried on, and how many it broke.

    `square` is the random search, and `autoattack` all the thorough stages.
    """

    square_tried: int
    square_broke: int
    autoattack_tried: int
    autoattack_broke: int
    widened_because: list[str]
    apgd_tried: int = 0
    apgd_broke: int = 0

    def __str__(self) -> str:
        counts = {
            "APGD": (self.apgd_broke, self.apgd_tried),
            "random search": (self.square_broke, self.square_tried),
            "the thorough attacks": (self.autoattack_broke, self.autoattack_tried),
        }
        outcomes = ", ".join(f"{name} broke {broke} of {tried}" for name, (broke, tried) in counts.items() if tried)
        widened = f" It widened, as {' and '.join(self.widened_because)}." if self.widened_because else ""
        return f"Self-check on the survivors with the smallest margins: {outcomes or 'none was left'}.{widened}"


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
    """The surrogate that got round a hidden gradient, in words."""
    unknown: bool = False
    """Whether no gradient worked, so that the accuracy is a mere upper bound."""
    method: str | None = None
    """How the images were attacked, as a sentence. Earlier releases did not store it."""

    @property
    def is_of_a_random_model(self) -> bool:
        return any(stage.stage == EXPECTED_LOSS for stage in self.stages)

    @property
    def is_adapted(self) -> bool:
        """Whether the model hides its gradient or is random, and the attacks found a way round that."""
        fired = {check.name for check in self.checks if check.verdict == "flag"}
        surrogate_won = bool(fired & {"adaptive beats white-box", "transfer beats white-box"})
        return not self.unknown and bool(self.repair or surrogate_won or self.is_of_a_random_model)

    @property
    def remarks(self) -> list[str]:
        found = [self.method] if self.method else []
        if self.repair and not self.method:
            found.append(f"The attacks went through {self.repair}.")
        if self.is_of_a_random_model:
            found.append("The model is random, so this is its expected accuracy, on draws that no attack had seen.")
        if self.self_check:
            found.append(f"Fast audit. {self.self_check}")
        return found


@dataclass(frozen=True)
class Radii:
    largest: float
    """The distance from a black image to a white one."""
    passes: int
    gradients: list[str]
    repair: str | None
