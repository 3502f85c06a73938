"""Finding and loading the runs that `robench train` has written."""

import logging
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path

import timm
from torch import Tensor

from robench.core.errors import RobenchError
from robench.core.workspace import Workspace
from robench.core.zoo import in_zoo
from robench.data.preprocessing import Preprocessing
from robench.models import weights
from robench.models.model import Model, network_digest
from robench.models.source import call_factory
from robench.results.metadata import ModelInfo
from robench.results.trainings import WEIGHTS_FILE, RunDescription, describe_weights

log = logging.getLogger(__name__)


CHECKPOINT_FILE = "checkpoint.safetensors"


def finished_runs(workspace: Workspace) -> list[Path]:
    """Return the weights file of every finished run."""
    return sorted(workspace.runs.glob(f"*/*/{WEIGHTS_FILE}"))


def stored_size(model: str, tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """Read a zoo model's width and depth off its weights, so that an old run opens after the zoo's have changed."""
    if not in_zoo(model):
        return {}
    blocks = {match[1] for name in tensors if (match := re.search(r"blocks\.(\d+)\.", name))}
    width = next(value.shape[-1] for name, value in tensors.items() if name.endswith("pos_embed"))
    return {"embed_dim": width, "depth": len(blocks)}


def load_trained(path: Path) -> Model:
    """Load a finished run from its folder or its weights file."""
    path = path / WEIGHTS_FILE if path.is_dir() else path
    if not path.is_file():
        raise RobenchError(f"There is no checkpoint at {path}.")
    description = describe_weights(path)
    if description is None:
        raise RobenchError(
            f"{path} does not say which architecture it is for. "
            f"Use `model=timm/NAME` or `model=file.py:factory`, with `checkpoint={shlex.quote(str(path))}`."
        )
    if description.optimizer:
        raise RobenchError(f"{path} belongs to an unfinished run. Repeat its `robench train` command to finish it.")
    tensors = weights.read(path)
    arguments = {**description.arguments, **stored_size(description.run.model, tensors)}
    if description.code and [folder.name for folder in path.absolute().parents][2:4] != ["runs", "model_zoo"]:
        raise RobenchError(  # a weights file alone must never decide which code is run
            f"{path} is for a network of your own. "
            f"Use `model=file.py:factory` with `checkpoint={shlex.quote(str(path))}`."
        )
    if description.code:
        network, imports = call_factory(description.factory_from(path.parent), **arguments)
    else:
        network, imports = timm.create_model(description.architecture, **arguments), None
    weights.load_into(network, tensors, path)
    info = ModelInfo(
        **asdict(description.run),
        digest=network_digest(network) if description.code else description.checksum,
        trained_on=description.data,
        recipe=description.recipe_digest,
    )
    return Model(
        network.eval(),
        info,
        Preprocessing.from_dict(description.preprocessing),
        (*description.classes,),
        weights=str(path),
        users_code=bool(description.code),
        imports=imports,
        files=(("weights", path.absolute()),),
        trained_as_stated=True,
    )


def describe_runs(workspace: Workspace) -> Iterator[RunDescription]:
    """Yield the description of every run, finished or not. A damaged one is skipped with a warning."""
    for folder in sorted(workspace.runs.glob("*/*/")):
        for path in filter(Path.exists, (folder / WEIGHTS_FILE, folder / CHECKPOINT_FILE)):
            try:
                yield from filter(None, [describe_weights(path)])
            except RobenchError as error:
                log.warning("%s", error)
