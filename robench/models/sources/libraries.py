"""`timm/NAME` and `torchvision/NAME`: their architectures, pretrained or with a checkpoint.

`timm/NAME` has timm's preprocessing for that name. `torchvision/NAME` has its default weights, or those named as in
`torchvision/NAME.IMAGENET1K_V1`, with their preprocessing. With a checkpoint it has that of the first released weights.
"""

import re
from dataclasses import replace
from typing import Any

import timm
import torchvision
from timm.data import ImageNetInfo, infer_imagenet_subset
from torch import nn
from torchvision.models import get_model, get_model_weights, list_models

from robench.core.class_names import as_wordnet_ids
from robench.core.errors import RobenchError, first_line, unknown
from robench.core.hashing import digest
from robench.core.workspace import Workspace
from robench.data.preprocessing import crop_share
from robench.models import weights
from robench.models.model import Model, wrap
from robench.models.source import SOURCES, Request, Source, no_classifier
from robench.models.weights import tensor_digest


def create_timm(name: str, **arguments: Any) -> nn.Module:
    """Call `timm.create_model`, with short errors for a misspelt name or weights that cannot be fetched."""
    architecture, _, tag = name.partition(".")
    if not timm.is_model(architecture):
        raise unknown("timm model", name, timm.list_models())
    tagged = timm.list_pretrained(f"{architecture}.*")
    if tag and name not in tagged:
        raise unknown("timm model", name, tagged or [architecture])
    try:
        return timm.create_model(name, **arguments)
    except Exception as error:  # the hub's client raises many kinds
        if not arguments.get("pretrained"):
            raise
        raise RobenchError(
            f"Cannot get the weights of timm/{name}: {first_line(error)[:200]}\n"
            "Check the connection, or pass the weights with `checkpoint=`."
        ) from error


def _load_timm(request: Request) -> list[Model]:
    name = request.model.removeprefix("timm/")
    is_known = name in timm.list_pretrained() or ("." not in name and timm.is_model_pretrained(name))
    if not request.checkpoint and is_known and (config := timm.get_pretrained_cfg(name)):
        if not config.num_classes:
            raise no_classifier(request, "it has no head")
        # What timm calls the head of a CLIP's vision tower is the projection to its embeddings.
        if re.search("clip|pe_core", f"{name}.{config.tag}") and not infer_imagenet_subset(config.to_dict()):
            raise RobenchError(
                f"{request.name} is the vision tower of a CLIP, and gives embeddings.\n"
                f"For zero-shot classes, try `model=open_clip/{config.hf_hub_id}`."
            )
    return [_timm_model(request)]


def _load_timm_backbone(request: Request) -> Model:
    model = _timm_model(request, num_classes=0)
    model.network.reset_classifier(0)  # type: ignore[attr-defined]  # that of a checkpoint
    return model


def _timm_model(request: Request, **arguments: Any) -> Model:
    architecture, checkpoint = request.model.removeprefix("timm/"), request.checkpoint
    config = timm.get_pretrained_cfg(architecture.partition(".")[0])
    if request.spec.input_size and config and config.fixed_input_size:
        arguments["img_size"] = request.spec.input_size
    if checkpoint is None:
        network, stored = create_timm(architecture, pretrained=True, **arguments), None
        # Only timm's own weights are sure to predict the classes that its configuration lists.
        subset = infer_imagenet_subset(network)
        classes = tuple(ImageNetInfo(subset).label_names()) if subset else None
    else:
        heads = config.classifier if config else None
        head = f"{heads if isinstance(heads, str) else heads[0] if heads else 'head'}.weight"
        if head in checkpoint.unwrapped:
            arguments["num_classes"] = len(checkpoint.unwrapped[head])
        network, classes = create_timm(architecture, **arguments), None
        stored = checkpoint.load_into(network)
    model = wrap(
        network, request.name, digest(architecture, weights.tensor_digest(network.state_dict())), classes, stored
    )
    return replace(
        model, weights=checkpoint.source if checkpoint else "timm's pretrained ones", trained_as_stated=not checkpoint
    )


SOURCES.add(
    Source(
        "timm/NAME",
        lambda text, _: text.startswith("timm/"),
        _load_timm,
        _load_timm_backbone,
        takes_checkpoint=True,
    )
)


def _load_torchvision(request: Request) -> Model:
    architecture, _, tag = request.model.removeprefix("torchvision/").lower().partition(".")
    if architecture not in (known := list_models(torchvision.models)):
        raise unknown("torchvision model", architecture, known)
    released, checkpoint = get_model_weights(architecture).__members__, request.checkpoint
    # The tag also picks the preprocessing. Users' own checkpoints mostly follow the first, with its 256 px resize.
    tag = tag.upper() or (next(iter(released)) if checkpoint else "DEFAULT")
    if tag not in released:
        raise unknown(f"weights of {architecture}", tag, released)
    chosen, classes, stored = released[tag], None, {}
    if checkpoint:
        network = get_model(architecture, num_classes=checkpoint.outputs)
        stored = dict(checkpoint.load_into(network))
        if hasattr(network, "transform_input") and request.spec.mean is None and not stored:
            raise RobenchError(
                f"{request.name} may have been trained with or without transform_input, which its weights do not say.\n"
                "Give `mean=0.5` `std=0.5` if with, and `mean=0.485,0.456,0.406` `std=0.229,0.224,0.225` if without."
            )
    else:
        network, classes = _pretrained(architecture, chosen), as_wordnet_ids(chosen.meta["categories"])
    transform = chosen.transforms()
    preprocessing = {
        "size": (transform.crop_size[0],) * 2,
        "crop_pct": crop_share(transform.crop_size[0], transform.resize_size[0]),
        "interpolation": transform.interpolation.value,
        "mean": transform.mean,
        "std": transform.std,
    }
    identity = digest("torchvision", architecture, tensor_digest(network.state_dict()))
    model = wrap(network, request.name, identity, classes, preprocessing | stored)
    return replace(
        model,
        knows_size=True,
        trained_as_stated=not checkpoint,
        weights=checkpoint.source if checkpoint else f"torchvision's {chosen.name}",
    )


def _pretrained(architecture: str, weights: Any) -> nn.Module:
    try:
        return get_model(architecture, weights=weights)
    except (OSError, RuntimeError) as error:
        raise RobenchError(
            f"Cannot get the weights of torchvision/{architecture}: {first_line(error)[:200]}\n"
            "Check the connection, or pass the weights with `checkpoint=`."
        ) from error


def _is_torchvision(text: str, _: Workspace) -> bool:
    return text.startswith("torchvision/") and ".py:" not in text


SOURCES.add(
    Source("torchvision/NAME", _is_torchvision, lambda request: [_load_torchvision(request)], takes_checkpoint=True)
)
