"""`SAVED`: a model that `robench models add` stored."""

from dataclasses import replace

from robench.core.errors import RobenchError, some
from robench.core.hashing import digest
from robench.core.model_spec import ModelSpec, SavedModel, find_saved
from robench.core.workspace import Workspace
from robench.core.zoo import RunName
from robench.models.model import Model, customize
from robench.models.saving import load_run
from robench.models.source import SOURCES, Request, Source


def _load(request: Request) -> list[Model]:
    saved = find_saved(request.workspace, request.model)
    assert saved is not None
    wanted = replace(RunName.parse(request.model), model=saved.name)
    if len(saved.runs) > 1 and request.spec.seed is not None:
        wanted = replace(wanted, seed=request.spec.seed)
    if wanted.budget is not None or not (runs := [run for run in saved.runs if wanted.matches(run)]):
        raise RobenchError(
            f"There is no {wanted}. The saved model has {some(saved.runs, 9)}; `eval_seed=` seeds the measurement."
        )
    return [_load_seed(saved, run, request) for run in runs]


def _load_seed(saved: SavedModel, run: RunName, request: Request) -> Model:
    model = load_run(saved, run, request.workspace)
    if run.seed is not None:  # seeds that were given other flags are no longer of one configuration
        used = customize(model, request.spec)
        model = replace(model, info=replace(model.info, recipe=digest(used.preprocessing.as_dict(), used.classes)))
    return replace(model, spec=ModelSpec(str(run)))


def _seeds(text: str, workspace: Workspace) -> int:
    """Return how many seeds the saved model of this name has, or 0 if there is none."""
    saved = find_saved(workspace, text)
    return len(saved.runs) if saved else 0


SOURCES.add(Source("SAVED", lambda *named: _seeds(*named) == 1, _load, moved=None, turn=1))
SOURCES.add(
    Source("SAVED, with seeds", lambda *named: _seeds(*named) > 1, _load, takes_run_labels=True, moved=None, turn=1)
)
