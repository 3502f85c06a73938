"""From the conditions that a user names to the columns of a table."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from robench.core.condition import Condition
from robench.core.errors import RobenchError, some
from robench.core.suites import FAMILIES, SEVERITIES
from robench.results.grid import ACCURACY, ALL_ATTACKS, ALL_CORRUPTIONS, Key, key_of
from robench.results.selector import ConditionSelector

MEANS: dict[str, list[Key]] = {
    "attacks": ALL_ATTACKS,
    "corruptions": ALL_CORRUPTIONS,
    **{
        family: [("corruption", name, level) for name in names for level in SEVERITIES]
        for family, names in FAMILIES.items()
    },
}


@dataclass(frozen=True)
class Quantity:
    title: str
    keys: tuple[Key, ...]
    """Whose mean it is."""
    eps: float | None = None

    def covers(self, condition: Condition) -> bool:
        return key_of(condition) in self.keys and self.eps in (None, condition.settings.get("eps"))


def quantities(wanted: ConditionSelector, measured: Iterable[Condition]) -> list[Quantity]:
    """An attack that was measured with several settings gives one for each. None, if it was not measured."""
    found = [condition for condition in measured if wanted.matches(condition)]
    if not found or (wanted.name == "clean" and not any(condition.kind == "clean" for condition in found)):
        return []
    if found[0].kind == "radius":
        raise RobenchError("A radius is no accuracy. `robench report` has its table, and `robench compare` its test.")
    if wanted.name == "clean":
        return [Quantity("Clean", (ACCURACY,))]
    if wanted.name in MEANS:
        return [_mean(wanted, found)]
    if found[0].severity is not None:
        levels = sorted({condition.severity or 0 for condition in found})
        title = wanted.name if levels == list(SEVERITIES) else f"{wanted.name} {', '.join(map(str, levels))}"
        return [Quantity(title, tuple(("corruption", wanted.name, level) for level in levels))]
    by_label = {c.label: c for c in sorted(found, key=lambda c: (c.settings.get("eps", 0), c.label))}
    return [
        Quantity(
            label.replace("worst_case", "Worst case"), (key_of(each),), each.settings["eps"] if wanted.detail else None
        )
        for label, each in by_label.items()
    ]


def _mean(wanted: ConditionSelector, found: Sequence[Condition]) -> Quantity:
    keys, title = MEANS[wanted.name], wanted.name.capitalize()
    if wanted.detail and wanted.name == "attacks":
        raise RobenchError("The mean of the 13 attacks is of their presets' own bounds, so it takes none.")
    if wanted.detail:
        keys, title = [key for key in keys if str(key[-1]) == wanted.detail], f"{title}, severity {wanted.detail}"
    if absent := [":".join(map(str, key[1:])) for key in keys if key not in set(map(key_of, found))]:
        raise RobenchError(f"'{wanted}' is a mean of {len(keys)} conditions, and {some(absent)} are not measured.")
    return Quantity(title, tuple(keys))


def everything_in(measured: Sequence[Condition]) -> list[ConditionSelector]:
    """Each mean that is complete, and by name what no such mean covers."""
    keys, names = set(map(key_of, measured)), ["clean"]
    for kind in ("attack", "corruption", "audit"):
        covered = mean if (mean := MEANS.get(f"{kind}s", [])) and set(mean) <= keys else []
        names += [f"{kind}s"] if covered else []
        names += sorted(c.name for c in measured if c.kind == kind and c.severity != 0 and key_of(c) not in covered)
    return [ConditionSelector(name) for name in dict.fromkeys(names)]
