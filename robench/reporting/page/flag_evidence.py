"""What lies behind each flag."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from robench.core.errors import some
from robench.core.flags import Meaning, meaning_of, plain_flag
from robench.core.keywords import group_by
from robench.results.grid import Cell, Config, Grid
from robench.results.store import Result


@dataclass(frozen=True)
class RaisedFlag:
    flag: str
    found: list[str]
    meaning: Meaning | None


class FlagEvidence:
    """The flags of each configuration, for the page's section on them."""

    def __init__(self, grid: Grid) -> None:
        self.by_config: dict[Config, list[RaisedFlag]] = {}
        self._sections: dict[tuple[str, str], int] = {}
        for config in grid.all_configs():
            entries = [entry for run in grid.entries[config].values() for entry in run.values()]
            raised = [(plain_flag(flag), entry.result) for entry in entries for flag in entry.flags if entry.result]
            self._sections |= {(result.identity.key, flag): len(self.by_config) for flag, result in raised}
            if raised:
                self.by_config[config] = [
                    RaisedFlag(flag, list(_evidence(flag, [result for _, result in same])), meaning_of(flag))
                    for flag, same in group_by(raised, lambda each: each[0]).items()
                ]

    def anchor(self, cell: Cell) -> str:
        """The id of the section that explains a flagged cell."""
        keys = ((result.identity.key, plain_flag(flag)) for result in cell.sources for flag in cell.flags)
        return next((f"flag-{self._sections[key]}" for key in keys if key in self._sections), "flags")


def _evidence(flag: str, results: Sequence[Result]) -> Iterator[str]:
    """For each run, what a check found, or else the results that have the flag."""
    for name, own in group_by(results, lambda result: result.identity.model.name).items():
        checked = [
            f"{name}, {result.identity.condition.shown_changes}: {evidence}."
            for result in own
            if (account := result.measurement.account(result))
            for check, verdict, evidence in account.checks
            if (check, verdict) == (flag, "flag")
        ]
        labels = dict.fromkeys(result.identity.condition.label for result in own)
        yield from checked or [f"{name}: raised on {some(labels, 5)}."]
