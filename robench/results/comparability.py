"""What two results must share before they stand side by side."""

from dataclasses import dataclass, fields
from typing import Self

from robench.core.condition import PRESETS
from robench.results.identity import Identity

FIELD_NAMES = {
    "count": "number of images",
    "variant": "preset or flavor",
    "eval_seed": "evaluation seed",
    "outputs": "classes competing, which `restrict_classes=` sets",
}


@dataclass(frozen=True)
class EvaluationProtocol:
    """The images and the general settings that a result was measured with."""

    images: str
    """The digest of the sample."""
    count: int
    variant: str | None
    precision: str
    eval_seed: int
    outputs: int | None = None
    """How many classes competed. Only a paired test needs that to agree."""

    @classmethod
    def of(cls, identity: Identity, paired: bool = False) -> Self:
        return cls(
            images=identity.sample.digest,
            count=identity.sample.count,
            variant=identity.condition.variant,
            precision=identity.precision,
            eval_seed=identity.seed,
            outputs=identity.outputs if paired else None,
        )

    def __str__(self) -> str:
        variant = f"{self.variant} preset" if self.variant in PRESETS else self.variant
        parts = [f"{self.count} images", variant, self.precision, f"evaluation seed {self.eval_seed}"]
        return ", ".join(filter(None, parts))

    def differences(self, other: "EvaluationProtocol") -> list[str]:
        """In words, with both values."""
        pairs = {field.name: (getattr(self, field.name), getattr(other, field.name)) for field in fields(self)}
        if self.count != other.count:
            del pairs["images"]  # which goes without saying
        return [f"{FIELD_NAMES.get(name, name)} ({a} and {b})" for name, (a, b) in pairs.items() if a != b]
