"""From what a user says about a model to a saved one, and back to its networks."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from robench.core.errors import RobenchError
from robench.core.model_spec import ModelSpec
from robench.core.saved_models import SavedModel
from robench.core.workspace import Workspace
from robench.core.zoo import RunName
from robench.data.labels import read_class_list
from robench.models.checkpoint import read_checkpoint
from robench.models.model import Model, customize
from robench.models.source import Request, resolve
from robench.results.identity import ModelInfo


def describe(name: str, spec: ModelSpec, checkpoints: Sequence[str], workspace: Workspace) -> SavedModel:
    """It works from any folder, and still after the workspace has moved with the files in it."""
    root = Path(os.path.abspath(workspace.root))  # noqa: PTH100 - resolve() would follow links

    def from_workspace(text: str) -> str:
        path = Path(os.path.abspath(Path(text).expanduser()))  # noqa: PTH100
        return f"./{path.relative_to(root)}" if path.is_relative_to(root) else str(path)

    source, spec = resolve(replace(spec, checkpoint=next(iter(checkpoints), None)), workspace)
    if source.moved is None:
        raise RobenchError(
            f"'{spec.model}' is no source of a model. Give file.py:factory, timm/NAME, torchvision/NAME, "
            "hf/ORG/NAME or the weights of a run."
        )
    if checkpoints and spec.checkpoint != checkpoints[0]:
        raise RobenchError("Give the weights as MODEL@FILE or with `checkpoint=`, and not both ways.")
    files = checkpoints or filter(None, [spec.checkpoint])
    classes = read_class_list(spec.class_list) if isinstance(spec.class_list, str) else spec.class_list
    spec = replace(spec, model=source.moved(str(spec.model), from_workspace), checkpoint=None, class_list=classes)
    return SavedModel(name, spec, tuple(map(from_workspace, files)))


def load_run(saved: SavedModel, run: RunName, workspace: Workspace) -> Model:
    def here(text: str) -> str:
        return str((workspace.root / text).absolute())

    source, spec = resolve(saved.runs[run], workspace)
    assert source.moved is not None
    spec = replace(
        spec, model=source.moved(str(spec.model), here), checkpoint=spec.checkpoint and here(spec.checkpoint)
    )
    checkpoint = read_checkpoint(spec.checkpoint) if spec.checkpoint else None
    (model,) = source.load(Request(str(spec.model), spec, checkpoint, workspace, _no_data))
    model = customize(model, spec)
    return replace(model, info=ModelInfo(saved.name, seed=run.seed, digest=model.info.digest))


def _no_data() -> NoReturn:
    raise RobenchError("A model that depends on the data set cannot be saved.")
