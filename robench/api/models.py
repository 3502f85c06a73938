"""Loading, training and describing models."""

from pathlib import Path
from typing import Any, Unpack

import pandas as pd

from robench.api.measurements import evaluate
from robench.core.errors import RobenchError, some
from robench.core.keywords import checked_keywords
from robench.core.model_spec import ModelSpec
from robench.core.workspace import PathLike, Workspace
from robench.data.named_sets import open_data
from robench.evaluation.options import ModelOptions
from robench.models.loading import LoadedModel, load_models
from robench.models.model import customize
from robench.models.runs import finished_runs, load_trained
from robench.reporting.cards import Trained, write_cards
from robench.results.trainings import describe_weights
from robench.training.run import train


def load_model(
    model: PathLike,
    data: PathLike | None = None,
    *,
    root: PathLike | None = None,
    **options: Unpack[ModelOptions],
) -> LoadedModel:
    """The one model that `model` names, in eval mode. `data` says on which set a named run was trained."""
    options = checked_keywords(options, ModelOptions.__annotations__)
    workspace = Workspace.at(root)
    first, *others = load_models(
        model, options, workspace, lambda: open_data(data, workspace), workspace.places(remember=root is not None)
    )
    if others:
        raise RobenchError(
            f"'{model}' could be {some([each.info.name for each in (first, *others)], 9)}. Name one of them."
        )
    return LoadedModel(first)


def train_and_evaluate(model: str, data: PathLike | None = None, **options: Any) -> tuple[Path, pd.DataFrame | None]:
    """The weights and, where the data has a validation split, their stored clean result."""
    dataset: Any = open_data(data, Workspace.at(options["root"]))
    path = train(model, dataset, **options)
    shared: Any = {key: options[key] for key in ("root", "device", "workers", "skip_unreadable") if key in options}
    return path, evaluate(path, dataset, **shared) if "val" in dataset.splits else None


def write_model_cards(workspace: Workspace) -> list[Path]:
    runs = []
    for path in finished_runs(workspace):
        model = customize(load_trained(path), ModelSpec(None))  # its digest as results have it
        if description := describe_weights(path):
            runs.append(Trained(model.info, sum(each.numel() for each in model.network.parameters()), description))
    if not runs:
        raise RobenchError(f"There are no finished runs in {workspace.runs}. Train one with: robench train fdt-s")
    return list(write_cards(workspace, runs))
