"""Writing a data set's report to its folder."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from robench.core.condition import Settings
from robench.core.data_names import is_imagenet100
from robench.core.errors import RobenchError
from robench.core.files import slug, write_text
from robench.core.workspace import PathLike, Workspace
from robench.reporting import figures
from robench.reporting.formats import safe_csv, to_csv, to_latex, to_markdown
from robench.reporting.grid import ALL_ATTACKS, Config, Grid
from robench.reporting.measured import Choice, Measured, load_measured, run_key
from robench.reporting.missing import missing_commands
from robench.reporting.page import render_page
from robench.reporting.paper import agreements, findings, published_grid
from robench.reporting.style import styled
from robench.reporting.tables import Table, corruption_error_table, leaderboard, paper_tables, worst_case_table
from robench.results.mce import why_no_mce
from robench.results.selection import group_by
from robench.results.store import Store

RESERVED_FOLDERS = ("results", "published", "studies", "visualizations")
WHY_EMPTY = {
    "table4": "This table needs a model with gates, such as FDT.",
    "table6": "This table needs attacks on a model trained with --tinted.",
    "table8": "This table needs corruptions on a model trained with --tinted.",
    "worst_case": "This table needs robench audit.",
}


@dataclass(frozen=True)
class Written:
    folder: Path
    tables: dict[str, Table]
    notes: list[str]
    missing: list[str]


def report_folder(workspace: Workspace, data: str) -> Path:
    return workspace.reports / (slug(data) + "-data" * (data.lower() in RESERVED_FOLDERS))


def write_reports(
    workspace: Workspace, data: PathLike | None = None, choice: Choice | None = None
) -> Iterator[Written]:
    """One report for each data set with results, or for `data` alone."""
    found = False
    for folder in Store(workspace.results).data_folders(data):
        if measured := load_measured(folder, choice or Choice()):
            found = True
            yield _write_measured(measured, report_folder(workspace, measured.grid.data))
    if not found:
        raise RobenchError(
            f"There are no results in {workspace.results}. Run `robench evaluate`, `attack`, `corrupt` or `demo`."
        )


def write_published(workspace: Workspace) -> Written:
    grid, folder = published_grid(), workspace.reports / "published"
    tables = paper_tables(grid)
    checked = agreements(tables)
    grid.notes = findings(checked)
    write_text(
        folder / "agreement.csv", safe_csv(pd.DataFrame([asdict(each) | {"holds": each.holds} for each in checked]))
    )
    return _write(grid, folder, tables, [], {"audits": [], "published": {}, "unaudited": [], "missing": []})


def _write_measured(measured: Measured, folder: Path) -> Written:
    grid, results = measured.grid, measured.results
    grid.notes = list(dict.fromkeys(grid.notes))
    corrupted = {measured.configs[run_key(r)]: r.identity for r in results if r.identity.condition.severity}

    def normalizable(config: Config) -> bool:
        identity = corrupted[config]
        return not why_no_mce(identity.sample.classes, identity.outputs, str(identity.condition.variant))

    tables = [*paper_tables(grid), worst_case_table(grid), corruption_error_table(grid, normalizable)]
    summaries = {row["key"]: row for row in measured.every_row}
    audits = [asdict(r.details.audit) | summaries[r.identity.key] for r in results if r.details.audit]
    has_published = is_imagenet100(grid.data) and all(r.identity.sample.classes == 100 for r in results)
    context = _method(measured) | {
        "audits": audits,
        "published": {table.name: table for table in paper_tables(published_grid())} if has_published else {},
        "unaudited": [c.label for c in grid.configs() if grid.cell(c, *ALL_ATTACKS) and not grid.keys("audit", [c])],
        "missing": missing_commands(measured),
    }
    rows = [
        row | {"flags": "; ".join(row["flags"]), "settings": _settings(row["settings"])} for row in measured.every_row
    ]
    write_text(folder / "results.csv", safe_csv(pd.DataFrame(rows)))
    with styled():
        charts = [figures.training(grid.data, measured.trainings), figures.epsilon(grid.data, audits)]
    return _write(grid, folder, tables, charts, context)


def _write(grid: Grid, folder: Path, tables: list[Table], more_charts: list[Any], context: dict[str, Any]) -> Written:
    board = leaderboard(grid)
    for table in (*tables, board):
        write_text(folder / f"{table.name}.csv", to_csv(table, grid.source, context["published"].get(table.name)))
        write_text(folder / f"{table.name}.md", to_markdown(table))
        write_text(folder / f"{table.name}.tex", to_latex(table))
    with styled():
        charts = [draw(grid) for draw in (figures.figure5, figures.figure6, figures.severity, figures.compute)]
    drawn = [(chart, chart.save(folder)) for chart in (*charts, *more_charts) if chart]
    # A figure from earlier results must not outlive them.
    for name in set(figures.NAMES) - {chart.name for chart, _ in drawn}:
        for suffix in ("png", "pdf", "csv"):
            (folder / f"{name}.{suffix}").unlink(missing_ok=True)
    write_text(folder / "index.html", render_page(grid, board, tables, drawn, why_empty=WHY_EMPTY, **context))
    return Written(folder, {table.name: table for table in (*tables, board)}, grid.notes, context["missing"])


def _settings(settings: Settings) -> str:
    return " ".join(
        f"{key}={value:.6g}" if isinstance(value, float) else f"{key}={value}" for key, value in settings.items()
    )


def _method(measured: Measured) -> dict[str, Any]:
    results = sorted(measured.results, key=lambda result: result.created)
    attacks = [result.identity.condition for result in results if result.identity.condition.kind == "attack"]
    identities = {result.identity.model.name: result.identity for result in results}
    versions = {tuple(result.details.provenance.versions.items()) for result in results}
    return {
        "attack_settings": dict(sorted({attack.label: _settings(attack.settings) for attack in attacks}.items())),
        "models": [
            f"{name}: digest {each.model.digest}, {each.outputs} classes compete, {_settings(each.preprocessing)}"
            for name, each in sorted(identities.items())
        ],
        "commands": {
            command: (len(same), sorted({result.details.provenance.device for result in same}))
            for command, same in group_by(results, lambda result: result.details.provenance.command).items()
        },
        "versions": [", ".join(f"{name} {version}" for name, version in each) for each in sorted(versions)],
    }
