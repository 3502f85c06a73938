"""From the options that all measurements share to models, images and a runner."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import pandas as pd
import torch

from robench.core.condition import Settings
from robench.core.errors import RobenchError
from robench.core.files import slug
from robench.core.keywords import checked_keywords
from robench.core.workspace import Workspace
from robench.data.dataset import CorruptedSet
from robench.data.images import FileReader, ImageSet
from robench.data.named_sets import open_data
from robench.evaluation.model_under_test import ModelUnderTest
from robench.evaluation.names import refuse_taken_data_name, refuse_taken_model_name
from robench.evaluation.options import Options
from robench.evaluation.runner import Runner
from robench.models.classifier import frozen
from robench.models.loading import Models, load_models, names_runs
from robench.models.model import Model
from robench.results.classes import accuracy_per_class
from robench.results.details import DataState, Details
from robench.results.identity import Sample
from robench.results.inputs import Input, Inputs
from robench.results.store import Result, Store
from robench.results.stored_results import make_current
from robench.results.summary import summary_frame
from robench.runtime.devices import Runtime, made_current
from robench.runtime.memory import explaining_out_of_memory
from robench.runtime.ranks import rank

log = logging.getLogger(__name__)


class Setup:
    def __init__(self, models: Models, data: Any, options: Options) -> None:
        self.options = options = checked_keywords(options, Options.__annotations__)
        self.workspace = Workspace.at(options.get("root"))
        # With no run for `seed` to choose, it can only mean the evaluation's.
        seed = None if names_runs(models, self.workspace) else options.get("seed")
        self.seed: int = options.get("eval_seed", seed or 0)
        if seed not in (None, self.seed):
            raise RobenchError("`seed=` chooses among trained runs, and none is named. `eval_seed=` seeds the rest.")
        self.store = Store(self.workspace.results if options.get("root") is not None else None)
        self.files = Inputs(self.workspace, remember=self.store.folder is not None)
        self.places = self.files.places
        self._reused: dict[str, Details] = {}
        self.dataset = open_data(data, self.workspace)
        self.runtime = Runtime.choose(
            options.get("device"), options.get("precision"), options.get("workers"), shard=options.get("shard")
        )
        self.models = self.load(models, options)
        if not self.models:
            raise RobenchError("Name at least one model.")
        for model in self.models if self.store.folder else ():
            refuse_taken_model_name(model, self.dataset.name, self.store, self.files)

    def load(self, models: Models, keywords: Settings) -> list[Model]:
        return load_models(models, keywords, self.workspace, lambda: self.dataset, self.places)

    def runner(self, split: str = "val", *, gradients: bool = False, default_limit: int | None = None) -> Runner:
        whole = self.dataset.split(split)
        limit = self.options.get("limit")
        if limit is None and default_limit:
            log.info(
                "Using %d of the %d images of %s; `limit=` changes that.", default_limit, len(whole), self.dataset.name
            )
            limit = default_limit
        images = whole.sample(limit, self.seed)
        if self.options.get("skip_unreadable"):
            images = images.without_unreadable()
        sample = Sample(self.dataset.name, images.digest, len(images), len(whole), len(images.classes), images.skipped)
        default_batch = (64 if gradients else 256) if self.runtime.device.type == "cuda" else 32
        batch_size = self.options.get("batch_size") or default_batch
        inputs = self._inputs_of(split, images) if self.store.folder else ()
        return Runner(
            images=images,
            sample=sample,
            store=self.store,
            runtime=replace(self.runtime, workers=0) if self.dataset.in_memory else self.runtime,
            seed=self.seed,
            batch_size=batch_size,
            whole=whole,
            files=self.files,
            reused=self._reused,
            data_argument=self.dataset.argument,
            data_state=DataState(whole.edition, training_copies=whole.training_copies) if inputs else None,
            data_inputs=inputs,
            fresh=bool(self.options.get("fresh")),
            chosen_batch_size="batch_size" in self.options,
        )

    def _inputs_of(self, split: str, images: ImageSet) -> tuple[Input, ...]:
        dataset, files, paths = self.dataset, self.files, self.dataset.paths(split)
        if isinstance(images.reader, FileReader):
            inputs = files.of_files("labels", paths)
            inputs += [each for folder in paths for each in files.of_images(folder, images.sources)]
        else:
            inputs = files.of_files("images", paths)
        if registration := files.of_registration(dataset.argument or ""):
            return (*inputs, *registration)
        if inputs and not isinstance(dataset, CorruptedSet):
            refuse_taken_data_name(dataset.name, dataset.split(split), inputs, self.store, files)
        return tuple(inputs)

    def summary(self, results: Sequence[Result]) -> pd.DataFrame:
        """Their rows. Those that were found in the store become the current ones there."""
        if self.store.folder and rank() == 0:
            self.files.save()
            if self._reused:
                make_current(self.store.folder / slug(self.dataset.name), self._reused)
        frame = summary_frame(results, self.store)
        if self.options.get("per_class"):
            classes = accuracy_per_class(results)
            frame["per_class"] = [classes[key].to_dict("records") for key in frame["key"]]
        return frame

    @contextmanager
    def running(self, models: Sequence[Model]) -> Iterator[None]:
        """The models frozen and on the device, and the arithmetic of a measurement."""
        with (
            explaining_out_of_memory(),
            made_current(self.runtime.device),
            self.runtime.arithmetic(),
            torch.inference_mode(False),
            ExitStack() as stack,
        ):
            for model in models:
                stack.enter_context(frozen(model.network, self.runtime.device))
            yield

    @contextmanager
    def models_under_test(
        self, runner: Runner, models: Sequence[Model] | None = None
    ) -> Iterator[list[ModelUnderTest]]:
        models, restrict = self.models if models is None else models, self.options.get("restrict_classes", False)
        with self.running(models):
            yield [
                ModelUnderTest(model, runner.images, runner.whole, self.runtime, restrict, self.seed)
                for model in models
            ]
