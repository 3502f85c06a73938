"""Storing a model under a name, and forgetting it."""

import logging
import os
from collections.abc import Sequence

from robench.core.condition import Settings
from robench.core.errors import RobenchError, unknown
from robench.core.files import slug
from robench.core.keywords import checked_keywords
from robench.core.model_spec import ModelSpec, SavedModel, check_name, find_saved, saved_path
from robench.core.workspace import PathLike, Workspace
from robench.core.zoo import RunName
from robench.data.demo import DemoSet
from robench.models.model import customize
from robench.models.source import Context
from robench.models.sources.workspace import describe, load_run
from robench.results.store import Store

log = logging.getLogger(__name__)


def add_model(
    name: str,
    model: str,
    checkpoints: Sequence[PathLike],
    keywords: Settings,
    workspace: Workspace,
    replace: bool = False,
) -> SavedModel:
    """Store `model` under `name`, with one checkpoint for each seed, and return the definition.

    Every checkpoint is loaded once, so that a mistake shows now. With `replace`, an earlier definition is overwritten,
    and its results are set aside.
    """
    check_name(name)
    if any(RunName.parse(folder.name).model == name.lower() for folder in workspace.runs.glob("*/*/")):
        raise RobenchError(f"'{name}' is the name of a trained run. Choose another.")
    spec = ModelSpec.parse(model, checked_keywords(keywords))
    saved = describe(name, spec, [os.fspath(file) for file in checkpoints], workspace)
    digests: dict[str, RunName] = {}
    context = Context(workspace, workspace.places(), DemoSet)  # any classes will do to try a zero-shot model
    for run in saved.runs:  # with the digests that its results get
        digest = customize(load_run(saved, run, context), ModelSpec(None)).info.digest
        if (earlier := digests.setdefault(digest, run)) != run:
            files = (saved.runs[each].checkpoint for each in (earlier, run))
            raise RobenchError("{} and {} hold the same weights, so they are not two seeds.".format(*files))
    path = saved_path(workspace, name)
    if path.exists() and not replace:
        if find_saved(workspace, name) == saved:
            return saved
        raise RobenchError(f"A different model is saved as '{name}'. Pass `replace=True`, or choose another name.")
    store, weights = Store(workspace.results), {str(run): digest for digest, run in digests.items()}
    named = [
        result
        for folder in store.data_folders()
        for result in store.scan_folder(folder)[0]
        if result.identity.model.model == name
    ]
    # Left as they are, these would stand in tables as seeds of the new model.
    if stale := [r for r in named if r.identity.model.digest != weights.get(r.identity.model.name)]:
        if not replace:
            raise RobenchError(
                f"{len(stale)} results of other weights are stored as '{name}'. "
                "Choose another name, or pass `replace=True` to set them aside."
            )
        log.warning("%d results of other weights or settings under this name are set aside.", len(stale))
        store.set_aside(stale, pieces=f"*/{slug(name)}/*")
    saved.write(workspace)
    return saved


def remove_model(name: str, workspace: Workspace) -> None:
    """Forget a saved model. Its checkpoints and results stay."""
    known = {path.stem for path in workspace.saved_models.glob("*.json")}
    if name.lower() not in known:
        raise unknown("saved model", name, known)
    saved_path(workspace, name).unlink()
