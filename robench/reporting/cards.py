"""Model cards: for each trained configuration, what it is, what it scored, and how to train it again."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from robench.core.commands import recipe_lines
from robench.core.files import slug, write_derived
from robench.core.threat import Threat
from robench.core.workspace import Workspace
from robench.core.zoo import method_title
from robench.reporting.formats import aligned, markdown_text, to_markdown
from robench.reporting.table import Table
from robench.reporting.tables.built_in import headlines
from robench.results.current import read_set
from robench.results.grid import number_format_for
from robench.results.metadata import ModelInfo
from robench.results.metric import METRICS
from robench.results.query import Choice, Selection, query
from robench.results.trainings import RunDescription, kept_epoch


@dataclass(frozen=True)
class Trained:
    info: ModelInfo
    parameters: int
    description: RunDescription
    """As stored with the weights."""


def write_cards(workspace: Workspace, runs: Sequence[Trained]) -> Iterator[Path]:
    by_data: dict[str, dict[tuple[str, str | None], list[Trained]]] = {}
    for run in sorted(runs, key=lambda run: run.info.seed or 0):
        groups = by_data.setdefault(str(run.info.trained_on), {})
        groups.setdefault((run.info.run.configuration, run.info.recipe), []).append(run)
    for data, groups in by_data.items():
        stored_set = read_set(workspace.results / slug(data))
        measured = query(stored_set, Choice()) if stored_set else None
        for (name, recipe), seeds in sorted(groups.items()):
            if sum(other == name for other, _ in groups) > 1:
                name += f"-recipe-{str(recipe)[:6]}"
            path = workspace.cards / slug(data) / f"{slug(name)}.md"
            write_derived(path, _card(name, data, seeds, measured))
            yield path


def _card(name: str, data: str, seeds: Sequence[Trained], measured: Selection | None) -> str:
    info, stored = seeds[0].info, seeds[0].description
    architecture = Path(stored.architecture).name if stored.code else stored.architecture
    about = (
        f"{architecture} with {seeds[0].parameters / 1e6:.2f} M parameters, trained "
        f"{'from given weights' if stored.init else 'from scratch'} on the {len(stored.classes)} classes of "
        f"{data} at {max(stored.preprocessing['size'])} px. "
    ) + _hardening(seeds)
    if info.tinted:
        about += " Each class was tinted with its own colour, to offer a shortcut. Results are on untinted images."
    runs = [
        [run.info.digest, run.description.provenance.device, run.description.precision, str(run.info.seed)]
        for run in seeds
    ]
    init = "WEIGHTS" if stored.init else None
    commands = [run.info.run.train_command(data=data, recipe="recipe.toml", init=init) for run in seeds]
    if "method" in stored.recipe:  # only the request knows the plug-in
        requests = filter(None, (run.description.request for run in seeds))
        commands = [request.given(recipe="recipe.toml").lines[-1] for request in requests]
    parts = [
        f"# {markdown_text(f'{name} on {data}')}",
        markdown_text(about),
        to_markdown(_results(seeds, measured)).rstrip(),
        "## Training",
        aligned(["Digest of the weights", "Device", "Precision", "Seed"], runs, left=3),
        _code(commands),
        "Here `recipe.toml` is:",
        _code(recipe_lines(stored.recipe)),
    ]
    return "\n\n".join(parts) + "\n"


def _hardening(seeds: Sequence[Trained]) -> str:
    recipe = seeds[0].description.recipe
    if sigma := recipe.get("noise"):
        return f"It was trained with Gaussian noise of sigma {sigma:g}, for randomised smoothing."
    if not (method := method_title(recipe)):
        return "It was made to be measured, and has had no adversarial training."
    if "eps" not in recipe:
        return f"It was trained with {method}, which did not use the recipe's attack."
    epochs = ", ".join(str(kept_epoch(run.description.metrics)) for run in seeds)
    threat = Threat(recipe.get("norm", "linf"), recipe["eps"])
    return f"It had adversarial training with {method} at {threat}. Held-out images chose epoch {epochs}."


def _code(lines: Sequence[str]) -> str:
    """Indented, since a name could close a fence."""
    return "\n".join(f"    {part}" for line in lines for part in line.splitlines())


def _results(seeds: Sequence[Trained], measured: Selection | None) -> Table:
    """Only those of these very weights."""
    table = Table("Results", "Accuracies are in percent.", ("Model",))
    configs = {run.info.seed: measured.configs.get((run.info, False)) for run in seeds} if measured else {}
    if not measured or not (config := next(filter(None, configs.values()), None)):
        return table
    entries = {seed: values for seed, values in measured.grid.entries.get(config, {}).items() if configs.get(seed)}
    grid = replace(measured.grid, entries={config: entries})
    table.settings = [f"{kind.capitalize()}: {text}." for kind, text in grid.protocols.items()]
    columns = [(each.title, each.metric, each.cell(grid, config)) for each in headlines(grid)]
    columns += [(metric.title, metric, grid.cell(config, (metric.name,))) for metric in METRICS if metric.is_cost]
    for title, metric, cell in columns:
        if cell:
            table.set((config.label,), ("", title), cell, number_format_for(metric, [cell]))
    return table
