"""What the command of each measurement prints of its rows, as lines of text and tables."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields
from functools import partial
from typing import Any

import click
import numpy as np
import pandas as pd

from robench.attacks.conditions import settings_in_words
from robench.attacks.definition import ATTACKS
from robench.cli.printing import echo, print_classes, print_json
from robench.core.commands import command_line
from robench.core.condition import ALL_ATTACKS, ALL_CORRUPTIONS, BEFORE_CORRUPTION, UNCORRUPTED, Settings
from robench.core.flags import ANSWERED_BY_ADAPTING, UNKNOWN, meaning_of
from robench.core.model_spec import ModelSpec
from robench.core.threat import DEFAULT_KIND, THREATS, exact_eps, in_levels, radius_in_words
from robench.core.workspace import Workspace
from robench.reporting.table import NUMERALS, Row, Table
from robench.results.current import read_all_sets
from robench.results.grid import Cell, Config, Entry, Grid
from robench.results.measurement import Measurement, measurement_of
from robench.results.metric import METRICS, PERCENT, RATIO, THREE_DIGITS, NumberFormat, radius_format
from robench.results.metrics.built_in import mce_of, why_no_mce
from robench.results.summary import condition_of

# In a suggested command, a list repeats its flag, whereas a tuple such as `mean` is one value.
LISTS = ("model", "plugin", "transfer_from")


# What an audit of the same models on the same images must be told again.
SHARED_KEYWORDS = (
    *(field.name for field in fields(ModelSpec)),
    *("data", "limit", "eval_seed", "restrict_classes", "skip_unreadable", "transfer_from", "plugin", "device", "root"),
)
BOUNDS_SHOWN = 10

Lines = Iterator[str | Table]


def print_measured(measurement: Measurement, rows: pd.DataFrame, keywords: Settings, as_json: bool) -> None:
    """Print the rows, and draw the measurement's figure. `keywords` are those of the command."""
    workspace = Workspace.at(keywords["root"])
    if as_json:
        print_json(rows)
    else:
        repeated = {name: list(value) if name in LISTS else value for name, value in keywords.items()}
        texts: dict[str, Callable[[pd.DataFrame], Lines]] = {
            "attack": partial(attack_text, keywords=repeated | {"root": workspace.argument}),
            "corrupt": corruption_text,
            "audit": audit_text,
            "radius": radius_text,
            "certify": certify_text,
        }
        echo(*texts.get(measurement.name, plain_text)(rows))
        if "queries" in rows:
            echo(f"Queries, each of one image: {rows['queries'].sum():,}")
        if "per_class" in rows:
            stored_set = next(read_all_sets(workspace, rows["data"].iloc[0]))
            for _, keys in rows.groupby("model", sort=False)["key"]:
                echo("")
                print_classes(stored_set, [each for each in stored_set.results if each.identity.key in set(keys)])
    if name := measurement.figure or _figure_of_attacks(rows):
        from robench.reporting.figure import write_figure  # matplotlib is slow to import

        if path := write_figure(name, workspace, rows["data"].iloc[0], set(rows["key"])):
            click.echo(f"Figure: {path}", err=True)


def _figure_of_attacks(rows: pd.DataFrame) -> str | None:
    """Accuracy against epsilon, where an attack ran at several, or else against Square's queries."""
    bounds = {(row.condition, row.settings["eps"]) for row in rows.itertuples() if "eps" in row.settings}
    if len(bounds) > len(dict(bounds)):
        return "sweep"
    return "queries" if "median_queries" in rows else None


def plain_text(rows: pd.DataFrame) -> Lines:
    """A line for each row, for a measurement that has no text of its own."""
    metric = METRICS[measurement_of(rows["kind"].iloc[-1]).metric]
    table = Table("", "", ("model", "data", "settings"))
    for row in rows.itertuples():
        name = (row.model, row.data, row.changes, row.key)  # two models may have one name
        if metric.name == Measurement.metric:
            _set_scores(table, name, row)
        else:
            table.say(name, "images", str(row.n), NUMERALS)
            table.set(name, ("", metric.heading.lower()), _cell(getattr(row, metric.name)), THREE_DIGITS)
        table.say(name, "", _remark(row))
    yield table
    yield from _explained_columns(rows)


def _set_scores(table: Table, name: Row, row: Any) -> None:
    table.say(name, "correct", f"{row.correct}/{row.n}" if row.n else "", NUMERALS)
    table.set(name, ("", "accuracy"), _cell(row.accuracy))
    table.say(name, "95% interval", f"{row.ci_low:.1f} to {row.ci_high:.1f}" if row.n else "", NUMERALS)
    table.set(name, ("", "GMACs"), _cell(row.gmacs), NumberFormat("{:.4g}".format))
    table.set(name, ("", "fixation"), _cell(row.fixation), RATIO)


def _cell(value: float | None) -> Cell | None:
    return None if value is None or pd.isna(value) else Cell(value)


def _remark(row: Any) -> str:
    if pd.notna(row.skipped_because):
        return f"skipped: {row.skipped_because}"
    return f"FLAGGED: {'; '.join(row.flags)}" if row.flags else ""


def _explained_columns(rows: pd.DataFrame) -> Lines:
    """Explain the column that only some models have."""
    if rows["fixation"].notna().any():
        yield f"Fixation: {METRICS['fixation'].meaning[0].lower()}{METRICS['fixation'].meaning[1:]}"


def _grid_of(rows: pd.DataFrame) -> Grid:
    """The rows, to be averaged as a report averages them. Each run is a configuration."""
    grid = Grid(rows["data"].iloc[0])
    for row in rows.itertuples():
        entry = Entry(row.accuracy if row.n else None, flags=tuple(row.flags))
        grid.put(Config(row.model), None, condition_of(row).key, entry)
    return grid


def attack_text(rows: pd.DataFrame, keywords: Settings) -> Lines:
    for model, own in rows.groupby("model", sort=False):
        yield from _one_model(str(model), own)
    yield from _transfer_matrices(rows)
    yield from _explained_columns(rows)
    yield from _audit_command(rows, keywords)


def _name(row: Any) -> str:
    return f"{row.condition} {row.changes}".strip()


def _attacks(rows: pd.DataFrame) -> pd.DataFrame:
    """Those that ran, the strongest first."""
    return rows[(rows["kind"] == "attack") & (rows["n"] > 0)].sort_values("accuracy", kind="stable")


def _one_model(model: str, rows: pd.DataFrame) -> Lines:
    def settings(row: Any) -> str:
        if row.kind != "attack":
            return ""
        reached = f", {row.target_success:.1f}% reach their target" if row.settings.get("targeted") and row.n else ""
        median = getattr(row, "median_queries", None)
        queries = f", a success took {median:g} queries (median)" if pd.notna(median) else ""
        return settings_in_words(row.condition, row.settings) + reached + queries

    yield f"\n{model} on {rows['data'].iloc[0]}, with the preset '{rows['variant'].iloc[-1]}'"
    if len(attacks := _attacks(rows)) > 1:
        lowest = attacks[attacks["correct"] == attacks["correct"].iloc[0]]
        first = next(lowest.itertuples())
        ties = f" (as do {len(lowest) - 1} more)" if len(lowest) > 2 else " (as does 1 more)" * (len(lowest) - 1)
        yield f"The strongest attack, {_name(first)}, leaves {first.accuracy:.1f}%{ties}."
    table = Table("", "", ("attack",))
    for row in rows.itertuples():
        _set_scores(table, name := (_name(row), row.key), row)
        table.say(name, "settings", settings(row))
        table.say(name, "", _remark(row))
    yield table
    if mean := _grid_of(rows).average(Config(model), *ALL_ATTACKS):
        yield (
            f"The mean of {len(mean.entries)} is {mean.per_seed[0]:.1f}{' (FLAGGED)' if mean.flags else ''}. That is "
            "the measure of the Foveated Dynamic Transformer (FDT) paper. It averages weak attacks with strong ones, "
            "and is no worst case."
        )


def _transfer_matrices(rows: pd.DataFrame) -> Lines:
    """For each attack, the models that it was made on by those that it was scored on."""
    transfers = rows.assign(source=[settings.get("source") for settings in rows["settings"]]).dropna(subset="source")
    if len(transfers[["source", "model"]].drop_duplicates()) < 2:
        return
    attacks = [_name(row).removesuffix(f"from {row.source}").strip() for row in transfers.itertuples()]
    for attack, own in transfers.groupby(pd.Series(attacks, transfers.index), sort=False):
        table = Table(f"\n{attack}: accuracy (%) of each target", "", ("made on",))
        for row in own.itertuples():
            table.set((row.source,), ("", row.model), _cell(row.accuracy))
        yield table


def _audit_command(rows: pd.DataFrame, keywords: Settings) -> Lines:
    """At the threat of the strongest bounded attack, in L-infinity if there is one."""
    bounded = [row for row in _attacks(rows).itertuples() if ATTACKS[row.condition].norm and row.settings.get("eps")]
    threats = [(row.settings.get("norm", ATTACKS[row.condition].norm), row.settings["eps"]) for row in bounded]
    norm, eps = min(threats, key=lambda threat: threat[0] != DEFAULT_KIND, default=(DEFAULT_KIND, None))
    shared = {name: keywords.get(name) for name in SHARED_KEYWORDS}
    threat = {"norm": None if norm == DEFAULT_KIND else norm, "eps": eps and exact_eps(float(eps))}
    yield "\nAnother attack may leave less. For the worst case, and a check that gradients work:"
    yield "  " + command_line("audit", fast=True, **threat, **shared)


def corruption_text(rows: pd.DataFrame) -> Lines:
    for model, own in rows.groupby("model", sort=False):
        last = own.iloc[-1]
        title = f"\n{model} on {last['data']}: accuracy (%) on {last['n']} images, {last['variant']}"
        table, corrupted = Table(title, "", ("severity",)), own[own["severity"] > 0]
        table.columns = {("", str(severity)): PERCENT for severity in sorted(set(corrupted["severity"]))}
        for row in corrupted.itertuples():
            table.set((row.condition,), ("", str(row.severity)), _cell(row.accuracy))
        yield table
        for row in own[own["severity"] == 0].itertuples():
            yield f"{UNCORRUPTED.shown_name}: {row.accuracy:.1f} (95% interval {row.ci_low:.1f} to {row.ci_high:.1f})"
        yield from _means(str(model), own)
        if flags := dict.fromkeys(flag for flags in own["flags"] for flag in flags):
            yield f"FLAGGED: {'; '.join(flags)}"


def _means(model: str, rows: pd.DataFrame) -> Lines:
    grid, config, last = _grid_of(rows), Config(model), rows.iloc[-1]
    if (mean := grid.cell(config, *ALL_CORRUPTIONS)) is None:
        if len(cells := rows[rows["severity"] > 0]) > 1:
            yield f"mean of these {len(cells)} cells: {cells['accuracy'].mean():.1f}"
        return
    yield f"mean of {len(ALL_CORRUPTIONS)} cells: {mean.mean:.1f} (raw error {100 - mean.mean:.1f})"
    if reason := why_no_mce(last["classes"], last["outputs"], last["variant"]):
        yield f"mCE: not given, as {reason}"
        return
    clean = grid.cell(config, BEFORE_CORRUPTION)
    relative = f", relative mCE {mce_of(grid, config, clean):.1f}" if clean else ""
    yield f"normalised by AlexNet: mCE {mce_of(grid, config):.1f}{relative}"


def audit_text(rows: pd.DataFrame) -> Lines:
    for audit in rows.to_dict("records"):
        yield from _one_audit(audit)


def _one_audit(audit: Mapping[str, Any]) -> Lines:
    images = audit["n"]
    yield f"\n{audit['model']} on {audit['data']}, {audit['threat']}\n"
    stages = [
        [stage["stage"], stage["removed"], stage["left"], f"{100 * stage['left'] / images:.1f}"]
        for stage in audit["stages"]
        if stage["removed"] or stage["left"]
    ]
    yield Table.listing(["stage", "removed", "left", "accuracy"], stages)
    yield ""
    checks = [[check["name"], check["verdict"].replace("flag", "FLAG"), check["evidence"]] for check in audit["checks"]]
    yield Table.listing(["check", "verdict", "evidence"], checks, (0, 1, 2))
    yield ""
    yield from audit["remarks"]
    if pd.notna(passes := audit["passes"]):
        yield f"Passes, forward and backward: {passes:,.0f}, or {passes / images:,.0f} an image."
    if compute := audit["compute"]:
        yield _compute_attack(compute)
    yield (
        f"Worst case: {'unknown, at most ' if audit['unknown'] else ''}{audit['accuracy']:.1f}% "
        f"({audit['correct']} of {images}; 95% interval {audit['ci_low']:.1f} to {audit['ci_high']:.1f})"
    )
    if audit["adapted"] and all(flag in ANSWERED_BY_ADAPTING for flag in audit["flags"]):
        yield f"ADAPTED: plain attacks fail on this model ({'; '.join(audit['flags'])}), and these got round that."
        return
    for flag in audit["flags"]:
        meaning = meaning_of(flag)
        yield f"FLAGGED, {flag}. {meaning.advice if meaning else ''}".rstrip()


def _compute_attack(compute: Mapping[str, Any]) -> str:
    text = (
        "Compute attack: the share of patches that the model works on (its fixation) goes from "
        f"{compute['clean_fixation']:.2f} to {compute['attacked_fixation']:.2f}"
    )
    if compute["clean_gmacs"]:
        text += f", and its GMACs from {compute['clean_gmacs']:.4g} to {compute['attacked_gmacs']:.4g}"
    return f"{text}."


def radius_text(rows: pd.DataFrame) -> Lines:
    for row in rows.itertuples():
        yield f"\n{row.model} on {row.data}: smallest adversarial perturbations of {row.n} images, {row.changes}\n"
        yield _curve_table(np.array(row.curve), row.norm)
        yield from _median(row)
        if row.unbroken:
            yield f"No adversarial perturbation was found for {row.unbroken} of the images."
        if pd.notna(row.repair):
            yield f"The attacks went through {row.repair}."
        yield f"Passes, forward and backward: {row.passes:,}, or {row.passes / row.n:,.0f} an image."
        if row.flags:
            yield f"FLAGGED: {'; '.join(row.flags)}"


def _median(row: Any) -> Lines:
    written = radius_format(row.norm, row.median_radius).mean
    caveat = "unknown, at most " if UNKNOWN in row.flags else ""
    yield f"\nMedian radius: {caveat}{radius_in_words(row.median_radius, row.norm)}"
    yield f"95% interval: {written(row.median_low)} to {written(row.median_high)}. A misclassified image counts as 0."


def _curve_table(curve: np.ndarray, norm: str, headings: tuple[str, str] = ("eps", "accuracy")) -> Table:
    """The accuracy at some round bounds. `curve` has a bound and an accuracy in each row."""
    from matplotlib.ticker import MaxNLocator  # which is slow to import

    largest = curve[-1, 0]
    scale = 255 if in_levels(largest, norm) else 1
    ticks = MaxNLocator(BOUNDS_SHOWN, steps=[1, 2, 5], integer=THREATS[norm].is_discrete).tick_values(
        0, scale * largest
    )
    lines = []
    for eps in (float(tick) / scale for tick in ticks if tick >= 0):
        accuracy = curve[curve[:, 0] <= eps][-1, 1]
        lines.append([f"{eps:.4g}", f"{255 * eps:.4g}" if norm == "linf" else "", f"{accuracy:.1f}"])
    return Table.listing([headings[0], "in 255ths", headings[1]], lines, ())


def certify_text(rows: pd.DataFrame) -> Lines:
    for row in rows.itertuples():
        yield f"\n{row.model} on {row.data}: randomised smoothing of {row.n} images, {row.changes}\n"
        yield _curve_table(np.array(row.curve), "l2", ("L2 radius", "certified accuracy"))
        yield (
            f"\nThe smoothed classifier is right on {row.accuracy:.1f}% (95% interval {row.ci_low:.1f} to "
            f"{row.ci_high:.1f}), and abstains on {row.abstained:.1f}%."
        )
        yield (
            f"Median radius: {row.median_radius:.3g} (95% interval {row.median_low:.3g} to {row.median_high:.3g}), "
            f"where a wrong image counts as 0. So many draws can certify at most {row.largest_radius:.3g}."
        )
        yield row.guarantee
        if row.flags:
            yield f"FLAGGED: {'; '.join(row.flags)}"
