"""From the options that all measurements share to models, images and a runner."""

import glob
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypedDict

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from robench.auditing.under_test import Rows
from robench.core.commands import Call
from robench.core.condition import Condition, Settings
from robench.core.errors import RobenchError
from robench.core.files import slug
from robench.core.keywords import checked_keywords
from robench.core.model_spec import find_saved
from robench.core.user_code import blamed_on
from robench.core.workspace import PathLike, Workspace
from robench.data.dataset import CorruptedSet
from robench.data.images import FileReader, ImageSet
from robench.data.named_sets import open_data
from robench.evaluation.fitting import FittedModel
from robench.evaluation.reuse import note_as_measured, refuse_taken_data_name, refuse_taken_model_name
from robench.evaluation.runner import Runner, each_trial
from robench.evaluation.trial import Batch, Trial
from robench.models.loading import LoadedModel, Models, as_list, load_models, names_runs
from robench.models.model import Model
from robench.models.source import Context
from robench.results.current import make_current, read_set
from robench.results.inputs import Input, Inputs
from robench.results.measurement import Measurement
from robench.results.metadata import DataState, Details, Sample
from robench.results.store import Result, Store
from robench.results.summary import accuracy_per_class, summary_frame
from robench.runtime.classifier import Classifier, Exported, Normalisation
from robench.runtime.devices import Runtime
from robench.runtime.ranks import gather_from_ranks, rank
from robench.runtime.seeds import seeded

log = logging.getLogger(__name__)


class ModelOptions(TypedDict, total=False):
    """They make a ModelSpec."""

    budget: float | None
    seed: int | None
    tinted: bool | None
    checkpoint: PathLike | None
    class_list: PathLike | Sequence[str] | None
    prompt: str | Sequence[str] | None
    input_size: int | tuple[int, int] | str | None
    crop_pct: float | None
    interpolation: str | None
    channel_order: str | None
    input_range: str | None
    mean: Sequence[float] | None
    std: Sequence[float] | None
    name: str | None


class Options(ModelOptions, total=False):
    root: PathLike | None
    """The workspace. Without it, results are returned but not stored."""
    limit: int | None
    eval_seed: int
    fresh: bool
    """Measure again, whatever is stored."""
    per_class: bool
    """Add the column `per_class`, with the accuracy on each class."""
    fail_under: float | str | None
    fail_on_flag: bool
    restrict_classes: bool
    skip_unreadable: bool
    device: str | torch.device | None
    batch_size: int | None
    precision: str | None
    workers: int | None
    shard: bool | None
    """Whether the ranks share the work. By default they do under torchrun, unless the process group is your own."""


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
        self._queries: Counter[str] = Counter()
        self.dataset = open_data(data, self.workspace)
        self.runtime = Runtime.choose(
            options.get("device"), options.get("precision"), options.get("workers"), shard=options.get("shard")
        )
        self.models = self._load(models, options)
        if not self.models:
            raise RobenchError("Name at least one model.")
        for model in self.models if self.store.folder else ():
            refuse_taken_model_name(model, self.dataset.name, self.store, self.files)

    def _load(self, models: Models, keywords: Settings) -> list[Model]:
        cache = self.workspace.cache if self.store.folder else None
        context = Context(self.workspace, self.places, lambda: self.dataset, self.runtime.device, cache)
        return load_models(models, keywords, context)

    def transfer_sources(self, models: Models) -> list[Model]:
        """Load the models to transfer from. Raise where a keyword of the target's may or may not hold for one too."""
        sources = []
        for argument in as_list(models):
            for model in self._load(argument, {}):
                is_bare = not isinstance(argument, LoadedModel) and (model.is_passed or model.imports is not None)
                is_bare = is_bare and not (model.trained_as_stated or find_saved(self.workspace, model.info.model))
                doubts = [key for key in ("mean", "std", "channel_order", "class_list") if key in self.options]
                if is_bare and doubts and not self._changes_nothing(doubts):
                    raise RobenchError(
                        f"`{doubts[0]}=` describes the model, and robench cannot tell whether it holds for "
                        f"{model.info.name} too.\nGive that one its own, even mean 0 and std 1, with `robench models "
                        "add` or robench.load_model, and transfer from that."
                    )
                if "input_size" in self.options and not model.knows_size:  # it gets the target's pixels
                    (model,) = self._load(argument, {"input_size": self.options["input_size"]})
                sources.append(model)
        return sources

    def _changes_nothing(self, keywords: Sequence[str]) -> bool:
        given: Any = self.options
        return (
            "class_list" not in keywords and Normalisation(**{key: given[key] for key in keywords}) == Normalisation()
        )

    def runner(self, split: str = "val", *, gradients: bool = False, default_limit: int | None = None) -> Runner:
        """Choose the sample of images. `gradients` makes the default batch smaller on a GPU."""
        whole = self.dataset.split(split)
        limit = self.options.get("limit")
        if limit is None and default_limit:
            log.info(
                "Using %d of the %d images of %s; `limit=` changes that.", default_limit, len(whole), self.dataset.name
            )
            limit = default_limit
        batch_size = self.options.get("batch_size") or self.runtime.default_batch(gradients=gradients)
        return self._runner(split, limit, self.seed, batch_size, bool(self.options.get("skip_unreadable")))

    def runner_of(self, stored: Result) -> Runner:
        """Return the runner that makes this result again."""
        identity, sample = stored.identity, stored.identity.sample
        runner = self._runner(
            "val", sample.count + sample.skipped, identity.seed, identity.batch_size or 1, sample.skipped > 0
        )
        return replace(runner, chosen_batch_size=True, fresh=False, request=stored.details.provenance.request)

    def _runner(self, split: str, limit: int | None, seed: int, batch_size: int, skip_unreadable: bool) -> Runner:
        whole = self.dataset.split(split)
        images = whole.sample(limit, seed)
        if skip_unreadable:
            images = images.without_unreadable()
        sample = Sample(self.dataset.name, images.digest, len(images), len(whole), len(images.classes), images.skipped)
        sample = replace(sample, arrays=isinstance(images.read(0), Tensor))
        inputs = self._inputs_of(split, images) if self.store.folder else ()
        return Runner(
            images=images,
            sample=sample,
            store=self.store,
            runtime=self.runtime if self.dataset.allows_workers else replace(self.runtime, workers=0),
            seed=seed,
            batch_size=batch_size,
            whole=whole,
            files=self.files,
            reused=self._reused,
            request=self.request,
            queries=self._queries,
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
            inputs = files.of_labels(paths)
            inputs += [each for folder in paths for each in files.of_images(folder, images.sources)]
        else:
            inputs = files.of_files("images", paths)
        if registration := files.of_registration(dataset.argument or ""):
            return (*inputs, *registration)
        if inputs and not isinstance(dataset, CorruptedSet):
            refuse_taken_data_name(dataset.name, dataset.split(split), inputs, self.store, files)
        return tuple(inputs)

    def score_batches(
        self, condition: Condition, score: Callable[[FittedModel, Tensor, Batch], Rows], measurement: Measurement
    ) -> list[Result]:
        """Make one result for each model, from the records that `score` returns for each batch of images in [0, 1]."""
        runner, origin = self.runner(gradients=measurement.adversarial), measurement.origin

        @each_trial
        def scorer(trial: Trial, images: Tensor, batch: Batch) -> Rows:
            with ExitStack() as stack:
                stack.enter_context(seeded(batch.seed, images.device))
                if origin:
                    stack.enter_context(origin.context())
                    stack.enter_context(blamed_on(f"The measurement '{measurement.name}'"))
                rows = score(trial.under_test, images, batch)
            return checked_rows(rows, len(batch.ids), measurement.name)

        results = []
        for model in self.models:
            with self.models_under_test(runner, [model]) as (under_test,):
                files = origin.files if origin else tuple
                trial = Trial(under_test, condition, scorer, is_plugin=bool(origin), plugin_files=files)
                results += runner.within_memory(partial(Runner.run, trials=[trial], scorer=scorer))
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
            if not isinstance(model.network, nn.Module | Exported):
                own = [result.identity.model == model.info for result in results]
                counts = [self._queries[key] for key in frame["key"][own]]
                counts[0] += self._queries[model.info.digest]  # those of checks that led to no new rows
                frame.loc[own, "queries"] = np.sum(gather_from_ranks(counts), axis=0)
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
    def in_use(self, models: Sequence[Model]) -> Iterator[list[Classifier]]:
        """The models frozen and on the device, and the arithmetic of a measurement."""
        with self.runtime.in_force(), ExitStack() as stack:
            classifiers = [model.classifier(self.runtime.precision) for model in models]
            yield [stack.enter_context(each.in_use(self.runtime.device)) for each in classifiers]

    @contextmanager
    def models_under_test(self, runner: Runner, models: Sequence[Model] | None = None) -> Iterator[list[FittedModel]]:
        models, restrict = self.models if models is None else models, self.options.get("restrict_classes", False)
        with self.in_use(models) as classifiers:
            ready = [
                FittedModel(model, classifier, runner.images, runner.whole, self.runtime, restrict, runner.seed)
                for model, classifier in zip(models, classifiers, strict=True)
            ]
            try:
                yield ready
            except KeyboardInterrupt:  # its unfinished work is stored
                for model in models:
                    note_as_measured(model)
                raise
            for under_test in ready:
                note_as_measured(under_test.model)
                self._queries[under_test.model.info.digest] += under_test.new_queries()


def checked_rows(rows: object, images: int, measurement: str) -> Rows:
    """Return what a measurement's scorer gave for a batch, with its tensors as arrays, or say what is wrong with it."""
    if not isinstance(rows, dict) or not rows.keys() >= {"image", "label", "prediction", "correct"}:
        raise RobenchError(
            f"The measurement '{measurement}' must return the columns of `under_test.score` among its own."
        )
    columns = {
        name: values.detach().cpu().numpy() if hasattr(values, "detach") else values for name, values in rows.items()
    }
    for name, values in columns.items():
        if np.shape(values) != (images,):
            raise RobenchError(f"The column '{name}' of the measurement '{measurement}' must have one value per image.")
    return columns
