"""A user's own network, from file.py:factory."""

import os
import re
from dataclasses import replace
from pathlib import Path

import timm
import torch
from torch import nn

from robench.core.condition import Settings
from robench.core.errors import RobenchError, first_line
from robench.core.model_spec import check_name
from robench.core.workspace import Workspace
from robench.core.zoo import RunName, split_method
from robench.data.batches import load_batch
from robench.data.images import ImageSet
from robench.data.preprocessing import Preprocessing, is_grey, to_unit
from robench.models.classifier import Classifier, frozen
from robench.models.factories import call_factory, is_factory
from robench.models.model import wrap
from robench.models.runs import finished_runs
from robench.results.trainings import describe_weights
from robench.training.recipe import Recipe


def find_factory(model: str, name: str | None, workspace: Workspace) -> tuple[str, str | None]:
    """Return the name for the model's runs, and its file.py:factory if it is a user's network.

    The name of an earlier run of a user's network stands for that run's factory.
    """
    if is_factory(model):
        file, _, function = model.rpartition(":") if ".py:" in model else (model, "", "")
        chosen = (name or re.sub(r"[^\w-]+", "-", f"{Path(file).stem}-{function}", flags=re.ASCII).strip("-_")).lower()
        check_name(chosen)
        if timm.is_model(chosen) or split_method(chosen)[1]:
            raise RobenchError(f"'{chosen}' reads as a timm model, or ends like a method of training. Give a `name=`.")
        return chosen, model
    if name:
        raise RobenchError("`name=` is for a file.py:factory. Other runs are named after their architecture.")
    for path in finished_runs(workspace):
        if (
            split_method(RunName.parse(path.parent.name).model)[0] == model.lower()
            and (run := describe_weights(path))
            and run.code
        ):
            return model.lower(), run.factory_from(path.parent)
    return model.lower().removeprefix("timm/"), None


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
        classifier = Classifier(network, preprocessing)
        classifier.culprit = factory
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
