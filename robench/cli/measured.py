"""What the command of each measurement prints of its rows: the answer, and then what the user must act on."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields
from typing import Any

import click
import numpy as np
import pandas as pd

from robench.attacks.conditions import settings_in_words
from robench.attacks.definition import ATTACKS
from robench.cli.printing import apart, echo, number, print_classes, print_json
from robench.core.commands import command_line, with_flags
from robench.core.condition import ALL_ATTACKS, ALL_CORRUPTIONS, BEFORE_CORRUPTION, UNCORRUPTED, Settings
from robench.core.errors import some
from robench.core.flags import (
    ADAPTED,
    ANSWERED_BY_ADAPTING,
    CAUSES_FIRST,
    EXPECTED_LOSS,
    FLAG,
    NO_GRADIENT,
    ON_FRESH_DRAWS,
    UNKNOWN,
    VERDICTS,
    advice_on,
    meaning_of,
    most_urgent,
    plain_flag,
)
from robench.core.keywords import group_by
from robench.core.model_spec import ModelSpec
from robench.core.terminal import is_verbose, wrap_command
from robench.core.threat import DEFAULT_KIND, THREATS, exact_eps, in_levels, radius_in_words
from robench.core.workspace import Workspace
from robench.reporting.table import NUMERALS, Row, Table
from robench.results.current import read_all_sets
from robench.results.grid import Config, Entry, Grid
from robench.results.measurement import Measurement, measurement_of
from robench.results.metric import METRICS, THREE_DIGITS, radius_format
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
        texts: dict[str, Callable[[pd.DataFrame], Lines]] = {
            "attack": attack_text,
            "corrupt": corruption_text,
            "audit": audit_text,
            "radius": radius_text,
            "certify": certify_text,
        }
        answer = list(texts.get(measurement.name, plain_text)(rows))
        if "queries" in rows:
            answer.append(f"Queries, each of one image: {rows['queries'].sum():,}")
        echo(*apart([answer, *_flag_sections(rows)]))
        if "per_class" in rows:
            stored_set = next(read_all_sets(workspace, rows["data"].iloc[0]))
            for _, keys in rows.groupby("model", sort=False)["key"]:
                print_classes(stored_set, [each for each in stored_set.results if each.identity.key in set(keys)])
        if measurement.name == "attack":
            echo("\nAnother attack may leave less. For the worst case, and a check that gradients work:")
            click.echo(wrap_command(_audit_command(rows, {**keywords, "root": workspace.argument})))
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


def _mark(row: Any) -> str:
    """As tables have it: one for a number in doubt, and another for one that an adaptive attack reached."""
    if not row.flags:
        return ""
    is_adapted = getattr(row, "adapted", False) is True and ANSWERED_BY_ADAPTING.issuperset(row.flags)
    return ADAPTED if is_adapted else FLAG


def _flag_sections(rows: pd.DataFrame) -> Iterator[Lines]:
    """Rows that were flagged alike share one."""
    flagged = (row for row in rows.itertuples() if row.flags)
    for same in group_by(flagged, lambda row: (row.model, _mark(row), *_seen(row))).values():
        names = [same[0].model] * (rows["model"].nunique() > 1)
        if len(same) < (rows["model"] == same[0].model).sum():
            names.append(some(condition_of(row).label for row in same))
        yield _flag_section(same[0], ", ".join(names))


def _flag_section(row: Any, where: str) -> Lines:
    """Whether the number may be used, what was seen, and the one thing to do."""
    mark, flag = _mark(row), most_urgent(row.flags)
    yield f"{mark} {'ADAPTED' if mark == ADAPTED else 'FLAGGED'}{where and f': {where}'}. {VERDICTS[mark]}."
    yield from (f"  Seen: {line}" for line in _seen(row))
    if row.kind == "attack" and flag in ANSWERED_BY_ADAPTING - {NO_GRADIENT}:
        yield "  To do: Run the audit below, and report its worst case in place of this."
    elif advice := advice_on(flag, is_answered=mark == ADAPTED, is_unknown=getattr(row, "unknown", False) is True):
        yield f"  To do: {with_flags(advice)}"


def _seen(row: Any) -> Iterator[str]:
    """Each flag with its check's evidence, or else with what raises it."""
    evidence = {check["name"]: check["evidence"] for check in getattr(row, "checks", ()) if check["verdict"] == "flag"}
    inherited = [plain_flag(flag) for flag in row.flags if flag != plain_flag(flag)]
    for flag in row.flags:
        if flag in evidence:
            yield f"{evidence[flag]} ({flag})."
        elif flag == plain_flag(flag):
            meaning = meaning_of(flag) if not flag.startswith(CAUSES_FIRST) else None  # those speak for themselves
            yield f"{flag}. {meaning.threshold if meaning else ''}".rstrip()
    if inherited:
        yield f"in the model's audit, {'; '.join(inherited)}."


def plain_text(rows: pd.DataFrame) -> Lines:
    """A line for each row, for a measurement that has no text of its own."""
    metric = METRICS[measurement_of(rows["kind"].iloc[-1]).metric]
    table = Table("", "", ("model", "data", "settings"))
    for row in rows.itertuples():
        name = (row.model, row.data, row.changes, row.key)  # two models may have one name
        if metric.name == Measurement.metric:
            _set_scores(table, name, row)
            _set_cost(table, name, row)
        else:
            table.say(name, "images", str(row.n), NUMERALS)
            value = getattr(row, metric.name)
            table.say(
                name, metric.heading.lower(), "" if pd.isna(value) else THREE_DIGITS.mean(value) + _mark(row), NUMERALS
            )
    yield table
    yield from _notes(rows)


def _set_scores(table: Table, name: Row, row: Any) -> None:
    table.say(name, "correct", f"{row.correct}/{row.n}" if row.n else "", NUMERALS)
    table.say(name, "accuracy", _accuracy(row) + _mark(row) if row.n else "skipped", NUMERALS)
    table.say(name, "95% interval", _interval(row) if row.n else "", NUMERALS)


def _accuracy(row: Any) -> str:
    return f"{'unknown, at most ' if getattr(row, 'unknown', False) is True else ''}{row.accuracy:.1f}"


def _interval(row: Any) -> str:
    return f"{row.ci_low:.1f} to {row.ci_high:.1f}"


def _set_cost(table: Table, name: Row, row: Any) -> None:
    table.say(name, "GMACs", number(row.gmacs, ".4g"), NUMERALS)
    table.say(name, "fixation", number(row.fixation, ".2f"), NUMERALS)


def _notes(rows: pd.DataFrame) -> Lines:
    """Why rows were skipped, and the column that only some models have."""
    for (model, reason), same in rows.groupby(["model", "skipped_because"], sort=False):
        yield f"Skipped for {model}: {', '.join(map(_name, same.itertuples()))}, as {reason}."
    if rows["fixation"].notna().any():
        yield f"Fixation: {METRICS['fixation'].meaning[0].lower()}{METRICS['fixation'].meaning[1:]}"


def _grid_of(rows: pd.DataFrame) -> Grid:
    """The rows, to be averaged as a report averages them. Each run is a configuration."""
    grid = Grid(rows["data"].iloc[0])
    for row in rows.itertuples():
        entry = Entry(row.accuracy if row.n else None, flags=tuple(row.flags))
        grid.put(Config(row.model), None, condition_of(row).key, entry)
    return grid


def attack_text(rows: pd.DataFrame) -> Lines:
    tables = (_one_model(str(model), own) for model, own in rows.groupby("model", sort=False))
    yield from apart([*tables, *([matrix] for matrix in _transfer_matrices(rows))])
    yield from _notes(rows)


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

    if len(attacks := _attacks(rows)):
        lowest = attacks[attacks["correct"] == attacks["correct"].iloc[0]]
        first = next(lowest.itertuples())
        ties = f", as do {len(lowest) - 1} more" if len(lowest) > 2 else ", as does 1 more" * (len(lowest) - 1)
        strongest = f"The strongest attack, {_name(first)}," if len(attacks) > 1 else _name(first)
        yield f"{strongest} leaves {first.accuracy:.1f}%{_mark(first)}{ties}."
    table = Table(f"{model} on {rows['data'].iloc[0]}, with the preset '{rows['variant'].iloc[-1]}'", "", ("attack",))
    for row in rows.itertuples():
        _set_scores(table, name := (_name(row), row.key), row)
        if is_verbose() or pd.notna(row.fixation):  # else no attack changes it
            _set_cost(table, name, row)
        table.say(name, "settings", settings(row))
    yield table
    if mean := _grid_of(rows).average(Config(model), *ALL_ATTACKS):
        yield (
            f"Mean of {len(mean.entries)}: {mean.per_seed[0]:.1f}%{FLAG * bool(mean.flags)}. "
            "That is the FDT paper's measure, and no worst case."
        )


def _transfer_matrices(rows: pd.DataFrame) -> Iterator[Table]:
    """For each attack, the models that it was made on by those that it was scored on."""
    transfers = rows.assign(source=[settings.get("source") for settings in rows["settings"]]).dropna(subset="source")
    if len(transfers[["source", "model"]].drop_duplicates()) < 2:
        return
    attacks = [_name(row).removesuffix(f"from {row.source}").strip() for row in transfers.itertuples()]
    for attack, own in transfers.groupby(pd.Series(attacks, transfers.index), sort=False):
        table = Table(f"{attack}: accuracy (%) of each target", "", ("made on",))
        for row in own.itertuples():
            table.say((row.source,), row.model, number(row.accuracy) + _mark(row), NUMERALS)
        yield table


def _audit_command(rows: pd.DataFrame, keywords: Settings) -> str:
    """At the threat of the strongest bounded attack, in L-infinity if there is one."""
    bounded = [row for row in _attacks(rows).itertuples() if ATTACKS[row.condition].norm and row.settings.get("eps")]
    threats = [(row.settings.get("norm", ATTACKS[row.condition].norm), row.settings["eps"]) for row in bounded]
    norm, eps = min(threats, key=lambda threat: threat[0] != DEFAULT_KIND, default=(DEFAULT_KIND, None))
    shared = {name: list(keywords.get(name, ())) if name in LISTS else keywords.get(name) for name in SHARED_KEYWORDS}
    threat = {"norm": None if norm == DEFAULT_KIND else norm, "eps": eps and exact_eps(float(eps))}
    return command_line("audit", fast=True, **threat, **shared)


def corruption_text(rows: pd.DataFrame) -> Lines:
    yield from apart(_corruptions_of(str(model), own) for model, own in rows.groupby("model", sort=False))


def _corruptions_of(model: str, rows: pd.DataFrame) -> Lines:
    yield from _means(model, rows)
    for row in rows[rows["severity"] == 0].itertuples():
        yield f"{UNCORRUPTED.shown_name.capitalize()}: {row.accuracy:.1f}%{_mark(row)} (95% interval {_interval(row)})"
    last, corrupted = rows.iloc[-1], rows[rows["severity"] > 0]
    title = f"{model} on {last['data']}: accuracy (%) on {last['n']} images at each severity, {last['variant']}"
    table = Table(title, "", ("corruption",))
    table.columns = {("", str(severity)): NUMERALS for severity in sorted(set(corrupted["severity"]))}
    for row in corrupted.itertuples():
        table.say((row.condition,), str(row.severity), number(row.accuracy) + _mark(row), NUMERALS)
    yield table


def _means(model: str, rows: pd.DataFrame) -> Lines:
    grid, config, last = _grid_of(rows), Config(model), rows.iloc[-1]
    mark = FLAG * any(rows["flags"])
    if (mean := grid.cell(config, *ALL_CORRUPTIONS)) is None:
        if len(cells := rows[rows["severity"] > 0]) > 1:
            yield f"Mean of these {len(cells)} cells: {cells['accuracy'].mean():.1f}%{mark}"
        return
    yield f"Mean of {len(ALL_CORRUPTIONS)} cells: {mean.mean:.1f}%{mark} (raw error {100 - mean.mean:.1f})"
    if reason := why_no_mce(last["classes"], last["outputs"], last["variant"]):
        if is_verbose() or last["variant"] == "imagenet-c":  # with small images, nobody expects one
            yield f"mCE: not given, as {reason}"
        return
    clean = grid.cell(config, BEFORE_CORRUPTION)
    relative = f", relative mCE {mce_of(grid, config, clean):.1f}" if clean else ""
    yield f"Normalised by AlexNet: mCE {mce_of(grid, config):.1f}{relative}"


def audit_text(rows: pd.DataFrame) -> Lines:
    audits = list(rows.itertuples())
    if len(audits) == 1 or is_verbose():
        yield from apart(map(_one_audit, audits))
        return
    table = Table(f"Accuracy (%) on {audits[0].n} images of {audits[0].data}", "", ("model", "threat"))
    for row in audits:
        table.say(name := (row.model, row.changes, row.key), "worst case", _accuracy(row) + _mark(row), NUMERALS)
        table.say(name, "95% interval", _interval(row), NUMERALS)
        table.say(name, "clean", number(row.clean_accuracy), NUMERALS)
        table.say(name, "passes an image", number(row.passes and row.passes / row.n, ",.0f"), NUMERALS)
        verdicts = Counter(check["verdict"] for check in row.checks)
        table.say(name, "checks passed", f"{verdicts['pass']}/{verdicts['pass'] + verdicts['flag']}", NUMERALS)
    yield table
    yield from (f"{row.model}, {row.changes}: {line}" for row in audits for line in _caveats(row))


def _one_audit(row: Any) -> Lines:
    yield f"Worst case: {_accuracy(row)}%{_mark(row)} ({row.correct} of {row.n}; 95% interval {_interval(row)})"
    yield f"{row.model} on {row.data}, {row.changes}. Clean accuracy: {row.clean_accuracy:.1f}%."
    if pd.notna(row.passes):
        yield _cost(row)
    verdicts = Counter(check["verdict"] for check in row.checks)
    counts = (
        [f"{verdicts['pass']} passed", f"{verdicts['flag']} failed"]
        if verdicts["flag"]
        else [f"all {verdicts['pass']} passed"]
    )
    yield f"Checks for gradient masking: {', '.join(counts)}." + f" {verdicts['n/a']} more did not apply." * bool(
        verdicts["n/a"]
    )
    if not is_verbose():
        yield from _caveats(row)
        return
    yield from row.remarks
    if row.compute:
        yield _compute_attack(row.compute)
    stages = [
        [stage["stage"], stage["removed"], stage["left"], f"{100 * stage['left'] / row.n:.1f}"]
        for stage in row.stages
        if stage["removed"] or stage["left"]
    ]
    checks = [[check["name"], check["verdict"].replace("flag", "FLAG"), check["evidence"]] for check in row.checks]
    yield from ("", Table.listing(["stage", "removed", "left", "accuracy"], stages))
    yield from ("", Table.listing(["check", "verdict", "evidence"], checks, (0, 1, 2)))


def _cost(row: Any) -> str:
    return f"Cost: {row.passes:,.0f} passes, forward and backward, or {row.passes / row.n:,.0f} an image."


def _caveats(row: Any) -> Iterator[str]:
    """What must be said beside an audit's figure."""
    if pd.notna(row.repair):
        yield f"The attacks went through {row.repair}."
    if any(stage["stage"] == EXPECTED_LOSS for stage in row.stages):
        yield ON_FRESH_DRAWS
    if row.lowered_by:
        yield f"The worst case is lowered by the stored {some(row.lowered_by, 6)}."
    if row.compute:
        yield _compute_attack(row.compute)


def _compute_attack(compute: Mapping[str, Any]) -> str:
    text = (
        "Compute attack: the share of patches that the model works on (its fixation) goes from "
        f"{compute['clean_fixation']:.2f} to {compute['attacked_fixation']:.2f}"
    )
    if compute["clean_gmacs"]:
        text += f", and its GMACs from {compute['clean_gmacs']:.4g} to {compute['attacked_gmacs']:.4g}"
    return f"{text}."


def radius_text(rows: pd.DataFrame) -> Lines:
    yield from apart(map(_one_radius, rows.itertuples()))


def _one_radius(row: Any) -> Lines:
    written = radius_format(row.norm, row.median_radius).mean
    median = f"{'unknown, at most ' * (UNKNOWN in row.flags)}{radius_in_words(row.median_radius, row.norm)}{_mark(row)}"
    yield f"Median radius: {median}, with a 95% interval of {written(row.median_low)} to {written(row.median_high)}"
    yield f"{row.model} on {row.data}, {row.changes}. Of the {row.n} images, a misclassified one counts as 0."
    yield _cost(row)
    if row.unbroken:
        yield f"No adversarial perturbation was found for {row.unbroken} of the images."
    if pd.notna(row.repair):
        yield f"The attacks went through {row.repair}."
    if is_verbose():
        yield from ("", _curve_table(np.array(row.curve), row.norm))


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
    yield from apart(map(_one_certificate, rows.itertuples()))


def _one_certificate(row: Any) -> Lines:
    yield (
        f"Median radius: {row.median_radius:.3g}{_mark(row)}, with a 95% interval of {row.median_low:.3g} to "
        f"{row.median_high:.3g}. So many draws can certify at most {row.largest_radius:.3g}."
    )
    yield f"{row.model} on {row.data}, {row.changes}. Of the {row.n} images, a misclassified one counts as 0."
    yield (
        f"The smoothed classifier is right on {row.accuracy:.1f}% (95% interval {_interval(row)}), "
        f"and abstains on {row.abstained:.1f}%."
    )
    yield from ("", _curve_table(np.array(row.curve), "l2", ("L2 radius", "certified accuracy")), row.guarantee)
