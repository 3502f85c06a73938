"""From the options that all measurements share to models, images and a runner."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any, TypedDict

import torch
from torch import nn

from robench.core.errors import RobenchError, unknown
from robench.core.workspace import PathLike, Workspace
from robench.data.images import ImageSet
from robench.data.named_sets import open_data
from robench.evaluation.runner import Runner
from robench.evaluation.subject import Subject
from robench.models.classifier import Model, frozen
from robench.models.loading import ModelOptions, load_models
from robench.results.identity import Sample
from robench.results.store import Store
from robench.runtime.devices import Runtime, true_float32

log = logging.getLogger(__name__)

ModelArgument = nn.Module | PathLike
Models = ModelArgument | Sequence[ModelArgument]


class Options(TypedDict, total=False):
    """Keyword arguments of evaluate, attack, corrupt and audit. Each is the command-line flag of the same name."""

    root: PathLike | None
    """The workspace. Without it, results are returned but not stored."""
    limit: int | None
    eval_seed: int
    restrict_classes: bool
    skip_unreadable: bool
    device: str | torch.device | None
    batch_size: int | None
    precision: str | None
    workers: int | None
    budget: float | None
    seed: int | None
    tinted: bool | None
    checkpoint: PathLike | None
    class_list: PathLike | Sequence[str] | None
    input_size: int | None
    crop_pct: float | None
    mean: Sequence[float] | None
    std: Sequence[float] | None
    name: str | None


class Setup:
    def __init__(self, models: Models, data: Any, options: Options) -> None:
        for key in options:
            if key not in Options.__annotations__:
                raise unknown("option", key, Options.__annotations__)
        for key, least in (("batch_size", 1), ("workers", 0), ("eval_seed", 0)):
            if isinstance(value := options.get(key), int) and value < least:
                raise RobenchError(f"{key} must be at least {least}.")
        self.options, self.seed = options, options.get("eval_seed", 0)
        self.workspace = Workspace.at(options.get("root"))
        self.store = Store(self.workspace.results if options.get("root") is not None else None)
        self.dataset = open_data(data, self.workspace)
        self.runtime = Runtime.choose(options.get("device"), options.get("precision"), options.get("workers"))
        specs = as_list(models)
        if not specs:
            raise RobenchError("Name at least one model.")
        if len(specs) > 1 and (options.get("checkpoint") or options.get("name")):
            raise RobenchError("--checkpoint and --name fit one model. Give each its own weights as MODEL@PATH.")
        given: dict[str, Any] = {field.name: options.get(field.name) for field in fields(ModelOptions)}
        self.models = self.load(specs, ModelOptions(**given))

    def load(self, specs: Sequence[ModelArgument], options: ModelOptions) -> list[Model]:
        loaded = [model for spec in specs for model in load_models(spec, options, self.dataset, self.workspace)]
        return list({model.info: model for model in loaded}.values())

    def runner(self, split: str = "val", *, gradients: bool = False, default_limit: int | None = None) -> Runner:
        whole = self.dataset.split(split)
        limit = self.options.get("limit")
        if limit is None and default_limit:
            log.info(
                "Using %d of the %d images of %s; --limit changes that.", default_limit, len(whole), self.dataset.name
            )
            limit = default_limit
        images = whole.sample(limit, self.seed)
        if self.options.get("skip_unreadable"):
            images = images.without_unreadable()
        sample = Sample(self.dataset.name, images.digest, len(images), len(whole), len(images.classes), images.skipped)
        default_batch = (64 if gradients else 256) if self.runtime.device.type == "cuda" else 32
        batch_size = self.options.get("batch_size") or default_batch
        return Runner(images, sample, self.store, self.runtime, self.seed, batch_size, self.dataset.argument)

    @contextmanager
    def subjects(self, images: ImageSet, models: Sequence[Model] | None = None) -> Iterator[list[Subject]]:
        models = self.models if models is None else models
        with ExitStack() as stack:
            stack.enter_context(true_float32())
            stack.enter_context(torch.inference_mode(False))
            for model in models:
                stack.enter_context(frozen(model.network, self.runtime.device))
            yield [
                Subject(model, images, self.runtime, self.options.get("restrict_classes", False)) for model in models
            ]


def as_list(models: Models) -> list[ModelArgument]:
    return [models] if isinstance(models, nn.Module | str | Path) or not isinstance(models, Sequence) else list(models)
