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
from robench.evaluation.setup import ModelOptions
from robench.models.loading import LoadedModel, load_models
from robench.models.model import customize
from robench.models.runs import finished_runs, load_trained
from robench.models.source import Context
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
    """Load one model by the name that a measurement would take.

    Args:
        model: A trained run such as "fdt-s-b0.5-seed1", a saved name, "file.py:factory", "timm/NAME",
            "torchvision/NAME", "hf/ORG/NAME", "open_clip/ORG/NAME", or an exported .onnx or .pt2 file.
        data: The data set that a named run was trained on, or whose classes a zero-shot model gets. By default the
            workspace's current one.
        root: The workspace. By default $ROBENCH_ROOT, or the current folder.
        **options: Any of these.
            checkpoint: A file of weights for a factory or a library's model. FILE#KEY picks a part of it.
            name: What results call the model.
            class_list: The class of each output, as a list or as a file with one a line.
            prompt: For a zero-shot model, a text with {} for the class's name, or a list of them.
            input_size: A side, or a height and a width.
            crop_pct: The share of a picture that the centre crop keeps.
            interpolation: How pictures are resized, such as "bilinear" or "bicubic".
            channel_order: "bgr" for a model that reads blue first. `mean` and `std` are then in that order.
            input_range: "0-1" or "0-255", the pixels that an exported file takes.
            mean, std: The normalisation of pixels in [0, 1], as one number or three.
            budget, seed, tinted: Choose among the trained runs that `model` names.

    Returns:
        A module in eval mode from pixels in [0, 1] to logits. It has `name`, `classes`, the bare `network`, and
        `transform(picture)`, which resizes and crops a PIL image for it. Any measurement takes it as its model.

    Example:
        >>> import robench, tempfile, torch
        >>> network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 8 * 8, 5)).eval()
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     torch.export.save(torch.export.export(network, (torch.rand(1, 3, 8, 8),)), f"{folder}/net.pt2")
        ...     model = robench.load_model(f"{folder}/net.pt2", input_range="0-1", name="mine")
        >>> model.name, model(torch.rand(2, 3, 8, 8)).shape
        ('mine', torch.Size([2, 5]))
    """
    options = checked_keywords(options, ModelOptions.__annotations__)
    workspace = Workspace.at(root)
    context = Context(workspace, workspace.places(remember=root is not None), lambda: open_data(data, workspace))
    first, *others = load_models(model, options, context)
    if others:
        raise RobenchError(
            f"'{model}' could be {some([each.info.name for each in (first, *others)], 9)}. Name one of them."
        )
    return LoadedModel(first)


def train_and_evaluate(model: str, data: PathLike | None = None, **options: Any) -> tuple[Path, pd.DataFrame | None]:
    """Train a model. Return its weights file and, if the data has a validation split, its clean result."""
    dataset: Any = open_data(data, Workspace.at(options["root"]))
    path = train(model, dataset, **options)
    shared: Any = {key: options[key] for key in ("root", "device", "workers", "skip_unreadable") if key in options}
    return path, evaluate(path, dataset, **shared) if "val" in dataset.splits else None


def write_model_cards(workspace: Workspace) -> list[Path]:
    """Write a model card for each trained configuration, and return their paths."""
    runs = []
    for path in finished_runs(workspace):
        model = customize(load_trained(path), ModelSpec(None))  # its digest as results have it
        if description := describe_weights(path):
            runs.append(Trained(model.info, sum(each.numel() for each in model.classifier().parameters()), description))
    if not runs:
        raise RobenchError(f"There are no finished runs in {workspace.runs}. Train one with: robench train fdt-s")
    return list(write_cards(workspace, runs))
