"""Paired differences between two models, from stored results."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from typing import Self

import numpy as np
import pandas as pd

from robench.core.errors import RobenchError, some
from robench.core.workspace import PathLike, Workspace
from robench.results.current import StoredResults, read_all_sets, require_results, results_of
from robench.results.gate import OPEN, NoWorse, cell_of, untested_cells
from robench.results.groups import ImageFacts
from robench.results.measurement import all_measurements
from robench.results.metric import Metric, metric_named, too_old_for
from robench.results.paired_tests import (
    Comparison,
    adjusted_together,
    by_group,
    compare_on_shared_conditions,
    is_comparable,
)
from robench.results.query import Choice, EvaluationProtocol, Selection, input_size, query, run_key, shown_unasked
from robench.results.store import Result
from robench.results.worst_case import all_answered

log = logging.getLogger(__name__)


def compare(
    first: str,
    second: str,
    data: PathLike | None = None,
    *,
    metric: str | None = None,
    by: str | None = None,
    fail_if_worse: bool = False,
    tolerance: float | None = None,
    root: PathLike | None = None,
) -> pd.DataFrame:
    """Test two models against each other on the same images, from stored results.

    Args:
        first: A run, a configuration with all its seeds (`fdt-s-b0.5`), or a model as its results name it.
        second: Likewise.
        data: The data set, if both were measured on several.
        metric: What to compare, such as "ece". By default it is the accuracy, and for radii their mean.
        by: "class", or a column of the label file. The rows are then those of each group of images.
        fail_if_worse: Raise `GateFailed` if `first` is significantly worse under any condition or, with `by`, in any
            group. Whatever either was measured on must be measured on both, with numbers that can be trusted.
        tolerance: Raise `GateFailed` unless every interval rules out a loss of more than so many points.
        root: The workspace. By default `$ROBENCH_ROOT`, or the working directory.

    Returns:
        One row for each condition that both were measured on, and for the means of complete suites. `difference` is
        `first - second`, in percentage points for an accuracy. `low`, `high` and `p` are its 95% interval and
        p-value over images and seeds together, and `p_holm` is adjusted for the number of rows. The columns
        `images_...` and `seeds_...` give each part alone. `better` names a model or is empty, `verdict` says the same
        in words, and `flags` lists why a number is in doubt. `adapted` is true if adaptive attacks got round all that.
        `broken` counts the images that only `second` gets right, and `mended` those that only `first` does. With `by`
        there is `group`, with a gate `gate`, and with a tolerance `images_needed` to settle a row that is open.

    Example:
        >>> import robench, torch
        >>> images = torch.rand(200, 3, 1, 1, generator=torch.Generator().manual_seed(0))
        >>> labels = images.flatten(1).argmax(dim=1)  # the brightest channel
        >>> exact = torch.nn.Flatten()
        >>> clipped = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Hardtanh(0, 0.7))
        >>> for name, model in {"exact": exact, "clipped": clipped}.items():
        ...     _ = robench.evaluate(model, (images, labels), name=name, root=".")
        >>> robench.compare("exact", "clipped")[["condition", "better"]].values.tolist()
        [['clean', 'exact']]
    """
    compared = Compared.of(first, second, data, metric, by, fail_if_worse, tolerance, root)
    compared.enforce()
    return compared.rows


@dataclass(frozen=True)
class Compared:
    """Two models' comparisons, on all images and in each group, with the gate that they are to pass."""

    names: tuple[str, str]
    """As the verdicts spell them."""
    wholes: list[Comparison]
    by: str | None
    groups: list[Comparison]
    gate: NoWorse | None
    gaps: list[str]
    """The cells that the gate asks for, and that have no test."""

    @classmethod
    def of(
        cls,
        first: str,
        second: str,
        data: PathLike | None,
        metric: str | None,
        by: str | None,
        fail_if_worse: bool,
        tolerance: float | None,
        root: PathLike | None,
    ) -> Self:
        workspace, chosen = Workspace.at(root), metric_named(metric) if metric else None
        gate = NoWorse.parse(tolerance, chosen) if fail_if_worse or tolerance is not None else None
        first, second = map(workspace.places(remember=False).shareable, (first, second))
        stored_set = _set_with(workspace, data, (first, second))
        results = {name: one_configuration(name, stored_set.current) for name in (first, second)}
        models = {name: {result.identity.model for result in own} for name, own in results.items()}
        if first == second or models[first] & models[second]:
            raise RobenchError(f"'{first}' and '{second}' name the same run.")
        named = {name: results_of(name, stored_set.results) for name in results}  # outdated ones too
        for note in replace(stored_set, results=named[first] + named[second]).notes():
            log.warning("%s", note)

        selection, wholes = _tested(stored_set, results, chosen)
        _require_pairs(results, selection)
        gaps = []
        if gate:
            wholes = _with_the_rest(wholes, stored_set, results, chosen)
            gaps = untested_cells(wholes, named[first], named[second], stored_set, chosen)
        lacking = chosen and too_old_for(chosen, selection.grid.results())
        if not wholes and (lacking or not gaps):
            in_metric = f" that have the metric '{chosen.name}'.\n{chosen.requirement}" if chosen else "."
            raise RobenchError(f"{first} and {second} have not been measured on any of the same conditions{in_metric}")
        if lacking:
            log.warning("%s", lacking)
        groups = by_group(wholes, partial(ImageFacts(stored_set).groups, by=by)) if by else []
        return cls((first, second), wholes, by, groups, gate, gaps)

    @cached_property
    def rows(self) -> pd.DataFrame:
        """What `compare` returns."""
        return self.frame(self.groups if self.by else self.wholes)

    def frame(self, comparisons: Sequence[Comparison]) -> pd.DataFrame:
        rows = [_row(each, *self.names) for each in comparisons]
        for row, comparison in zip(rows, comparisons, strict=True):
            if self.gate:
                row["gate"] = self.gate.outcome(comparison)
            if self.gate and self.gate.tolerance is not None:
                row["images_needed"] = self.gate.images_needed(comparison) if row["gate"] == OPEN else None
        return pd.DataFrame(rows)

    def enforce(self) -> None:
        if self.gate:
            self.gate.enforce([*self.wholes, *self.groups], self.gaps, self.names, self.rows)


def _tested(
    stored_set: StoredResults, sides: Mapping[str, list[Result]], metric: Metric | None
) -> tuple[Selection, list[Comparison]]:
    models = {name: {result.identity.model for result in own} for name, own in sides.items()}
    keys = {result.identity.key for own in sides.values() for result in own}
    both = [result for result in stored_set.current if any(result.identity.model in own for own in models.values())]
    choice = Choice(sides=models, only=lambda result: result.identity.key in keys and shown_unasked(result))
    selection = query(replace(stored_set, results=both), choice)
    first, second = (
        {config for (model, _), config in selection.configs.items() if model in own} for own in models.values()
    )
    return selection, compare_on_shared_conditions(selection.grid, first, second, metric)


def _with_the_rest(
    comparisons: list[Comparison], stored_set: StoredResults, sides: Mapping[str, list[Result]], metric: Metric | None
) -> list[Comparison]:
    """The query takes one sample and one preset for each kind of result. A gate also tests the cells of the others."""
    tested = {(run_key(each), cell_of(each)) for comparison in comparisons for each in comparison.sources}
    rest = {
        name: [each for each in own if is_comparable(each) and (run_key(each), cell_of(each)) not in tested]
        for name, own in sides.items()
    }
    if not all(rest.values()) or not (further := _tested(stored_set, rest, metric)[1]):
        return adjusted_together(comparisons)
    named = [replace(each, name=f"{each.name} ({EvaluationProtocol.of(each.sources[0].identity)})") for each in further]
    return _with_the_rest([*comparisons, *named], stored_set, rest, metric)


def _row(comparison: Comparison, first: str, second: str) -> dict[str, object]:
    test, changes = comparison.test, comparison.changed_images()
    broken, mended = (np.nan, np.nan) if changes is None else changes.sum(axis=1)
    row: dict[str, object] = {
        "condition": comparison.name,
        **({} if comparison.group is None else {"group": comparison.group}),
        "n": test.first.scores[0].images,
        "first": test.first.per_seed.mean(),
        "second": test.second.per_seed.mean(),
        "first_seeds": len(test.first.per_seed),
        "second_seeds": len(test.second.per_seed),
        "difference": test.overall.mean,
        "broken": int(broken) if float(broken).is_integer() else broken,
        "mended": int(mended) if float(mended).is_integer() else mended,
    }
    for prefix, difference in (("images_", test.over_images), ("seeds_", test.over_seeds), ("", test.overall)):
        row |= {prefix + part: getattr(difference, part, np.nan) for part in ("low", "high", "p")}
    return row | {
        "flags": _flags(comparison),
        "adapted": _is_adapted(comparison),
        "images_p_holm": test.images_p,
        "seeds_p_holm": test.seeds_p,
        "p_holm": test.p,
        "better": test.better(first, second) or np.nan,
        "verdict": test.verdict(first, second),
        "primary": test.is_primary,
        "metric": test.metric.name,
        "norm": test.first.sources[0].identity.condition.settings.get("norm"),
    }


def _flags(comparison: Comparison) -> list[str]:
    entries = [*comparison.test.first.entries, *comparison.test.second.entries]
    flags = [
        f"{entry.result.identity.model.run.configuration}: {flag}"
        for entry in entries
        if entry.result
        for flag in entry.flags
    ]
    sizes = dict.fromkeys(input_size(entry.result) for entry in entries if entry.result)
    if len(sizes) > 1:
        flags.append(f"the input sizes differ ({' and '.join(map(str, sizes))})")
    return list(dict.fromkeys(flags))


def _is_adapted(comparison: Comparison) -> bool:
    first, second = comparison.test.first, comparison.test.second
    sources = comparison.sources
    return all_answered(first.flags + second.flags, sources) and len(set(map(input_size, sources))) == 1


def _set_with(workspace: Workspace, data: PathLike | None, names: tuple[str, str]) -> StoredResults:
    """The one data set on which both have results."""
    stored_sets = list(read_all_sets(workspace, data))
    for stored_set in stored_sets:
        for problem in stored_set.problems:
            log.warning("%s", problem)
    with_both = [each for each in stored_sets if all(results_of(name, each.current) for name in names)]
    if len(with_both) > 1:
        raise RobenchError(
            f"Both models have results on {some(each.data for each in with_both)}. Choose one with `data=`."
        )
    if with_both:
        return with_both[0]
    for name in names:
        require_results(name, stored_sets)
    raise RobenchError(f"{names[0]} and {names[1]} were measured on different data sets.")


def one_configuration(name: str, results: list[Result]) -> list[Result]:
    """The results of `name`, which must not stand for runs that differ in more than their seed."""
    found = results_of(name, results)
    models = {result.identity.model for result in found}
    if len(configurations := sorted({model.run.configuration for model in models})) > 1:
        raise RobenchError(f"'{name}' could be {some(configurations, 9)}. Name one of them.")
    if len({(model.recipe, model.trained_on) for model in models}) > 1:
        raise RobenchError(
            f"The seeds of '{name}' were trained in different ways. Name one, as in {found[0].identity.model.name}."
        )
    return found


def _require_pairs(sides: Mapping[str, list[Result]], selection: Selection) -> None:
    """Where both sides have results of a kind, some of those must have been measured alike."""
    for measurement in all_measurements():
        own = {
            name: [result for result in results if result.measurement is measurement and is_comparable(result)]
            for name, results in sides.items()
        }
        having = [name for name, results in own.items() if results]
        if len(having) == 1:
            log.warning("Only %s has %s results; they are left out.", having[0], measurement.kind)
        elif having and measurement.kind not in selection.protocols:
            raise why_unpaired(measurement.kind, own)
        elif having:
            _require_same_settings(list(own.values()), selection.protocols[measurement.kind], selection)


def why_unpaired(kind: str, sides: Mapping[str, list[Result]]) -> RobenchError:
    """The error that says in what the two sides' results differ."""
    first, second = sides
    protocols = ({EvaluationProtocol.of(each.identity, paired=True) for each in side} for side in sides.values())
    if differences := min((one.differences(other) for one, other in product(*protocols)), key=len):
        return RobenchError(
            f"The {kind} results of {first} and {second} cannot be paired, as they differ in "
            f"{' and '.join(differences)}.\nMeasure both with one command, naming both models."
        )
    labels = [some(sorted({each.identity.condition.label for each in side})) for side in sides.values()]
    return RobenchError(
        f"The {kind} results have different settings: {first} has {labels[0]}; {second} has {labels[1]}."
    )


def _require_same_settings(sides: list[list[Result]], protocol: EvaluationProtocol, selection: Selection) -> None:
    """The query keeps one version of each condition's settings, and both sides must have that one."""
    used = {result.identity.key for result in selection.grid.results()}
    sides = [[each for each in side if EvaluationProtocol.of(each.identity, paired=True) == protocol] for side in sides]
    measured = [{each.identity.condition.label for each in side} for side in sides]
    kept = [{each.identity.condition.label for each in side if each.identity.key in used} for side in sides]
    if lost := sorted(set.intersection(*measured) - set.intersection(*kept)):
        raise RobenchError(f"'{lost[0]}' was measured with different settings. Measure both models with one command.")
