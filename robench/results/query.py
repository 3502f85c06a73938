"""The one query. It decides which stored results stand side by side, for tables, cards and comparisons alike."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import chain
from typing import get_args

import numpy as np

from robench.core.condition import Kind
from robench.core.errors import RobenchError, some, unknown
from robench.core.grouping import group_by
from robench.core.suites import FLAVOR_NAMES, PRESETS, SMALL_FLAVORS
from robench.core.zoo import in_zoo
from robench.results.comparability import Footing
from robench.results.grid import (
    ACCURACY,
    BEFORE_ATTACK,
    BEFORE_CORRUPTION,
    FIXATION,
    GMACS,
    Config,
    Entry,
    Grid,
    Key,
    key_of,
)
from robench.results.identity import ModelInfo
from robench.results.radii import radii_of
from robench.results.staleness import newest
from robench.results.store import Result
from robench.results.stored_results import StoredResults
from robench.results.summary import Summary, inherited_flags, summarize

RunKey = tuple[ModelInfo, bool]  # with whether its classes were restricted

KINDS: tuple[Kind, ...] = get_args(Kind)


@dataclass(frozen=True)
class Choice:
    """Narrows the results where they were measured in several ways."""

    preset: str | None = None
    flavor: str | None = None
    limit: int | None = None
    sides: Mapping[str, Collection[ModelInfo]] = field(default_factory=dict)
    """Named groups of runs, whose results must be fit for a paired test."""
    only: Callable[[Result], bool] = lambda _: True


@dataclass
class Selection:
    grid: Grid
    configs: dict[RunKey, Config]
    footings: dict[str, Footing] = field(default_factory=dict)
    """For each kind of result."""
    summaries: list[tuple[Summary, bool]] = field(default_factory=list)
    """Of every stored result, with whether the grid holds it."""


def run_key(result: Result) -> RunKey:
    return result.identity.model, result.identity.restricted


def input_size(result: Result) -> str | None:
    size = result.identity.preprocessing.get("size")
    return f"{size[0]}x{size[1]} px" if size else None


def query(stored_set: StoredResults, choice: Choice) -> Selection:
    grid = Grid(stored_set.data, notes=stored_set.problems + stored_set.notes(), trainings=stored_set.trainings)
    selection, audited = (
        Selection(grid, _configs(stored_set.current, stored_set.data)),
        inherited_flags(stored_set.current),
    )
    keys: dict[int, list[Key]] = {}
    for key, result in _choose(list(filter(choice.only, stored_set.current)), choice, selection):
        keys.setdefault(id(result), []).append(key)
    for result in chain.from_iterable(group_by(filter(choice.only, stored_set.results), run_key).values()):
        try:
            summary, correct = summarize(result, audited)
        except RobenchError as error:
            if choice.sides and id(result) in keys:
                raise
            grid.notes.append(str(error))
            continue
        if reason := stored_set.outdated.get(result.identity.key):
            summary.flags.append(f"outdated: {reason}")
        selection.summaries.append((summary, id(result) in keys))
        value, scores = summary.accuracy, correct
        if result.details.radii:
            value = float((scores := radii_of(result)).mean())
        for key in keys.get(id(result), []):
            _put(
                grid,
                selection.configs[run_key(result)],
                key,
                Entry(value, scores, tuple(summary.flags), result),
                summary,
            )
    sizes = {input_size(result) for result in grid.results()} - {None}
    if len(sizes) > 1:
        grid.notes.append(
            f"The models' input sizes differ ({some(sorted(map(str, sizes)), 6)}), "
            "which itself changes accuracy and robustness."
        )
    grid.notes = list(dict.fromkeys(grid.notes))
    return selection


def _choose(results: list[Result], choice: Choice, selection: Selection) -> Iterator[tuple[Key, Result]]:
    grid, variants = selection.grid, {"attack": choice.preset, "corruption": choice.flavor}
    by_kind = group_by(
        results, lambda r: "uncorrupted" if r.identity.condition.severity == 0 else r.identity.condition.kind
    )
    for kind in KINDS:
        groups = {
            footing: _one_per_cell(same)
            for footing, same in group_by(by_kind.get(kind, []), lambda r: _footing(r, choice)).items()
        }
        if kind in ("audit", "radius") and not choice.sides:  # each has a row of its own, so none competes with another
            yield from ((_audit_key(result), result) for same in groups.values() for result in same)
        elif best := _best_footing(kind, groups, variants.get(kind), choice, grid.notes):
            selection.footings[kind], grid.protocols[kind] = best, _describe(best, groups[best][0])
            yield from ((key_of(result.identity.condition), result) for result in groups[best])
    for kind, source, key in (("attack", "clean", BEFORE_ATTACK), ("corruption", "uncorrupted", BEFORE_CORRUPTION)):
        if footing := selection.footings.get(kind):
            variant = footing.variant if footing.variant in SMALL_FLAVORS else None
            same_images = [
                r for r in by_kind.get(source, []) if _footing(r, choice) == replace(footing, variant=variant)
            ]
            yield from ((key, result) for result in _one_per_cell(same_images))


def _footing(result: Result, choice: Choice) -> Footing:
    return Footing.of(result.identity, paired=bool(choice.sides))


def _best_footing(
    kind: str, groups: Mapping[Footing, list[Result]], variant: str | None, choice: Choice, notes: list[str]
) -> Footing | None:
    """The one with most conditions that the sides share, then with most cells, then with most images."""
    allowed = [footing for footing in groups if variant is None or (footing.variant or "").split()[0] == variant]
    if choice.limit and allowed and not any(footing.count == choice.limit for footing in allowed):
        notes.append(f"No {kind} results are stored for {choice.limit} images.")
    allowed = [footing for footing in allowed if footing.count == choice.limit] or allowed
    if not allowed:
        if groups:
            notes.append(f"No {kind} results are stored for '{variant}'.")
        return None

    def shared(footing: Footing) -> int:
        labels = [
            {r.identity.condition.label for r in groups[footing] if r.identity.model in side}
            for side in choice.sides.values()
        ]
        return len(set.intersection(*labels)) if labels else 0

    best = max(allowed, key=lambda each: (shared(each), len(groups[each]), each.count, newest(groups[each]).last_used))
    if choice.sides and not shared(best):
        return None
    # Clean results on an attack's smaller sample are not lost; they head its table.
    notes += [
        f"Left out: {len(same)} {kind} results on {other}. `limit=`, `preset=` or `flavor=` selects them."
        for other, same in groups.items()
        if other != best and (kind != "clean" or other.count >= best.count)
    ]
    return best


def _one_per_cell(results: Iterable[Result]) -> list[Result]:
    """Of results on one footing, one per run and condition, with the same settings for every run."""

    def settings(result: Result) -> str:
        # An audit's stages rightly follow the model; its threat is in the label.
        return "" if result.details.audit else result.identity.condition.comparable

    def merit(same: list[Result]) -> tuple[int, int, str]:
        return same[0].identity.condition.version, len({r.identity.model for r in same}), newest(same).last_used

    kept: list[Result] = []
    for group in group_by(results, lambda result: result.identity.condition.label).values():
        kept += map(newest, group_by(max(group_by(group, settings).values(), key=merit), run_key).values())
    return kept


def _audit_key(result: Result) -> Key:
    identity = result.identity
    return identity.condition.kind, identity.condition.shown_changes, str(Footing.of(identity)), identity.sample.digest


def _describe(footing: Footing, example: Result) -> str:
    sample = example.identity.sample
    text = str(footing).replace(
        " images", f" of {sample.available} images" if sample.count < sample.available else " images", 1
    )
    if (state := example.details.data_state) and state.training_copies:
        text += f", {state.training_copies} copies of training images left out"
    return text + (f", {sample.skipped} unreadable images skipped" if sample.skipped else "")


def _configs(results: Sequence[Result], data: str) -> dict[RunKey, Config]:
    runs = dict.fromkeys(map(run_key, results))
    recipes: dict[tuple[str, str | None], set[str | None]] = {}
    for model, _ in runs:
        recipes.setdefault((model.run.configuration, model.trained_on), set()).add(model.recipe)
    configs = {}
    for model, restricted in runs:
        qualifiers = {
            f"trained on {model.trained_on}": model.trained_on not in (None, data),
            f"recipe {str(model.recipe)[:6]}": len(recipes[model.run.configuration, model.trained_on]) > 1,
            "restricted classes": restricted,
        }
        configs[model, restricted] = Config.of(
            model.run, ", ".join(text for text, holds in qualifiers.items() if holds)
        )
    return configs


def _put(grid: Grid, config: Config, key: Key, entry: Entry, summary: Summary) -> None:
    assert entry.result is not None
    seed, extras = entry.result.identity.model.seed, dict[Key, float | None]()
    grid.put(config, seed, key, entry)
    if key == ACCURACY:
        every_token = 1.0 if in_zoo(config.model) else None  # what a transformer without gates fixates
        extras = {GMACS: summary.gmacs, FIXATION: every_token if summary.fixation is None else summary.fixation}
    elif audit := entry.result.details.audit:
        values = {"clean": audit.clean_accuracy, **(asdict(audit.compute) if audit.compute else {})}
        extras = {("audit detail", *key[1:], name): value for name, value in values.items()}
    elif summary.skipped_because:
        grid.notes.append(
            f"{config.label}: {summary.condition} is skipped, as {summary.skipped_because}. Means cover the rest."
        )
    for extra, value in extras.items():
        if value is not None and not np.isnan(value):
            grid.put(config, seed, extra, Entry(value, derived_from=(entry.result,)))


def checked_choice(preset: str | None, flavor: str | None, limit: int | None) -> Choice:
    for keyword, value, valid in (("preset", preset, PRESETS), ("flavor", flavor, FLAVOR_NAMES)):
        if value is not None and value not in valid:
            raise unknown(keyword, value, valid)
    return Choice(preset, flavor, limit)
