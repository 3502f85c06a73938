"""Flags that several commands share."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from robench.cli.help import Command, Decorator, Whole, combine, section
from robench.core.commands import flag
from robench.core.condition import Settings
from robench.core.errors import RobenchError, some
from robench.core.keywords import Bound, Setting
from robench.core.model_spec import CHANNEL_ORDERS, INPUT_RANGES, INTERPOLATIONS
from robench.core.user_code import Imports


class SingleValued(Command):
    """Refuses a setting that is given two values, of which click would silently keep the last."""

    # These change no number, and scripts override them.
    OVERRIDABLE = ("root", "device", "batch_size", "workers")

    def parse_args(self, context: click.Context, arguments: list[str]) -> list[str]:
        single = [
            each for each in self.params if isinstance(each, click.Option) and not (each.multiple or each.is_flag)
        ]
        repeatable = [click.Option([*each.opts, str(each.name)], multiple=True) for each in single]
        twin = click.Command(None, params=[*repeatable, *(each for each in self.params if each not in single)])
        values = twin.make_parser(context).parse_args(list(arguments))[0]
        for option in single:
            found = values.get(str(option.name))
            if option.name not in self.OVERRIDABLE and isinstance(found, list) and len(set(found)) > 1:
                raise RobenchError(
                    f"{option.opts[0]} takes one value, and got {some(found)}. Run the command once for each."
                )
        return super().parse_args(context, arguments)


def _root(context: click.Context, _: click.Parameter, value: str | None) -> str:
    """--root may come before or after the command."""
    while value is None and (parent := context.parent):
        context, value = parent, parent.params.get("root")
    return value or os.environ.get("ROBENCH_ROOT") or "."


def _three_numbers(_: click.Context, __: click.Parameter, value: str | None) -> tuple[float, ...] | None:
    try:
        return tuple(map(float, value.strip("()[]").replace(",", " ").split())) if value else None
    except ValueError as error:
        raise click.BadParameter("give one number, or three as in 0.485,0.456,0.406") from error


def run_plugins(context: click.Context, files: Iterable[str]) -> None:
    """Run each file, once in a command."""
    done = context.meta.setdefault("robench.plugins", set())
    for file in files:
        if file not in done:
            done.add(file)
            Imports(Path(file)).run()


def _run_plugins(context: click.Context, _: click.Parameter, files: tuple[str, ...]) -> tuple[str, ...]:
    run_plugins(context, files)
    return files


def _say_everything(_: click.Context, __: click.Parameter, wanted: bool) -> None:
    logger = logging.getLogger("robench")
    if wanted and logger.isEnabledFor(logging.INFO):  # under torchrun, all processes but one stay silent
        logger.setLevel(logging.DEBUG)


def option_for(setting: Setting) -> Decorator:
    """The flag of a measurement's setting."""
    names = (flag(setting.name), setting.name)
    if setting.type is bool:
        switch = f"{names[0]}/--no-{names[0][2:]}" if setting.default else names[0]
        return click.option(switch, setting.name, is_flag=True, default=setting.default, help=setting.help)
    kind: Any = str
    if setting.choices:
        kind = click.Choice(setting.choices, case_sensitive=False)
    elif setting.type is int:
        kind = Whole(setting.least, setting.most)
    elif setting.type is float:
        kind = float
    text = setting.help + (" Repeatable." if setting.repeatable else "")
    if setting.default not in (None, ()):
        text += f" Default: {setting.default}."
    metavar = setting.metavar or ("NUMBER" if setting.type in (float, Bound) else None)
    default: dict[str, Any] = {} if setting.repeatable else {"default": setting.default}
    return click.option(*names, type=kind, multiple=setting.repeatable, metavar=metavar, help=text, **default)


root_option = click.option(
    "--root", metavar="DIR", callback=_root, help="The workspace. Default: $ROBENCH_ROOT, or here."
)
data_option = click.option("--data", metavar="NAME|PATH", help="The data set. Default: the workspace's current one.")
tint_strength_option = click.option(
    "--tint-strength", type=click.FloatRange(0, 3, min_open=True), help="Scales the tint. Default: 1."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
verbose_option = click.option(
    "--verbose", "-v", is_flag=True, expose_value=False, callback=_say_everything, help="Print every detail."
)
device_option = click.option(
    "--device", metavar="NAME", help="Such as cpu, cuda or cuda:1. Default: CUDA, then MPS, then CPU."
)
workers_option = click.option("--workers", type=Whole(0), help="Processes that load images.")
skip_option = click.option("--skip-unreadable", is_flag=True, help="Leave out damaged images, and record how many.")
limit_option = click.option("--limit", type=Whole(1), help="Use a seeded, class-balanced sample of this size.")
eval_seed_option = click.option(
    "--eval-seed", type=Whole(0), help="Seeds the sample, random starts and corruptions. Default: 0."
)
plugin_option = click.option(
    "--plugin",
    "plugins",
    metavar="FILE.py",
    multiple=True,
    callback=_run_plugins,
    help="Run this file first. It may register attacks, corruptions, metrics and measurements. Repeatable.",
)
runtime_options = section(
    "Device",
    device_option,
    click.option("--batch-size", type=Whole(1), help="Images per forward pass."),
    click.option(
        "--precision",
        type=click.Choice(["fp32", "tf32", "bf16", "fp16"], case_sensitive=False),
        help="Default: fp32, but mixed precision for training on a GPU. fp32 has TF32 off.",
    ),
    workers_option,
)
class_options = section(
    "Classes",
    click.option("--class-list", metavar="FILE", help="The class of each of the model's outputs, one a line."),
    click.option(
        "--prompt",
        metavar="TEXT",
        multiple=True,
        callback=lambda _, __, texts: list(texts) or None,
        help="For a zero-shot model. Repeatable: several are averaged. Default: 'a photo of a {}.'",
    ),
)
preprocessing_options = section(
    "Preprocessing",
    click.option("--input-size", metavar="SIDE|HxW", help="Override the model's input size, as in 224 or 32x48."),
    click.option("--crop-pct", type=float, help="Override the share of the image that its centre crop keeps."),
    click.option(
        "--interpolation",
        type=click.Choice(INTERPOLATIONS),
        metavar="NAME",
        help=f"Override how pictures are resized: {', '.join(INTERPOLATIONS)}.",
    ),
    click.option(
        "--mean", metavar="R,G,B", callback=_three_numbers, help="Override the mean that is taken from each channel."
    ),
    click.option(
        "--std", metavar="R,G,B", callback=_three_numbers, help="Override what each channel is then divided by."
    ),
    click.option("--channel-order", type=click.Choice(CHANNEL_ORDERS), help="For a model that reads blue first: bgr."),
    click.option(
        "--input-range", type=click.Choice(list(INPUT_RANGES)), help="The pixels that a .onnx or .pt2 file takes."
    ),
)
model_options = section(
    "Model and data",
    click.option(
        "--model",
        "models",
        metavar="MODEL",
        multiple=True,
        required=True,
        help="A saved or zoo name, FILE.onnx, FILE.pt2, file.py:factory, timm/NAME, torchvision/NAME, hf/ORG/NAME "
        "or open_clip/ORG/NAME. Repeatable.",
    ),
    click.option(
        "--checkpoint",
        metavar="FILE",
        help="Weights for a factory or a library's model; the same as MODEL@FILE. FILE#KEY picks a part.",
    ),
    click.option("--name", help="What to call the model in results."),
    data_option,
    limit_option,
)
further_model_options = combine(
    preprocessing_options,
    class_options,
    section(
        "Classes", click.option("--restrict-classes", is_flag=True, help="Let only the data set's classes compete.")
    ),
    section(
        "Of the runs that `train` made",
        click.option("--budget", type=float, help="Only those with this budget."),
        click.option("--seed", type=Whole(0), help="Only those with this seed. With no run named: --eval-seed."),
        click.option("--tinted/--plain", default=None, help="Only those trained that way."),
    ),
)
GATE = "Gate, for CI"
measurement_options = combine(
    section(
        "Output",
        click.option("--per-class", is_flag=True, help="Also give the accuracy on each class."),
        verbose_option,
        json_option,
    ),
    section(
        GATE,
        click.option(
            "--fail-under", metavar="PERCENT", help="Exit with 3 if any accuracy is under this, or is unknown."
        ),
        click.option("--fail-on-flag", is_flag=True, help="Exit with 3 if any result is flagged."),
    ),
    further_model_options,
    runtime_options,
    eval_seed_option,
    click.option("--fresh", is_flag=True, help="Measure again, whatever is stored."),
    skip_option,
    plugin_option,
    root_option,
)


def given(options: Settings) -> dict[str, Any]:
    """The flags that were given, as keywords."""
    return {key: value for key, value in options.items() if value is not None}


def chosen_names(names: tuple[str, ...], everything: bool, kind: str) -> list[str]:
    if not names and not everything:
        raise RobenchError(f"Name some {kind}, or pass --all.")
    named = [part for name in names for part in name.split(",") if part]
    return ["all", *named] if everything else named
