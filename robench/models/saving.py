"""Making the definition that `robench models add` stores, and loading a model from it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn

from robench.core.errors import RobenchError
from robench.core.model_spec import ModelSpec, SavedModel
from robench.core.places import map_paths
from robench.core.workspace import Workspace
from robench.core.zoo import RunName
from robench.data.labels import read_class_list
from robench.models.model import Model, customize
from robench.models.source import load, resolve
from robench.results.identity import ModelInfo


def describe(name: str, spec: ModelSpec, checkpoints: Sequence[str], workspace: Workspace) -> SavedModel:
    """Return the definition of a saved model, with a checkpoint for each seed.

    Its paths are relative to the workspace, so it works from any folder and after the workspace has moved.
    """
    places = workspace.places()

    def from_workspace(text: str) -> str:
        return f"./{map_paths(text, places.place_of)}"

    source, spec = resolve(replace(spec, checkpoint=next(iter(checkpoints), None)), workspace)
    if source.moved is None:
        raise RobenchError(
            f"'{spec.model}' is no source of a model. Give file.py:factory, timm/NAME, torchvision/NAME, "
            "hf/ORG/NAME, FILE.onnx, FILE.pt2 or the weights of a run."
        )
    if checkpoints and spec.checkpoint != checkpoints[0]:
        raise RobenchError("Give the weights as MODEL@FILE or with `checkpoint=`, and not both ways.")
    files = checkpoints or filter(None, [spec.checkpoint])
    classes = read_class_list(spec.class_list) if isinstance(spec.class_list, str) else spec.class_list
    spec = replace(spec, model=source.moved(str(spec.model), from_workspace), checkpoint=None, class_list=classes)
    return SavedModel(name, spec, tuple(map(from_workspace, files)))


def load_run(saved: SavedModel, run: RunName, workspace: Workspace) -> Model:
    """Load one seed of a saved model."""
    places = workspace.places()

    def here(text: str) -> str:
        return map_paths(text.removeprefix("./"), lambda place: str(places.path_of(place)))

    source, spec = resolve(saved.runs[run], workspace)
    assert source.moved is not None
    spec = replace(
        spec, model=source.moved(str(spec.model), here), checkpoint=spec.checkpoint and here(spec.checkpoint)
    )
    (model,) = load(source, spec, workspace, _no_data, places)
    model = customize(model, spec)
    return replace(model, info=ModelInfo(saved.name, seed=run.seed, digest=model.info.digest))


def _no_data() -> NoReturn:
    raise RobenchError("A model that depends on the data set cannot be saved.")
