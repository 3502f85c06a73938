"""The initial weights of a run: random, or copied from `init=`."""

import logging
from pathlib import Path

from timm.layers import resample_abs_pos_embed
from torch import Tensor, nn

from robench.core.errors import RobenchError, some
from robench.models.checkpoint import read_checkpoint
from robench.models.fdt import FDT
from robench.models.sources.from_timm import create_timm
from robench.results.trainings import WEIGHTS_FILE

log = logging.getLogger(__name__)

DEIT_INIT_STD = 0.02


def scale_linear_layers(blocks: nn.Module, std: float) -> None:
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
