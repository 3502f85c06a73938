"""What the commands print, other than those of the measurements. Tables go through `to_terminal`, like any format."""

import shlex
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

import click
import pandas as pd

from robench.core.commands import command_line, with_flags
from robench.core.flags import ADAPTED, FLAG, VERDICTS, advice_on, most_urgent
from robench.core.keywords import group_by, settings_text
from robench.core.model_spec import SavedModel
from robench.core.terminal import INDENT, WIDTH, is_verbose, width_of, wrap, wrap_command
from robench.core.workspace import Workspace
from robench.core.zoo import ZOO
from robench.reporting.formats import to_terminal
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
    from robench.data.named_sets import Findings
    from robench.doctor.checks import Finding
    from robench.reporting.writer import Report

LONGEST_HEADING = 10
MOST_SHOWN = 20
"""Rows of a list that may be of any length, without --verbose."""


Part = TypeVar("Part")


def echo(*parts: str | Table) -> None:
    for part in parts:
        click.echo(to_terminal(part) if isinstance(part, Table) else wrap(part))


def apart(sections: Iterable[Iterable[Part]]) -> Iterator[Part | str]:
    """With an empty line between each two. A section that has nothing is left out."""
    for place, section in enumerate(filter(None, map(list, sections))):
        yield from [""] * bool(place)
        yield from section


def first_few(items: Sequence[Part]) -> Sequence[Part]:
    return items if is_verbose() else items[:MOST_SHOWN]


def _rest(items: Sequence[object]) -> list[str]:
    """What to say of those that `first_few` leaves out."""
    hidden = len(items) - len(first_few(items))
    return [f"--verbose shows {hidden:,} more."] * bool(hidden)


def number(value: float | None, pattern: str = ".1f") -> str:
    """Empty for a value that is missing."""
    return "" if value is None or pd.isna(value) else format(value, pattern)


def print_classes(stored_set: StoredResults, results: Sequence[Result]) -> None:
    if table := class_table(stored_set, results):
        echo("", table)


def print_json(table: pd.DataFrame) -> None:
    click.echo(table.to_json(orient="records", indent=1, double_precision=15).replace("\\/", "/"))


def print_reports(reports: Sequence["Report"]) -> None:
    for place, written in enumerate(reports):
        click.echo("\n" * bool(place) + f"Report: {written.page}")  # a path stays in one piece
        tables = [[table] for table in written.headlines[: None if is_verbose() else 1] if table.cells]
        opening = [written.opening] * bool(written.opening)
        sections: list[Sequence[str | Table]] = [opening, *tables, [with_flags(note) for note in written.notes]]
        echo(*apart(sections))
        if written.missing:
            click.echo("\nTo fill the report's empty cells:")
        for command in written.missing:
            is_for_a_reader = sys.stdout.isatty() or not command.startswith("robench ")
            click.echo(wrap_command(command) if is_for_a_reader else "\n".join(_line_by_line(command)))


def _line_by_line(command: str) -> list[str]:
    """A script takes each line as a whole command, so a long one becomes several, for a few of its models each."""
    words = shlex.split(command)
    places = [place for place, word in enumerate(words) if word == "--model"]
    if len(places) < 2 or width_of(INDENT + command) <= WIDTH:
        return [INDENT + command]
    start = INDENT + shlex.join(word for place, word in enumerate(words) if not {place, place - 1} & set(places))
    lines: list[str] = []
    for model in (" " + shlex.join(words[place : place + 2]) for place in places):
        if not lines or width_of(lines[-1] + model) > WIDTH:
            lines.append(start)
        lines[-1] += model
    return lines


def print_comparison(compared: Compared) -> None:
    rows, names = compared.frame(compared.wholes), compared.names
    has_short_names = max(map(len, names)) <= LONGEST_HEADING
    headings = names if has_short_names else ("first", "second")
    verdicts = sorted(rows.groupby("verdict", sort=False), key=lambda each: each[0] == NO_CLEAR_DIFFERENCE)
    sides = []
    for side, name in zip(("first", "second"), names, strict=True):
        seeds = int(rows[f"{side}_seeds"].max())
        sides.append(
            f"{name + ' has' if has_short_names else f'{side} is {name}, with'} {seeds} seed{'s' * (seeds > 1)}."
        )
    sections: list[Iterable[str | Table]] = [
        [f"{verdict}: {'; '.join(same['condition'])}" for verdict, same in verdicts],
        [
            _comparison_table(rows, headings),
            *([" ".join(sides)] if has_short_names else sides),
            *_legend(rows, headings),
        ],
        _flags_of_comparison(rows),
        _groups_that_fell(compared, headings) if compared.by else (),
        _open_rows(compared, compared.gate) if compared.gate else (),
    ]
    echo(*apart(sections))


def _legend(rows: pd.DataFrame, headings: Sequence[str]) -> Iterator[str]:
    if rows["seeds_p"].isna().any():
        yield "Without two seeds a side, a row speaks of these weights, and not of how they were trained."
    if rows["primary"].any():
        yield "A study named the primary rows in advance, so their p is not adjusted. Others are exploratory."
    if not is_verbose():
        return
    if rows["broken"].notna().any():
        is_mean = bool((rows[["broken", "mended"]] % 1 > 0).any(axis=None))
        first, second = headings
        yield f"Broken images are right for {second} alone, and mended ones for {first}{', on average' * is_mean}."
    if rows["seeds_p"].notna().any():
        yield "The intervals and p allow for other images and for other seeds together."
    if (adjusted := int((~rows["primary"]).sum())) > 1:
        yield f"p is adjusted by Holm's method for {adjusted} rows. 'Better' needs it to be below 0.05."


def _flags_of_comparison(rows: pd.DataFrame) -> Iterator[str]:
    for mark, verdict in VERDICTS.items():
        marked = rows["flags"][rows["adapted"] == (mark == ADAPTED)]
        if flags := list(dict.fromkeys(flag for own in marked for flag in own)):
            yield f"{mark} {verdict}: {'; '.join(flags)}."
            # Each begins with its model's name.
            advice = advice_on(most_urgent([flag.partition(": ")[2] for flag in flags]))
            if advice and mark == FLAG:
                yield f"  To do: {with_flags(advice)}"


def _groups_that_fell(compared: Compared, headings: Sequence[str]) -> Iterator[str | Table]:
    fell = [each for each in compared.groups if each.test.is_significant and not each.test.first_leads]
    count = f"{len(fell) or 'none'} of {len(compared.groups):,} rows"
    yield f"By {compared.by}, {compared.names[0]} fell in {count}, with p adjusted for them all."
    if shown := first_few(sorted(fell, key=lambda each: each.test.p)):
        yield _comparison_table(compared.frame(shown).assign(condition=[each.title for each in shown]), headings)
    yield from _rest(fell)


def _open_rows(compared: Compared, gate: NoWorse) -> Iterator[str | Table]:
    undecided = [each for each in (*compared.wholes, *compared.groups) if gate.outcome(each) == OPEN]
    lines = []
    for each in first_few(undecided):
        count = gate.images_needed(each)
        lines.append([each.title, each.test.first.scores[0].images, f"{count:,}" if count else "no number would"])
    if lines:
        yield f"In {len(undecided)} rows, a loss of over {gate.tolerance:g} is neither shown nor ruled out."
        yield Table.listing(["condition", "images", "would settle it"], lines)
        yield from _rest(undecided)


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


def print_listing(results: pd.DataFrame) -> None:
    echo(*apart(_listing(own) for _, own in results.groupby(["data", "model"], sort=False)))


def _listing(results: pd.DataFrame) -> Iterator[str | Table]:
    """Of one model on one data set. A number in brackets stands for a result's flags, which are long."""
    notes = list(dict.fromkeys("; ".join(flags) for flags in results["flags"] if flags))
    lines = [
        [
            *(row.key, f"{row.label}, {row.variant}" if pd.notna(row.variant) else row.label, row.n, row.value),
            row.created[: 16 if is_verbose() else 10].replace("T", " "),
            f"[{notes.index('; '.join(row.flags)) + 1}]" if row.flags else "",
        ]
        for row in results.itertuples()
    ]
    yield f"{results['model'].iloc[0]} on {results['data'].iloc[0]}"
    yield Table.listing(["key", "condition", "images", "result", "measured (UTC)", "flags"], lines, (0, 1, 4, 5))
    yield from (f"[{place}] {with_flags(note)}" for place, note in enumerate(notes, 1))


def print_in_full(found: Listing) -> None:
    stored_sets = {stored_set.data: stored_set for stored_set in found.stored_sets}
    for place, (row, result) in enumerate(zip(found.frame().itertuples(), found.results, strict=True)):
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
            "release": f"robench {row.release}",
        }
        echo(*[""] * bool(place), f"{row.model} on {row.data}: {row.label}", _facts(facts.items()))
        click.echo(f"File: {row.file}")
        if row.command:
            click.echo(f"To repeat it:\n{wrap_command(row.command)}")
        print_classes(stored_sets[row.data], [result])


def _facts(facts: Iterable[tuple[str, str]]) -> Table:
    return Table.listing(["", ""], [fact for fact in facts if fact[1]], (0, 1))


def print_data_check(found: "Findings") -> None:
    problems = {
        "Unreadable files": [f"  {problem.path}: {problem.reason}" for problem in found.unreadable],
        "Files in both splits": [f"  {training} = {validation}" for training, validation in found.in_both_splits],
    }
    for title, lines in problems.items():
        echo(f"{title}: {len(lines)}", *first_few(lines), *_rest(lines))
    counts = found.counts if len(found.counts.columns) <= 2 else found.counts.agg(["min", "max"], axis=1)
    classes = list(counts.itertuples(name=None))
    if _rest(classes):  # a class that is nearly empty must not be among those that are left out
        classes.sort(key=lambda line: min(line[1:]))
    echo("", Table.listing(["class", *counts.columns], [*first_few(classes), ("total", *counts.sum())]))
    echo(*(f"These classes have the fewest images. {rest}" for rest in _rest(classes)))


def print_models(saved: Sequence[SavedModel], runs: Sequence[RunDescription], workspace: Workspace) -> None:
    """The user's own come first."""
    zoo = Table.listing(
        ["model", "timm architecture"], [(each.name, each.architecture) for each in ZOO.values()], (0, 1)
    )
    to_train = [
        zoo if is_verbose() else f"Models to train: {', '.join(ZOO)}",
        f"Recipes: {', '.join(workspace.definitions('recipes'))}",
        f"Studies: {', '.join(workspace.definitions('studies'))}",
    ]
    own = [[saved_table(saved)] if saved else [], [_runs_table(runs)] if runs else []]
    hint = ["No models yet. Name yours with `robench models add`, or make one with `robench train`."]
    sections: list[Sequence[str | Table]] = [*own] if any(own) else [hint]
    echo(*apart([*sections, to_train]))


def _runs_table(runs: Sequence[RunDescription]) -> Table:
    rows = []
    for each in runs:
        last, state = each.metrics[-1], "unfinished" if each.optimizer else "done"
        scores = number(last.get("val_accuracy")), number(last.get("val_fixation"), ".2f")
        rows.append([each.run, each.data, state, f"{last['epoch']}/{each.recipe['epochs']}", *scores])
    return Table.listing(["run", "data", "state", "epochs", "accuracy", "fixation"], rows, (0, 1, 2))


def saved_table(models: Sequence[SavedModel]) -> Table:
    rows = []
    for saved in models:
        for run, spec in saved.runs.items():
            flags = spec.keywords() | {"model": None, "checkpoint": None, "class_list": None}
            classes = f" ({len(spec.class_list)} named classes)" if spec.class_list else ""
            rows.append([run, spec.model, spec.checkpoint or "", (command_line(**flags)[8:] + classes).strip()])
    return Table.listing(["saved model", "source", "checkpoint", "settings"], rows, range(4))


LOG_LINES_SHOWN = 4


def print_status(status: StudyStatus) -> None:
    counts = Counter(status.jobs.values())
    echo(f"{status.name}: " + ", ".join(f"{counts[state]} {state}" for state in STATES if counts[state]))
    if status.report:
        click.echo(f"Report: {status.report}")
    for job, state in status.jobs.items():
        if state in ("running", "interrupted", "failed"):
            echo(f"  {state}: {job}, log in {status.logs[job]}")
        elif is_verbose():
            echo(f"  {state}: {job}")
        if state == "failed":
            last = status.logs[job].read_text(errors="replace").splitlines()[-LOG_LINES_SHOWN:]
            echo(*(f"    | {line}" for line in last))


def print_estimates(status: StudyStatus) -> None:
    def shown(cost: Cost) -> list[str]:
        time = f"{cost.seconds / 60:.1f} min" if cost.seconds < 5400 else f"{cost.seconds / 3600:,.1f} h"
        return [time, f"{cost.bytes / 1e6:,.1f} MB"]

    def summed(costs: Iterable[Cost | None]) -> list[str]:
        known = list(filter(None, costs))
        total = Cost(sum(cost.seconds for cost in known), sum(cost.bytes for cost in known))
        return shown(total) if known else ["unknown"] * 2

    estimates = status.estimates
    kinds = group_by(estimates, lambda job: job.partition("-")[0])
    (time, disk), trainings = summed(estimates.values()), len(kinds.get("train", ()))
    unknown = sum(cost is None for cost in estimates.values())
    echo(
        f"{trainings} trainings and {len(estimates) - trainings} measurements on {status.data}: about {time} and {disk}"
        + (f", without {unknown} jobs whose cost is unknown." if unknown else "."),
        f"Times are for one {status.device} and leave out image loading. Attacks can be off severalfold.\n",
    )
    if _rest(list(estimates)):
        lines = [[kind, len(jobs), *summed(map(estimates.get, jobs))] for kind, jobs in kinds.items()]
        echo(Table.listing(["job", "count", "time", "disk"], lines), "--verbose lists each job.")
    else:
        lines = [[*job.split("-", 1), *summed([cost])] for job, cost in estimates.items()]
        echo(Table.listing(["job", "model", "time", "disk"], lines, (0, 1)))


def print_findings(device: str, findings: Sequence["Finding"], facts: Iterable[tuple[str, str]]) -> None:
    failed = [each for each in findings if not each.passed]
    count = f"{len(failed)} of {len(findings)} checks FAILED" if failed else f"All {len(findings)} checks passed"
    lines = [
        ["ok" if each.passed else "FAILED", each.name, f"{each.seconds:.1f} s", each.evidence]
        for each in (findings if is_verbose() else failed)
    ]
    echo(f"{count} on {device}.", *[Table.listing([""] * 4, lines, (0, 1, 3))] * bool(lines), "", _facts(facts))
