"""What two results must share before they stand side by side."""

from dataclasses import dataclass, fields
from typing import Self

from robench.core.suites import PRESETS
from robench.results.identity import Identity


@dataclass(frozen=True)
class Footing:
    images: str
    count: int
    variant: str | None
    precision: str
    eval_seed: int
    outputs: int | None = None
    """How many classes competed. Only a paired test needs that to agree."""

    @classmethod
    def of(cls, identity: Identity, paired: bool = False) -> Self:
        sample = identity.sample
        return cls(
            sample.digest,
            sample.count,
            identity.condition.variant,
            identity.precision,
            identity.seed,
            identity.outputs if paired else None,
        )

    def __str__(self) -> str:
        variant = f"{self.variant} preset" if self.variant in PRESETS else self.variant
        return ", ".join(
            filter(None, [f"{self.count} images", variant, self.precision, f"evaluation seed {self.eval_seed}"])
        )

    def differences(self, other: "Footing") -> list[str]:
        pairs = {field.name: (getattr(self, field.name), getattr(other, field.name)) for field in fields(self)}
        if self.count != other.count:
            del pairs["images"]
        names = {
            "count": "number of images",
            "variant": "preset or flavor",
            "eval_seed": "evaluation seed",
            "outputs": "classes competing, which `restrict_classes=` sets",
        }
        return [f"{names.get(name, name)} ({a} and {b})" for name, (a, b) in pairs.items() if a != b]
