"""From the options that all measurements share to models, images and a runner."""

import glob
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from robench.core.commands import Call
from robench.core.condition import Condition, Settings
from robench.core.errors import RobenchError
from robench.core.files import slug
from robench.core.keywords import checked_keywords
from robench.core.user_code import blamed_on
from robench.core.workspace import Workspace
from robench.data.dataset import CorruptedSet
from robench.data.images import FileReader, ImageSet
from robench.data.named_sets import open_data
from robench.data.preprocessing import to_unit
from robench.evaluation.model_under_test import ModelUnderTest
from robench.evaluation.names import refuse_taken_data_name, refuse_taken_model_name
from robench.evaluation.options import Options
from robench.evaluation.runner import Runner
from robench.evaluation.trial import Batch, Trial
from robench.models.classifier import frozen
from robench.models.function import FunctionModel
from robench.models.loading import Models, load_models, names_runs
from robench.models.model import Model
from robench.results.current import make_current, read_set
from robench.results.details import DataState, Details
from robench.results.identity import Sample
from robench.results.inputs import Input, Inputs
from robench.results.measurement import Measurement
from robench.results.recorder import Rows, checked_rows
from robench.results.store import Result, Store
from robench.results.summary import accuracy_per_class, summary_frame
from robench.runtime.devices import Runtime, made_current
from robench.runtime.memory import explaining_out_of_memory
from robench.runtime.ranks import gather_from_ranks, rank
from robench.runtime.seeds import seeded

log = logging.getLogger(__name__)


class Setup:
    """The workspace, data, device and models of one call. Every measurement starts from one."""

    def __init__(self, models: Models, data: Any, options: Options, request: Call | None = None) -> None:
        options = checked_keywords(options, Options.__annotations__)
        self.options = options
        self.workspace = Workspace.at(options.get("root"))
        # With no run for `seed` to choose, it can only mean the evaluation's.
        seed = None if names_runs(models, self.workspace) else options.get("seed")
        self.seed: int = options.get("eval_seed", seed or 0)
        if seed not in (None, self.seed):
            raise RobenchError("`seed=` chooses among trained runs, and none is named. `eval_seed=` seeds the rest.")
        self.request = request and request.given(eval_seed=self.seed or None)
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
        """Load further models, such as surrogates. `keywords` describe them, as `checkpoint` or `mean` do."""
        return load_models(models, keywords, self.workspace, lambda: self.dataset, self.places)

    def runner(self, split: str = "val", *, gradients: bool = False, default_limit: int | None = None) -> Runner:
        """Choose the sample of images. `gradients` makes the default batch smaller on a GPU."""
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
        sample = replace(sample, arrays=isinstance(images.read(0), Tensor))
        default_batch = (64 if gradients else 256) if self.runtime.device.type == "cuda" else 32
        batch_size = self.options.get("batch_size") or default_batch
        inputs = self._inputs_of(split, images) if self.store.folder else ()
        return Runner(
            images=images,
            sample=sample,
            store=self.store,
            runtime=self.runtime if self.dataset.allows_workers else replace(self.runtime, workers=0),
            seed=self.seed,
            batch_size=batch_size,
            whole=whole,
            files=self.files,
            reused=self._reused,
            request=self.request,
            data_argument=self.dataset.argument,
            data_state=DataState(whole.edition, training_copies=whole.training_copies) if inputs else None,
            data_inputs=inputs,
            fresh=bool(self.options.get("fresh")),
            chosen_batch_size="batch_size" in self.options,
        )

    def _inputs_of(self, split: str, images: ImageSet) -> tuple[Input, ...]:
        """The files that the images and labels come from, with their digests."""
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

    def score_batches(
        self, condition: Condition, score: Callable[[ModelUnderTest, Tensor, Batch], Rows], measurement: Measurement
    ) -> list[Result]:
        """Make one result for each model, from the records that `score` returns for each batch of images in [0, 1]."""
        runner, origin = self.runner(gradients=measurement.adversarial), measurement.origin

        def scorer(batch: Batch, trials: list[Trial]) -> Iterator[tuple[Trial, Rows]]:
            for trial in trials:
                with ExitStack() as stack:
                    stack.enter_context(seeded(batch.seed, batch.pixels.device))
                    if origin:
                        stack.enter_context(origin.context())
                        stack.enter_context(blamed_on(f"The measurement '{measurement.name}'"))
                    rows = score(trial.under_test, to_unit(batch.pixels), batch)
                yield trial, checked_rows(rows, len(batch.ids), measurement.name)

        results = []
        for model in self.models:
            with self.models_under_test(runner, [model]) as (under_test,):
                trial = Trial(under_test, condition, plugin_files=origin.files if origin else tuple)
                results += runner.run([trial], under_test.preprocessing.crop, scorer)
        return results

    def summary(self, results: Sequence[Result]) -> pd.DataFrame:
        """Their rows, model by model. Those that were found in the store become the current ones there."""
        order = {model.info: index for index, model in enumerate(self.models)}
        results = sorted(results, key=lambda result: order[result.identity.model])
        if self.store.folder and rank() == 0:
            self.files.save()
            if self._reused:
                make_current(self.store.folder / slug(self.dataset.name), self._reused)
        frame = summary_frame(results, self.others_beside(results))
        for model in self.models:
            if isinstance(model.network, FunctionModel):
                own = [result.identity.model == model.info for result in results]
                counts = np.sum(gather_from_ranks(model.network.queries_of(list(frame["key"][own]))), axis=0)
                frame.loc[own, "queries"] = counts
                frame["queries"] = frame["queries"].astype("Int64")
        if self.options.get("per_class"):
            classes = accuracy_per_class(results)
            frame["per_class"] = [classes[key].to_dict("records") for key in frame["key"]]
        return frame

    def others_beside(self, results: Sequence[Result]) -> list[Result]:
        """The models' current results, which may flag an attack or lower a worst case."""
        if self.store.folder is None:
            return []
        folder = self.store.folder / slug(self.dataset.name)
        names = {result.identity.model.name for result in results if result.measurement.adversarial}
        stored_sets = filter(None, (read_set(folder, glob.escape(slug(name))) for name in names))
        return [result for stored_set in stored_sets for result in stored_set.current]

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
