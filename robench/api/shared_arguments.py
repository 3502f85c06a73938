"""The parts that the docstrings of all measurements share, so that `help()` on any one of them is complete."""

import re
import textwrap
from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

PARTS = {
    "MODEL_AND_DATA": """\
model: An `nn.Module` or any function from images [N, C, H, W] in [0, 1] to logits; a name such as "fdt-s" or
    "timm/resnet50"; a path; or a list of those.
data: A registered name, a path, a `Dataset` or `DataLoader` of images and labels, or a pair of tensors. By
    default the workspace's current data set.""",
    "SHARED_OPTIONS": """\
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
restrict_classes: Let only the data set's classes compete.
input_size: Overrides the model's input size, as in 224 or (32, 48).
crop_pct: Overrides the share of the image that its centre crop keeps.
interpolation: Overrides how pictures are resized, such as "bilinear" or "bicubic".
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
shard: Whether ranks share the work. By default they do under torchrun, unless the process group is your own.""",
    "SHARED_COLUMNS": """\
Every row has `model`, `data`, `condition` and `settings`; `correct` of `n` images; `accuracy` in percent, with
its 95% interval from `ci_low` to `ci_high`; `gmacs`; and `flags`, which lists why a number cannot be trusted.
For a model that is a function, `queries` counts the images that this call gave it.""",
}


def with_shared_arguments(function: Function) -> Function:
    """In the function's docstring, replace each line that is the name of a part by that part."""
    if function.__doc__:  # `python -OO` drops docstrings
        function.__doc__ = re.sub(
            rf"^( *)({'|'.join(PARTS)})$",
            lambda line: textwrap.indent(PARTS[line[2]], line[1]),
            function.__doc__,
            flags=re.MULTILINE,
        )
    return function
