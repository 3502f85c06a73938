"""From the conditions that a user names to the columns of a table."""

from collections.abc import Iterable, Iterator, Sequence

from robench.core.condition import Condition
from robench.core.keywords import group_by
from robench.results.measurement import Measurement, TableColumn, all_measurements
from robench.results.selector import ConditionSelector


def columns_for(selector: ConditionSelector, measured: Iterable[Condition]) -> list[tuple[Measurement, TableColumn]]:
    """The columns that `selector` stands for among the measured conditions. None, if it matches none."""
    by_kind = group_by(filter(selector.matches, measured), lambda condition: condition.kind)
    return [
        (measurement, column)
        for measurement in all_measurements()
        if measurement.kind in by_kind
        for column in dict.fromkeys(measurement.table_columns(selector, by_kind[measurement.kind]))
    ]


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
