"""Values by configuration, seed and condition, and the one way in which they are averaged."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import Self

import numpy as np

from robench.core.condition import Condition, Key
from robench.core.keywords import group_by
from robench.core.zoo import ZOO, RunName, split_method, title_of
from robench.results.metric import Metric, NumberFormat, Score
from robench.results.store import Result
from robench.results.trainings import StudyRecord, Training
from robench.results.worst_case import all_answered

# A cost metric's value on the clean images is filed under the metric's name.
GMACS: Key = ("gmacs",)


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
    def name(self) -> str:
        """As commands name it."""
        return RunName(self.model, self.budget, self.tinted).configuration

    @property
    def label(self) -> str:
        """As tables name it. It leaves out the tint, which most tables show in another way."""
        label = title_of(self.model)
        if self.budget is not None:
            label += " 1.0" if self.budget == 1 else f" {self.budget:g}"
        return f"{label} ({self.qualifier})" if self.qualifier else label

    @property
    def full_label(self) -> str:
        return f"{self.label}, tinted" if self.tinted else self.label

    @property
    def order(self) -> tuple[bool, str, int, str, float, str]:
        """Sorts the zoo's models first, by their method of training and their size."""
        plain, method = split_method(self.model)
        place = (False, method, list(ZOO).index(plain)) if plain in ZOO else (True, "", 0)
        return *place, self.model, self.budget or 0, self.qualifier

    @property
    def tinted_twin(self) -> "Config":
        """The same configuration, trained on tinted images."""
        return replace(self, tinted=True)


@dataclass(frozen=True)
class Entry:
    """One run under one condition."""

    value: float | None
    """None if the condition cannot be run on this model."""
    score: Score | None = None
    """The value with its per-image records. Published and derived values have none."""
    flags: tuple[str, ...] = ()
    result: Result | None = None
    seeds: int = 1
    """More than 1 for a value that was averaged elsewhere, with the deviation `std`."""
    std: float | None = None
    derived_from: tuple[Result, ...] = ()
    """For a value that is no result's own."""
    images: int | None = None
    part: str = ""
    """For a value of only some of those results' images: how many, and which."""


@dataclass(frozen=True)
class Average:
    """The mean over some conditions, for each seed of a configuration."""

    runs: Sequence[Sequence[Entry]]
    """The entries of each seed."""
    per_seed: np.ndarray
    scores: Sequence[Score]
    flags: tuple[str, ...]
    sources: tuple[Result, ...]

    @classmethod
    def of(cls, runs: Sequence[Sequence[Entry]]) -> Self:
        entries = [entry for run in runs for entry in run]
        return cls(
            runs,
            per_seed=np.array([np.mean([entry.value or 0.0 for entry in run]) for run in runs]),
            scores=[entry.score for entry in entries if entry.score],
            flags=tuple(dict.fromkeys(flag for entry in entries for flag in entry.flags)),
            sources=tuple(filter(None, (each for entry in entries for each in (entry.result, *entry.derived_from)))),
        )

    @property
    def entries(self) -> list[Entry]:
        return [entry for run in self.runs for entry in run]

    @property
    def is_adapted(self) -> bool:
        return all_answered(self.flags, self.sources)

    def by_condition(self) -> dict[Key, "Average"]:
        pairs = [(entry.result.identity.condition.key, entry) for entry in self.entries if entry.result]
        same_keys = group_by(pairs, lambda pair: pair[0])
        return {key: Average.of([[entry] for _, entry in same]) for key, same in same_keys.items()}

    def by_group(self, groups: Mapping[str, np.ndarray]) -> dict[str, "Average"]:
        """On the images at the places of each group, for the groups on which the metric has a value."""
        if not self.scores:
            return {}
        pooled = [self.scores[0].metric.pooled([entry.score for entry in run if entry.score]) for run in self.runs]
        found = {}
        for name, places in groups.items():
            runs = [[score.among(places) for score in run] for run in pooled]
            per_seed = [fmean(score.value for score in run) for run in runs]
            if not any(map(math.isnan, per_seed)):
                scores = [score for run in runs for score in run]
                found[name] = Average(self.runs, np.array(per_seed), scores, self.flags, self.sources)
        return found

    def cell(self, config: Config | None = None) -> "Cell":
        """Its mean and standard deviation over the seeds, and its interval over the images."""
        first, scores = self.runs[0][0], self.scores
        if len(self.per_seed) > 1:
            std: float | None = float(self.per_seed.std(ddof=1))
        else:
            std = first.std if len(self.runs[0]) == 1 else None
        interval = scores[0].metric.interval(scores) if scores else None
        return Cell(
            mean=float(self.per_seed.mean()),
            std=std,
            seeds=len(self.per_seed) * first.seeds,
            images=scores[0].images if scores else first.images,
            part=first.part,
            low=interval[0] if interval else None,
            high=interval[1] if interval else None,
            flags=self.flags,
            sample=first.result.identity.sample.digest if first.result else None,
            sources=self.sources,
            config=config,
        )


@dataclass(frozen=True)
class Cell:
    """One number of a table."""

    mean: float
    std: float | None = None
    """Over the seeds."""
    seeds: int | None = None
    images: int | None = None
    low: float | None = None
    """This and `high` are the 95% interval over images."""
    high: float | None = None
    flags: tuple[str, ...] = ()
    sample: str | None = None
    """A digest of its images."""
    sources: tuple[Result, ...] = field(default=(), compare=False, repr=False)
    config: Config | None = field(default=None, compare=False)
    """Whose number it is. None for one that compares several."""
    part: str = ""
    """Which `images` those are, if they are not all that its sources have."""

    @property
    def is_adapted(self) -> bool:
        """Whether it is flagged, and each result behind it got round every one of its flags."""
        return all_answered(self.flags, self.sources)

    @property
    def is_doubtful(self) -> bool:
        """Whether it has a flag that nothing got round. Such a number cannot be the best."""
        return bool(self.flags) and not self.is_adapted


def number_format_for(metric: Metric, cells: Sequence[Cell | None]) -> NumberFormat:
    """One format for all of these cells."""
    measured = [cell for cell in cells if cell and cell.sources]
    if not measured:
        return metric.digits
    norm = measured[0].sources[0].identity.condition.settings.get("norm")
    return metric.number_format(norm, max(cell.mean for cell in measured))


@dataclass
class Grid:
    """All values on one data set that may stand side by side. Each is in its measurement's tested metric."""

    data: str
    published: bool = False
    """Whether the values were published elsewhere, and not measured."""
    entries: dict[Config, dict[int | None, dict[Key, Entry]]] = field(default_factory=dict)
    """By configuration, seed and key."""
    protocols: dict[str, str] = field(default_factory=dict)
    """For each kind of result, its images and settings in words."""
    notes: list[str] = field(default_factory=list)
    known: Sequence[Result] = ()
    """Every current result, also those that cannot stand beside the others."""
    trainings: Sequence[Training] = ()
    studies: Sequence[StudyRecord] = ()
    featured: Sequence[Config] = ()
    """The configurations that a crowded table or figure shows. By default, all."""
    _rescored: dict[tuple[int, str], Entry] = field(default_factory=dict, repr=False)

    @property
    def source(self) -> str:
        return f"{self.data}, published" if self.published else self.data

    def put(self, config: Config, seed: int | None, key: Key, entry: Entry) -> None:
        self.entries.setdefault(config, {}).setdefault(seed, {})[key] = entry

    def average(self, config: Config | None, *keys: Key, metric: Metric | None = None) -> Average | None:
        """Average `keys` within each seed that has them all. Conditions that had to be skipped are left out."""
        by_seed = []
        for run in self.entries.get(config, {}).values() if config else ():
            if run.keys() >= set(keys):
                entries = [self._in_metric(run[key], metric) for key in keys if run[key].value is not None]
                if entries and all(entry.value is not None for entry in entries):
                    by_seed.append(entries)
        return Average.of(by_seed) if by_seed else None

    def _in_metric(self, entry: Entry, metric: Metric | None) -> Entry:
        if metric is None or (entry.score and entry.score.metric is metric):
            return entry
        if (place := (id(entry.result), metric.name)) not in self._rescored:
            score = metric.score(entry.result) if entry.result else None
            self._rescored[place] = replace(entry, value=score.value if score else None, score=score)
        return self._rescored[place]

    def cell(self, config: Config | None, *keys: Key, metric: Metric | None = None) -> Cell | None:
        average = self.average(config, *keys, metric=metric)
        return average.cell(config) if average else None

    def keys(self, kind: str, configs: Sequence[Config] | None = None) -> list[Key]:
        """The keys of that kind that any of `configs` has. By default, any configuration."""
        configs = list(self.entries) if configs is None else configs
        runs = [run for config in configs for run in self.entries[config].values()]
        return sorted({key for run in runs for key in run if key[0] == kind})

    def condition_at(self, key: Key) -> Condition:
        """That of the measured results at `key`, which all share it."""
        entries = (run[key] for runs in self.entries.values() for run in runs.values() if key in run)
        return next(entry.result.identity.condition for entry in entries if entry.result)

    def names_measured(self, kind: str, configs: Sequence[Config]) -> set[str]:
        """The conditions of that kind that any of `configs` was measured under, with whatever settings and images."""
        names = {config.name for config in configs}
        own = (each.identity for each in self.known if each.identity.model.run.configuration in names)
        return {identity.condition.name for identity in own if identity.condition.kind == kind}

    def configs(self, tinted: bool = False) -> list[Config]:
        return sorted((config for config in self.entries if config.tinted == tinted), key=lambda config: config.order)

    def all_configs(self) -> list[Config]:
        return self.configs() + self.configs(tinted=True)

    @cached_property
    def chance(self) -> list[float]:
        """What guessing scores, in percent, for each number of classes that competed."""
        return sorted({100 / result.identity.outputs for result in self.results()})

    def results(self) -> list[Result]:
        """Every result behind the values, once, in the order of their files."""
        entries = (entry for runs in self.entries.values() for run in runs.values() for entry in run.values())
        found = {entry.result.identity.key: entry.result for entry in entries if entry.result}
        return sorted(found.values(), key=lambda result: (result.is_derived, str(result.file)))
