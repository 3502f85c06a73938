"""Which models stand in the paper's tables, and against which they are measured."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from robench.core.condition import ACCURACY
from robench.core.zoo import DEFAULT_BUDGET, RunName, size_of, split_method, with_method
from robench.results.grid import Cell, Config, Grid
from robench.results.metric import mean_per_image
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
