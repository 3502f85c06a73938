"""Paired differences between two models, from stored results."""

import logging
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pandas as pd

from robench.core.errors import RobenchError, some, unknown
from robench.core.suites import ATTACK_SUITE, FAMILIES, SEVERITIES
from robench.core.workspace import PathLike, Workspace
from robench.core.zoo import RunName
from robench.results.selection import Footing, current_weights, group_by, newest
from robench.results.statistics import holm, paired_difference, seed_difference
from robench.results.store import Result, Store
from robench.results.summary import audit_flags, flags_of

log = logging.getLogger(__name__)

ALPHA = 0.05
Side = dict[str, dict[str, Result]]  # run name, then condition label


def compare(first: str, second: str, data: PathLike | None = None, *, root: PathLike | None = None) -> pd.DataFrame:
    """`first - second` in percentage points on the same images, one row per condition that both were measured on.

    Each name is a run, a configuration with all its seeds (`fdt-s-b0.5`), or a model as its results name it.
    """
    results = _results_on(Store(Workspace.at(root).results), data, (first, second))
    audited = audit_flags(results)
    sides = [_select(name, results) for name in (first, second)]
    if {r.identity.model for r in sides[0]} & {r.identity.model for r in sides[1]}:
        raise RobenchError(f"'{first}' and '{second}' name the same run.")
    rows = []
    for kind in ("clean", "attack", "corruption", "audit"):
        a, b = ([r for r in side if r.identity.condition.kind == kind and _counts(r)] for side in sides)
        if a and b:
            paired = _pair(kind, a, b, (first, second))
            rows += [row for name, labels in _groups(kind, paired) if (row := _row(name, labels, paired, audited))]
        elif a or b:
            log.warning("Only %s has %s results; they are left out.", first if a else second, kind)
    if not rows:
        raise RobenchError(f"{first} and {second} have not been measured on any of the same conditions.")

    table = pd.DataFrame(rows)
    for source in ("images", "seeds"):
        table[f"{source}_p_holm"] = holm(table[f"{source}_p"].to_numpy(dtype=float))
    # With seeds at hand, a difference must hold for new images and for new seeds.
    clear = (table["images_p_holm"] < ALPHA) & ~(table["seeds_p_holm"] >= ALPHA)
    table["better"] = pd.Series(np.where(table["difference"] > 0, first, second)).where(clear)
    return table


def _counts(result: Result) -> bool:
    return result.identity.condition.severity != 0 and not result.details.skipped_because


def _results_on(store: Store, data: PathLike | None, names: tuple[str, str]) -> list[Result]:
    by_data = {}
    for folder in store.data_folders(data):
        found, problems = store.scan_folder(folder)
        for problem in problems:
            log.warning("%s", problem)
        by_data[folder.name] = current_weights(found)[0]
    having = [key for key, found in by_data.items() if all(_matching(name, found) for name in names)]
    if len(having) > 1:
        raise RobenchError(f"Both models have results on {some(having)}. Choose one with --data.")
    everything = [result for found in by_data.values() for result in found]
    if not everything:
        raise RobenchError("There are no stored results. Run `robench evaluate`, `attack` or `corrupt` first.")
    if not having:
        for name in names:
            if not _matching(name, everything):
                raise unknown("measured model", name, sorted({r.identity.model.run.configuration for r in everything}))
        raise RobenchError(f"{names[0]} and {names[1]} were measured on different data sets.")
    return by_data[having[0]]


def _matching(name: str, results: list[Result]) -> list[Result]:
    wanted = RunName.parse(name)
    wanted = replace(wanted, tinted=bool(wanted.tinted))
    return [r for r in results if name == r.identity.model.name or wanted.matches(r.identity.model.run)]


def _select(name: str, results: list[Result]) -> list[Result]:
    found = _matching(name, results)
    models = {result.identity.model for result in found}
    if len(configurations := sorted({model.run.configuration for model in models})) > 1:
        raise RobenchError(f"'{name}' could be {some(configurations, 9)}. Name one of them.")
    if len({(model.recipe, model.trained_on) for model in models}) > 1:
        raise RobenchError(
            f"The seeds of '{name}' were trained in different ways. Name one, as in {found[0].identity.model.name}."
        )
    return found


def _pair(kind: str, first: list[Result], second: list[Result], names: tuple[str, str]) -> tuple[Side, Side]:
    """Both sides under the protocol that they share most conditions in."""
    a, b = (group_by(side, lambda r: (Footing.of(r.identity), r.identity.outputs)) for side in (first, second))
    if not (shared := a.keys() & b.keys()):
        differences = min(
            (
                p.differences(q) + [f"classes competing ({m} and {n}; see --restrict-classes)"] * (m != n)
                for p, m in a
                for q, n in b
            ),
            key=len,
        )
        raise RobenchError(
            f"The {kind} results of {names[0]} and {names[1]} cannot be paired, as they differ in "
            f"{' and '.join(differences)}.\nMeasure both with one command, giving --model twice."
        )

    def side(results: list[Result]) -> Side:
        by_run = group_by(results, lambda r: r.identity.model.name)
        by_label = {run: group_by(found, lambda r: r.identity.condition.label) for run, found in by_run.items()}
        return {run: {label: newest(same) for label, same in labels.items()} for run, labels in by_label.items()}

    def coverage(key: tuple[Footing, int]) -> tuple[int, int, int]:
        common = set.intersection(*({r.identity.condition.label for r in group[key]} for group in (a, b)))
        return len(common), sum(len(side(group[key])) for group in (a, b)), key[0].count

    best = max(sorted(shared, key=str), key=coverage)
    if not coverage(best)[0]:
        labels = [some(sorted({r.identity.condition.label for r in group[best]})) for group in (a, b)]
        raise RobenchError(
            f"The {kind} results have different settings: {names[0]} has {labels[0]}; {names[1]} has {labels[1]}."
        )
    return side(a[best]), side(b[best])


def _groups(kind: str, sides: tuple[Side, Side]) -> Iterator[tuple[str, list[str]]]:
    """Each row's name, and the conditions that it averages."""
    labels = sorted(set.intersection(*({label for run in side.values() for label in run} for side in sides)))
    if kind != "corruption":
        yield from ((label, [label]) for label in labels)
        if set(labels) >= set(ATTACK_SUITE) - {"apgdt"}:
            standard = [label for label in labels if label in ATTACK_SUITE]
            yield f"mean of {len(standard)} attacks", standard
        return
    whole: list[str] = []
    for family, names in FAMILIES.items():
        cells = [f"{name} {severity}" for name in names for severity in SEVERITIES]
        if set(cells) <= set(labels):
            whole += cells
            yield f"{family} corruptions", cells
    if len(whole) == sum(map(len, FAMILIES.values())) * len(SEVERITIES):
        yield f"mean of {len(whole)} corruption cells", whole
    yield from ((label, [label]) for label in labels if label not in whole)


def _row(
    name: str, labels: list[str], sides: tuple[Side, Side], audited: dict[str, list[str]]
) -> dict[str, Any] | None:
    complete = [[run for run in side.values() if run.keys() >= set(labels)] for side in sides]
    if not all(complete):
        return None
    used = [run[label] for side in complete for run in side for label in labels]
    for label, same in group_by(used, lambda r: r.identity.condition.label).items():
        # An audit's stages rightly follow the model; its threat is in the label.
        if len({r.identity.condition.comparable for r in same if r.identity.condition.kind != "audit"}) > 1:
            raise RobenchError(f"'{label}' was measured with different settings. Measure both models with one command.")
    # [seeds, images], averaged over the conditions
    a, b = (
        np.array([np.mean([run[label].columns("correct")["correct"] for label in labels], axis=0) for run in side])
        for side in complete
    )
    over_images = paired_difference(a.mean(axis=0), b.mean(axis=0))
    over_seeds = seed_difference(100 * a.mean(axis=1), 100 * b.mean(axis=1))
    row = {"condition": name, "n": a.shape[1], "first": 100 * a.mean(), "second": 100 * b.mean()}
    row |= {"first_seeds": len(a), "second_seeds": len(b), "difference": over_images.mean}
    for source, difference in (("images", over_images), ("seeds", over_seeds)):
        row |= {f"{source}_{key}": asdict(difference)[key] if difference else np.nan for key in ("low", "high", "p")}
    flags = (f"{r.identity.model.run.configuration}: {flag}" for r in used for flag in flags_of(r, audited))
    return row | {"flags": list(dict.fromkeys(flags))}
