"""Sorting stored results into sets that may be averaged and compared."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, fields
from typing import Self, TypeVar

from robench.core.suites import PRESETS
from robench.results.identity import Identity
from robench.results.store import Result

K = TypeVar("K", bound=Hashable)


@dataclass(frozen=True)
class Footing:
    """What two results must share before they stand in one table."""

    images: str
    count: int
    variant: str | None
    precision: str
    eval_seed: int

    @classmethod
    def of(cls, identity: Identity) -> Self:
        sample = identity.sample
        return cls(sample.digest, sample.count, identity.condition.variant, identity.precision, identity.seed)

    def __str__(self) -> str:
        variant = f"{self.variant} preset" if self.variant in PRESETS else self.variant
        return ", ".join(
            filter(None, [f"{self.count} images", variant, self.precision, f"evaluation seed {self.eval_seed}"])
        )

    def differences(self, other: "Footing") -> list[str]:
        pairs = {field.name: (getattr(self, field.name), getattr(other, field.name)) for field in fields(self)}
        if self.count != other.count:
            del pairs["images"]
        names = {"count": "number of images", "variant": "preset or flavor", "eval_seed": "evaluation seed"}
        return [f"{names.get(name, name)} ({a} and {b})" for name, (a, b) in pairs.items() if a != b]


def group_by(results: Iterable[Result], key: Callable[[Result], K]) -> dict[K, list[Result]]:
    groups = defaultdict(list)
    for result in results:
        groups[key(result)].append(result)
    return dict(groups)


def newest(results: Iterable[Result]) -> Result:
    return max(results, key=lambda result: result.created)


def current_weights(results: Iterable[Result]) -> tuple[list[Result], list[str]]:
    """Where a name has stood for several models, the results of the one measured last, and a note of that."""
    kept, notes = [], []
    for name, group in group_by(results, lambda result: result.identity.model.name).items():
        latest = newest(group).identity.model
        current = [result for result in group if result.identity.model == latest]
        kept += current
        if stale := len(group) - len(current):
            notes.append(
                f"{name}: {stale} results of earlier weights or preprocessing are left out. --name keeps models apart."
            )
    return kept, notes


def one_per_cell(results: Iterable[Result]) -> list[Result]:
    """Of results under one protocol, one per run and condition, with the same settings for every run."""
    kept: list[Result] = []
    for group in group_by(results, lambda result: result.identity.condition.label).values():
        versions = group_by(group, lambda result: result.identity.condition.comparable).values()
        chosen = max(versions, key=lambda same: (len({r.identity.model for r in same}), newest(same).created))
        kept += map(newest, group_by(chosen, lambda r: (r.identity.model, r.identity.restricted)).values())
    return kept
