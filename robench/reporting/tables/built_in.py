"""The tables of every report: its leaderboard, and one for each kind of result."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from robench.core.condition import ACCURACY, ALL_ATTACKS, ALL_CORRUPTIONS, BEFORE_ATTACK, BEFORE_CORRUPTION, Key
from robench.core.flags import Audit
from robench.core.keywords import group_by
from robench.reporting.table import TABLES, Table, TableKind
from robench.reporting.weaknesses import confusion_table, gists
from robench.results.grid import GMACS, Cell, Config, Grid, number_format_for
from robench.results.measurement import Measurement, all_measurements
from robench.results.metric import COST, METRICS, PERCENT, RATIO, THREE_DIGITS, Metric, NumberFormat
from robench.results.metrics.built_in import certified_accuracy, mce_of, why_no_mce


@dataclass(frozen=True)
class Headline:
    """One number that sums up a measurement."""

    title: str
    measurement: Measurement
    keys: tuple[Key, ...]

    @property
    def metric(self) -> Metric:
        return headline_metric(self.measurement)

    def cell(self, grid: Grid, config: Config) -> Cell | None:
        return grid.cell(config, *self.keys, metric=None if grid.published else self.metric)


def headline_metric(measurement: Measurement) -> Metric:
    """An accuracy, or else what the paired tests compare, lest the leaderboard and a verdict seem to disagree."""
    is_accuracy = measurement.metric == Measurement.metric
    return METRICS[measurement.metric if is_accuracy else measurement.tested_metric or measurement.metric]


def headlines(grid: Grid) -> Iterator[Headline]:
    """A suite's mean, and each result of any other measurement."""
    for measurement in all_measurements():
        if measurement.is_suite:
            yield Headline(
                measurement.title, measurement, next(iter(measurement.means.values()), ((measurement.kind,),))
            )
        else:
            title = title_in_metric(measurement.title, headline_metric(measurement))
            for key in grid.keys(measurement.kind):
                yield Headline(title_with_settings(title, key, grid), measurement, (key,))


def title_in_metric(title: str, metric: Metric) -> str:
    """As in "Worst case", "Mean radius" or "Clean GMACs". An accuracy goes without saying."""
    if metric.name == Measurement.metric:
        return title
    if title.lower() in metric.title.lower():
        return metric.title
    return f"{title} {metric.title.lower() if metric.title[1:].islower() else metric.title}"


def title_with_settings(title: str, key: Key, grid: Grid) -> str:
    """For a result that stands alone. Its images are named only where others with its settings have different ones."""
    kind, settings, images, *_ = key
    has_twins = sum(other[1] == settings for other in grid.keys(str(kind))) > 1
    return ", ".join(filter(None, [title, str(settings)])) + (f" ({images})" if has_twins else "")


def accuracies(grid: Grid, config: Config | None) -> dict[str, Cell | None]:
    return {
        "Clean": grid.cell(config, ACCURACY),
        "Attacks": grid.cell(config, *ALL_ATTACKS),
        "Corruptions": grid.cell(config, *ALL_CORRUPTIONS),
        "Tinted training": grid.cell(config and config.tinted_twin, ACCURACY),
    }


def leaderboard(grid: Grid) -> Table:
    """It has only the columns in which something is measured."""
    kinds = [measurement.kind for measurement in all_measurements()]
    table = Table.about(grid, "Leaderboard", "Accuracy (%), unless a column names another metric.", ("Model",), *kinds)
    configs = grid.configs()
    columns, parts = [], {gist.keys[0][0]: gist for gist in gists(grid)}
    for each in headlines(grid):
        title, cells = each.title, [each.cell(grid, config) for config in configs]
        if not any(cells) and (gist := parts.get(each.measurement.kind)):  # only a part of the suite was run
            title, cells = gist.title, [grid.cell(config, *gist.keys) for config in configs]
        columns.append((title, each.metric, cells))
    columns.append(
        ("Tinted training", METRICS["accuracy"], [grid.cell(each.tinted_twin, ACCURACY) for each in configs])
    )
    columns.append(("GMACs", METRICS["gmacs"], [grid.cell(config, GMACS) for config in configs]))
    table.rows = [(config.label,) for config in configs]
    for title, metric, cells in columns:
        if any(cells):
            table.metrics["", title] = metric
            for config, cell in zip(configs, cells, strict=True):
                table.set((config.label,), ("", title), cell, number_format_for(metric, cells))
    return table


def attack_table(grid: Grid, title: str, models: Mapping[str, Config], rows: Mapping[str, Sequence[Key]]) -> Table:
    table = Table.about(grid, title, "Accuracy (%) under each attack.", ("Attack",), "attack")
    if "mean" in rows:
        table.legend.append("The mean is of the 13 standard attacks at the preset's own settings. It is no worst case.")
    methods = {}
    for name, keys in rows.items():
        for label, config in models.items():
            table.set((name,), ("", label), cell := grid.cell(config, *keys))
            if cell and cell.sources and len(keys) == 1:
                methods[name] = cell.sources[0].method
    for name, method in methods.items():
        table.say((name,), "Settings", method)
    return table


def measured_attacks(grid: Grid) -> Table:
    rows: dict[str, Sequence[Key]] = {str(key[1]): [key] for key in grid.keys("attack") if key != BEFORE_ATTACK}
    if any(grid.average(config, *ALL_ATTACKS) for config in grid.entries):
        rows["mean"] = ALL_ATTACKS
    models = {config.full_label: config for config in grid.all_configs() if grid.keys("attack", [config])}
    return attack_table(grid, "Attacks", models, rows and {"clean": [BEFORE_ATTACK], **rows})


def measured_corruptions(grid: Grid) -> Table:
    table = Table.about(grid, "Corruptions", "Accuracy (%) at each severity.", ("Corruption", "Model"), "corruption")
    keys = [key for key in grid.keys("corruption") if key != BEFORE_CORRUPTION]
    table.columns = {("Severity", str(level)): PERCENT for level in sorted({key[2] for key in keys})}
    for config, key in product(grid.all_configs(), keys):
        if cell := grid.cell(config, key):
            table.set((str(key[1]), config.full_label), ("Severity", str(key[2])), cell)
    table.rows.sort(key=lambda row: row[0])
    return table


TABLES.add(TableKind("attacks", measured_attacks, "It needs robench attack."))
TABLES.add(TableKind("corruptions", measured_corruptions, "It needs robench corrupt."))
TABLES.add(TableKind("confusions", confusion_table, "No stored result has an image that was taken for another class."))


COMPUTE_COLUMNS: Sequence[tuple[tuple[str, str], Callable[[Audit], float | None], NumberFormat]] = (
    (("Fixation", "Clean"), lambda audit: audit.compute.clean_fixation if audit.compute else None, RATIO),
    (("Fixation", "Attacked"), lambda audit: audit.compute.attacked_fixation if audit.compute else None, RATIO),
    (("GMACs", "Clean"), lambda audit: audit.compute.clean_gmacs if audit.compute else None, COST),
    (("GMACs", "Attacked"), lambda audit: audit.compute.attacked_gmacs if audit.compute else None, COST),
)


def worst_case_table(grid: Grid) -> Table:
    caption = "Accuracy (%) when an image must survive every attack within the bound."
    table = Table.about(grid, "Worst case", caption, ("Threat model", "Model"))
    for key in grid.keys("audit"):
        for config in grid.all_configs():
            if cell := grid.cell(config, key):
                row = (f"{key[1]}; {key[2]}", config.full_label)
                table.set(row, ("Accuracy", "Clean"), _detail(cell, lambda audit: audit.clean_accuracy), PERCENT)
                table.set(row, ("Accuracy", "Worst case"), cell)
                for column, read, digits in COMPUTE_COLUMNS:
                    if detail := _detail(cell, read):
                        table.set(row, column, _on_probed_images(detail), digits)
    if COMPUTE_COLUMNS[0][0] in table.columns:
        table.legend.append(
            "'Attacked' is after an attack within the same bound that tries to raise the model's compute. "
            "It and 'Clean' beside it are of the few images that an audit's checks probe."
        )
    return table


def _detail(worst_case: Cell, read: Callable[[Audit], float | None]) -> Cell | None:
    """The mean over the seeds of something that their audits stored."""
    audits = [result.stored_parts[0].details.audit for result in worst_case.sources]
    values = [value for audit in audits if audit and (value := read(audit)) is not None]
    if len(values) < len(audits):
        return None
    std = float(np.std(values, ddof=1)) if len(values) > 1 else None
    return Cell(float(np.mean(values)), std, len(values), sources=worst_case.sources)


TABLES.add(TableKind("worst_case", worst_case_table, "It needs robench audit.", headline=True))


def _on_probed_images(cell: Cell) -> Cell:
    probed = cell.sources[0].columns("probed").get("probed")
    return cell if probed is None else replace(cell, images=int(probed.sum()), part="that the audit's checks probed")


RADIUS_COLUMNS = {"Median": "median_radius", "Mean": "mean_radius"}


def radius_table(grid: Grid) -> Table:
    caption = "The size of each image's smallest adversarial perturbation, where a misclassified image counts as 0."
    table = Table.about(grid, "Radius", caption, ("Norm", "Model"))
    table.legend.append("Pixels run from 0 to 1, so 1/255 is one grey level.")
    # Each norm has a unit of its own, and so columns of its own.
    by_norm = group_by(grid.keys("radius"), lambda key: grid.condition_at(key).settings["norm"])
    for norm, keys in by_norm.items():
        places = [(key, config) for key in keys for config in grid.all_configs() if grid.average(config, key)]
        cells = {
            (place, title): grid.cell(place[1], place[0], metric=METRICS[name])
            for place in places
            for title, name in RADIUS_COLUMNS.items()
        }
        digits = number_format_for(METRICS["mean_radius"], list(cells.values()))
        for ((key, config), title), cell in cells.items():
            table.set(
                (f"{key[1]}; {key[2]}", config.full_label), (norm if len(by_norm) > 1 else "", title), cell, digits
            )
    return table


TABLES.add(TableKind("radii", radius_table, "It needs robench radius.", headline=True))


def certified_table(grid: Grid) -> Table:
    caption = "Accuracy (%) of the smoothed classifier that is certified at each L2 radius, and the median radius."
    table = Table.about(grid, "Certified accuracy", caption, ("Smoothing", "Model"))
    rows = {}
    for key in grid.keys("certified"):
        for config in grid.all_configs():
            if average := grid.average(config, key):
                result = average.sources[0]
                row = (f"{key[1]}; {key[2]}", config.full_label)
                rows[row] = config, key
                for radius in result.measurement.radii_shown(result.identity.condition):
                    cell = grid.cell(config, key, metric=certified_accuracy(radius))
                    table.set(row, ("Certified at", f"{radius:g}"), cell)
    table.columns = dict(sorted(table.columns.items(), key=lambda each: float(each[0][1])))
    for row, (config, key) in rows.items():
        table.set(row, ("Radius", "Median"), grid.cell(config, key, metric=METRICS["median_radius"]), THREE_DIGITS)
    return table


TABLES.add(TableKind("certified", certified_table, "It needs robench certify.", headline=True))


def corruption_error_table(grid: Grid) -> Table:
    caption = "The raw error (%) is 100 minus the mean accuracy over 15 corruptions at 5 severities."
    table = Table.about(grid, "Corruption error", caption, ("Model",), "corruption")
    for config in grid.configs():
        if not (mean := grid.cell(config, *ALL_CORRUPTIONS)):
            continue
        low, high = (None if bound is None else 100 - bound for bound in (mean.high, mean.low))
        error = replace(mean, mean=100 - mean.mean, low=low, high=high, sample=None)
        table.set((config.label,), ("", "Raw error"), error)
        if _has_mce(grid, config):
            clean = grid.cell(config, BEFORE_CORRUPTION) or grid.cell(config, ACCURACY)
            mce = Cell(mce_of(grid, config), seeds=mean.seeds, flags=mean.flags, sources=mean.sources)
            relative = clean and Cell(
                mce_of(grid, config, clean), flags=mean.flags, sources=mean.sources + clean.sources
            )
            table.set((config.label,), ("", "mCE"), mce)
            table.set((config.label,), ("", "Relative mCE"), relative)
    if ("", "mCE") in table.columns:
        table.legend.append(
            "mCE divides each corruption's error by AlexNet's. Relative mCE first subtracts the clean errors."
        )
    else:
        table.legend.append("There is no mCE, which is defined for ImageNet's 1000 classes in the imagenet-c flavor.")
    return table


def _has_mce(grid: Grid, config: Config) -> bool:
    average = grid.average(config, ALL_CORRUPTIONS[0])
    if not average or not (result := average.entries[0].result):
        return False
    identity = result.identity
    return not why_no_mce(identity.sample.classes, identity.outputs, str(identity.condition.variant))


TABLES.add(TableKind("corruption_error", corruption_error_table, "It needs all 75 corruption cells."))
