"""Naming a run, and building its network from the zoo or from timm."""

import logging

import timm
from timm.data import resolve_data_config
from torch import nn

from robench.core.condition import Settings
from robench.core.errors import RobenchError, unknown
from robench.core.zoo import DEFAULT_BUDGET, ZOO, RunName, architecture_of, has_budget, in_zoo
from robench.data.preprocessing import Preprocessing
from robench.models.sources.from_timm import create_timm
from robench.training.initialization import scale_linear_layers
from robench.training.recipe import Recipe

log = logging.getLogger(__name__)


def name_run(model: str, budget: float | None, tinted: bool, seed: int, is_own: bool = False) -> RunName:
    """Check the model and the budget, and return the run's name. `is_own` says that the model is a user's factory."""
    if not is_own and not in_zoo(model) and not timm.is_model(architecture_of(model)):
        raise unknown("model", model, [*ZOO, *timm.list_models()])
    if not has_budget(model):
        if budget is not None:
            raise RobenchError(f"{model} has no gates, so it takes no `budget=`.")
    elif budget is None:
        budget = DEFAULT_BUDGET
    elif not 0.01 <= budget <= 1:
        raise RobenchError(f"`budget=` is the share of tokens to fixate, from 0.01 to 1, and not {budget:g}.")
    return RunName(model, budget and float(budget), tinted, seed)


def build_network(
    model: str, recipe: Recipe, classes: int, input_size: tuple[int, int] | None = None, **size: int
) -> tuple[nn.Module, str, Settings, Preprocessing]:
    """Build a freshly initialised network.

    Returns it, the timm name and arguments that build it again, and its preprocessing for evaluation. `size` are
    further arguments for timm, such as the depth of a run that is resumed.
    """
    architecture = architecture_of(model)
    height, width = input_size or (recipe.img_size, recipe.img_size)
    arguments: dict[str, object] = {"num_classes": classes, **size}
    config = timm.get_pretrained_cfg(architecture.partition(".")[0])
    if config and config.fixed_input_size:
        arguments["img_size"] = height if height == width else [height, width]
    if in_zoo(model):
        if height % recipe.patch_size or width % recipe.patch_size:
            raise RobenchError(
                f"The input size ({height}x{width}) must be a multiple of patch_size ({recipe.patch_size})."
            )
        arguments["patch_size"] = recipe.patch_size
    if has_budget(model):
        arguments |= recipe.model_dump(include={"gate_temperature", "gate_gain", "gate_gradient"})
    try:
        network = create_timm(architecture, **arguments, drop_path_rate=recipe.drop_path or None)
    except TypeError:
        log.warning("%s has no stochastic depth; training it without drop_path.", model)
        network = create_timm(architecture, **arguments)
    if in_zoo(model):
        scale_linear_layers(network.get_submodule("blocks"), recipe.init_std)
    evaluation = {
        "size": (height, width),
        "crop_pct": recipe.crop_pct,
        "crop_mode": "center",
        "interpolation": recipe.interpolation,
    }
    return network, architecture, arguments, Preprocessing.from_dict(resolve_data_config(model=network) | evaluation)
