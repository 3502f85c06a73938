"""Finding and loading the runs that `robench train` has written."""

import logging
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path

import timm
from torch import Tensor

from robench.core.errors import RobenchError, some
from robench.core.workspace import Workspace
from robench.core.zoo import in_zoo
from robench.data.images import ImageSet
from robench.data.preprocessing import Preprocessing
from robench.models import weights
from robench.models.model import Model, network_digest
from robench.models.probe import is_probe, load_probe
from robench.models.source import call_factory
from robench.results.metadata import ModelInfo
from robench.results.trainings import WEIGHTS_FILE, RunDescription, describe_weights

log = logging.getLogger(__name__)


CHECKPOINT_FILE = "checkpoint.safetensors"
DEFINING_KEYS = ("architecture", "code", "init", "classes", "images")
"""Two commands mean the same run if they agree on these fields of its description, and on the recipe."""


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


def load_trained(path: Path, workspace: Workspace | None = None) -> Model:
    """Load a finished run from its folder or its weights file. `workspace` stands in for its own, if it is in none."""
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
    is_in_a_workspace = [folder.name for folder in path.absolute().parents][2:4] == ["runs", "model_zoo"]
    if is_probe(description):
        own = Workspace(path.absolute().parents[4]) if is_in_a_workspace else workspace or Workspace.at()
        return _as_run(load_probe(description, tensors, own), description, path)
    arguments = {**description.arguments, **stored_size(description.run.model, tensors)}
    if description.code and not is_in_a_workspace:
        raise RobenchError(  # a weights file alone must never decide which code is run
            f"{path} is for a network of your own. "
            f"Use `model=file.py:factory` with `checkpoint={shlex.quote(str(path))}`."
        )
    if description.code:
        network, imports = call_factory(description.factory_from(path.parent), **arguments)
    else:
        network, imports = timm.create_model(description.architecture, **arguments), None
    weights.load_into(network, tensors, path)
    model = Model(
        network.eval(),
        ModelInfo("", digest=network_digest(network) if description.code else description.checksum),
        Preprocessing.from_dict(description.preprocessing),
        users_code=bool(description.code),
        imports=imports,
    )
    return _as_run(model, description, path)


def _as_run(model: Model, description: RunDescription, path: Path) -> Model:
    info = ModelInfo(
        **asdict(description.run),
        digest=model.info.digest,
        trained_on=description.data,
        recipe=description.recipe_digest,
    )
    return replace(
        model,
        info=info,
        classes=(*description.classes,),
        weights=str(path),
        files=(("weights", path.absolute()), *model.files),
        trained_as_stated=True,
    )


def is_same_run(path: Path, wanted: RunDescription, images: ImageSet, overwrite: bool) -> bool:
    """Whether the file at `path` holds the `wanted` run. If it holds another, that is an error unless `overwrite`."""
    try:
        weights.read(path)
        if (stored := describe_weights(path)) is None:
            raise RobenchError(f"{path} was not written by robench.")
    except RobenchError as error:
        if overwrite:
            return False
        raise RobenchError(f"{error}\n`overwrite=True` starts this run afresh.") from error
    changed = [key for key in DEFINING_KEYS if getattr(stored, key) != getattr(wanted, key)]
    if not changed and stored.content and stored.stamp != images.stamp and stored.content != images.digest:
        changed.append("the content of the images")
    differing = [key for key in {**wanted.recipe, **stored.recipe} if stored.recipe.get(key) != wanted.recipe.get(key)]
    if "method_code" in differing:
        differing.remove("method_code")
        changed.append("the code of its loss")
    changed += [f"{key} (was {stored.recipe.get(key, 'unset')})" for key in differing]
    if changed and not overwrite:
        raise RobenchError(
            f"{path.parent} holds this run with other settings: {some(changed)}.\n"
            "Pass `overwrite=True` to replace it, or use another `seed=` or `root=`."
        )
    return not changed


def describe_runs(workspace: Workspace) -> Iterator[RunDescription]:
    """Yield the description of every run, finished or not. A damaged one is skipped with a warning."""
    for folder in sorted(workspace.runs.glob("*/*/")):
        for path in filter(Path.exists, (folder / WEIGHTS_FILE, folder / CHECKPOINT_FILE)):
            try:
                yield from filter(None, [describe_weights(path)])
            except RobenchError as error:
                log.warning("%s", error)
