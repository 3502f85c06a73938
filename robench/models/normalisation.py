"""Stopping before a network gets images that are normalised twice, not at all, or in the wrong order of channels."""

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD, OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
from torch import Tensor, nn

from robench.core.errors import RobenchError
from robench.core.model_spec import is_blue_first
from robench.models.model import Model
from robench.runtime.classifier import Classifier
from robench.runtime.seeds import seeded

LIBRARIES = (
    "torchvision.models.",
    "timm.models.",
    "transformers.",
    "open_clip.",
    "clip.model.",
    "efficientnet_pytorch.",
    "pretrainedmodels.",
)


def check_normalisation(model: Model, classifier: Classifier, probe: Tensor) -> None:
    """Raise, and ask for `mean=` and `std=`, if the normalisation looks wrong.

    Weights do not say how their training images were normalised. A wrong guess can cost ten points of accuracy, which
    still looks plausible.
    """
    name = model.info.name
    if "channel_order" not in model.overridden:
        ask_if_blue_is_first(name, model.preprocessing.mean, model.preprocessing.std)
    if not model.users_code or model.trained_as_stated or classifier.is_exported or classifier.freezer is None:
        return
    modules = list(classifier.freezer.modules.values())
    if model.preprocessing.normalises:
        # Its zoo has timm networks that were trained on plain pixels, and still carry timm's configuration.
        if "robustbench" in sys.modules and not model.overridden & {"mean", "std"}:
            mean, std = map(_listed, (model.preprocessing.mean, model.preprocessing.std))
            raise RobenchError(
                f"{name} has timm's normalisation in its configuration, but RobustBench's models take plain pixels.\n"
                f"For one of those give `mean=0` `std=1`, and else `mean={mean}` `std={std}`."
            )
        if any(_is_normaliser(layer) for layer, _ in _up_to_the_first_weights(modules, classifier, probe)):
            raise RobenchError(
                f"{name} normalises its input itself, and would get normalised images too.\n"
                "Give `mean=0` `std=1`, or take that layer out."
            )
    elif not model.overridden & {"mean", "std"} and (inner := next(filter(_library_class, modules), None)):
        if any(map(is_captured, modules)):  # no hook sees into it
            gets_pixels = not any(map(_is_normaliser, modules))
        else:
            black_and_white = torch.stack([torch.zeros_like(probe[0]), torch.ones_like(probe[0])])
            path = _up_to_the_first_weights(modules, classifier, black_and_white)
            gets_pixels = bool(path) and not any(_is_normaliser(layer) for layer, _ in path) and path[-1][1]
        if gets_pixels:
            raise RobenchError(
                f"Nothing normalises the input of {name}, as far as robench sees, and networks of "
                f"{_library_class(inner).partition('.')[0]} mostly need that.\n"
                f"Give that of its training, {_likely(inner)}, or `mean=0` `std=1` for none."
            )


def _likely(network: nn.Module) -> str:
    """Return the keywords for the normalisation that is usual for this library's network, for a message."""
    if _library_class(network).startswith("transformers."):
        return "as `mean=` and `std=` from its image processor"
    config = getattr(network, "pretrained_cfg", None) or {}
    is_clip = _library_class(network).startswith(("open_clip.", "clip."))
    mean = config.get("mean", OPENAI_CLIP_MEAN if is_clip else IMAGENET_DEFAULT_MEAN)
    std = config.get("std", OPENAI_CLIP_STD if is_clip else IMAGENET_DEFAULT_STD)
    return f"likely `mean={_listed(mean)}` `std={_listed(std)}`"


def _up_to_the_first_weights(
    modules: Sequence[nn.Module], classifier: Classifier, images: Tensor
) -> list[tuple[nn.Module, bool]]:
    """Run the images, and list the layers up to the first with weights, each with whether its input is in [0, 1]."""
    path: list[tuple[nn.Module, bool]] = []

    def note(layer: nn.Module, inputs: tuple[object, ...]) -> None:
        is_done = path and _has_weights(path[-1][0])
        if not is_done and inputs and isinstance(values := inputs[0], Tensor):
            path.append((layer, bool(values.min() >= 0 and values.max() <= 1 + 1e-3)))

    with ExitStack() as hooks, torch.no_grad(), seeded(0, images.device):
        for layer in modules:
            if (
                not isinstance(layer, torch.jit.ScriptModule)
                and (_has_weights(layer) or _is_normaliser(layer))
                and not any(layer.children())
            ):
                hooks.enter_context(layer.register_forward_pre_hook(note))
        with suppress(RobenchError):  # the model may reject these images; the path until then still holds
            classifier(images)
    return path


def _has_weights(layer: nn.Module) -> bool:
    return not _is_normaliser(layer) and next(layer.parameters(recurse=False), None) is not None


def _is_normaliser(layer: nn.Module) -> bool:
    return any(re.search("normali[sz]e", name.rpartition(".")[2], re.IGNORECASE) for name in class_names(layer))


def _library_class(module: nn.Module) -> str:
    """Return the module's class in one of the `LIBRARIES`, or "" for a class of the user's own."""
    return next((name for name in class_names(module) if name.startswith(LIBRARIES)), "")


def _listed(values: tuple[float, ...]) -> str:
    return ",".join(f"{value:g}" for value in values)


def is_captured(module: nn.Module) -> bool:
    """Whether the module is a recorded graph, from TorchScript or torch.export, and not Python code."""
    return isinstance(module, torch.jit.ScriptModule | torch.fx.GraphModule)


def class_names(module: nn.Module) -> Iterator[str]:
    """Yield the full names of the module's class and its bases or, for a graph, of the classes it was made from."""
    if isinstance(module, torch.jit.ScriptModule):
        yield module._c._type().qualified_name().removeprefix("__torch__.")
    elif isinstance(module, torch.fx.GraphModule):
        stacks = (node.meta.get("nn_module_stack") or {} for node in module.graph.nodes)
        yield from (str(kind) for stack in stacks for _, kind in stack.values())
    else:
        yield from (f"{kind.__module__}.{kind.__name__}" for kind in type(module).__mro__)


def ask_if_blue_is_first(name: str, mean: Sequence[float], std: Sequence[float]) -> None:
    if is_blue_first(mean, std):
        raise RobenchError(
            f"The means of {name} are listed blue first, as for a network that reads BGR, and robench reads RGB.\n"
            "Give `channel_order=bgr`, or `channel_order=rgb` if it does take red first."
        )
