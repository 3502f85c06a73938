"""The measurements as Python functions. Each returns one row for each model and condition."""

import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, replace
from inspect import Parameter, Signature, cleandoc
from typing import Any, Unpack

import pandas as pd

from robench.attacks.definition import ATTACKS
from robench.core.commands import Call
from robench.core.errors import RobenchError
from robench.core.keywords import Setting, checked_keywords, one_or_more, settings_of
from robench.corruptions.definition import CORRUPTIONS
from robench.evaluation.setup import Options, Setup
from robench.models.loading import Models
from robench.results.gate import Gate
from robench.results.measurement import MEASUREMENTS, Measurement

MOVE_THE_NUMBERS = ("limit", "batch_size", "precision", "restrict_classes", "skip_unreadable")
MOVE_NO_NUMBER = ("save", "fail_under_mean")


# The parts that the docstrings of all measurements share, so that `help()` on any one of them is complete.
MODEL_AND_DATA = """\
model: An `nn.Module` or any function from images [N, C, H, W] in [0, 1] to logits; a name such as "fdt-s" or
    "timm/resnet50"; a path; or a list of those.
data: A registered name, a path, a `Dataset` or `DataLoader` of images and labels, or a pair of tensors. By
    default the workspace's current data set."""
SHARED_OPTIONS = """\
root: The workspace in which results are stored and found again. Without it they are only returned.
name: What to call the model in results.
limit: Use a seeded, class-balanced sample of this many images.
eval_seed: Seeds the sample, random starts and corruptions. By default 0.
fresh: Measure again, whatever is stored.
per_class: Add the column `per_class`, with the accuracy on each class.
fail_under: Raise `GateFailed` if the accuracy of any row is under this percentage, or is unknown.
fail_on_flag: Raise `GateFailed` if any row is flagged.
checkpoint: Weights for a factory or a library's model.
class_list: The class of each of the model's outputs, as a list or a file.
prompt: For a zero-shot model, a text with {} for the class's name. Those in a list are averaged.
restrict_classes: Let only the data set's classes compete.
input_size: Overrides the model's input size, as in 224 or (32, 48).
crop_pct: Overrides the share of the image that its centre crop keeps.
interpolation: Overrides how pictures are resized, such as "bilinear" or "bicubic".
channel_order: "bgr" for a model that reads blue first. `mean` and `std` are then in that order.
input_range: "0-1" or "0-255", the pixels that a .onnx or .pt2 file takes.
mean: Overrides the model's normalisation, with a number for each channel.
std: Likewise.
budget: Of the runs that `model` names, use only those with this budget.
seed: Likewise for the seed of their training. If no run is named, it stands for `eval_seed`.
tinted: Likewise for whether they were trained on tinted images.
skip_unreadable: Leave out damaged images, and record how many.
device: Such as "cpu" or "cuda:1". By default CUDA, then MPS, then the CPU.
batch_size: Images in one forward pass.
precision: "fp32", which is the default, "tf32", "bf16" or "fp16".
workers: Processes that load images.
shard: Whether ranks share the work. By default they do under torchrun, unless the process group is your own."""
SHARED_COLUMNS = """\
Every row has `model`, `data`, `condition` and `settings`; `correct` of `n` images; `accuracy` in percent, with
its 95% interval from `ci_low` to `ci_high`; `gmacs`; and `flags`, which lists why a number cannot be trusted.
For a model that is a function, `queries` counts the images that this call gave it."""


def measure(
    name: str, model: Models, data: Any = None, plugins: Sequence[str] = (), /, **keywords: Any
) -> pd.DataFrame:
    """Run the measurement `name` with `keywords`, its settings and the shared options. `plugins` have been run."""
    measurement = MEASUREMENTS[name]
    declared = [each.name for each in settings_of(measurement.settings)]
    settings = {key: keywords.pop(key) for key in declared if key in keywords}
    options: Options = checked_keywords(keywords, [*Options.__annotations__, *declared])
    if options.get("per_class") and "correct" not in measurement.columns:
        raise RobenchError("`per_class=True` is for accuracies. robench.records has each image's values and class.")
    gate = Gate.parse(options.get("fail_under"), options.get("fail_on_flag"), settings.get("fail_under_mean"))
    chosen = measurement.settings(
        **{key: list(value) if isinstance(value, Iterator) else value for key, value in settings.items()}
    )
    measurement.check(chosen)
    request = _request(measurement, chosen, options, plugins)
    setup = Setup(model, data, options, request)
    rows = setup.summary(measurement.measure(setup, chosen))
    gate.enforce(rows, request)
    return rows


def _request(measurement: Measurement, settings: Any, options: Options, plugins: Sequence[str]) -> Call:
    """What the numbers depend on, but for the models and the data, which each result adds."""
    words, flags = [measurement.name], dict[str, object]()
    for each in settings_of(measurement.settings):
        value = getattr(settings, each.name)
        value = one_or_more(value) if each.repeatable and value is not None and not callable(value) else value
        if each.positional:
            words += ["--all" if name.lower() == "all" else name for name in value]
        elif each.default is True:
            flags[f"no_{each.name}"] = not value
        elif each.name not in MOVE_NO_NUMBER and (isinstance(value, list) or value != each.default):
            flags[each.name] = value
    call = Call.of(*words, **flags, **{key: options.get(key) for key in MOVE_THE_NUMBERS}, plugin=list(plugins))
    registry = CORRUPTIONS if measurement.kind == "corruption" else ATTACKS
    names = [name.lower() for name in (*words[1:], *call.flags.get("attacks", ()))]
    if not plugins and (measurement.origin or any(name in registry and registry[name].user_code for name in names)):
        return replace(call, obstacle="its plug-in was registered from Python.")
    return call


def function_for(measurement: Measurement) -> Callable[..., pd.DataFrame]:
    """Its function in `robench`. The signature and the docstring come from its settings and its own docstring."""
    declared = settings_of(measurement.settings)
    place = {True: Parameter.POSITIONAL_OR_KEYWORD, False: Parameter.KEYWORD_ONLY}
    types = {each.name: each.type for each in fields(measurement.settings)}
    parameters = [
        Parameter("model", place[True], annotation=Models),
        Parameter("data", place[True], default=None, annotation=Any),
        *(
            Parameter(each.name, place[each.positional], default=each.default, annotation=types[each.name])
            for each in sorted(declared, key=lambda each: not each.positional)
        ),
        Parameter("options", Parameter.VAR_KEYWORD, annotation=Unpack[Options]),
    ]
    signature = Signature(parameters, return_annotation=pd.DataFrame)

    def function(*arguments: Any, **keywords: Any) -> pd.DataFrame:
        given = signature.bind(*arguments, **keywords).arguments
        model, data, options = given.pop("model"), given.pop("data", None), given.pop("options", {})
        return measure(measurement.name, model, data, **given, **options)

    own = [_described(each) for each in declared]
    arguments = textwrap.indent("\n".join([MODEL_AND_DATA, *own, SHARED_OPTIONS]), "    ")
    about, _, returns = cleandoc(measurement.__doc__ or "").partition("Returns:\n")
    returns, heading, example = returns.partition("\nExample:")
    function.__doc__ = (
        f"{about.strip()}\n\nArgs:\n{arguments}\n\nReturns:\n{returns}{textwrap.indent(SHARED_COLUMNS, '    ')}\n"
        f"{heading}{example}"
    )
    function.__name__ = function.__qualname__ = measurement.name
    function.__annotations__ = {each.name: each.annotation for each in parameters}
    function.__signature__ = signature  # type: ignore[attr-defined]
    return function


def _described(setting: Setting) -> str:
    choices = f" One of: {', '.join(setting.choices)}." * bool(setting.choices)
    text = f"{setting.name}: {setting.help}{choices}{' A list gives several.' * setting.repeatable}"
    return textwrap.fill(text, 112, subsequent_indent="    ")


evaluate = function_for(MEASUREMENTS["evaluate"])
attack = function_for(MEASUREMENTS["attack"])
corrupt = function_for(MEASUREMENTS["corrupt"])
audit = function_for(MEASUREMENTS["audit"])
radius = function_for(MEASUREMENTS["radius"])
certify = function_for(MEASUREMENTS["certify"])
spatial = function_for(MEASUREMENTS["spatial"])
