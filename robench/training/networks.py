"""The network of a run: from the zoo, from timm or from a user's factory, with random or given weights."""

import logging
import os
import re
from dataclasses import replace
from pathlib import Path

import timm
import torch
from timm.data import resolve_data_config
from timm.layers import resample_abs_pos_embed
from torch import Tensor, nn

from robench.core.condition import Settings
from robench.core.errors import RobenchError, first_line, some, unknown
from robench.core.model_spec import check_name
from robench.core.workspace import Workspace
from robench.core.zoo import DEFAULT_BUDGET, ZOO, RunName, architecture_of, has_budget, in_zoo, split_method
from robench.data.batches import load_batch
from robench.data.images import ImageSet
from robench.data.preprocessing import Preprocessing, is_grey, to_unit
from robench.models.checkpoint import read_checkpoint
from robench.models.fdt import FDT
from robench.models.model import wrap
from robench.models.runs import finished_runs
from robench.models.source import call_factory, is_factory
from robench.models.sources.libraries import create_timm
from robench.results.trainings import WEIGHTS_FILE, describe_weights
from robench.runtime.classifier import Classifier
from robench.runtime.freezing import frozen
from robench.training.recipe import Recipe

log = logging.getLogger(__name__)


DEIT_INIT_STD = 0.02


def checked_budget(model: str, budget: float | None, is_own: bool) -> float | None:
    """Check the model's name, and return its budget. `is_own` says that the model is a user's factory."""
    if not is_own and not in_zoo(model) and not timm.is_model(architecture_of(model)):
        raise unknown("model", model, [*ZOO, *timm.list_models()])
    if not has_budget(model):
        if budget is not None:
            raise RobenchError(f"{model} has no gates, so it takes no `budget=`.")
    elif budget is None:
        budget = DEFAULT_BUDGET
    elif not 0.01 <= budget <= 1:
        raise RobenchError(f"`budget=` is the share of tokens to fixate, from 0.01 to 1, and not {budget:g}.")
    return budget and float(budget)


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
        _scale_linear_layers(network.get_submodule("blocks"), recipe.init_std)
    evaluation = {
        "size": (height, width),
        "crop_pct": recipe.crop_pct,
        "crop_mode": "center",
        "interpolation": recipe.interpolation,
    }
    return network, architecture, arguments, Preprocessing.from_dict(resolve_data_config(model=network) | evaluation)


def identify(model: str, name: str | None, workspace: Workspace) -> tuple[str, str, str | None]:
    """The network's name, the method of training that `model` ends in, and the file.py:factory of a user's network.

    The name of an earlier run stands for that run's factory and method.
    """
    if is_factory(model):
        file, _, function = model.rpartition(":") if ".py:" in model else (model, "", "")
        chosen = (name or re.sub(r"[^\w-]+", "-", f"{Path(file).stem}-{function}", flags=re.ASCII).strip("-_")).lower()
        check_name(chosen)
        if timm.is_model(chosen) or split_method(chosen)[1]:
            raise RobenchError(f"'{chosen}' reads as a timm model, or ends like a method of training. Give a `name=`.")
        return chosen, "", model
    if model.startswith(("hf/", "open_clip/")):
        raise RobenchError(f"robench does not train all of {model}.\nFit a linear head on it with `probe=True`.")
    if name:
        raise RobenchError(
            "`name=` is for a file.py:factory or a probe. Other runs are named after their architecture."
        )
    plain, method = split_method(model.lower().removeprefix("timm/"))
    for path in finished_runs(workspace):
        trained = RunName.parse(path.parent.name).model
        if plain in (trained, trained.rpartition("-")[0]) and (run := describe_weights(path)):
            own = run.recipe.get("method")
            network = trained.removesuffix(f"-{own}") if own else split_method(trained)[0]
            factory = run.factory_from(path.parent) if run.code else None
            if own and trained == plain and not method:
                return network, own, factory
            if network == plain and factory:
                return network, method, factory
    return plain, method, None


def as_stored(factory: str, workspace: Workspace, folder: Path) -> str:
    """The factory as a run stores it: with its file's path relative to the run's `folder`."""
    file, _, function = factory.rpartition(":")
    return f"{os.path.relpath(workspace.root / workspace.places().place_of(file), folder)}:{function}"


def build_own(
    factory: str, recipe: Recipe, images: ImageSet, input_size: tuple[int, int] | None
) -> tuple[nn.Module, Settings, Preprocessing]:
    """Call a user's factory, and try the network on a few images. Returns it with its arguments and preprocessing.

    As in any measurement, the network gets pixels in [0, 1], unless it is a timm model.
    """
    arguments = {"num_classes": len(images.classes)}
    network, _ = call_factory(factory, **arguments)
    if not any(parameter.requires_grad for parameter in network.parameters()):
        raise RobenchError(f"{factory} has no weights to train.")
    crop = {"size": input_size or (recipe.img_size,) * 2, "crop_pct": recipe.crop_pct, "crop_mode": "center"}
    preprocessing = wrap(network, "", "").preprocessing.changed(crop | {"interpolation": recipe.interpolation})
    probe = to_unit(load_batch(images, preprocessing.crop, images.spread(4)))
    failures = []
    for channels in (1, 3) if is_grey(probe) else (3,):
        classifier = Classifier(network, preprocessing, name=factory)
        classifier.channels = channels
        try:
            with torch.no_grad(), frozen(network, probe.device):
                outputs = classifier(probe[:, :channels]).shape[1]
        except RobenchError as error:
            failures.append(first_line(error))
            continue
        if outputs != len(images.classes):
            raise RobenchError(
                f"{factory} has {outputs} outputs, and the data has {len(images.classes)} classes. "
                "A factory with a parameter num_classes is told their number."
            )
        return network, arguments, replace(preprocessing, grey=channels == 1)
    raise RobenchError(
        f"{min(failures, key=lambda text: 'channels' in text)}\n"
        f"It got images of {preprocessing.size[0]}x{preprocessing.size[1]} px. A recipe's img_size changes that."
    )


def _scale_linear_layers(blocks: nn.Module, std: float) -> None:
    """Rescale the blocks' linear weights to `std`. timm draws them at DeiT's 0.02, which suits only wide networks."""
    for name, layer in blocks.named_modules():
        if isinstance(layer, nn.Linear) and ".pointwise." not in name:
            layer.weight.data *= std / DEIT_INIT_STD


def read_initial(source: str) -> dict[str, Tensor]:
    """Read the weights that `init=` names: a timm model as timm/NAME, a checkpoint, or the folder of a run."""
    if source.startswith("timm/"):
        return create_timm(source.removeprefix("timm/"), pretrained=True).state_dict()
    path = Path(source).expanduser()
    return dict(read_checkpoint(str(path / WEIGHTS_FILE if path.is_dir() else path)).unwrapped)


def initialize(network: nn.Module, given: dict[str, Tensor], source: str) -> None:
    """Copy the weights `given` into the network.

    Only the head, and the layers that FDT adds to DeiT, may lack a match.
    """
    current = network.state_dict()
    optional: tuple[str, ...] = ()
    if isinstance(network, FDT) and any(".attn.qkv." in name for name in given):
        given = {name.replace(".attn.proj.", ".proj."): value for name, value in given.items()}
        optional = (".foveation.", ".fixation.")
    if (
        "pos_embed" in given
        and "pos_embed" in current
        and given["pos_embed"].shape[2:] == current["pos_embed"].shape[2:]
    ):
        prefix = 0 if getattr(network, "no_embed_class", False) else int(getattr(network, "num_prefix_tokens", 0))
        grid = list(network.get_submodule("patch_embed").grid_size)  # type: ignore[arg-type]
        given = given | {"pos_embed": resample_abs_pos_embed(given["pos_embed"], grid, num_prefix_tokens=prefix)}
    heads = getattr(network, "pretrained_cfg", {}).get("classifier", ())
    head_prefixes = tuple(f"{head}." for head in ([heads] if isinstance(heads, str) else heads))

    matching = {name: given[name] for name in current if name in given and given[name].shape == current[name].shape}
    unmatched = [name for name in current if name not in matching]
    if missing := [
        name for name in unmatched if not name.startswith(head_prefixes) and not any(p in name for p in optional)
    ]:
        raise RobenchError(
            f"`init={source}` does not fit the model: it has no weights of the right shape for {some(missing)}."
        )
    network.load_state_dict(current | matching)
    log.info("Starting from %s: %d tensors copied, %d random.", source, len(matching), len(unmatched))
