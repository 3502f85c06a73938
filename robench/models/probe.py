"""A linear probe as a model. Its run stores the head alone, and names the backbone."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import NoReturn

import torch
from torch import Tensor, nn

from robench.core.errors import RobenchError
from robench.core.hashing import digest
from robench.core.model_spec import ModelSpec
from robench.core.workspace import Workspace
from robench.data.preprocessing import as_picture, to_unit
from robench.models.model import Model, resized_for
from robench.models.source import Context, as_path, load_backbone, resolve, with_paths_moved
from robench.results.trainings import RunDescription

PATTERN = "pattern_features"
"""Stored beside the head. Unlike a digest of the backbone, it outlasts a library's new names for the same weights."""
TOLERANCE = 1e-3
"""How far those features may move by rounding, relative to their length."""


class Backbone(nn.Module):
    """From images of any size to the features that `network` gives at its own."""

    def __init__(self, network: nn.Module, size: tuple[int, int]) -> None:
        super().__init__()
        self.network, self.size = network, size

    def forward(self, images: Tensor) -> Tensor:
        return self.network(resized_for(images, self.size))


def is_probe(description: RunDescription) -> bool:
    return "backbone" in description.arguments


def backbone_spec(description: RunDescription, workspace: Workspace) -> ModelSpec:
    """The backbone of a stored probe, with its files as they lie on this machine."""
    source, spec = resolve(ModelSpec(description.arguments["backbone"], description.arguments["checkpoint"]), workspace)
    if source.load_backbone is None:  # a weights file alone must never decide which code is run
        raise RobenchError(f"{description.run} is damaged, as it names no backbone. Restore it or train again.")
    return with_paths_moved(source, spec, partial(as_path, workspace.places()))


def open_backbone(spec: ModelSpec, side: int | None, workspace: Workspace) -> Model:
    """Load a backbone, at its own input size or at `side`."""
    source, spec = resolve(replace(spec, input_size=side), workspace)
    model = load_backbone(source, spec, Context(workspace, workspace.places(), _no_data))
    preprocessing = model.preprocessing.changed({"size": spec.size})
    assert isinstance(model.network, nn.Module)
    return replace(model, network=Backbone(model.network, preprocessing.size).eval(), preprocessing=preprocessing)


def _no_data() -> NoReturn:
    raise AssertionError("A backbone depends on no data set.")


@torch.no_grad()
def pattern_features(backbone: Model) -> Tensor:
    """Its features of one fixed picture, through its own crop and normalisation."""
    waves = torch.arange(3 * 48 * 64).mul(0.37).sin().add(1).div(2).view(3, 48, 64)
    return backbone.classifier()(to_unit(backbone.preprocessing.crop(as_picture(waves))[None]))[0]


def is_same_backbone(features: Tensor, stored: Tensor) -> bool:
    return features.shape == stored.shape and bool((features - stored).norm() <= TOLERANCE * stored.norm())


def load_probe(description: RunDescription, tensors: Mapping[str, Tensor], workspace: Workspace) -> Model:
    """Put a stored head on its backbone, which must still be the one that it was fitted to."""
    spec = backbone_spec(description, workspace)
    backbone = open_backbone(spec, description.recipe.get("img_size"), workspace)
    if not is_same_backbone(pattern_features(backbone), tensors[PATTERN]):
        raise RobenchError(
            f"{backbone.info.name} no longer gives the features that {description.run} was fitted to.\n"
            "Restore its weights, or train the probe again with `overwrite=True`."
        )
    head = nn.utils.skip_init(nn.Linear, *reversed(tensors["weight"].shape))
    head.load_state_dict({name: tensors[name] for name in ("weight", "bias")})
    preprocessing = backbone.preprocessing.changed(description.preprocessing)
    assert isinstance(backbone.network, nn.Module)
    return replace(
        backbone,
        network=nn.Sequential(backbone.network, head).eval(),
        info=replace(backbone.info, digest=digest(description.checksum, backbone.info.digest)),
        preprocessing=preprocessing,
    )
