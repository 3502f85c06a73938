"""Names of the zoo's models and of trained runs."""

import re
from dataclasses import dataclass
from typing import Self

ARCHITECTURES = {
    "deit-nano": "deit_nano_patch8_64",
    "deit-t": "deit_tiny_patch16_224",
    "deit-s": "deit_small_patch16_224",
    "deit-b": "deit_base_patch16_224",
    "fdt-nano": "fdt_nano_patch8_64",
    "fdt-t": "fdt_tiny_patch16_224",
    "fdt-s": "fdt_small_patch16_224",
    "fdt-b": "fdt_base_patch16_224",
}
SIZES = ("nano", "t", "s", "b")
DEFAULT_BUDGET = 0.5


@dataclass(frozen=True)
class RunName:
    """A model with how it was trained, such as `fdt-s-b0.5-tinted-seed1`. A field left None matches any run."""

    model: str
    budget: float | None = None
    tinted: bool | None = None
    seed: int | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"(.*?)(?:-b(\d\.\d+))?(-tinted)?(?:-seed(\d+))?", text, re.DOTALL)
        assert match is not None  # every part but the first is optional
        model, budget, tinted, seed = match.groups()
        # A bare model name leaves the tint open; a longer name spells it out.
        is_tinted = bool(tinted) if budget or tinted or seed else None
        return cls(model, float(budget) if budget else None, is_tinted, int(seed) if seed else None)

    def __str__(self) -> str:
        return self.configuration + (f"-seed{self.seed}" if self.seed is not None else "")

    @property
    def configuration(self) -> str:
        """The name that runs share when they differ in seed alone."""
        budget = f"-b{float(self.budget)}" if self.budget is not None else ""
        return f"{self.model}{budget}{'-tinted' if self.tinted else ''}"

    def matches(self, run: "RunName") -> bool:
        return (
            self.model == run.model
            and (self.budget is None or run.budget is None or self.budget == run.budget)
            and self.tinted in (None, bool(run.tinted))
            and self.seed in (None, run.seed)
        )

    def train_arguments(self) -> list[str]:
        arguments = ["train", self.model]
        if self.budget is not None and has_budget(self.model):
            arguments += ["--budget", str(self.budget)]
        if self.tinted:
            arguments.append("--tinted")
        return arguments + (["--seed", str(self.seed)] if self.seed else [])


def has_budget(model: str) -> bool:
    return model.startswith(("fdt-", "fdt_"))


def size_of(model: str) -> str | None:
    return model.partition("-")[2] if model in ARCHITECTURES else None
