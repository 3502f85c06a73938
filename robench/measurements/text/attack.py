"""What `robench attack` prints."""

from collections.abc import Iterator
from dataclasses import fields
from typing import Any

import pandas as pd

from robench.attacks.conditions import settings_in_words
from robench.attacks.definition import ATTACKS
from robench.core.commands import command_line
from robench.core.condition import ALL_ATTACKS, Settings
from robench.core.model_spec import ModelSpec
from robench.core.threat import DEFAULT_KIND, exact_eps
from robench.reporting.plain_text import SCORE_HEADINGS, explained_columns, in_columns, number, remark, scores
from robench.results.grid import Config
from robench.results.summary import grid_of

# What an audit of the same models on the same images must be told again.
SHARED_KEYWORDS = (
    *(field.name for field in fields(ModelSpec)),
    *("data", "limit", "eval_seed", "restrict_classes", "skip_unreadable", "transfer_from", "plugin", "device", "root"),
)


def attack_text(rows: pd.DataFrame, keywords: Settings) -> Iterator[str]:
    for model, own in rows.groupby("model", sort=False):
        yield from _one_model(str(model), own)
    yield from _transfer_matrices(rows)
    yield from explained_columns(rows)
    yield from _audit_command(rows, keywords)


def _name(row: Any) -> str:
    return f"{row.condition} {row.changes}".strip()


def _attacks(rows: pd.DataFrame) -> pd.DataFrame:
    """Those that ran, the strongest first."""
    return rows[(rows["kind"] == "attack") & (rows["n"] > 0)].sort_values("accuracy", kind="stable")


def _one_model(model: str, rows: pd.DataFrame) -> Iterator[str]:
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
    lines = [[_name(row), *scores(row), settings(row), remark(row)] for row in rows.itertuples()]
    yield from in_columns(["attack", *SCORE_HEADINGS, "settings", ""], lines, left=(0, 6, 7))
    if mean := grid_of(rows).average(Config(model), *ALL_ATTACKS):
        yield (
            f"The mean of {len(mean.entries)} is {mean.per_seed[0]:.1f}{' (FLAGGED)' if mean.flags else ''}. That is "
            "the measure of the Foveated Dynamic Transformer (FDT) paper. It averages weak attacks with strong ones, "
            "and is no worst case."
        )


def _transfer_matrices(rows: pd.DataFrame) -> Iterator[str]:
    """For each attack, the models that it was made on by those that it was scored on."""
    transfers = rows.assign(source=[settings.get("source") for settings in rows["settings"]]).dropna(subset="source")
    if len(transfers[["source", "model"]].drop_duplicates()) < 2:
        return
    attacks = [_name(row).removesuffix(f"from {row.source}").strip() for row in transfers.itertuples()]
    for attack, own in transfers.groupby(pd.Series(attacks, transfers.index), sort=False):
        targets = list(own["model"].unique())
        accuracy = {(row.source, row.model): row.accuracy for row in own.itertuples()}
        lines = [[source, *(number(accuracy[source, each]) for each in targets)] for source in own["source"].unique()]
        yield f"\n{attack}: accuracy (%) of each target"
        yield from in_columns(["made on", *targets], lines)


def _audit_command(rows: pd.DataFrame, keywords: Settings) -> Iterator[str]:
    """At the threat of the strongest bounded attack, in L-infinity if there is one."""
    bounded = [row for row in _attacks(rows).itertuples() if ATTACKS[row.condition].norm and row.settings.get("eps")]
    threats = [(row.settings.get("norm", ATTACKS[row.condition].norm), row.settings["eps"]) for row in bounded]
    norm, eps = min(threats, key=lambda threat: threat[0] != DEFAULT_KIND, default=(DEFAULT_KIND, None))
    shared = {name: keywords.get(name) for name in SHARED_KEYWORDS}
    threat = {"norm": None if norm == DEFAULT_KIND else norm, "eps": eps and exact_eps(float(eps))}
    yield "\nAnother attack may leave less. For the worst case, and a check that gradients work:"
    yield "  " + command_line("audit", fast=True, **threat, **shared)
