"""The conditions that a user names, such as pgd:8/255, fog:3 or noise, and the columns that they stand for.

- `clean` is without attack or corruption. `uncorrupted` is the crop that the corruptions start from, which `--json` has
  as `clean` at severity 0.
- `pgd` is the untargeted white-box attack, with a column for each measured setting, and `pgd:8/255` picks a bound.
  `pgd:targeted`, `pgd:transfer` and `pgd:from=MODEL` are its targeted runs, those made on any other model, or on that
  one.
- `fog` is the mean over the measured severities, and `fog:3` is one of them.
- `noise`, `blur`, `weather`, `digital` and `corruptions` are the mean over a family or over all 15, also at one
  severity as in `noise:5`. `attacks` is the mean of the 13.
- `worst_case` has a column for each audited threat. `:8/255`, `:l2` and `:fast` narrow it, and `worst_case:union`
  counts the images that survive them all.
- `radius` is the median radius, also as `radius:l2`.
- `certified` is the certified accuracy at a few radii, and `certified:0.25` picks one sigma. It also takes the metrics
  `median_radius` and `mean_radius`.
"""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from robench.core.condition import SEVERITIES, Condition, Key
from robench.core.errors import RobenchError, some
from robench.core.keywords import group_by
from robench.core.threat import UNION, parse_eps
from robench.results.measurement import MEASUREMENTS, Measurement, all_measurements, measurement_of
from robench.results.metric import Metric
from robench.results.metrics.built_in import certified_accuracy


@dataclass(frozen=True)
class ConditionSelector:
    name: str
    detail: str = ""
    """A severity, or a bound."""
    qualifiers: tuple[str, ...] = ()
    """Words such as `targeted`, `fast` or `l2`."""
    source: str | None = None
    """The model that a transfer attack was made on."""
    all_variants: bool = False
    """Whether a table should show variants that were not asked for by name too, such as transfer attacks."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """From `NAME[:NUMBER][:WORD]...[:from=MODEL]`. The model comes last, since its name may hold a colon."""
        without_source, *source = re.split(r":\s*from\s*=", text, maxsplit=1, flags=re.IGNORECASE)
        name, *parts = (part.strip() for part in without_source.lower().split(":"))
        numbers = [part for part in parts if re.fullmatch(r"[\d./e-]+", part)]
        words = tuple(_identifier(part) for part in parts if part and part not in numbers)
        known_words = {word for measurement in MEASUREMENTS for word in measurement.qualifiers}
        if len(numbers) > 1 or not set(words) <= known_words:
            raise RobenchError(
                f"In '{text}', a severity or a bound must follow the colon, as in fog:3 or pgd:8/255, "
                f"or else one of: {', '.join(sorted(known_words))}, from=MODEL."
            )
        name = _identifier(name)
        name = next((each.aliases[name] for each in MEASUREMENTS if name in each.aliases), name)
        return cls(name, "".join(numbers), words, source[0].strip() if source else None)

    def __str__(self) -> str:
        return ":".join(filter(None, [self.name, self.detail, *self.qualifiers, self.source and f"from={self.source}"]))

    def matches(self, condition: Condition) -> bool:
        measurement = measurement_of(condition.kind)
        if self.name not in _names_of(condition, measurement):
            return False
        if not set(self.qualifiers) <= measurement.qualifiers_of(condition):
            return False
        if self.source not in (None, condition.settings.get("source")):
            return False
        if not self.detail:
            return True
        if condition.severity is not None:
            return self.detail == str(condition.severity)
        value = condition.settings.get(measurement.detail_setting)
        return value is not None and math.isclose(value, parse_eps(self.detail, "l2", "condition"), rel_tol=1e-9)


def _names_of(condition: Condition, measurement: Measurement) -> set[str]:
    """Its own, its suite's, and that of each mean that it is part of."""
    if measurement.is_unperturbed(condition):
        return {condition.shown_name}
    means = [name for name, keys in measurement.means.items() if any(key[1] == condition.name for key in keys)]
    return {condition.name, *means, *list(measurement.means)[:1]}


def _identifier(word: str) -> str:
    return re.sub(r"[ -]", "_", word)


@dataclass(frozen=True)
class TableColumn:
    title: str
    keys: tuple[Key, ...]
    """The conditions that it averages."""
    metric: Metric | None = None
    """For a column that only makes sense in one metric, such as the certified accuracy at one radius."""


def columns_for(selector: ConditionSelector, measured: Iterable[Condition]) -> list[tuple[Measurement, TableColumn]]:
    """The columns that `selector` stands for among the measured conditions. None, if it matches none."""
    by_kind = group_by(filter(selector.matches, measured), lambda condition: condition.kind)
    return [
        (measurement, column)
        for measurement in all_measurements()
        if measurement.kind in by_kind
        for column in dict.fromkeys(_columns(selector, measurement, by_kind[measurement.kind]))
    ]


def _columns(selector: ConditionSelector, measurement: Measurement, matched: Sequence[Condition]) -> list[TableColumn]:
    if selector.name in measurement.means:
        return [_mean(selector, measurement, matched)]
    if matched[0].severity is not None:  # a corruption's name alone is the mean over its measured severities
        levels = sorted({condition.severity or 0 for condition in matched})
        is_plain = levels in ([0], list(SEVERITIES))
        title = selector.name if is_plain else f"{selector.name} {', '.join(map(str, levels))}"
        return [TableColumn(title, tuple((measurement.kind, matched[0].name, level) for level in levels))]
    chosen = _without_variants(selector, measurement, matched)
    columns = []
    for condition in sorted(chosen, key=lambda each: (each.settings.get(measurement.detail_setting, 0), each.label)):
        suffix = f" ({condition.changes})" if len(chosen) > 1 else ""
        columns += [
            TableColumn(f"Certified at {radius:g}{suffix}", (condition.key,), certified_accuracy(radius))
            for radius in measurement.radii_shown(condition)
        ] or [TableColumn(condition_title(condition), (condition.key,))]
    return columns


def _mean(selector: ConditionSelector, measurement: Measurement, matched: Sequence[Condition]) -> TableColumn:
    """A named mean never stands for only some of its conditions."""
    keys, title = measurement.means[selector.name], selector.name.capitalize()
    if selector.detail:
        keys = tuple(key for key in keys if str(key[-1]) == selector.detail)
        title = f"{title}, severity {selector.detail}"
    if not keys or selector.qualifiers or selector.source:
        raise RobenchError(f"The mean '{selector.name}' is of their presets' own settings, so it takes none.")
    measured = {condition.key for condition in matched}
    if absent := [":".join(map(str, key[1:])) for key in keys if key not in measured]:
        raise RobenchError(f"'{selector}' is a mean of {len(keys)} conditions, and {some(absent)} are not measured.")
    return TableColumn(title, keys)


def _without_variants(
    selector: ConditionSelector, measurement: Measurement, matched: Sequence[Condition]
) -> list[Condition]:
    """A name alone is the untargeted white-box attack, or the worst case of one threat."""
    variants = {UNION} if selector.all_variants else {UNION, "targeted", "transfer"}
    asked = variants & {*selector.qualifiers, *["transfer"] * bool(selector.source)}
    if chosen := [each for each in matched if variants & measurement.qualifiers_of(each) == asked]:
        return chosen
    names = {":".join([selector.name, *sorted(variants & measurement.qualifiers_of(each))]) for each in matched}
    raise RobenchError(f"'{selector}' itself was not measured. Its stored variants are named {some(sorted(names))}.")


def condition_title(condition: Condition) -> str:
    """As in "pgd (steps=3)" for one of a suite, or "Worst case (linf 4/255)"."""
    measurement = measurement_of(condition.kind)
    return condition.label if measurement.means else measurement.title + condition.label.removeprefix(condition.name)


def everything_in(measured: Sequence[Condition], measurements: Iterable[Measurement]) -> list[ConditionSelector]:
    """Select each suite's mean where it is complete, and by name whatever no such mean covers."""

    def names(measurement: Measurement) -> Iterator[str]:
        own = [each for each in measured if each.kind == measurement.kind and not measurement.is_unperturbed(each)]
        suite, members = next(iter(measurement.means.items()), ("", ()))
        if members and set(members) <= {each.key for each in own}:
            yield suite
            own = [each for each in own if each.key not in members]
        yield from sorted(each.name for each in own)

    unique = dict.fromkeys(name for measurement in measurements for name in names(measurement))
    return [ConditionSelector(name, all_variants=True) for name in unique]
