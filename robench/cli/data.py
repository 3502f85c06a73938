from pathlib import Path
from typing import Any

import click

from robench.cli.corrupt import cell_options
from robench.cli.options import (
    data_option,
    device_option,
    eval_seed_option,
    limit_option,
    plugin_option,
    root_option,
    run_plugins,
    skip_option,
)
from robench.core.errors import RobenchError, unknown
from robench.core.workspace import Workspace

# What each target of `build` makes, and from which data set unless --data says otherwise.
TARGETS = {
    "corrupted": ("corrupted", None),
    "tinted": ("tinted", None),
    "imagenet100-o": ("corrupted", "imagenet100"),
    "imagenet100-c": ("corrupted", "imagenet100"),
    "tinted-imagenet100": ("tinted", "imagenet100"),
}


@click.group()
def data() -> None:
    """Register, fetch, check and build data sets."""


@data.command()
@click.argument("name")
@click.argument("path", type=click.Path(path_type=Path))
@click.option(
    "--classes", metavar="kaggle|cmc|FILE", help="Use only these classes. For imagenet100, kaggle by default."
)
@click.option("--labels", type=click.Path(path_type=Path), help="The label file of flat validation images.")
@click.option("--first-label", type=click.IntRange(0, 1), help="Whether integer labels count from 0 or from 1.")
@click.option("--replace", is_flag=True, help="Point an existing name at this data.")
@root_option
def add(name: str, path: Path, root: str, **options: Any) -> None:
    """Register the folder PATH as NAME. Nothing is copied."""
    from robench.data import named_sets

    dataset = named_sets.add(Workspace.at(root), name, path, **options)
    images = dataset.split(split := "val" if "val" in dataset.splits else dataset.splits[0])
    click.echo(f"{name}: {len(images.classes)} classes, {len(images)} images in {split}.")
    click.echo(f"Use it with --data {name}, or make it the default: robench data use {name}")


@data.command()
@click.argument("name")
@root_option
@click.pass_context
def get(context: click.Context, name: str, root: str) -> None:
    """Download NAME (imagenette) into the workspace, and register it."""
    from robench.data.download import download

    context.invoke(add, name=name, path=download(name, Workspace.at(root).datasets), root=root)


@data.command()
@click.argument("name")
@root_option
def use(name: str, root: str) -> None:
    """Make NAME the data set of commands that have no --data."""
    from robench.data import named_sets

    named_sets.use(Workspace.at(root), name)
    click.echo(f"The current data set is {name}.")


@data.command("list")
@root_option
def list_sets(root: str) -> None:
    """List the registered data sets. A star marks the current one."""
    from robench.cli.output import print_columns
    from robench.data.named_sets import read_named_sets

    workspace = Workspace.at(root)
    registry = read_named_sets(workspace)
    places = {"demo": "built in"}
    for name, entry in registry.sets.items():
        selection = f" ({len(entry.classes)} classes selected)" if entry.classes else ""
        places[name] = entry.path + selection + " (missing)" * (not (workspace.root / entry.path).is_dir())
    rows = [["*" * (name == (registry.current or "demo")), name, place] for name, place in places.items()]
    print_columns(["", "name", "place"], rows, left=(0, 1, 2))


@data.command()
@click.argument("name", required=False, metavar="[NAME|PATH]")
@data_option
@root_option
def check(name: str | None, data: str | None, root: str) -> None:
    """Count images per class, and list unreadable files and files that are in both splits."""
    from robench.cli.output import print_columns
    from robench.data.check import check
    from robench.data.named_sets import open_data

    found = check(open_data(name or data, Workspace.at(root)))
    counts = found.counts if len(found.counts.columns) <= 2 else found.counts.agg(["min", "max"], axis=1)
    print_columns(["class", *counts.columns], [*counts.itertuples(name=None), ("total", *counts.sum())])
    click.echo(f"\nUnreadable files: {len(found.unreadable)}")
    for problem in found.unreadable:
        click.echo(f"  {problem.path}: {problem.reason}")
    click.echo(f"Files in both splits: {len(found.in_both_splits)}")
    for training, validation in found.in_both_splits:
        click.echo(f"  {training} = {validation}")
    if found.unreadable or found.in_both_splits:
        raise SystemExit(1)


@data.command(epilog=f"Targets: {', '.join(TARGETS)}.")
@click.argument("target")
@data_option
@click.option("--out", type=click.Path(path_type=Path), help="Default: datasets/NAME in the workspace.")
@click.option("--corruption", "corruptions", multiple=True, help="Repeatable. Default: all 15.")
@cell_options
@limit_option
@eval_seed_option
@skip_option
@plugin_option
@device_option
@click.option("--workers", type=click.IntRange(0), help="Processes that write images. Default: one per core.")
@root_option
def build(target: str, data: str | None, out: Path | None, workers: int | None, root: str, **options: Any) -> None:
    """Write a corrupted or tinted data set as ordinary folders, and register it. Repeat the command to resume."""
    if (target := target.lower()) not in TARGETS:
        raise unknown("build target", target, TARGETS)
    kind, default_source = TARGETS[target]
    if kind == "tinted" and any(options[key] for key in ("corruptions", "severities", "flavor", "limit")):
        raise RobenchError("--corruption, --severity, --flavor and --limit apply to corrupted sets only.")

    from robench.core.files import slug
    from robench.corruptions.conditions import corruption_conditions
    from robench.data import named_sets
    from robench.data.build import build_corrupted, build_tinted
    from robench.runtime.cores import cpu_count
    from robench.runtime.devices import Runtime

    run_plugins(options["plugins"])
    workspace, seed = Workspace.at(root), options["eval_seed"] or 0
    source = named_sets.open_data(data or default_source, workspace)
    name = target if default_source else slug(f"{source.name}-c" if kind == "corrupted" else f"tinted-{source.name}")
    folder, workers = out or workspace.datasets / name, cpu_count() if workers is None else workers
    if options["plugins"]:  # a worker that is spawned, not forked, would not know them
        workers = 0
    wanted = ["val"] if kind == "corrupted" else dict.fromkeys(["train", *source.splits])
    splits = {split: source.split(split).sample(options["limit"], seed) for split in wanted}
    if options["skip_unreadable"]:
        splits = {split: images.without_unreadable() for split, images in splits.items()}
    if kind == "corrupted":
        flavor = options["flavor"] or "imagenet-c"
        conditions = corruption_conditions(options["corruptions"] or "all", options["severities"] or None, flavor)
        build_corrupted(
            source.name, splits["val"], conditions, seed, folder, Runtime.choose(options["device"]).device, workers
        )
    else:
        build_tinted(source, splits, folder, workers)
    try:
        named_sets.add(workspace, name, folder)
    except RobenchError as error:
        click.echo(f"Warning: not registered. {error}", err=True)
        name = str(folder)
    click.echo(f"Built {folder}; see its contact-sheet.png. Use it with --data {name}")
