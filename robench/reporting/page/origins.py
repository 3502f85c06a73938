"""Where each cell came from. Thousands of cells share few lines, so each line is stored once."""

from collections.abc import Iterator, Sequence

from robench.core.errors import some
from robench.core.keywords import group_by, settings_text
from robench.reporting.commands import Reproduction
from robench.results.grid import Cell
from robench.results.store import Result

MOST_SPELT_OUT = 13


class Origins:
    def __init__(self, reproduction: Reproduction) -> None:
        self._reproduction = reproduction
        self._lines: dict[str, int] = {}
        self._numbers: dict[tuple[str, ...], int] = {}
        self._cells: list[dict[str, list[int]]] = []

    def number(self, cell: Cell) -> int:
        """Its place among the `cells` of `stored`."""
        if (keys := tuple(each.identity.key for each in cell.sources)) not in self._numbers:
            self._numbers[keys] = len(self._cells)
            stored = [part for result in cell.sources for part in result.stored_parts]
            parts = {name: list(describe(stored)) for name, describe in FACTS.items()}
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


def images(results: Sequence[Result]) -> Iterator[str]:
    for sample, seed in dict.fromkeys((result.identity.sample, result.identity.seed) for result in results):
        share = (
            f"{sample.count} of the {sample.available}" if sample.count < sample.available else f"All {sample.count}"
        )
        skipped = f" {sample.skipped} unreadable ones were skipped." if sample.skipped else ""
        yield (
            f"{share} validation images of {sample.data}, in {sample.classes} classes, "
            f"with evaluation seed {seed} (digest {sample.digest}).{skipped}"
        )


def settings(results: Sequence[Result]) -> Iterator[str]:
    examples = {(result.identity.condition.label, result.identity.condition.variant): result for result in results}
    groups = group_by(examples.values(), lambda each: (each.identity.condition.kind, each.identity.condition.variant))
    for (_, variant), same in groups.items():
        measurement = same[0].measurement
        in_variant = f", in the {variant} {measurement.variant_setting}" if variant else ""
        plain = []
        for result in same:
            if method := measurement.method(result):
                yield f"{result.identity.condition.label}{in_variant}: {method}"
            else:
                plain.append(result.identity.condition)
        if names := dict.fromkeys(each.label if len(plain) < MOST_SPELT_OUT else each.name for each in plain):
            yield some(names, 20) + in_variant


def models(results: Sequence[Result]) -> Iterator[str]:
    for name, same in group_by(results, lambda result: result.identity.model.name).items():
        identity = same[0].identity
        preprocessing = settings_text(identity.preprocessing)
        yield f"{name}: digest {identity.model.digest}, {identity.outputs} classes compete, {preprocessing}"


def machines(results: Sequence[Result]) -> Iterator[str]:
    made = ((each.details.provenance, each.identity.precision) for each in results)
    for day, device, precision, versions in dict.fromkeys(
        (p.created[:10], p.device, precision, (*p.versions.items(),)) for p, precision in made
    ):
        yield f"{day}, on {device} in {precision}, with {', '.join(' '.join(each) for each in versions)}"


FACTS = {"Images": images, "Settings": settings, "Models": models, "Measured": machines}
