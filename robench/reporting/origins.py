"""What the page says lies behind its numbers: each cell's images, settings and commands, each flag and each audit."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from robench.core.commands import with_flags
from robench.core.errors import some
from robench.core.flags import UNKNOWN, Meaning, advice_on, meaning_of, plain_flag
from robench.core.keywords import group_by
from robench.reporting.commands import Reproduction
from robench.results.grid import Cell, Config, Grid
from robench.results.store import Result
from robench.results.summary import preprocessing_in_words
from robench.results.worst_case import audit_remarks, has_answered

MOST_SPELT_OUT = 13


class Origins:
    def __init__(self, reproduction: Reproduction) -> None:
        self._reproduction = reproduction
        self._lines: dict[str, int] = {}
        self._numbers: dict[tuple[str, ...], int] = {}
        self._cells: list[dict[str, list[int]]] = []

    def number(self, cell: Cell) -> int:
        """Its place among the `cells` of `stored`."""
        part = f"The {cell.images} {cell.part}, of" if cell.part else ""
        if (keys := (part, *(each.identity.key for each in cell.sources))) not in self._numbers:
            self._numbers[keys] = len(self._cells)
            stored = [each for result in cell.sources for each in result.stored_parts]
            parts = {name: list(describe(stored)) for name, describe in FACTS.items()}
            parts["Images"] = list(images(stored, part))
            parts["commands"] = self._reproduction.commands(cell.sources)
            self._cells.append(
                {
                    name: [self._lines.setdefault(line, len(self._lines)) for line in lines]
                    for name, lines in parts.items()
                }
            )
        return self._numbers[keys]

    def stored(self) -> dict[str, object]:
        return {"lines": list(self._lines), "cells": self._cells}


def images(results: Sequence[Result], part: str = "") -> Iterator[str]:
    """`part` begins the sentence, for a number of only some of them."""
    for sample, seed in dict.fromkeys((result.identity.sample, result.identity.seed) for result in results):
        whole = f"the {sample.count}" if part else f"All {sample.count}"
        share = f"{sample.count} of the {sample.available}" if sample.count < sample.available else whole
        skipped = f" {sample.skipped} unreadable ones were skipped." if sample.skipped else ""
        yield (
            f"{part} {share} validation images of {sample.data}, in {sample.classes} classes, "
            f"with evaluation seed {seed} (digest {sample.digest}).{skipped}"
        ).lstrip()


def settings(results: Sequence[Result]) -> Iterator[str]:
    examples = {(result.identity.condition.label, result.identity.condition.variant): result for result in results}
    groups = group_by(examples.values(), lambda each: (each.identity.condition.kind, each.identity.condition.variant))
    for (_, variant), same in groups.items():
        measurement = same[0].measurement
        in_variant = f", in the {variant} {measurement.variant_setting}" if variant else ""
        plain = []
        for result in same:
            if method := result.method:
                yield f"{result.identity.condition.label}{in_variant}: {method}"
            else:
                plain.append(result.identity.condition)
        if names := dict.fromkeys(each.label if len(plain) < MOST_SPELT_OUT else each.shown_name for each in plain):
            yield some(names, 20) + in_variant


def models(results: Sequence[Result]) -> Iterator[str]:
    """A line for each way in which images reached a model."""
    ways = {
        (
            each.model.name,
            each.model.digest,
            each.outputs,
            preprocessing_in_words(each),
        )
        for each in (result.identity for result in results)
    }
    for name, digest, outputs, preprocessing in sorted(ways):
        yield f"{name}: digest {digest}, {outputs} classes compete, {preprocessing}"


def machines(results: Sequence[Result]) -> Iterator[str]:
    made = ((each.details.provenance, each.identity.precision) for each in results)
    for day, device, precision, versions in dict.fromkeys(
        (p.created[:10], p.device, precision, (*(p.versions | {"robench": p.release}).items(),))
        for p, precision in made
    ):
        yield f"{day}, on {device} in {precision}, with {', '.join(' '.join(each) for each in versions)}"


FACTS = {"Images": images, "Settings": settings, "Models": models, "Measured": machines}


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
                    _raised(flag, [result for _, result in same])
                    for flag, same in group_by(raised, lambda each: each[0]).items()
                ]

    def anchor(self, cell: Cell) -> str:
        """The id of the section that explains a flagged cell."""
        keys = ((result.identity.key, plain_flag(flag)) for result in cell.sources for flag in cell.flags)
        return next((f"flag-{self._sections[key]}" for key in keys if key in self._sections), "flags")


def _raised(flag: str, results: Sequence[Result]) -> RaisedFlag:
    audits = [result for result in results if result.details.audit and flag in result.details.flags]
    if meaning := meaning_of(flag):
        is_answered = bool(audits) and all(has_answered(result, flag) for result in audits)
        is_unknown = any(UNKNOWN in result.details.flags for result in audits)
        meaning = replace(meaning, advice=with_flags(advice_on(flag, is_answered, is_unknown)))
    return RaisedFlag(flag, list(_evidence(flag, results)), meaning)


def _evidence(flag: str, results: Sequence[Result]) -> Iterator[str]:
    """For each run, what a check found, or else the results that have the flag."""
    for name, own in group_by(results, lambda result: result.identity.model.name).items():
        checked = [
            f"{name}, {result.identity.condition.shown_changes}: {check.evidence}."
            for result in own
            if result.details.audit
            for check in result.details.audit.checks
            if (check.name, check.verdict) == (flag, "flag")
        ]
        labels = dict.fromkeys(result.identity.condition.label for result in own)
        yield from checked or [f"{name}: raised on {some(labels, 5)}."]


def account_of(result: Result) -> tuple[str, str] | None:
    """For an audit: its figure, and how that came about."""
    if (audit := result.details.audit) is None:
        return None
    correct = result.columns("correct")["correct"]
    accuracy = f"{'unknown, at most ' if audit.unknown else ''}{100 * correct.mean():.1f}% of {len(correct)} images"
    removed = ", ".join(f"{stage.stage} {stage.removed}" for stage in audit.stages if stage.removed)
    return accuracy, " ".join([f"Images removed: {removed or 'none'}.", *audit_remarks(result)])
