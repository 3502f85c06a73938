"""index.html: the whole report in one file that needs no network."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from robench.core.commands import with_flags
from robench.core.grouping import group_by
from robench.reporting import formats
from robench.reporting.formats import settings_text
from robench.reporting.leaderboard import findings
from robench.reporting.style import Chart
from robench.reporting.table import Table, TableKind
from robench.results.grid import ALL_ATTACKS, Grid
from robench.results.store import Result
from robench.results.summary import summarize


@dataclass(frozen=True)
class Page:
    grid: Grid
    board: Table
    tables: Sequence[tuple[TableKind, Table]]
    charts: Sequence[tuple[Chart, bytes]]
    origin: str
    """Of the published numbers."""
    published: Mapping[str, Table]
    missing: Sequence[str]
    method: str | None
    """For numbers that were not measured, how they were made."""

    def render(self) -> str:
        environment = jinja2.Environment(
            loader=jinja2.FileSystemLoader(Path(__file__).parent),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        grid, results = self.grid, self.grid.results()
        return environment.get_template("page.html").render(
            **vars(self),
            **_how_measured(results),
            pictures=[(chart, base64.b64encode(png).decode()) for chart, png in self.charts],
            findings=findings(self.board),
            notes=list(map(with_flags, grid.notes)),
            audits=[(summarize(result, {})[0], result.details.audit) for result in results if result.details.audit],
            unaudited=[
                c.label
                for c in grid.configs()
                if grid.cell(c, *ALL_ATTACKS) and not grid.keys("audit", [c]) and results
            ],
            formats=formats,
        )


def _how_measured(results: Sequence[Result]) -> dict[str, object]:
    results = sorted(results, key=lambda result: result.created)
    attacks = [result.identity.condition for result in results if result.identity.condition.kind == "attack"]
    identities = {result.identity.model.name: result.identity for result in results}
    versions = {tuple(result.details.provenance.versions.items()) for result in results}
    return {
        "attack_settings": dict(sorted({attack.label: settings_text(attack.settings) for attack in attacks}.items())),
        "models": [
            f"{name}: digest {each.model.digest}, {each.outputs} classes compete, {settings_text(each.preprocessing)}"
            for name, each in sorted(identities.items())
        ],
        "commands": {
            command: (len(same), sorted({result.details.provenance.device for result in same}))
            for command, same in group_by(results, lambda result: result.details.provenance.command).items()
        },
        "versions": [", ".join(f"{name} {version}" for name, version in each) for each in sorted(versions)],
    }
