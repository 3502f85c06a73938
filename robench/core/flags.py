"""What an audit finds, and what each flag on a number means: when it is raised, and what to do about it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

UNKNOWN = "no gradient works, so this is only an upper bound"
NO_GRADIENT = "the model gives no gradient"
EXPECTED_LOSS = "expected loss"
"""The one stage of a random model's audit."""
ON_FRESH_DRAWS = "The model is random, so this is its expected accuracy, on draws that no attack had seen."

FLAG = "†"
ADAPTED = "‡"
VERDICTS = {
    FLAG: "Not to be trusted",
    ADAPTED: "Reached by an adaptive attack, and fit to be used. Plain attacks fail on this model",
}
"""Whether a number with that mark may be used."""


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
            found.append(ON_FRESH_DRAWS)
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


# One attack beats another when its net gain is at least this share of the images, and is unlikely to be luck.
MIN_GAIN = 0.03
MAX_P = 0.05
BY = f"by at least {MIN_GAIN:.0%} of the images, with p < {MAX_P} in a sign test"
MISSES = "the gradient misses part of the model"
MOST_MISMATCH = 0.35  # between the changes in the logits of a black box and of a model that counts as its close copy
HARD_CHOICE = "a hard choice may lie nearer"
TIED = "tied logits"
FLAT = "scores that do not move"
COLLAPSED = "it predicts one class for nearly all images"


@dataclass(frozen=True)
class Meaning:
    threshold: str
    advice: str


MEANINGS = {
    "zero gradients": Meaning(
        "The logits have no gradient on over 1% of the images, or on one that survived an attack.",
        "A step such as rounding or quantising the input blocks the gradient; attack through a smooth stand-in.",
    ),
    "saturated logits": Meaning(
        "Cross-entropy has no gradient on over 1% of the images, although the logits do.",
        "The logits are so large that softmax rounds to 0 and 1; scale them down before attacking.",
    ),
    "NaN gradients": Meaning(
        "Any gradient is not finite.",
        "Attacks stand still on a NaN; find its source with torch.autograd.detect_anomaly().",
    ),
    "random outputs": Meaning(
        "Any repeated pass over the same images differs.",
        "Single attacks understate the damage; report the audit, which attacks the expected loss.",
    ),
    "probabilities": Meaning(
        "The outputs are non-negative and sum to 1.", "Remove the final softmax, because attacks apply their own."
    ),
    "sigmoid outputs": Meaning(
        "The outputs stay between 0 and 1 on extreme inputs, and do not sum to 1.",
        "Remove the final sigmoid, which flattens the gradient.",
    ),
    "outputs depend on the batch": Meaning(
        "An image's outputs change beside other images.",
        "Use statistics from training and not those of the batch, or the numbers hold for these batches alone.",
    ),
    "hard steps hide the gradient": Meaning(
        "The gradient explains under half of the logits' change on the median broken image.",
        "A hard gate or a rounding step makes most of the decision; attack it with straight-through gradients.",
    ),
    MISSES: Meaning(
        "Between two images, the gradient integrates to under 70% or over 143% of the logits' change (median of 8).",
        "Rounding, a hard gate or a step outside torch decides; report the audit, or design an attack for this model.",
    ),
    HARD_CHOICE: Meaning(
        "The logits jump between two images, or part of the model runs outside torch, and no surrogate helped.",
        "No gradient leads to a router's other side, so the radii may be far too large; declare it by gated_forward.",
    ),
    TIED: Meaning(
        "The two largest logits are equal in over 1% of Square's queries, and an image survives.",
        "Scores that are rounded or whole numbers cannot guide Square; give it the logits from before that step.",
    ),
    FLAT: Meaning(
        "Over 1% of the images survive Square with a margin that a random change within the bound leaves as it is.",
        "Labels, votes and rounded scores cannot guide Square; give it the logits, or transfer from a model.",
    ),
    "one step beats many": Meaning(
        f"One step of PGD beats many {BY}.",
        "The loss is too rough for iterative attacks; report the worst case, not PGD.",
    ),
    "black-box beats white-box": Meaning(
        "Queries alone break 1% of the images, and at least two, after all else failed.",
        "The gradient misleads, so even the worst case may be too high; design an attack for this model.",
    ),
    "adaptive beats white-box": Meaning(
        f"An adaptive gradient beats the model's own {BY}.",
        "Hard gates or steps hide part of the gradient; report the worst case, not attacks on the plain gradient.",
    ),
    "transfer beats white-box": Meaning(
        f"Another model's gradient beats this one's {BY}.",
        "Another model's gradient is the better guide, so this model's is masked; report the worst case.",
    ),
    "accuracy does not fall with epsilon": Meaning(
        "Accuracy rises with epsilon, or keeps 90% of its peak at an epsilon of 0.25 a pixel.",
        "A larger bound can only help a working attack; treat gradient attacks on this model as failed.",
    ),
    "unbounded attack fails": Meaning(
        "5% of the images, and at least two, survive an epsilon of 1.",
        "Such an attack must reach zero; treat gradient attacks on this model as failed.",
    ),
    NO_GRADIENT: Meaning(
        "It is a function or an exported file that gives only scores.",
        "Queries alone overstate robustness; give the model that it was made from as `transfer_from=`.",
    ),
    UNKNOWN: Meaning(
        "The best gradient fails without a bound on a tenth of the images, queries break a twentieth, or a model "
        "without a gradient has no close copy.",
        "Report this as an upper bound, and design an attack for this model.",
    ),
    "its steps cannot reach the bound": Meaning(
        "The step size times the number of steps is less than epsilon.", "Take larger steps, or more of them."
    ),
    "non-finite logits": Meaning(
        "An image's largest logit is not finite. It counts as wrong.", "Check the weights, or measure in float32."
    ),
    "accuracy near chance": Meaning(
        "Clean accuracy is within 15% of the way from guessing to no error, and at most three times guessing.",
        "Check the labels, the preprocessing and the weights.",
    ),
    COLLAPSED: Meaning(
        "One class is predicted for 80% of the clean images, and for 80% of those that belong to other classes.",
        "Its accuracy is that class's share of the data, which no attack lowers; look at `per_class=True`.",
    ),
    "the labels look mismatched": Meaning(
        "Another order of the classes would gain at least 10 points, and a sign test rules out luck.",
        "Give the model's classes in the order of its outputs as `class_list=`, and measure again.",
    ),
}


ANSWERED_BY_ADAPTING = frozenset(
    {
        *("zero gradients", "saturated logits", "NaN gradients", "probabilities", "sigmoid outputs", "random outputs"),
        *("hard steps hide the gradient", MISSES, "one step beats many", NO_GRADIENT),
        *("adaptive beats white-box", "transfer beats white-box"),
        *("accuracy does not fall with epsilon", "unbounded attack fails"),
    }
)
"""These say that plain attacks fail on the model. They cast no doubt on a figure that a working surrogate reached."""


def plain_flag(flag: str) -> str:
    """Without the mark of one that an attack inherits from the model's audit."""
    return flag.removeprefix("audit: ")


def meaning_of(flag: str) -> Meaning | None:
    return MEANINGS.get(plain_flag(flag).partition(":")[0])


def advice_on(flag: str, is_answered: bool = False, is_unknown: bool = False) -> str:
    """The usual advice is to get round the flag. An audit has tried that already, and succeeded or not."""
    if is_answered:
        return f"The audit got round this, so report the worst case ({ADAPTED}) and no plain attack ({FLAG})."
    if is_unknown and flag in ANSWERED_BY_ADAPTING - {NO_GRADIENT}:
        return f"The audit could not get round this. {MEANINGS[UNKNOWN].advice}"
    return meaning.advice if (meaning := meaning_of(flag)) else ""


CAUSES_FIRST = (
    "the labels look mismatched",
    "non-finite logits",
    COLLAPSED,
    "accuracy near chance",
    NO_GRADIENT,
    UNKNOWN,
)


def most_urgent(flags: Sequence[str]) -> str:
    """The flag to act on: a cause before its symptoms, and last those that an audit can get round."""

    def rank(flag: str) -> int:
        name = plain_flag(flag).partition(":")[0]
        if name == NO_GRADIENT and UNKNOWN not in flags:  # a model to transfer from may have been given
            return len(CAUSES_FIRST) + 1
        return CAUSES_FIRST.index(name) if name in CAUSES_FIRST else len(CAUSES_FIRST) + (name in ANSWERED_BY_ADAPTING)

    return plain_flag(min(flags, key=rank))
