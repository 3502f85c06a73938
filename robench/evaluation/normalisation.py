"""Stopping before a user's network gets images that are normalised twice, or not at all where it likely needs it."""

import re
from contextlib import ExitStack, suppress

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from robench.core.errors import RobenchError
from robench.models.captured import class_names, is_captured
from robench.models.classifier import Classifier
from robench.models.exported.model import ExportedModel
from robench.models.model import Model
from robench.runtime.seeds import seeded

LIBRARIES = ("torchvision.models.", "timm.models.", "transformers.")


def check_normalisation(model: Model, classifier: Classifier, probe: Tensor) -> None:
    """Raise, and ask for `mean=` and `std=`, if the normalisation looks wrong.

    Weights do not say how their training images were normalised. A wrong guess can cost ten points of accuracy, which
    still looks plausible.
    """
    if not model.users_code or model.trained_as_stated:
        return
    name, modules = model.info.name, list(model.network.modules())
    if isinstance(model.network, ExportedModel):
        if model.network.normalises and model.preprocessing.normalises:
            raise RobenchError(
                f"{name} takes plain pixels, as its input shows, and would get normalised ones.\n"
                "Leave `mean=` and `std=` out."
            )
    elif model.preprocessing.normalises:
        if any(_is_normaliser(layer) for layer, _ in _up_to_the_first_weights(model.network, classifier, probe)):
            raise RobenchError(
                f"{name} normalises its input itself, and would get normalised images too.\n"
                "Give `mean=0` `std=1`, or take that layer out."
            )
    elif not model.overridden & {"mean", "std"} and (inner := next(filter(_library_class, modules), None)):
        if any(map(is_captured, modules)):  # no hook sees into it
            gets_pixels = not any(map(_is_normaliser, modules))
        else:
            black_and_white = torch.stack([torch.zeros_like(probe[0]), torch.ones_like(probe[0])])
            path = _up_to_the_first_weights(model.network, classifier, black_and_white)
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
    mean, std = config.get("mean", IMAGENET_DEFAULT_MEAN), config.get("std", IMAGENET_DEFAULT_STD)
    return f"likely `mean={_listed(mean)}` `std={_listed(std)}`"


def _up_to_the_first_weights(
    network: nn.Module, classifier: Classifier, images: Tensor
) -> list[tuple[nn.Module, bool]]:
    """Run the images, and list the layers up to the first with weights, each with whether its input is in [0, 1]."""
    path: list[tuple[nn.Module, bool]] = []

    def note(layer: nn.Module, inputs: tuple[object, ...]) -> None:
        is_done = path and _has_weights(path[-1][0])
        if not is_done and inputs and isinstance(values := inputs[0], Tensor):
            path.append((layer, bool(values.min() >= 0 and values.max() <= 1 + 1e-3)))

    with ExitStack() as hooks, torch.no_grad(), seeded(0, images.device):
        for layer in network.modules():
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
    """Return the module's class in torchvision, timm or transformers, or "" for a class of the user's own."""
    return next((name for name in class_names(module) if name.startswith(LIBRARIES)), "")


def _listed(values: tuple[float, ...]) -> str:
    return ",".join(f"{value:g}" for value in values)
