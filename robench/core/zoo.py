"""Names of trained runs, and of the zoo's models: the DeiT and FDT sizes that robench knows by name."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Self

from robench.core.commands import command_line


@dataclass(frozen=True)
class ZooModel:
    family: str
    size: str
    architecture: str
    """Its name in timm."""
    gated: bool = False

    @property
    def name(self) -> str:
        return f"{self.family.lower()}-{self.size}"

    @property
    def title(self) -> str:
        return f"{self.family}-{self.size.upper() if len(self.size) == 1 else self.size}"


# In the order of the tables.
ZOO = {
    model.name: model
    for model in (
        ZooModel("DeiT", "nano", "deit_nano_patch8_64"),
        ZooModel("FDT", "nano", "fdt_nano_patch8_64", gated=True),
        ZooModel("DeiT", "t", "deit_tiny_patch16_224"),
        ZooModel("FDT", "t", "fdt_tiny_patch16_224", gated=True),
        ZooModel("DeiT", "s", "deit_small_patch16_224"),
        ZooModel("FDT", "s", "fdt_small_patch16_224", gated=True),
        ZooModel("DeiT", "b", "deit_base_patch16_224"),
        ZooModel("FDT", "b", "fdt_base_patch16_224", gated=True),
    )
}
DEFAULT_BUDGET = 0.5
# A model that was trained in one of these ways is another model, with that at the end of its name.
METHOD_TITLES = {"pgd": "PGD", "trades": "TRADES", "augmix": "AugMix"}
NOISE_SUFFIX = re.compile(r"noise(\d+(?:\.\d+)?)")
"""Training with Gaussian noise is such a method too. Its name has the sigma, as in deit-s-noise0.25."""
RUN_LABELS = ("budget", "tinted", "seed")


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
        """Whether `run` has this model, and the budget, tint and seed that this name gives."""
        return (
            self.model == run.model
            and (self.budget is None or run.budget is None or self.budget == run.budget)
            and self.tinted in (None, bool(run.tinted))
            and self.seed in (None, run.seed)
        )

    def train_command(self, **settings: object) -> str:
        """Return the command that trains this run, with `settings` as further flags."""
        budget = self.budget if has_budget(self.model) else None
        return command_line("train", self.model, budget=budget, tinted=self.tinted, seed=self.seed or None, **settings)


def split_method(model: str) -> tuple[str, str]:
    """Split a name into the model and its training method: "deit-s-pgd" into "deit-s" and "pgd", or "" if plain."""
    plain, _, method = model.rpartition("-")
    return (plain, method) if plain and (method in METHOD_TITLES or noise_of(method)) else (model, "")


def noise_suffix(sigma: float) -> str:
    """The name of the method that trains with this much noise. It has no exponent, whose sign would split it."""
    return f"noise{Decimal(repr(sigma)).normalize():f}"


def noise_of(method: str) -> float:
    """The sigma in the name of a method, or 0 if it trains without noise."""
    return float(match[1]) if (match := NOISE_SUFFIX.fullmatch(method)) else 0.0


def with_method(plain: str, method: str) -> str:
    return f"{plain}-{method}" if method else plain


def in_zoo(model: str) -> ZooModel | None:
    """Return the zoo's entry for a name, whatever its training method, or None."""
    return ZOO.get(split_method(model)[0])


def title_of(model: str) -> str:
    """Return the name as tables print it, such as DeiT-S-PGD."""
    plain, method = split_method(model)
    return model if plain not in ZOO else with_method(ZOO[plain].title, METHOD_TITLES.get(method, method))


def method_title(recipe: Mapping[str, Any]) -> str:
    """How a sentence names a stored recipe's method, if that is adversarial or a user's own."""
    return (
        f"the loss '{own}'" if (own := recipe.get("method")) else METHOD_TITLES.get(recipe.get("adversarial", ""), "")
    )


def size_of(model: str) -> str | None:
    return known.size if (known := in_zoo(model)) else None


def architecture_of(model: str) -> str:
    """Return the name that timm builds the model by."""
    return known.architecture if (known := in_zoo(model)) else split_method(model)[0]


def has_budget(model: str) -> bool:
    """Whether the model has gates, and so is trained for a budget: the share of them that should be open."""
    return architecture_of(model).partition(".")[0] in {each.architecture for each in ZOO.values() if each.gated}
