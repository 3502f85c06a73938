"""The commands that run a model: one for each registered measurement, built from its settings, and `visualize`."""

from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from robench.cli.help import Command, Whole, combine, section
from robench.cli.options import (
    GATE,
    SingleValued,
    chosen_names,
    device_option,
    eval_seed_option,
    further_model_options,
    given,
    measurement_options,
    model_options,
    option_for,
    root_option,
)
from robench.core.errors import GateFailed, RobenchError
from robench.core.keywords import settings_of
from robench.results.measurement import Measurement


def command_for(measurement: Measurement) -> click.Command:
    declared = settings_of(measurement.settings)
    positional = next((each for each in declared if each.positional), None)

    def run(models: tuple[str, ...], as_json: bool, plugins: tuple[str, ...], **flags: Any) -> None:
        if positional:
            flags[positional.name] = chosen_names(flags[positional.name], flags.pop("everything"), positional.name)
        keywords = {name: value for name, value in given(flags).items() if value != ()}

        data = keywords.pop("data", None)
        from robench.api.measurements import measure
        from robench.cli.measured import print_measured

        def show(rows: Any) -> None:
            print_measured(measurement, rows, {**keywords, "model": models, "data": data, "plugin": plugins}, as_json)

        try:
            rows = measure(measurement.name, models, data, plugins, **keywords)
        except GateFailed as failure:
            show(failure.rows)
            raise
        show(rows)

    gates = [each for each in declared if each.name.startswith("fail_")]
    own = [option_for(each) for each in declared if not each.positional and each not in gates]
    if positional:
        everything = click.option("--all", "everything", is_flag=True, help=f"Run all the standard {positional.name}.")
        own = [click.argument(positional.name, nargs=-1), everything, *own]
    options = combine(
        model_options, section("What to measure", *own), measurement_options, section(GATE, *map(option_for, gates))
    )
    return click.command(
        measurement.name,
        cls=SingleValued,
        help=(measurement.__doc__ or "").partition("Returns:")[0].rstrip(),
        examples=[f"robench {measurement.name} {each}" for each in measurement.examples],
        epilog=measurement.epilog,
    )(options(run))


KINDS = ("fixations", "attention", "inversion", "difficulty", "perturbations", "failures")
NOT_FOR_FAILURES = ("files", "steps", "attacks", "eps", "corruptions", "severity")


@click.command(
    cls=Command,
    examples=[
        "robench visualize failures --model net.py:build --data photos --condition fog:3",
        "robench visualize perturbations photo.jpg --model timm/resnet18",
    ],
)
@click.argument("kind", type=click.Choice(KINDS, case_sensitive=False), metavar="KIND")
@click.argument("files", metavar="[IMAGE]...", nargs=-1, type=click.Path(exists=True, dir_okay=False))
@model_options
@section(
    "The picture",
    click.option("--count", type=Whole(1), help="How many of the data set's images to show."),
    click.option("--out", type=click.Path(path_type=Path, file_okay=False), help="Default: reports/visualizations."),
    click.option(
        "--steps", type=Whole(1), default=600, show_default=True, help="The optimisation steps of each inversion."
    ),
)
@section(
    "For failures",
    click.option("--condition", help="Such as pgd, pgd:8/255, fog:3 or worst_case. Default: clean."),
    click.option("--against", metavar="MODEL", help="Only the images that this model got right."),
    click.option("--class", "class_name", metavar="NAME", help="Only the images of this class."),
    click.option("--group", metavar="COLUMN=VALUE", help="Only those with this value in the label file."),
)
@section(
    "For perturbations",
    click.option(
        "--attack",
        "attacks",
        multiple=True,
        default=["fgsm", "pgd"],
        show_default=True,
        help="An attack to show. Repeatable.",
    ),
    click.option("--eps", help="The bound of those attacks, which use the standard preset."),
    click.option(
        "--corruption",
        "corruptions",
        multiple=True,
        default=["fog", "snow"],
        show_default=True,
        help="A corruption to show. Repeatable.",
    ),
    click.option(
        "--severity", type=Whole(1, 5), default=3, show_default=True, help="The severity of those corruptions."
    ),
)
@further_model_options
@eval_seed_option
@device_option
@root_option
@click.pass_context
def visualize(context: click.Context, kind: str, **options: Any) -> None:
    """Draw what a model sees in the data set's images, or in your own.

    \b
    fixations      the patches that an FDT model processes, block by block
    attention      where a vision transformer attends (attention rollout), one row per model
    inversion      images rebuilt from a model's features
    difficulty     the images on which an FDT model spends the least and the most compute
    perturbations  an image beside its attacked and corrupted versions
    failures       images that --condition broke, or a new version did, with the predictions
    """
    class_name, group = options.pop("class_name"), options.pop("group")
    if kind != "failures" and (options["condition"] or options["against"] or class_name or group):
        raise RobenchError("--condition, --against, --class and --group are for `visualize failures` alone.")
    if group and "=" not in group:
        raise RobenchError(f"--group takes COLUMN=VALUE, as in camera=night, and not '{group}'.")
    if kind == "failures":
        if any(
            options.pop(key) and context.get_parameter_source(key) != ParameterSource.DEFAULT
            for key in NOT_FOR_FAILURES
        ):
            raise RobenchError("`visualize failures` shows the data set's images, under --condition alone.")
        from robench.visualization.failures import draw_failures

        groups = [("class", class_name)] * bool(class_name) + ([tuple(group.split("=", 1))] if group else [])
        paths = draw_failures(groups=groups, **given(options))
    else:
        from robench.visualization.pictures import draw

        paths = draw(kind, **given(options))
    for path in paths:
        click.echo(path)
