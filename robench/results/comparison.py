"""Paired differences between two models, from stored results."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, replace
from itertools import product

import numpy as np
import pandas as pd

from robench.core.errors import RobenchError, some
from robench.core.suites import FAMILIES, SEVERITIES
from robench.core.workspace import PathLike, Workspace
from robench.results.comparability import Footing
from robench.results.grid import ALL_ATTACKS, ALL_CORRUPTIONS, BEFORE_ATTACK, BEFORE_CORRUPTION, Config, Grid, Key
from robench.results.query import KINDS, Choice, Selection, input_size, query
from robench.results.statistics import holm, mean_difference, paired_difference, seed_difference, significant
from robench.results.store import Result
from robench.results.stored_results import StoredResults, read_all_sets, require_results, results_of

log = logging.getLogger(__name__)


def compare(first: str, second: str, data: PathLike | None = None, *, root: PathLike | None = None) -> pd.DataFrame:
    """`first - second` in percentage points on the same images, one row per condition that both were measured on.

    The row of `radius` is in the norm's own units.
    Each name is a run, a configuration with all its seeds (`fdt-s-b0.5`), or a model as its results name it.
    """
    workspace = Workspace.at(root)
    first, second = map(workspace.places(remember=False).shareable, (first, second))
    stored_set = _set_with(workspace, data, (first, second))
    a, b = (one_configuration(name, stored_set.current) for name in (first, second))
    models = {first: {r.identity.model for r in a}, second: {r.identity.model for r in b}}
    if first == second or models[first] & models[second]:
        raise RobenchError(f"'{first}' and '{second}' name the same run.")
    selection = query(replace(stored_set, results=a + b), Choice(sides=models))
    for note in replace(
        stored_set, results=results_of(first, stored_set.results) + results_of(second, stored_set.results)
    ).notes():
        log.warning("%s", note)
    configs = [
        {config for (model, _), config in selection.configs.items() if model in side} for side in models.values()
    ]
    rows: list[dict[str, object]] = []
    for kind in KINDS:
        own = [[r for r in side if r.identity.condition.kind == kind and _counts(r)] for side in (a, b)]
        if all(own) and kind not in selection.footings:
            raise why_unpaired(kind, dict(zip(models, own, strict=True)))
        if all(own):
            _require_same_settings(own, selection)
            rows += paired_rows(kind, selection.grid, configs).values()
        elif any(own):
            log.warning("Only %s has %s results; they are left out.", first if own[0] else second, kind)
    if not rows:
        raise RobenchError(f"{first} and {second} have not been measured on any of the same conditions.")

    return with_verdicts(rows, first, second)


def paired_rows(kind: str, grid: Grid, sides: list[set[Config]]) -> dict[tuple[Key, ...], dict[str, object]]:
    """By the conditions that each row averages."""
    rows = {tuple(keys): _row(name, keys, grid, sides) for name, keys in _groups(kind, grid, sides)}
    return {keys: row for keys, row in rows.items() if row}


def with_verdicts(rows: Iterable[Mapping[str, object]], first: str, second: str) -> pd.DataFrame:
    table = pd.DataFrame(rows)
    for source in ("images", "seeds"):
        table[f"{source}_p_holm"] = holm(table[f"{source}_p"].to_numpy(dtype=float))
    clear = significant(table["images_p_holm"].to_numpy(), table["seeds_p_holm"].to_numpy())
    table["better"] = pd.Series(np.where(table["difference"] > 0, first, second)).where(clear)
    return table


def _counts(result: Result) -> bool:
    return result.identity.condition.severity != 0 and not result.details.skipped_because


def _set_with(workspace: Workspace, data: PathLike | None, names: tuple[str, str]) -> StoredResults:
    stored_sets = list(read_all_sets(workspace, data))
    for problem in (problem for stored_set in stored_sets for problem in stored_set.problems):
        log.warning("%s", problem)
    having = [stored_set for stored_set in stored_sets if all(results_of(name, stored_set.current) for name in names)]
    if len(having) > 1:
        raise RobenchError(
            f"Both models have results on {some(stored_set.data for stored_set in having)}. Choose one with `data=`."
        )
    if having:
        return having[0]
    for name in names:
        require_results(name, stored_sets)
    raise RobenchError(f"{names[0]} and {names[1]} were measured on different data sets.")


def one_configuration(name: str, results: list[Result]) -> list[Result]:
    found = results_of(name, results)
    models = {result.identity.model for result in found}
    if len(configurations := sorted({model.run.configuration for model in models})) > 1:
        raise RobenchError(f"'{name}' could be {some(configurations, 9)}. Name one of them.")
    if len({(model.recipe, model.trained_on) for model in models}) > 1:
        raise RobenchError(
            f"The seeds of '{name}' were trained in different ways. Name one, as in {found[0].identity.model.name}."
        )
    return found


def why_unpaired(kind: str, sides: Mapping[str, list[Result]]) -> RobenchError:
    (first, a), (second, b) = sides.items()
    footings = ({Footing.of(r.identity, paired=True) for r in side} for side in (a, b))
    if differences := min((one.differences(other) for one, other in product(*footings)), key=len):
        return RobenchError(
            f"The {kind} results of {first} and {second} cannot be paired, as they differ in "
            f"{' and '.join(differences)}.\nMeasure both with one command, naming both models."
        )
    labels = [some(sorted({r.identity.condition.label for r in side})) for side in (a, b)]
    return RobenchError(
        f"The {kind} results have different settings: {first} has {labels[0]}; {second} has {labels[1]}."
    )


def _require_same_settings(sides: list[list[Result]], selection: Selection) -> None:
    """The query keeps one version of each condition's settings, and both sides must have that one."""
    footing, used = (
        selection.footings[sides[0][0].identity.condition.kind],
        {r.identity.key for r in selection.grid.results()},
    )
    on_footing = [[r for r in side if Footing.of(r.identity, paired=True) == footing] for side in sides]
    measured = [{r.identity.condition.label for r in side} for side in on_footing]
    kept = [{r.identity.condition.label for r in side if r.identity.key in used} for side in on_footing]
    if lost := sorted(set.intersection(*measured) - set.intersection(*kept)):
        raise RobenchError(f"'{lost[0]}' was measured with different settings. Measure both models with one command.")


def _groups(kind: str, grid: Grid, sides: list[set[Config]]) -> Iterator[tuple[str, list[Key]]]:
    """Each row's name, and the conditions that it averages."""
    candidates = [key for key in grid.keys(kind) if key not in (BEFORE_ATTACK, BEFORE_CORRUPTION)]
    keys = [key for key in candidates if all(any(grid.average(config, key) for config in side) for side in sides)]
    whole: list[Key] = []
    for family, names in FAMILIES.items():
        cells: list[Key] = [("corruption", name, severity) for name in names for severity in SEVERITIES]
        if set(cells) <= set(keys):
            whole += cells
            yield f"{family} corruptions", cells
    if whole == ALL_CORRUPTIONS:
        yield f"mean of {len(whole)} corruption cells", whole
    yield from ((" ".join(map(str, key[1:] or key)), [key]) for key in keys if key not in whole)
    if set(ALL_ATTACKS) <= set(candidates):
        yield f"mean of {len(set(ALL_ATTACKS) & set(keys))} attacks", ALL_ATTACKS


def _row(name: str, keys: list[Key], grid: Grid, sides: list[set[Config]]) -> dict[str, object] | None:
    a, b = (next(filter(None, (grid.average(config, *keys) for config in side)), None) for side in sides)
    if not a or not b:
        return None
    assert a.per_image is not None and b.per_image is not None
    is_radius = keys[0][0] == "radius"
    over_images = (mean_difference if is_radius else paired_difference)(a.per_image, b.per_image)
    over_seeds = seed_difference(a.per_seed, b.per_seed)
    name = f"mean {name}" if is_radius else name
    row = {"condition": name, "n": len(a.per_image), "first": a.per_seed.mean(), "second": b.per_seed.mean()}
    row |= {"first_seeds": len(a.per_seed), "second_seeds": len(b.per_seed), "difference": over_images.mean}
    for source, difference in (("images", over_images), ("seeds", over_seeds)):
        row |= {f"{source}_{key}": asdict(difference)[key] if difference else np.nan for key in ("low", "high", "p")}
    flags = (
        f"{entry.result.identity.model.run.configuration}: {flag}"
        for entry in (*a.entries, *b.entries)
        if entry.result
        for flag in entry.flags
    )
    sizes = dict.fromkeys(input_size(entry.result) for entry in (*a.entries, *b.entries) if entry.result)
    unequal = [f"the input sizes differ ({' and '.join(map(str, sizes))})"] if len(sizes) > 1 else []
    return row | {"flags": [*dict.fromkeys(flags), *unequal]}
