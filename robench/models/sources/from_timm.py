"""`timm/NAME`: timm's architectures, pretrained or with a checkpoint."""

from dataclasses import replace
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


def _load(request: Request) -> Model:
    architecture, checkpoint = request.model.removeprefix("timm/"), request.checkpoint
    arguments: dict[str, Any] = {}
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
        "timm/NAME", lambda text, _: text.startswith("timm/"), lambda request: [_load(request)], takes_checkpoint=True
    )
)
