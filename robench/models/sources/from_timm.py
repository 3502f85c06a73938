"""timm's architectures, pretrained or with a checkpoint."""

from typing import Any

import timm
from timm.data import ImageNetInfo, infer_imagenet_subset
from torch import nn

from robench.core.errors import RobenchError, first_line, unknown
from robench.core.hashing import digest
from robench.models import weights
from robench.models.model import Model, wrap
from robench.models.source import SOURCES, Request, Source


def create_timm(name: str, **arguments: Any) -> nn.Module:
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


def _load(request: Request) -> Model:
    architecture, name, tensors = request.model.removeprefix("timm/"), request.name, request.checkpoint
    arguments: dict[str, int] = {}
    config = timm.get_pretrained_cfg(architecture.partition(".")[0])
    if request.spec.input_size and config and config.fixed_input_size:
        arguments["img_size"] = request.spec.input_size
    if tensors is None:
        network = create_timm(architecture, pretrained=True, **arguments)
        # Only timm's own weights are sure to predict the classes that its configuration lists.
        subset = infer_imagenet_subset(network)
        classes = tuple(ImageNetInfo(subset).label_names()) if subset else None
        return wrap(network, name, digest(architecture, weights.tensor_digest(network.state_dict())), classes)
    heads = config.classifier if config else None
    head = f"{heads if isinstance(heads, str) else heads[0] if heads else 'head'}.weight"
    for key, value in tensors.items():
        if weights.plain_name(key).removeprefix("model.") == head:
            arguments["num_classes"] = len(value)
    network = create_timm(architecture, **arguments)
    weights.load_into(network, tensors, name)
    return wrap(network, name, digest(architecture, weights.tensor_digest(network.state_dict())))


SOURCES.add(
    Source("timm/NAME", lambda text: text.startswith("timm/"), lambda request: [_load(request)], takes_checkpoint=True)
)
