"""The paper's Tables 1-8, and which models stand in them.

1. 15 corruptions by 5 severities and their average, for DeiT, FDT at the budget nearest 0.5, and other models.
2. By budget: Acc., Adv. (the mean of the 13 attacks), Corr. (the mean of the 75 cells), Shct. (the clean accuracy of
   the tinted run), effective fixation and GMACs. The gain in accuracy is the mean of 100 (FDT / DeiT - 1) over the
   four, and likewise in GMACs.
3. By size: GMACs, Acc., Adv., Corr., and the gain over those three accuracies.
4. Accuracy in thirds by fixations per image. Each row is ranked on its own perturbed images, with severities pooled and
   ties broken at random. The paper leaves this open, but its contrast row reverses, which suggests it.
5. Attacks by model, trained plain.
6. The same, trained tinted.
7. Corruptions and severities by model, trained plain.
8. The same, trained tinted.

Tables 1, 2 and 4 use the size that has the most configurations, in place of the paper's S. In a report they take the
place of `attacks` and `corruptions`. On a data set called `imagenet100`, the page and the CSV files set the published
value beside each measured one.

`robench report --published` runs the paper's Tables 5-8 through this aggregation, into `reports/published/`. Of the 244
cells of its Tables 1-3 that follow from them, 240 agree within 0.1. The other four come from one slip: Table 3 swaps
Corr. for FDT-S and FDT-B, and their gains with it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from statistics import fmean

import numpy as np

from robench.core.condition import (
    ACCURACY,
    ALL_ATTACKS,
    ALL_CORRUPTIONS,
    ATTACK_SUITE,
    BEFORE_CORRUPTION,
    CORRUPTION_SUITE,
    FAMILIES,
    SEVERITIES,
    UNCORRUPTED,
    Key,
)
from robench.core.zoo import DEFAULT_BUDGET, RunName, size_of, split_method, with_method
from robench.reporting.table import Row, Table, TableKind
from robench.reporting.tables.built_in import accuracies, attack_table
from robench.results.grid import GMACS, Cell, Config, Entry, Grid
from robench.results.metric import CHANGE, COST, RATIO, mean_per_image
from robench.results.query import RunKey
from robench.results.statistics import mean_difference, over_images_and_seeds, seed_difference

BASELINE = "deit"


def main_size(grid: Grid) -> str | None:
    """The size that was measured most, which takes the place of the paper's S."""
    sizes = [size for config in grid.entries if (size := size_of(config.model))]
    return max(sorted(set(sizes)), key=lambda size: (sizes.count(size), size == "s"), default=None)


def by_budget(grid: Grid) -> list[Config]:
    """The main size at every budget, trained plain or tinted, and every model from outside the zoo."""
    plain, sizes = {replace(config, tinted=False) for config in grid.entries}, (main_size(grid), None)
    return sorted((config for config in plain if size_of(config.model) in sizes), key=lambda config: config.order)


def by_size(grid: Grid) -> list[Config]:
    """Every model at its budget nearest to the paper's default."""
    configs = grid.configs()

    def distance(config: Config) -> tuple[float, float]:
        return abs((config.budget or DEFAULT_BUDGET) - DEFAULT_BUDGET), config.budget or 0

    return [c for c in configs if distance(c) == min(distance(other) for other in configs if other.model == c.model)]


def headline(grid: Grid) -> list[Config]:
    return [config for config in by_size(grid) if size_of(config.model) in (main_size(grid), None)]


def baseline_of(grid: Grid, config: Config) -> Config | None:
    """The DeiT, trained in the same way, that a zoo model's gains are measured against."""
    name = with_method(f"{BASELINE}-{size_of(config.model)}", split_method(config.model)[1])
    baseline = Config(name, tinted=config.tinted, qualifier=config.qualifier)
    return baseline if baseline in grid.entries else None


def gain(own: Sequence[Cell | None], baseline: Sequence[Cell | None]) -> Cell | None:
    """The mean of 100 * (own / baseline - 1). Empty unless every term is measured and defined."""
    pairs = [(mine, theirs) for mine, theirs in zip(own, baseline, strict=True) if mine and theirs and theirs.mean]
    if len(pairs) < len(own):
        return None
    flags = tuple(dict.fromkeys(flag for pair in pairs for cell in pair for flag in cell.flags))
    sources = tuple(source for pair in pairs for cell in pair for source in cell.sources)
    return Cell(fmean(100 * (mine.mean / theirs.mean - 1) for mine, theirs in pairs), flags=flags, sources=sources)


def clean_gain(grid: Grid, own: Config, baseline: Config | None) -> Cell | None:
    """The gain in clean accuracy, with its 95% interval over images and seeds together."""
    cell = gain([grid.cell(own, ACCURACY)], [grid.cell(baseline, ACCURACY)])
    first, second = grid.average(own, ACCURACY), grid.average(baseline, ACCURACY)
    if not (cell and first and second and first.scores) or own == baseline:
        return cell
    # The delta method: a ratio r varies like (first - r * second) / mean(second).
    ratio, scale = 1 + cell.mean / 100, 100 / second.per_seed.mean()
    over_images = mean_difference(100 * mean_per_image(first.scores), 100 * ratio * mean_per_image(second.scores))
    overall = over_images_and_seeds(over_images, seed_difference(first.per_seed, ratio * second.per_seed))
    half_width = scale * (overall.high - overall.low) / 2
    return replace(cell, low=cell.mean - half_width, high=cell.mean + half_width)


def counterparts(runs: set[RunName]) -> set[RunName]:
    """Each of `runs` in the other architecture, and in both tints. The paper has plain training alone."""
    runs = {run for run in runs if not split_method(run.model)[1]}
    families = set(runs)
    for run in runs:
        if size := size_of(run.model):
            families.add(replace(run, model=f"{BASELINE}-{size}", budget=None))
            if not any(other.model == f"fdt-{size}" for other in runs):
                families.add(replace(run, model=f"fdt-{size}", budget=DEFAULT_BUDGET))
    return {replace(run, tinted=tinted) for run in families for tinted in (False, True)}


def unequal_recipes(configs: Mapping[RunKey, Config]) -> list[str]:
    """Gains compare runs of one size, and mean little if those were trained in different ways."""
    recipes: dict[tuple[str, str], set[str | None]] = {}
    for (model, _), config in configs.items():
        if size := size_of(config.model):
            recipes.setdefault((size, config.qualifier + split_method(config.model)[1]), set()).add(model.recipe)
    return [
        f"The runs of size {size} were not all trained under one recipe, so their gains compare more than the models."
        for (size, _), used in recipes.items()
        if len(used) > 1
    ]


THIRDS = ("easy", "medium", "hard")
DIFFICULTY_ROWS: dict[str, list[Key]] = {
    "clean": [ACCURACY],
    "pgdl2": [("attack", "pgdl2")],
    **{name: [("corruption", name, level) for level in SEVERITIES] for name in CORRUPTION_SUITE},
}


def add_difficulty(grid: Grid) -> None:
    """Table 4's values: each row's own images, ranked by their fixations and cut in thirds."""
    for config in by_size(grid):
        for run in grid.entries[config].values():
            for name, keys in DIFFICULTY_ROWS.items():
                if run.keys() >= set(keys):
                    run |= {("difficulty", name, third): entry for third, entry in _thirds([run[key] for key in keys])}


def _thirds(entries: list[Entry]) -> Iterator[tuple[str, Entry]]:
    columns = [entry.result.columns("fixation", "correct") if entry.result else {} for entry in entries]
    if not all("fixation" in each for each in columns):
        return
    fixation, correct = (np.concatenate([each[part] for each in columns]) for part in ("fixation", "correct"))
    # Stored order is by severity and class, which must not decide ties.
    shuffled = np.random.default_rng(0).permutation(len(correct))
    ranked = correct[shuffled[fixation[shuffled].argsort(kind="stable")]]
    flags = tuple(dict.fromkeys(flag for entry in entries for flag in entry.flags))
    sources = tuple(filter(None, (entry.result for entry in entries)))
    pooled = f", with {len(entries)} severities pooled" if len(entries) > 1 else ""
    for third, part in zip(THIRDS, np.array_split(ranked, 3), strict=True):
        if len(part):
            which = f"that are the {third} third by their fixations{pooled}"
            yield (
                third,
                Entry(100 * float(part.mean()), flags=flags, derived_from=sources, images=len(part), part=which),
            )


FIXATION: Key = ("fixation",)
ATTACK_ROWS: dict[str, Sequence[Key]] = {name: [("attack", name)] for name in ("clean", *ATTACK_SUITE)}
ATTACK_ROWS["mean"] = ALL_ATTACKS
ABBREVIATIONS = (
    "Acc. is the clean accuracy, Adv. the mean over 13 fixed attacks, which is no worst case, and Corr. the mean over "
    "15 corruptions at 5 severities."
)


def _accuracies(grid: Grid, config: Config | None) -> dict[str, Cell | None]:
    return dict(zip(("Acc.", "Adv.", "Corr.", "Shct."), accuracies(grid, config).values(), strict=True))


def corruption_rows(grid: Grid) -> list[tuple[str, str]]:
    """Family and name of the standard corruptions, and then of any that a user added."""
    added = sorted({str(key[1]) for key in grid.keys("corruption")} - {*CORRUPTION_SUITE, "clean"})
    return [(family, name) for family, names in FAMILIES.items() for name in names] + [
        ("added", name) for name in added
    ]


def table1(grid: Grid) -> Table:
    about = "Accuracy (%) at severities 1 to 5."
    table = Table.about(grid, "Table 1. Natural corruptions", about, ("Family", "Corruption"), "corruption")
    for family, name in [*corruption_rows(grid), ("", "average")]:
        for config in headline(grid):
            for level in SEVERITIES:
                keys = [("corruption", each, level) for each in ([name] if family else CORRUPTION_SUITE)]
                table.set((family, name), (config.label, str(level)), grid.cell(config, *keys))
    return table


def table2(grid: Grid) -> Table:
    has_zoo = main_size(grid) is not None
    has_tinted = has_zoo or bool(grid.configs(tinted=True))  # pretrained models have no tinted run
    title = "Effect of the budget" if has_zoo else "Accuracy, robustness and compute"
    caption = "Accuracy (%) on clean, attacked and corrupted images, and the cost of a clean image."
    table = Table.about(grid, f"Table 2. {title}", caption, ("Model",), "clean", "attack", "corruption")
    table.legend.append(ABBREVIATIONS)
    if has_tinted:
        table.legend.append("Shct. is the clean accuracy after training on tinted images.")
    if has_zoo or grid.keys("fixation"):
        table.legend.append("Eff. fix. is the share of patches on which the model does its full work.")
    if has_zoo:
        table.legend.append(
            "Gains (%) are relative to DeiT of the same size and training. That in Acc. is the mean gain of all four "
            "accuracies, so it can be positive where the clean one is lower."
        )
    for config in by_budget(grid):
        row, own, baseline = (config.label,), _accuracies(grid, config), baseline_of(grid, config)
        for name, cell in own.items():
            if name != "Shct." or has_tinted:
                table.set(row, ("Accuracy", name), cell)
        if has_zoo or grid.keys("fixation"):
            table.set(row, ("", "Eff. fix."), grid.cell(config, FIXATION), RATIO)
        table.set(row, ("", "GMACs"), grid.cell(config, GMACS), COST)
        if has_zoo:
            table.set(row, ("Gain", "Acc."), gain([*own.values()], [*_accuracies(grid, baseline).values()]), CHANGE)
            table.set(row, ("Gain", "GMACs"), gain([grid.cell(config, GMACS)], [grid.cell(baseline, GMACS)]), CHANGE)
    return table


def table3(grid: Grid) -> Table:
    caption = "Accuracy (%) and the cost of a clean image, for each size of model."
    table = Table.about(grid, "Table 3. Effect of model size", caption, ("Model",), "clean", "attack", "corruption")
    table.legend.append(ABBREVIATIONS)
    if main_size(grid):
        table.legend.append("The gain (%) is the mean over the three, against DeiT of the same size and training.")
    names = ("Acc.", "Adv.", "Corr.")
    for config in by_size(grid):
        row, own, baseline = (config.label,), _accuracies(grid, config), _accuracies(grid, baseline_of(grid, config))
        table.set(row, ("", "GMACs"), grid.cell(config, GMACS), COST)
        for name in names:
            table.set(row, ("Accuracy", name), own[name])
        if main_size(grid):
            table.set(
                row, ("Gain", "Acc."), gain([own[name] for name in names], [baseline[name] for name in names]), CHANGE
            )
    return table


def table4(grid: Grid) -> Table:
    caption = "Accuracy (%) on the thirds of each row's images with the fewest (easy) to the most (hard) fixations."
    kinds = ("clean", "attack", "corruption")
    table = Table.about(grid, "Table 4. Accuracy by difficulty", caption, ("Family", "Condition"), *kinds)
    table.legend.append(
        "A fixation is a patch on which the model does its full work. A corruption's severities are pooled."
    )
    rows = [("", "clean"), ("attack", "pgdl2"), *((family, n) for family, names in FAMILIES.items() for n in names)]
    gated = [config for config in by_size(grid) if config.budget is not None or grid.keys("difficulty", [config])]
    for family, name in rows:
        for config in [config for config in gated if config in headline(grid)] or gated:
            for third in THIRDS:
                table.set((family, name), (config.label, third), grid.cell(config, ("difficulty", name, third)))
    return table


def attack_rows(grid: Grid, configs: Sequence[Config]) -> dict[str, Sequence[Key]]:
    """The standard attacks and their mean, and then any that ran with other settings or that a user added."""
    return ATTACK_ROWS | {str(key[1]): [key] for key in grid.keys("attack", configs)}


def _attack_table(grid: Grid, number: int, tinted: bool) -> Table:
    title, configs = f"Table {number}. Attacks, {'tinted' if tinted else 'untinted'} training", grid.configs(tinted)
    return attack_table(grid, title, {config.label: config for config in configs}, attack_rows(grid, configs))


def _corruption_table(grid: Grid, number: int, tinted: bool) -> Table:
    title = f"Corruptions, {'tinted' if tinted else 'untinted'} training"
    about = "Accuracy (%), where 'uncorrupted' is the crop that the corruptions start from."
    table = Table.about(grid, f"Table {number}. {title}", about, ("Corruption", "Severity"), "corruption")
    rows: dict[Row, Sequence[Key]] = {(UNCORRUPTED.shown_name, "0"): [BEFORE_CORRUPTION]}
    for (_, name), level in product(corruption_rows(grid), SEVERITIES):
        rows[name, str(level)] = [("corruption", name, level)]
    for row, keys in (rows | {("mean", "1-5"): ALL_CORRUPTIONS}).items():
        for config in grid.configs(tinted):
            table.set(row, ("", config.label), grid.cell(config, *keys))
    return table


PAPER_TABLES = (
    TableKind("table1", table1),
    TableKind("table2", table2, headline=True),
    TableKind("table3", table3, headline=True),
    TableKind("table4", table4, "It needs a model with gates, such as FDT."),
    TableKind("table5", partial(_attack_table, number=5, tinted=False)),
    TableKind(
        "table6",
        partial(_attack_table, number=6, tinted=True),
        "It needs attacks on a model trained with a tint.",
    ),
    TableKind("table7", partial(_corruption_table, number=7, tinted=False)),
    TableKind(
        "table8",
        partial(_corruption_table, number=8, tinted=True),
        "It needs corruptions on a model trained with a tint.",
    ),
)
