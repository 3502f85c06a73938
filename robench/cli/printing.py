"""What the commands print, other than those of the measurements. Tables go through `to_terminal`, like any format."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import click
import pandas as pd

from robench.core.commands import command_line, with_flags
from robench.core.keywords import settings_text
from robench.core.model_spec import SavedModel
from robench.core.workspace import Workspace
from robench.core.zoo import ZOO
from robench.reporting.formats import ADAPTED, FLAG, TERMINAL_WIDTH, to_terminal
from robench.reporting.own_table import class_table
from robench.reporting.table import Table
from robench.results.comparison import Compared
from robench.results.current import StoredResults
from robench.results.gate import OPEN, NoWorse
from robench.results.listing import Listing
from robench.results.measurement import measurement_of
from robench.results.metric import METRICS, P_VALUE
from robench.results.paired_tests import NO_CLEAR_DIFFERENCE
from robench.results.store import Result
from robench.results.summary import preprocessing_in_words
from robench.results.trainings import RunDescription
from robench.studies.jobs import STATES, Cost, StudyStatus

if TYPE_CHECKING:  # torch and matplotlib are slow to import
    from robench.doctor.checks import Finding
    from robench.reporting.writer import Report

LONGEST_HEADING = 10
MOST_FALLEN_SHOWN = 20


def echo(*parts: str | Table) -> None:
    for part in parts:
        click.echo(to_terminal(part) if isinstance(part, Table) else part)


def number(value: float | None, pattern: str = ".1f") -> str:
    """Empty for a value that is missing."""
    return "" if value is None or pd.isna(value) else format(value, pattern)


def print_classes(stored_set: StoredResults, results: Sequence[Result]) -> None:
    if table := class_table(stored_set, results):
        echo(table, "")


def print_json(table: pd.DataFrame) -> None:
    click.echo(table.to_json(orient="records", indent=1, double_precision=15).replace("\\/", "/"))


def print_reports(reports: Sequence["Report"]) -> None:
    for written in reports:
        click.echo("\n".join(filter(None, [written.summary, *map(with_flags, written.notes)])))
        if written.missing:
            click.echo("To fill the empty cells:\n" + "\n".join(f"  {command}" for command in written.missing))
        click.echo(f"\nAll tables and figures: {written.page}\n")


def print_comparison(compared: Compared) -> None:
    rows, (first, second) = compared.frame(compared.wholes), compared.names
    headings = compared.names if max(map(len, compared.names)) <= LONGEST_HEADING else ("first", "second")
    _say(f"{first} (seeds: {rows['first_seeds'].max()}) against {second} (seeds: {rows['second_seeds'].max()})")
    echo("", _comparison_table(rows, headings), "")
    for verdict, same in sorted(rows.groupby("verdict", sort=False), key=lambda each: each[0] == NO_CLEAR_DIFFERENCE):
        _say(f"{verdict}: {'; '.join(same['condition'])}")
    click.echo()
    if rows["broken"].notna().any():
        is_mean = (rows[["broken", "mended"]] % 1 > 0).any(axis=None)
        _say(
            f"Broken images are right for {second} alone, and mended ones for {first}{', on average' * bool(is_mean)}."
        )
    if rows["seeds_p"].notna().any():
        _say("The intervals and p allow for other images and for other seeds together.")
    if rows["seeds_p"].isna().any():
        _say("Without two seeds a side, a row speaks of these weights, and not of how they were trained.")
    if rows["primary"].any():
        _say("A study named the primary rows in advance, so their p is not adjusted. Others are exploratory.")
    if (adjusted := int((~rows["primary"]).sum())) > 1:
        _say(f"p is adjusted by Holm's method for {adjusted} rows. 'Better' needs it to be below 0.05.")
    for is_adapted, heading in ((False, f"{FLAG} FLAGGED"), (True, f"{ADAPTED} Reached by an adaptive attack")):
        if flags := dict.fromkeys(flag for flags in rows["flags"][rows["adapted"] == is_adapted] for flag in flags):
            _say(f"{heading}: {'; '.join(flags)}")
    if compared.by:
        _print_groups_that_fell(compared, headings)
    if compared.gate:
        _print_open_rows(compared, compared.gate)


def _print_groups_that_fell(compared: Compared, headings: Sequence[str]) -> None:
    fell = [each for each in compared.groups if each.test.is_significant and not each.test.first_leads]
    shown = sorted(fell, key=lambda each: each.test.p)[:MOST_FALLEN_SHOWN]
    count = f"{len(fell) or 'none'} of {len(compared.groups):,} rows"
    click.echo()
    _say(f"By {compared.by}, {compared.names[0]} fell in {count}, with p adjusted for them all.")
    if shown:
        echo("", _comparison_table(compared.frame(shown).assign(condition=[each.title for each in shown]), headings))
    if len(fell) > len(shown):
        _say(f"These are the clearest {len(shown)}. --json has all.")


def _print_open_rows(compared: Compared, gate: NoWorse) -> None:
    undecided = [each for each in (*compared.wholes, *compared.groups) if gate.outcome(each) == OPEN]
    lines = []
    for each in undecided[:MOST_FALLEN_SHOWN]:
        count = gate.images_needed(each)
        lines.append([each.title, each.test.first.scores[0].images, f"{count:,}" if count else "no number would"])
    if lines:
        echo(f"\nIn {len(undecided)} rows, a loss of over {gate.tolerance:g} is neither shown nor ruled out.\n")
        echo(Table.listing(["condition", "images", "would settle it"], lines))


def _say(text: str) -> None:
    click.echo(
        textwrap.fill(text, TERMINAL_WIDTH, subsequent_indent="  ", break_on_hyphens=False, break_long_words=False)
    )


def _comparison_table(rows: pd.DataFrame, headings: Sequence[str]) -> Table:
    """Its rows are in several metrics, so each is written in its own format."""
    lines = []
    for row in rows.itertuples():
        digits = METRICS[row.metric].number_format(row.norm if pd.notna(row.norm) else None, max(row.first, row.second))
        marks = " (primary)" * row.primary + (ADAPTED if row.adapted else FLAG if row.flags else "")
        values = [digits.mean(row.first), digits.mean(row.second), digits.signed(row.difference)]
        interval = f"{digits.signed(row.low)} to {digits.signed(row.high)}"
        counts = [number(count).removesuffix(".0") for count in (row.broken, row.mended)]
        lines.append([row.condition + marks, row.n, *values, interval, P_VALUE.mean(row.p_holm), *counts])
    return Table.listing(["condition", "images", *headings, "change", "95% interval", "p", "broken", "mended"], lines)


def print_listing(table: pd.DataFrame) -> None:
    rows = [
        [
            *(row.key, row.data, row.model, row.label, row.variant if pd.notna(row.variant) else ""),
            *(row.n, row.value, row.created[:16].replace("T", " "), "; ".join(row.flags)),
        ]
        for row in table.itertuples()
    ]
    header = ["key", "data", "model", "condition", "variant", "images", "result", "measured (UTC)", ""]
    echo(Table.listing(header, rows, (0, 1, 2, 3, 4, 7, 8)))


def print_in_full(found: Listing) -> None:
    stored_sets = {stored_set.data: stored_set for stored_set in found.stored_sets}
    for row, result in zip(found.frame().itertuples(), found.results, strict=True):
        span = f"95% interval {number(row.ci_low)} to {number(row.ci_high)}"
        accuracy = f"{row.accuracy:.2f}% ({row.correct} of {row.n}; {span})" if row.n else ""
        facts = {
            "result": "" if row.value.endswith("%") and row.value[0].isdigit() else row.value,
            measurement_of(row.kind).accuracy_means: accuracy or f"skipped: {row.skipped_because}",
            "flags": "; ".join(row.flags),
            "variant": row.variant if pd.notna(row.variant) else "",
            "settings": settings_text(row.settings),
            "preprocessing": preprocessing_in_words(result.identity),
            "evaluation seed": str(row.eval_seed),
            "measured": f"{row.created[:19].replace('T', ' ')} UTC, on {row.device} in {row.precision}",
            "command": row.command,
            "file": row.file,
        }
        click.echo(f"{row.model} on {row.data}: {row.label}")
        click.echo("\n".join(f"  {name:20}{text}" for name, text in facts.items() if text) + "\n")
        print_classes(stored_sets[row.data], [result])


def print_zoo(workspace: Workspace) -> None:
    echo(
        Table.listing(
            ["model", "timm architecture"], [(model.name, model.architecture) for model in ZOO.values()], (0, 1)
        )
    )
    click.echo(f"\nRecipes: {', '.join(workspace.definitions('recipes'))}")
    click.echo(f"Studies: {', '.join(workspace.definitions('studies'))}\n")


def print_runs(runs: Sequence[RunDescription]) -> None:
    rows = []
    for each in runs:
        last, state = each.metrics[-1], "unfinished" if each.optimizer else "done"
        scores = number(last.get("val_accuracy")), number(last.get("val_fixation"), ".2f")
        rows.append([each.run, each.data, state, f"{last['epoch']}/{each.recipe['epochs']}", *scores])
    if rows:
        echo(Table.listing(["run", "data", "state", "epochs", "accuracy", "fixation"], rows, (0, 1, 2)))
    else:
        click.echo("No runs yet. Train one with: robench train fdt-s --budget 0.5")


def print_saved(models: Sequence[SavedModel]) -> None:
    rows = []
    for saved in models:
        for run, spec in saved.runs.items():
            flags = spec.keywords() | {"model": None, "checkpoint": None, "class_list": None}
            classes = f" ({len(spec.class_list)} named classes)" if spec.class_list else ""
            rows.append([run, spec.model, spec.checkpoint or "", (command_line(**flags)[8:] + classes).strip()])
    if rows:
        echo(Table.listing(["saved model", "source", "checkpoint", "settings"], rows, range(4)))
        click.echo()


LOG_LINES_SHOWN = 4


def print_status(status: StudyStatus) -> None:
    if status.report:
        click.echo(f"Report: {status.report}")
    counts = Counter(status.jobs.values())
    click.echo(f"{status.name}: " + ", ".join(f"{counts[state]} {state}" for state in STATES if counts[state]))
    for job, state in status.jobs.items():
        if state in ("running", "interrupted", "failed"):
            click.echo(f"  {state}: {job}, log in {status.logs[job]}")
        if state == "failed":
            for line in status.logs[job].read_text(errors="replace").splitlines()[-LOG_LINES_SHOWN:]:
                click.echo(f"    | {line}")


def print_estimates(status: StudyStatus) -> None:
    def shown(cost: Cost) -> list[str]:
        time = f"{cost.seconds / 60:.1f} min" if cost.seconds < 5400 else f"{cost.seconds / 3600:,.1f} h"
        return [time, f"{cost.bytes / 1e6:,.1f} MB"]

    rows = [[*job.split("-", 1), *(shown(cost) if cost else ["unknown"] * 2)] for job, cost in status.estimates.items()]
    echo(Table.listing(["job", "model", "time", "disk"], rows, (0, 1)))
    known = list(filter(None, status.estimates.values()))
    time, disk = shown(Cost(sum(cost.seconds for cost in known), sum(cost.bytes for cost in known)))
    trainings = sum(kind == "train" for kind, *_ in rows)
    click.echo(
        f"\n{trainings} trainings and {len(rows) - trainings} measurements on {status.data}: about {time} and {disk}."
    )
    click.echo(f"Times are for one {status.device} and leave out image loading. Attacks can be off severalfold.")


def print_facts(facts: Iterable[tuple[str, str]]) -> None:
    first, *others = facts
    echo(Table.listing(first, others, (0, 1)))
    click.echo()


def print_findings(findings: Iterable["Finding"]) -> list[str]:
    """Returns the names of those that failed."""
    failed = []
    for each in findings:
        click.echo(f"{'ok' if each.passed else 'FAILED':6}  {each.name:18} {each.seconds:5.1f} s  {each.evidence}")
        failed += [] if each.passed else [each.name]
    click.echo()
    return failed
