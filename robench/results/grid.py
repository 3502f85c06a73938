"""Values by configuration, seed and quantity, and the one way in which they are averaged."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from robench.core.condition import Condition
from robench.core.suites import ATTACK_SUITE, CORRUPTION_SUITE, SEVERITIES
from robench.core.zoo import ZOO, RunName, split_method, title_of
from robench.results.statistics import interval
from robench.results.store import Result
from robench.results.trainings import Training

Key = tuple[str | int, ...]
ACCURACY: Key = ("clean",)
GMACS: Key = ("gmacs",)
FIXATION: Key = ("fixation",)
# The clean accuracy on the very images that were attacked, and that were corrupted.
BEFORE_ATTACK: Key = ("attack", "clean")
BEFORE_CORRUPTION: Key = ("corruption", "clean", 0)
ALL_ATTACKS: list[Key] = [("attack", name) for name in ATTACK_SUITE]
ALL_CORRUPTIONS: list[Key] = [("corruption", name, level) for name in CORRUPTION_SUITE for level in SEVERITIES]


def key_of(condition: Condition) -> Key:
    if condition.severity is not None:
        return condition.kind, condition.name, condition.severity
    return ACCURACY if condition.kind == "clean" else (condition.kind, condition.label)


@dataclass(frozen=True)
class Config:
    """Runs that differ in seed alone."""

    model: str
    budget: float | None = None
    tinted: bool = False
    qualifier: str = ""
    """What else sets it apart, such as another recipe."""

    @classmethod
    def of(cls, run: RunName, qualifier: str = "") -> Self:
        return cls(run.model, run.budget, bool(run.tinted), qualifier)

    @property
    def label(self) -> str:
        """Without the tint, which most tables show in another way."""
        name = title_of(self.model)
        budget = "" if self.budget is None else " 1.0" if self.budget == 1 else f" {self.budget:g}"
        return name + budget + (f" ({self.qualifier})" if self.qualifier else "")

    @property
    def full_label(self) -> str:
        return f"{self.label}, tinted" if self.tinted else self.label

    @property
    def order(self) -> tuple[bool, str, int, str, float, str]:
        plain, method = split_method(self.model)
        place = (False, method, list(ZOO).index(plain)) if plain in ZOO else (True, "", 0)
        return *place, self.model, self.budget or 0, self.qualifier

    @property
    def tinted_twin(self) -> "Config":
        return replace(self, tinted=True)


@dataclass(frozen=True)
class Entry:
    """One run's value. None says that the condition cannot be run on this model."""

    value: float | None
    correct: np.ndarray | None = None
    """For a radius, each image's radius."""
    flags: tuple[str, ...] = ()
    result: Result | None = None
    seeds: int = 1
    """More, for a value that was averaged elsewhere, with the deviation `std`."""
    std: float | None = None
    derived_from: tuple[Result, ...] = ()
    """For a value that is no result's own."""


@dataclass(frozen=True)
class Average:
    per_seed: np.ndarray
    """In percent."""
    per_image: np.ndarray | None
    """From 0 to 1."""
    entries: list[Entry]

    @property
    def flags(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(flag for entry in self.entries for flag in entry.flags))

    @property
    def sources(self) -> tuple[Result, ...]:
        return tuple(filter(None, (each for entry in self.entries for each in (entry.result, *entry.derived_from))))


@dataclass(frozen=True)
class Cell:
    mean: float
    std: float | None = None
    seeds: int | None = None
    images: int | None = None
    low: float | None = None
    high: float | None = None
    flags: tuple[str, ...] = ()
    sample: str | None = None
    """A digest of its images."""
    sources: tuple[Result, ...] = field(default=(), compare=False, repr=False)


@dataclass
class Grid:
    data: str
    published: bool = False
    """Whether the values were published elsewhere, and not measured."""
    entries: dict[Config, dict[int | None, dict[Key, Entry]]] = field(default_factory=dict)
    protocols: dict[str, str] = field(default_factory=dict)
    """For each kind of result, its images and settings in words."""
    notes: list[str] = field(default_factory=list)
    trainings: Sequence[Training] = ()
    featured: Sequence[Config] = ()
    """Those that a crowded figure shows. By default, all."""

    @property
    def source(self) -> str:
        return f"{self.data}, published" if self.published else self.data

    def put(self, config: Config, seed: int | None, key: Key, entry: Entry) -> None:
        self.entries.setdefault(config, {}).setdefault(seed, {})[key] = entry

    def average(self, config: Config | None, *keys: Key) -> Average | None:
        """The mean of `keys` within each seed that has them all."""
        runs = self.entries.get(config, {}).values() if config else []
        complete = [[run[key] for key in keys if run[key].value is not None] for run in runs if run.keys() >= set(keys)]
        if not (complete := [entries for entries in complete if entries]):
            return None
        used = [entry for entries in complete for entry in entries]
        outcomes = [entry.correct for entry in used if entry.correct is not None]
        per_image = None if not outcomes else outcomes[0] if len(outcomes) == 1 else np.mean(outcomes, axis=0)
        return Average(
            np.array([np.mean([entry.value or 0.0 for entry in each]) for each in complete]), per_image, used
        )

    def cell(self, config: Config | None, *keys: Key) -> Cell | None:
        """That average's mean and deviation over the seeds, and its interval over the images."""
        if (average := self.average(config, *keys)) is None:
            return None
        values, scores, first = average.per_seed, average.per_image, average.entries[0]
        std = float(values.std(ddof=1)) if len(values) > 1 else first.std if len(keys) == 1 else None
        images, (low, high) = (None, (None, None)) if scores is None else (len(scores), interval(scores))
        return Cell(
            float(values.mean()),
            std,
            len(values) * first.seeds,
            images,
            low,
            high,
            average.flags,
            first.result.identity.sample.digest if first.result else None,
            average.sources,
        )

    def keys(self, kind: str, configs: Sequence[Config] | None = None) -> list[Key]:
        runs = [
            run for config in (self.entries if configs is None else configs) for run in self.entries[config].values()
        ]
        return sorted({key for run in runs for key in run if key[0] == kind})

    def configs(self, tinted: bool = False) -> list[Config]:
        return sorted((config for config in self.entries if config.tinted == tinted), key=lambda config: config.order)

    def all_configs(self) -> list[Config]:
        return self.configs() + self.configs(tinted=True)

    @cached_property
    def chance(self) -> list[float]:
        """What guessing scores, in percent, for each number of classes that competed."""
        return sorted({100 / result.identity.outputs for result in self.results()})

    def results(self) -> list[Result]:
        """Each once, in the order of their files."""
        entries = (entry for runs in self.entries.values() for run in runs.values() for entry in run.values())
        found = {entry.result.identity.key: entry.result for entry in entries if entry.result}
        return sorted(found.values(), key=lambda result: str(result.source))
