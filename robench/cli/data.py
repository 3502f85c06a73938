"""The commands that give names to data sets and models: `data` and `models`."""

from pathlib import Path
from typing import Any

import click

from robench.cli.help import Group, Whole, section
from robench.cli.options import (
    SingleValued,
    class_options,
    data_option,
    device_option,
    eval_seed_option,
    given,
    limit_option,
    plugin_option,
    preprocessing_options,
    root_option,
    skip_option,
    tint_strength_option,
    verbose_option,
)
from robench.core.condition import FLAVOR_NAMES
from robench.core.data_names import BUILD_TARGETS
from robench.core.terminal import wrap
from robench.core.workspace import Workspace


@click.group(cls=Group, examples=["robench data add mine my-photos", "robench data use mine"])
def data() -> None:
    """Register, fetch, check and build data sets."""


@data.command(examples=["robench data add mine my-photos"])
@click.argument("name")
@click.argument("path", type=click.Path(path_type=Path))
@click.option(
    "--classes", metavar="kaggle|cmc|FILE", help="Use only these classes. For imagenet100, kaggle by default."
)
@click.option("--labels", type=click.Path(path_type=Path), help="The label file of flat validation images.")
@click.option("--first-label", type=Whole(0, 1), help="Whether integer labels count from 0 or from 1.")
@click.option("--bits", type=Whole(8, 16), help="How many bits the values of 16-bit greyscale files use.")
@click.option("--replace", is_flag=True, help="Point an existing name at this data.")
@root_option
def add(name: str, path: Path, root: str, **options: Any) -> None:
    """Register the folder or file PATH as NAME. Nothing is copied."""
    from robench.data import named_sets

    dataset = named_sets.add(Workspace.at(root), name, path, **options)
    images = dataset.split(split := "val" if "val" in dataset.splits else dataset.splits[0])
    click.echo(wrap(f"{name}: {len(images.classes)} classes, {len(images)} images in {split}."))
    click.echo(wrap(f"Use it with --data {name}, or make it the default: `robench data use {name}`."))


@data.command(examples=["robench data get cifar10"])
@click.argument("name")
@root_option
@click.pass_context
def get(context: click.Context, name: str, root: str) -> None:
    """Download NAME (imagenette, mnist, cifar10 or cifar100) into the workspace, and register it."""
    from robench.data.named_sets import download

    context.invoke(add, name=name, path=download(name, Workspace.at(root).datasets), root=root)


@data.command(examples=["robench data use mine"])
@click.argument("name")
@root_option
def use(name: str, root: str) -> None:
    """Make NAME the data set of commands that have no --data."""
    from robench.data import named_sets

    named_sets.use(Workspace.at(root), name)
    click.echo(wrap(f"The current data set is {name}."))


@data.command("list", examples=["robench data list"])
@root_option
def list_sets(root: str) -> None:
    """List the registered data sets. A star marks the current one."""
    from robench.cli.printing import echo
    from robench.core.data_names import read_named_sets
    from robench.reporting.table import Table

    workspace = Workspace.at(root)
    registry = read_named_sets(workspace)
    places, known = {"demo": "built in"}, workspace.places()
    for name, entry in registry.sets.items():
        selection = f" ({len(entry.classes)} classes selected)" if entry.classes else ""
        places[name] = (
            known.runnable(entry.path) + selection + ("" if known.path_of(entry.path).exists() else " (missing)")
        )
    rows = [["*" if name == (registry.current or "demo") else "", name, place] for name, place in places.items()]
    echo(Table.listing(["", "name", "place"], rows, (0, 1, 2)))


@data.command(examples=["robench data check my-photos"])
@click.argument("name", required=False, metavar="[NAME|PATH]")
@data_option
@verbose_option
@root_option
def check(name: str | None, data: str | None, root: str) -> None:
    """Count images per class, and list unreadable files and files that are in both splits."""
    from robench.cli.printing import print_data_check
    from robench.data.named_sets import check, open_data

    print_data_check(found := check(open_data(name or data, Workspace.at(root))))
    if found.unreadable or found.in_both_splits:
        raise SystemExit(1)


@data.command(
    epilog=f"Targets: {', '.join(BUILD_TARGETS)}.",
    examples=["robench data build corrupted --data mine --corruption fog"],
)
@click.argument("target")
@section(
    "What to build",
    data_option,
    click.option("--out", type=click.Path(path_type=Path), help="Default: datasets/NAME in the workspace."),
    limit_option,
    click.option("--corruption", "corruptions", multiple=True, help="One to write. Repeatable. Default: all 15."),
    click.option("--severity", "severities", type=Whole(1, 5), multiple=True, help="Repeatable. Default: all."),
    click.option(
        "--flavor",
        type=click.Choice(FLAVOR_NAMES, case_sensitive=False),
        help="Default: the one that fits the images' size.",
    ),
    tint_strength_option,
)
@section(
    "Device",
    device_option,
    click.option("--workers", type=Whole(0), help="Processes that write images. Default: one per core."),
)
@eval_seed_option
@skip_option
@plugin_option
@root_option
def build(plugins: tuple[str, ...], **options: Any) -> None:
    """Write a corrupted or tinted data set as ordinary folders, and register it. Repeat the command to resume."""
    from robench.data.build import build_data

    folder, name = build_data(**given(options))
    click.echo(wrap(f"Built {folder}; see its contact-sheet.png. Use it with --data {name}"))


@click.group(
    invoke_without_command=True,
    cls=Group,
    examples=["robench models", "robench models add new net.py:build --checkpoint best.pt"],
)
@click.option("--cards", is_flag=True, help="Instead, write a model card for each trained configuration.")
@verbose_option
@root_option
@click.pass_context
def models(context: click.Context, cards: bool, root: str) -> None:
    """List your models and the zoo's, or give a model a name."""
    if context.invoked_subcommand:
        return

    from robench.api.models import write_model_cards
    from robench.cli.printing import print_models
    from robench.core.model_spec import saved_models
    from robench.models.runs import describe_runs

    workspace = Workspace.at(root)
    if cards:
        click.echo("\n".join(map(str, write_model_cards(workspace))))
    else:
        print_models(saved_models(workspace), list(describe_runs(workspace)), workspace)


@models.command(
    "add",
    cls=SingleValued,
    examples=[
        "robench models add new net.py:build --checkpoint best.pt",
        "robench models add ours net.py:build --checkpoint seed0.pt --checkpoint seed1.pt",
    ],
)
@click.argument("name")
@click.argument("spec")
@section(
    "The model",
    click.option("--checkpoint", "checkpoints", metavar="FILE", multiple=True, help="Repeat it for each seed."),
    click.option("--replace", is_flag=True, help="Redefine NAME, and set aside the results that no longer fit it."),
)
@preprocessing_options
@class_options
@root_option
def add_saved(name: str, spec: str, checkpoints: tuple[str, ...], replace: bool, root: str, **options: Any) -> None:
    """Save a model, so that --model NAME stands for it and all its seeds.

    SPEC is FILE.onnx, FILE.pt2, file.py:factory, timm/NAME, torchvision/NAME or hf/ORG/NAME. No file is copied.
    """
    from robench.api.saved_models import add_model
    from robench.cli.printing import echo, saved_table

    echo(saved_table([add_model(name, spec, checkpoints, given(options), Workspace.at(root), replace)]))


@models.command(examples=["robench models rm old"])
@click.argument("name")
@root_option
def rm(name: str, root: str) -> None:
    """Forget a saved model. Its checkpoints and results stay."""
    from robench.api.saved_models import remove_model

    remove_model(name, Workspace.at(root))
    click.echo(wrap(f"Forgot {name}. Its checkpoints and results stay."))
