"""From one data set's stored results to a Grid, in which nothing incomparable is mixed."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from robench.core.errors import RobenchError
from robench.core.suites import CORRUPTION_SUITE, SEVERITIES
from robench.reporting.grid import CLEAN, FIXATION, GMACS, THIRDS, Config, Entry, Grid, Key
from robench.results.identity import ModelInfo
from robench.results.selection import Footing, current_weights, group_by, newest, one_per_cell
from robench.results.store import Result, Store
from robench.results.summary import audit_flags, flags_of, summary_row
from robench.results.trainings import Training, read_trainings

RunKey = tuple[ModelInfo, bool]  # with whether its classes were restricted


@dataclass(frozen=True)
class Choice:
    """Narrows the results where several protocols were measured."""

    preset: str | None = None
    flavor: str | None = None
    limit: int | None = None


@dataclass
class Measured:
    grid: Grid
    results: list[Result]
    """Those that the grid holds."""
    configs: dict[RunKey, Config]
    protocols: dict[str, Footing]
    trainings: list[Training]
    every_row: list[dict[str, Any]] = field(default_factory=list)
    """A summary of every stored result, used or not."""


def run_key(result: Result) -> RunKey:
    return result.identity.model, result.identity.restricted


def load_measured(folder: Path, choice: Choice) -> Measured | None:
    stored, problems = Store.scan_folder(folder)
    trainings, more_problems = read_trainings(folder)
    if not stored and not trainings:
        if problems or more_problems:
            raise RobenchError((problems + more_problems)[0])
        return None
    current, notes = current_weights(stored)
    grid = Grid(stored[0].identity.sample.data if stored else trainings[0].data, notes=problems + more_problems + notes)
    chosen, protocols = _choose(current, choice, grid)
    measured = Measured(grid, [], _configs(current, grid.data), protocols, trainings)
    audited = audit_flags(current)
    grid.notes += _unequal_recipes(measured.configs)

    keys: dict[int, list[Key]] = {}
    for key, result in chosen:
        keys.setdefault(id(result), []).append(key)
    fixations: dict[RunKey, dict[Key, dict[str, np.ndarray]]] = {}
    for run, results in group_by(stored, run_key).items():
        for result in results:
            try:
                columns = result.columns("correct", "macs", "fixation")
            except RobenchError as error:
                grid.notes.append(str(error))
                continue
            row = summary_row(result, columns, flags_of(result, audited))
            measured.every_row.append(row | {"in_tables": id(result) in keys})
            for key in keys.get(id(result), []):
                _put(grid, measured.configs[run], result, key, row, columns["correct"])
                if "fixation" in columns:
                    fixations.setdefault(run, {})[key] = {name: columns[name] for name in ("fixation", "correct")}
            measured.results += [result] * (id(result) in keys)
        if run in fixations:
            _put_difficulty(grid, measured.configs[run], run[0].seed, fixations.pop(run))
    return measured


def _choose(results: list[Result], choice: Choice, grid: Grid) -> tuple[list[tuple[Key, Result]], dict[str, Footing]]:
    """One protocol for each kind of result: the one that fills most cells, and then the one with most images."""
    by_kind = group_by(
        results, lambda r: "uncorrupted" if r.identity.condition.severity == 0 else r.identity.condition.kind
    )
    chosen: list[tuple[Key, Result]] = []
    protocols = {}
    for kind, variant in (("clean", None), ("attack", choice.preset), ("corruption", choice.flavor)):
        groups = {
            p: one_per_cell(same)
            for p, same in group_by(by_kind.get(kind, []), lambda r: Footing.of(r.identity)).items()
        }
        allowed = [p for p in groups if variant is None or (p.variant or "").split()[0] == variant]
        allowed = [p for p in allowed if p.count == choice.limit] or allowed
        if not allowed:
            grid.notes += [f"No {kind} results are stored for '{variant}'."] * bool(groups)
            continue
        best = protocols[kind] = max(allowed, key=lambda p: (len(groups[p]), p.count, newest(groups[p]).created))
        grid.protocols[kind] = _describe(best, groups[best][0])
        chosen += [(_key(result), result) for result in groups[best]]
        # Clean results on an attack's smaller sample are not lost; they head Tables 5 and 6.
        grid.notes += [
            f"Left out: {len(same)} {kind} results on {other}. --limit, --preset or --flavor selects them."
            for other, same in groups.items()
            if other != best and (kind != "clean" or other.count >= best.count)
        ]
    for kind, source, key in (
        ("attack", "clean", ("attack", "clean")),
        ("corruption", "uncorrupted", ("corruption", "clean", 0)),
    ):
        wanted = replace(protocols[kind], variant=None) if kind in protocols else None
        same_images = [result for result in by_kind.get(source, []) if Footing.of(result.identity) == wanted]
        chosen += [(key, result) for result in one_per_cell(same_images)]
    for same in group_by(
        by_kind.get("audit", []), lambda r: (r.identity.condition.label, Footing.of(r.identity))
    ).values():
        identity = same[0].identity
        threat: Key = ("audit", identity.condition.changes, str(Footing.of(identity)), identity.sample.digest)
        chosen += [(threat, newest(repeats)) for repeats in group_by(same, run_key).values()]
    return chosen, protocols


def _describe(protocol: Footing, example: Result) -> str:
    sample = example.identity.sample
    text = str(protocol).replace(
        " images", f" of {sample.available} images" if sample.count < sample.available else " images", 1
    )
    return text + (f", {sample.skipped} unreadable images skipped" if sample.skipped else "")


def _key(result: Result) -> Key:
    condition = result.identity.condition
    if condition.kind == "corruption":
        return "corruption", condition.name, condition.severity or 0
    return CLEAN if condition.kind == "clean" else ("attack", condition.label)


def _configs(results: Sequence[Result], data: str) -> dict[RunKey, Config]:
    runs = {run_key(result) for result in results}
    recipes: dict[tuple[object, ...], set[str | None]] = {}
    for model, _ in runs:
        recipes.setdefault((model.model, model.budget, model.tinted, model.trained_on), set()).add(model.recipe)
    configs = {}
    for model, restricted in runs:
        qualifiers = [
            model.trained_on not in (None, data) and f"trained on {model.trained_on}",
            len(recipes[model.model, model.budget, model.tinted, model.trained_on]) > 1
            and f"recipe {str(model.recipe)[:6]}",
            restricted and "restricted classes",
        ]
        configs[model, restricted] = Config(
            model.model, model.budget, model.tinted, ", ".join(text for text in qualifiers if text)
        )
    return configs


def _unequal_recipes(configs: dict[RunKey, Config]) -> list[str]:
    """Gains compare runs of one size, and mean little if those were trained in different ways."""
    recipes: dict[tuple[str, str], set[str | None]] = {}
    for (model, _), config in configs.items():
        if config.size:
            recipes.setdefault((config.size, config.qualifier), set()).add(model.recipe)
    return [
        f"The runs of size {size} were not all trained under one recipe, so their gains compare more than the models."
        for (size, _), used in recipes.items()
        if len(used) > 1
    ]


def _put(grid: Grid, config: Config, result: Result, key: Key, row: dict[str, Any], correct: np.ndarray) -> None:
    seed, details = result.identity.model.seed, result.details
    grid.put(config, seed, key, Entry(row["accuracy"], correct, tuple(row["flags"])))
    extras: dict[Key, float | None] = {}
    if key == CLEAN:
        extras = {
            GMACS: row["gmacs"],
            FIXATION: row["fixation"] if row["fixation"] is not None else 1.0 if config.size else None,
        }
    elif audit := details.audit:
        values = {"clean": audit.clean_accuracy, **(asdict(audit.compute) if audit.compute else {})}
        extras = {("audit detail", *key[1:], name): value for name, value in values.items()}
    elif row["skipped_because"]:
        grid.notes.append(
            f"{config.label}: {row['condition']} is skipped, as {row['skipped_because']}. Means cover the rest."
        )
    for extra, value in extras.items():
        if value is not None and not np.isnan(value):
            grid.put(config, seed, extra, Entry(value))


def _put_difficulty(grid: Grid, config: Config, seed: int | None, columns: dict[Key, dict[str, np.ndarray]]) -> None:
    """Table 4: each row's own images, ranked by their fixations and cut in thirds."""
    rows: dict[str, list[Key]] = {"clean": [CLEAN], "pgdl2": [("attack", "pgdl2")]}
    rows |= {name: [("corruption", name, level) for level in SEVERITIES] for name in CORRUPTION_SUITE}
    for name, keys in rows.items():
        if not all(key in columns for key in keys):
            continue
        fixation, correct = (np.concatenate([columns[key][part] for key in keys]) for part in ("fixation", "correct"))
        # Stored order is by severity and class, which must not decide ties.
        shuffled = np.random.default_rng(0).permutation(len(correct))
        ranked = correct[shuffled[fixation[shuffled].argsort(kind="stable")]]
        flags = tuple(dict.fromkeys(flag for key in keys for flag in grid.entries[config][seed][key].flags))
        for third, part in zip(THIRDS, np.array_split(ranked, 3), strict=True):
            if len(part):
                grid.put(config, seed, ("difficulty", name, third), Entry(100 * float(part.mean()), flags=flags))
