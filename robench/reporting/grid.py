"""Values by configuration, seed and quantity, and the one way in which they are averaged."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from robench.core.suites import ATTACK_SUITE, CORRUPTION_SUITE, SEVERITIES
from robench.core.zoo import DEFAULT_BUDGET, ZOO, size_of
from robench.results.statistics import interval

Key = tuple[str | int, ...]
CLEAN: Key = ("clean",)
GMACS: Key = ("gmacs",)
FIXATION: Key = ("fixation",)
ALL_ATTACKS: list[Key] = [("attack", name) for name in ATTACK_SUITE]
ATTACK_ROWS: dict[str, list[Key]] = {name: [("attack", name)] for name in ("clean", *ATTACK_SUITE)}
ATTACK_ROWS["mean"] = ALL_ATTACKS
ALL_CORRUPTIONS: list[Key] = [("corruption", name, level) for name in CORRUPTION_SUITE for level in SEVERITIES]
THIRDS = ("easy", "medium", "hard")


@dataclass(frozen=True)
class Config:
    """Runs that differ in seed alone."""

    model: str
    budget: float | None = None
    tinted: bool = False
    qualifier: str = ""
    """What else sets it apart, such as another recipe."""

    @property
    def size(self) -> str | None:
        return size_of(self.model)

    @property
    def is_deit(self) -> bool:
        return self.size is not None and self.model.startswith("deit")

    @property
    def label(self) -> str:
        name = self.model
        if self.size:
            name = f"{'DeiT' if self.is_deit else 'FDT'}-{self.size.upper() if len(self.size) == 1 else self.size}"
        budget = f" {self.budget:g}" + ".0" * (self.budget == 1) if self.budget is not None else ""
        return name + budget + (f" ({self.qualifier})" if self.qualifier else "")

    @property
    def order(self) -> tuple[object, ...]:
        return list(ZOO).index(self.model) if self.size else len(ZOO), self.model, self.budget or 0, self.qualifier


@dataclass(frozen=True)
class Entry:
    """One run's value. None says that the condition cannot be run on this model."""

    value: float | None
    correct: np.ndarray | None = None
    flags: tuple[str, ...] = ()
    published_std: float | None = None


@dataclass(frozen=True)
class Cell:
    mean: float
    std: float | None = None
    seeds: int | None = None
    images: int | None = None
    low: float | None = None
    high: float | None = None
    flags: tuple[str, ...] = ()


@dataclass
class Grid:
    data: str
    published: bool = False
    entries: dict[Config, dict[int | None, dict[Key, Entry]]] = field(default_factory=dict)
    protocols: dict[str, str] = field(default_factory=dict)
    """For each kind of result, its images and settings in words."""
    notes: list[str] = field(default_factory=list)

    @property
    def source(self) -> str:
        return f"{self.data}, published" if self.published else self.data

    def put(self, config: Config, seed: int | None, key: Key, entry: Entry) -> None:
        self.entries.setdefault(config, {}).setdefault(seed, {})[key] = entry

    def cell(self, config: Config | None, *keys: Key) -> Cell | None:
        """The mean of `keys` within each seed that has them all, and then the mean and deviation over those seeds."""
        runs = self.entries.get(config, {}).values() if config else []
        complete = [[run[key] for key in keys if run[key].value is not None] for run in runs if run.keys() >= set(keys)]
        if not (complete := [entries for entries in complete if entries]):
            return None
        values = np.array([np.mean([entry.value or 0.0 for entry in entries]) for entries in complete])
        if self.published:
            return Cell(float(values[0]), complete[0][0].published_std if len(keys) == 1 else None, seeds=3)
        used = [entry for entries in complete for entry in entries]
        outcomes = [entry.correct for entry in used if entry.correct is not None]
        images = low = high = None
        if outcomes:
            scores = outcomes[0] if len(outcomes) == 1 else np.mean(outcomes, axis=0)
            images, (low, high) = len(scores), interval(scores)
        std = float(values.std(ddof=1)) if len(values) > 1 else None
        flags = tuple(dict.fromkeys(flag for entry in used for flag in entry.flags))
        return Cell(float(values.mean()), std, len(values), images, low, high, flags)

    def keys(self, kind: str, configs: Sequence[Config] | None = None) -> list[Key]:
        runs = [
            run for config in (self.entries if configs is None else configs) for run in self.entries[config].values()
        ]
        return sorted({key for run in runs for key in run if key[0] == kind})

    def configs(self, tinted: bool = False) -> list[Config]:
        return sorted((config for config in self.entries if config.tinted == tinted), key=lambda config: config.order)

    @property
    def main_size(self) -> str | None:
        """The size that was measured most, which takes the place of the paper's S."""
        sizes = [config.size for config in self.entries if config.size]
        return max(sorted(set(sizes)), key=lambda size: (sizes.count(size), size == "s"), default=None)

    def by_budget(self) -> list[Config]:
        """The main size at every budget, trained plain or tinted, and every model from outside the zoo."""
        plain = {Config(config.model, config.budget, False, config.qualifier) for config in self.entries}
        return sorted((config for config in plain if config.size in (self.main_size, None)), key=lambda c: c.order)

    def by_size(self) -> list[Config]:
        """Every model at its budget nearest to the paper's default."""
        configs = self.configs()

        def distance(config: Config) -> tuple[float, float]:
            return abs((config.budget or DEFAULT_BUDGET) - DEFAULT_BUDGET), config.budget or 0

        return [
            c for c in configs if distance(c) == min(distance(other) for other in configs if other.model == c.model)
        ]

    def headline(self) -> list[Config]:
        return [config for config in self.by_size() if config.size in (self.main_size, None)]

    def baseline(self, config: Config) -> Config | None:
        """The DeiT that a zoo model's gains are measured against."""
        baseline = Config(f"deit-{config.size}", None, False, config.qualifier)
        return baseline if config.size and baseline in self.entries else None


def tinted_twin(config: Config | None) -> Config | None:
    return config and Config(config.model, config.budget, True, config.qualifier)
