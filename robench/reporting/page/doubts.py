"""What lies behind each flag."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from robench.core.errors import some
from robench.core.grouping import group_by
from robench.results.flags import Meaning, meaning_of, plain_flag
from robench.results.grid import Cell, Config, Grid
from robench.results.store import Result


@dataclass(frozen=True)
class Doubt:
    flag: str
    found: list[str]
    meaning: Meaning | None


class Doubts:
    def __init__(self, grid: Grid) -> None:
        self.by_config: dict[Config, list[Doubt]] = {}
        self._places: dict[tuple[str, str], int] = {}
        for config in grid.all_configs():
            entries = [entry for run in grid.entries[config].values() for entry in run.values() if entry.result]
            raised = [(plain_flag(flag), entry.result) for entry in entries for flag in entry.flags if entry.result]
            self._places |= {(result.identity.key, flag): len(self.by_config) for flag, result in raised}
            if raised:
                self.by_config[config] = [
                    Doubt(flag, list(_evidence(flag, [result for _, result in same])), meaning_of(flag))
                    for flag, same in group_by(raised, lambda each: each[0]).items()
                ]

    def anchor(self, cell: Cell) -> str:
        places = (
            self._places.get((each.identity.key, plain_flag(flag))) for each in cell.sources for flag in cell.flags
        )
        return next((f"flag-{place}" for place in places if place is not None), "flags")


def _evidence(flag: str, results: Sequence[Result]) -> Iterator[str]:
    for name, own in group_by(results, lambda result: result.identity.model.name).items():
        audits = [result.details.audit for result in own if result.details.audit]
        checked = [
            f"{name}, {audit.threat}: {check.evidence}."
            for audit in audits
            for check in audit.checks
            if (check.name, check.verdict) == (flag, "flag")
        ]
        labels = dict.fromkeys(result.identity.condition.label for result in own)
        yield from checked or [f"{name}: raised on {some(labels, 5)}."]
