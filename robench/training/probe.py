"""`robench train --probe`: logistic regression on the features of a frozen backbone.

The features are what a timm model's head would get, or open_clip's normalised embedding. For `hf/` they are the pooled
output, or without a trained pooler the class token, or else the mean over the image. They are computed once, without
augmentation, and kept in `datasets/cache/`. Arrays are attacked at their own size, and enlarged within the model.

The loss is the mean cross-entropy plus half the *strength* times the squared weights, on features scaled to a mean
variance of 1. The strength is chosen on held-out images, which `seed` draws, and the head is then fitted on the whole
training split. `metrics.csv` has a row for each strength. The run stores the head alone. It loads the backbone again,
and stops if that gives other features than it did.

A recipe may set `strengths` (by default 15, from 10 to 1e-6), `held_out_share` (0.2 of each class), `epochs` (at most
1000 steps of L-BFGS), `img_size` (the backbone's) and `tint_strength` (1).
"""

import logging
import re
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import pandas as pd
import safetensors.torch
import timm
import torch
import torch.nn.functional as F
from pydantic import Field, PlainSerializer
from torch import Tensor

from robench.core.commands import Call
from robench.core.definitions import Definition, read_toml, validate
from robench.core.errors import RobenchError, some
from robench.core.files import cached, exclusively, slug, write_text
from robench.core.hashing import digest
from robench.core.keywords import LARGEST_SIDE, MOST_STEPS
from robench.core.model_spec import ModelSpec, check_name, find_saved
from robench.core.progress import progress
from robench.core.workspace import PathLike, Workspace
from robench.core.zoo import RunName, split_method
from robench.data.batches import batch_ranges, load_batch, on_device
from robench.data.dataset import DataSet
from robench.data.images import ImageSet
from robench.data.preprocessing import Preprocessing, to_unit
from robench.data.tint import tint
from robench.models import weights
from robench.models.loading import for_loading
from robench.models.model import Model
from robench.models.probe import PATTERN, backbone_spec, is_probe, is_same_backbone, open_backbone, pattern_features
from robench.models.runs import finished_runs, is_same_run
from robench.models.source import as_place, resolve, with_paths_moved
from robench.results.provenance import portable, provenance
from robench.results.trainings import (
    WEIGHTS_FILE,
    Metrics,
    RunDescription,
    Training,
    describe_weights,
    run_folder,
    save_training,
)
from robench.runtime.classifier import Classifier
from robench.runtime.devices import Runtime, true_float32
from robench.runtime.memory import halving_batches
from robench.runtime.ranks import gather_from_ranks, rank, world_size
from robench.training.recipe import Positive

log = logging.getLogger(__name__)

CACHED_TOGETHER = 2048
"""Images whose features share a file, which is all that an interruption loses."""
ROWS_AT_ONCE = 2**16
"""Of the features, so that ImageNet's logits need not fit in memory together."""
STRENGTHS = tuple(float(f"{10 ** (exponent / 2):.1g}") for exponent in range(2, -13, -1))


class ProbeRecipe(Definition):
    """The settings of a probe. The top of this file explains each key."""

    method: Literal["probe"] = "probe"
    strengths: Annotated[tuple[Positive, ...], Field(min_length=1), PlainSerializer(list)] = STRENGTHS
    held_out_share: Annotated[float, Field(gt=0, le=0.5)] = 0.2
    epochs: Annotated[int, Field(ge=1, le=MOST_STEPS)] = 1000
    img_size: Annotated[int, Field(ge=1, le=LARGEST_SIDE)] | None = None
    tint_strength: Annotated[float, Field(gt=0, le=3)] = 1.0


@dataclass(frozen=True)
class ProbeRequest:
    """The arguments of `train` that define a probe."""

    model: str
    init: PathLike | None
    name: str | None
    seed: int
    tinted: bool
    tint_strength: float | None
    recipe: PathLike | None
    epochs: int | None
    skip_unreadable: bool


def train_probe(
    request: ProbeRequest,
    dataset: DataSet,
    workspace: Workspace,
    runtime: Runtime,
    batch_size: int | None,
    overwrite: bool,
) -> Path:
    """Fit the head, unless that run is finished already. Return the path of its weights."""
    spec, name = _identify(request, workspace)
    recipe = _load_recipe(request, workspace, dataset.name)
    run = RunName(name, None, request.tinted or dataset.tinted, request.seed)
    images = dataset.split("train").without_unreadable() if request.skip_unreadable else dataset.split("train")
    if absent := [each for index, each in enumerate(images.classes) if index not in images.labels]:
        raise RobenchError(f"The training split of {dataset.name} lacks the class {some(absent)}.")
    is_held_out = _hold_out(images, recipe, request.seed)
    with for_loading():
        backbone = open_backbone(spec, recipe.img_size, workspace)
        pattern = pattern_features(backbone)
    preprocessing = _preprocessing(backbone.preprocessing, images)

    places = workspace.places()
    stored = with_paths_moved(resolve(spec, workspace)[0], spec, partial(as_place, places))
    settings = recipe.model_dump(exclude_none=True)
    call = Call.of("train", spec.model, probe=True, init=spec.checkpoint, name=name, seed=request.seed or None)
    call = call.given(tinted=request.tinted, recipe=settings, data=dataset.argument or dataset)
    call = call.given(precision=None if runtime.precision == "fp32" else runtime.precision)
    description = RunDescription(
        request=portable(call.given(skip_unreadable=request.skip_unreadable), places),
        data=dataset.name,
        run=run,
        metrics=[],
        architecture=f"A linear head on the frozen {stored.model}",
        arguments={"backbone": stored.model, "checkpoint": stored.checkpoint},
        preprocessing=preprocessing.as_dict(),
        classes=list(images.classes),
        images=images.listing_digest,
        skipped=images.skipped,
        recipe=settings,
        init=backbone.info.digest,
        precision=runtime.precision,
        provenance=provenance(runtime.device_name).shareable(places),
    )

    folder = run_folder(workspace, dataset.name, run)
    final, busy = folder / WEIGHTS_FILE, f"Another process is training {run}. Wait for it to end."
    with runtime.in_force(), exclusively(folder, busy) if rank() == 0 else nullcontext():
        if final.exists() and not overwrite:
            finished = _finished(final, description, images, pattern)
            log.info("%s is already trained on %s. `overwrite=True` trains it again.", run, dataset.name)
            if rank() == 0:  # it may have been copied from elsewhere
                save_training(
                    workspace.results, Training(dataset.name, run, finished.metrics, request=finished.request)
                )
            return final
        gather_from_ranks(None)  # every process has decided before any writes

        log.info("Fitting %s on %s: %d images, on %s.", run, dataset.name, len(images), runtime.device_name)
        strength = recipe.tint_strength if request.tinted and not dataset.tinted else 0
        features = _features(
            replace(backbone, preprocessing=preprocessing), images, strength, workspace, runtime, batch_size
        )
        if rank() == 0:
            labels = torch.from_numpy(images.labels).long().to(runtime.device)
            with true_float32():
                head, metrics, tried = fit_head(features.to(runtime.device), labels, is_held_out, recipe)
            write_text(folder / "metrics.csv", pd.DataFrame(tried).to_csv(index=False, float_format="%.6g"))
            save_training(workspace.results, Training(dataset.name, run, [metrics], request=description.request))
            description = replace(description, metrics=[metrics], stamp=images.stamp, content=images.digest)
            weights.save(final, head | {PATTERN: pattern}, description)
        gather_from_ranks(None)
    return final


# Which run it is


def earlier_probe(model: str, workspace: Workspace) -> RunDescription | None:
    """A probe of this name, on any data set. The name then stands for its backbone."""
    paths = (path for path in finished_runs(workspace) if RunName.parse(path.parent.name).model == model.lower())
    return next(filter(is_probe, filter(None, map(_readable, paths))), None)


def _readable(path: Path) -> RunDescription | None:
    try:
        return describe_weights(path)
    except RobenchError:  # the training that would use this file says so, and `overwrite=` replaces it
        return None


def _identify(request: ProbeRequest, workspace: Workspace) -> tuple[ModelSpec, str]:
    """The backbone, and the name of its runs."""
    name = request.name
    if earlier := earlier_probe(request.model, workspace):
        spec, name = backbone_spec(earlier, workspace), name or (None if request.init else earlier.run.model)
    else:
        is_bare = re.fullmatch(r"[\w.]+(@.*)?", request.model) and timm.is_model(request.model.partition("@")[0])
        spec = resolve(ModelSpec(f"timm/{request.model}" if is_bare else request.model), workspace)[1]
    if request.init:
        if spec.checkpoint:
            raise RobenchError(f"{request.model} has its weights already, so leave `init=` out.")
        spec = replace(spec, checkpoint=str(request.init))
    parts = [Path(str(spec.model)).name, *([Path(spec.checkpoint).stem] if spec.checkpoint else []), "probe"]
    name = (name or re.sub(r"[^\w.+-]+", "-", "-".join(parts), flags=re.ASCII).strip("-_.+")).lower()
    check_name(name)
    if name in timm.list_models() or split_method(name)[1] or find_saved(workspace, name):
        raise RobenchError(f"'{name}' names a timm or a saved model, or ends like a method. Give another `name=`.")
    return spec, name


def _load_recipe(request: ProbeRequest, workspace: Workspace, data: str) -> ProbeRecipe:
    """From a file or an earlier run, if the request names one."""
    values, path = {}, workspace.runs / slug(data) / slug(str(request.recipe)) / WEIGHTS_FILE
    if request.recipe and path.is_file() and (run := describe_weights(path)):
        values = dict(run.recipe)
    elif request.recipe:
        values = read_toml(workspace.definition("recipes", request.recipe))
    changes = {"epochs": request.epochs, "tint_strength": request.tint_strength}
    values |= {key: value for key, value in changes.items() if value is not None}
    return validate(ProbeRecipe, values, "The recipe of a probe")


def _finished(path: Path, wanted: RunDescription, images: ImageSet, pattern: Tensor) -> RunDescription:
    """The description of the run at `path`, which must be the `wanted` one. Its backbone is known by its features."""
    stored = _readable(path)
    if stored and is_probe(stored) and is_same_backbone(pattern, weights.read(path)[PATTERN]):
        wanted = replace(wanted, init=stored.init)
    is_same_run(path, wanted, images, overwrite=False)
    assert stored is not None
    return stored


# The features


def _preprocessing(own: Preprocessing, images: ImageSet) -> Preprocessing:
    """As in a measurement, arrays and pictures of the backbone's size are not cropped."""
    if isinstance(first := images.read(images.spread(1)[0]), Tensor):
        return replace(own, size=(first.shape[1], first.shape[2]), crop_pct=1.0)
    return replace(own, crop_pct=1.0) if images.most_have_size(own.size) else own


def _features(
    backbone: Model,
    images: ImageSet,
    tint_strength: float,
    workspace: Workspace,
    runtime: Runtime,
    batch_size: int | None,
) -> Tensor:
    """Of every image, on the CPU. They are cached, so other seeds and recipes need no pass, and ranks share them."""
    key = digest(backbone.info.digest, backbone.preprocessing.as_dict(), runtime.precision, images.stamp, tint_strength)
    load = partial(_load_batch, images, backbone.preprocessing, tint_strength)

    def compute(classifier: Classifier, indices: range, size: int) -> Tensor:
        batches, parts = [indices[span.start : span.stop] for span in batch_ranges(len(indices), size)], []
        for pixels in on_device(load, batches, runtime, thread_safe=images.thread_safe):
            parts.append(classifier(to_unit(pixels)).cpu())
            bar.update(len(pixels))
        if not (features := torch.cat(parts)).isfinite().all():
            raise RobenchError(f"{backbone.info.name} gives features that are not finite, in {runtime.precision}.")
        return features

    def file_of(classifier: Classifier, indices: range) -> Path:
        def write(path: Path) -> None:
            size = batch_size or runtime.default_batch(gradients=False)
            safetensors.torch.save_file(
                {"features": halving_batches(partial(compute, classifier, indices), size)}, path
            )

        return cached(workspace.cache / f"{key}-{indices.start}.features", write)

    chunks = batch_ranges(len(images), CACHED_TOGETHER)
    own = chunks[rank() :: world_size()]
    with (
        torch.no_grad(),
        backbone.classifier(runtime.precision).in_use(runtime.device) as classifier,
        progress(sum(map(len, own)), "features", "image") as bar,
    ):
        for indices in own:
            done = bar.n + len(indices)
            file_of(classifier, indices)
            bar.update(max(0, done - bar.n))
        gather_from_ranks(None)
        files = [file_of(classifier, indices) for indices in chunks]
    return torch.cat([safetensors.torch.load_file(file)["features"] for file in files])


def _load_batch(images: ImageSet, preprocessing: Preprocessing, tint_strength: float, indices: Sequence[int]) -> Tensor:
    if not tint_strength:
        return load_batch(images, preprocessing.crop, indices)
    tinted = (tint(images.picture(each), images.labels[each], len(images.classes), tint_strength) for each in indices)
    return torch.stack(list(map(preprocessing.crop, tinted)))


# The head


def _hold_out(images: ImageSet, recipe: ProbeRecipe, seed: int) -> Tensor:
    """Mark a seeded share of each class. Every class keeps an image to fit on."""
    order = np.array(sorted(range(len(images)), key=lambda index: digest(seed, images.ids[index])))
    is_held_out, labels = np.zeros(len(images), bool), images.labels[order]
    for label in range(len(images.classes)):
        own = order[labels == label]
        is_held_out[own[: min(len(own) - 1, max(1, round(recipe.held_out_share * len(own))))]] = True
    if not is_held_out.any() and len(recipe.strengths) > 1:
        raise RobenchError(
            "With one image of each class, none can be held out to choose the probe's strength.\n"
            "Fix it in a `recipe=`, as in: strengths = [0.01]"
        )
    return torch.from_numpy(is_held_out)


def fit_head(
    features: Tensor, labels: Tensor, is_held_out: Tensor, recipe: ProbeRecipe
) -> tuple[dict[str, Tensor], Metrics, list[Metrics]]:
    """Choose the strength on the held-out rows, and then fit on all. This overwrites `features`.

    Returns:
        The head's weight and bias, the metrics of its fit, and those of each strength on the held-out rows.
    """
    # One scale for all features makes a strength mean the same on any backbone, and leaves the problem as it is.
    centre = features.mean(dim=0)
    scale = features.sub_(centre).norm() / features.numel() ** 0.5
    if not scale > 0:
        raise RobenchError("The backbone gives every training image the same features, so no head can be fitted.")
    features.div_(scale)
    head = features.new_zeros(int(labels.max()) + 1, features.shape[1] + 1)  # the last column is the bias

    strength, tried = recipe.strengths[0], list[Metrics]()
    if len(recipe.strengths) > 1:
        held = is_held_out.to(features.device)
        fitting, held_out = (features[~held], labels[~held]), (features[held], labels[held])
        best = (-np.inf, 0.0)
        latest = head
        for each in sorted(recipe.strengths, reverse=True):  # each starts where the stronger one ended
            latest, steps = _minimise(latest, *fitting, each, recipe.epochs)
            loss, accuracy = _score(latest, *held_out)
            tried.append({"strength": each, "steps": steps, "held_out_loss": loss, "held_out_accuracy": accuracy})
            if (accuracy, -loss) > best:
                best, strength, head = (accuracy, -loss), each, latest
        log.info(
            "Strength %g is the best of %d: %.1f%% on %d held-out images.", strength, len(tried), best[0], held.sum()
        )

    head, steps = _minimise(head, features, labels, strength, recipe.epochs)
    loss, accuracy = _score(head, features, labels)
    metrics = {"epoch": steps, "loss": loss, "train_accuracy": accuracy, "strength": strength}
    weight = head[:, :-1] / scale
    return {"weight": weight, "bias": head[:, -1] - weight @ centre}, metrics, tried or [metrics]


def _minimise(start: Tensor, features: Tensor, labels: Tensor, strength: float, most_steps: int) -> tuple[Tensor, int]:
    """L-BFGS on the mean cross-entropy plus `strength` / 2 times the squared weights. Return the head and its steps."""
    head = start.clone().requires_grad_()
    optimizer = torch.optim.LBFGS(
        [head], max_iter=most_steps, tolerance_grad=1e-6, history_size=20, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        optimizer.zero_grad()
        total = strength / 2 * head[:, :-1].square().sum()
        total.backward()
        for rows, targets in zip(features.split(ROWS_AT_ONCE), labels.split(ROWS_AT_ONCE), strict=True):
            loss = F.cross_entropy(_logits(head, rows), targets, reduction="sum") / len(labels)
            loss.backward()
            total = total.detach() + loss.detach()
        return total

    optimizer.step(objective)
    return head.detach(), optimizer.state[head]["n_iter"]


def _score(head: Tensor, features: Tensor, labels: Tensor) -> tuple[float, float]:
    """The mean cross-entropy, and the accuracy in percent."""
    loss = correct = 0.0
    for rows, targets in zip(features.split(ROWS_AT_ONCE), labels.split(ROWS_AT_ONCE), strict=True):
        logits = _logits(head, rows)
        loss += F.cross_entropy(logits, targets, reduction="sum").item()
        correct += (logits.argmax(dim=1) == targets).sum().item()
    return loss / len(labels), 100 * correct / len(labels)


def _logits(head: Tensor, features: Tensor) -> Tensor:
    return F.linear(features, head[:, :-1], head[:, -1])
