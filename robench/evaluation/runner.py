"""The one loop behind every measurement: load each batch once, score it for every trial, store the rows."""

import logging
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import TypeVar

import pyarrow as pa
from torch import Tensor

from robench.core.commands import Call
from robench.core.errors import RobenchError
from robench.core.progress import progress
from robench.data.batches import Crop, batch_ranges, load_batch, on_device
from robench.data.class_names import as_text
from robench.data.images import ImageSet
from robench.data.preprocessing import resize, to_unit
from robench.evaluation.model_under_test import NO_PREDICTION, SKETCH, SKETCH_SCALE, ModelUnderTest
from robench.evaluation.reuse import Reuse
from robench.evaluation.trial import Assessor, Batch, Scorer, Trial, later_seed
from robench.models.function import FunctionModel
from robench.results.details import DataState, Details
from robench.results.identity import Identity, Sample
from robench.results.inputs import Input, Inputs
from robench.results.provenance import narrowed, provenance
from robench.results.recorder import Recorder, Rows, joined, read_pieces
from robench.results.store import Result, Store
from robench.runtime.allocator import release_freed_memory
from robench.runtime.devices import Runtime
from robench.runtime.memory import halving_batches
from robench.runtime.ranks import gather_from_ranks, rank, world_size

log = logging.getLogger(__name__)

Outcome = TypeVar("Outcome")


@dataclass(frozen=True)
class Runner:
    images: ImageSet
    sample: Sample
    store: Store
    runtime: Runtime
    seed: int
    batch_size: int
    whole: ImageSet
    """The split that `images` are a sample of."""
    files: Inputs
    reused: dict[str, Details]
    """Collects, by their keys, today's details of the stored results that were found to hold."""
    request: Call | None = None
    """Each result stores it, narrowed to its model."""
    data_argument: str | None = None
    data_state: DataState | None = None
    data_inputs: tuple[Input, ...] = ()
    fresh: bool = False
    chosen_batch_size: bool = True
    """False where `batch_size` is only the default."""
    batches_at_once: int = 1
    """For a scorer that takes each `Batch` apart again."""
    shrunk_by: int = 1
    """The factor by which a lack of memory has cut the batch size."""
    images_per_pass: int | None = None
    """Where a batch is more than the model can take at once."""
    sketches: bool = True
    """Whether the rows of a user's own model get a sketch of its clean logits, by which they are checked later."""

    def run(
        self,
        trials: Sequence[Trial],
        crop: Crop,
        scorer: Scorer,
        *,
        redo: Callable[[Trial, range], bool] | None = None,
        assess: Assessor | None = None,
    ) -> list[Result]:
        """Each trial's result, measuring only what is not stored or what `redo` asks for. `assess` adds details."""
        return self.within_memory(lambda runner: runner.run_once(trials, crop, scorer, redo=redo, assess=assess))

    def within_memory(self, work: Callable[["Runner"], Outcome]) -> Outcome:
        """`work` on this runner or, if that runs out of memory, on one with a smaller batch size."""

        def with_batch_size(size: int) -> Outcome:
            return work(replace(self, batch_size=size, shrunk_by=self.shrunk_by * self.batch_size // size))

        return halving_batches(with_batch_size, self.batch_size)

    def find(self, trial: Trial, crop: Crop) -> Result | None:
        """The stored result, if it is what would be measured now."""
        self._check_stored([trial], crop)
        return self._stored(self.identity(trial))

    def identity(self, trial: Trial) -> Identity:
        """The batch size is part of it where the rows depend on the batches."""
        under_test, condition = trial.under_test, trial.condition
        if not trial.measurement.depends_on_batch:
            alone = under_test.identity(self.sample, condition, self.seed, None)
            # A result with a fingerprint was made after the model was examined, and that need not be repeated.
            if (
                not self.fresh and (stored := self.store.find(alone)) and stored.details.image_fingerprint
            ) or under_test.traits.per_image:
                return alone
        return under_test.identity(self.sample, condition, self.seed, self.batch_size)

    def _stored(self, identity: Identity) -> Result | None:
        return None if self.fresh else self.store.find(identity)

    def _check_stored(self, trials: Sequence[Trial], crop: Crop) -> None:
        if self.store.folder and rank() == 0:
            self._set_aside_stale(trials, crop)
        gather_from_ranks(None)

    def _set_aside_stale(self, trials: Sequence[Trial], crop: Crop) -> None:
        identities = {trial: self.identity(trial) for trial in trials}
        stored: dict[Trial, list[Result]] = {trial: [] for trial in trials}
        for trial, identity in identities.items():
            with suppress(RobenchError) if self.fresh else nullcontext():  # it also replaces a damaged file
                stored[trial] = [found] if (found := self.store.find(identity)) else read_pieces(self.store, identity)
        today, clean_rows = provenance(self.runtime.device_name, self.batch_size), partial(self._clean_rows, crop)
        # With `fresh` too, since a change outdates the results that are not measured now.
        reuse = Reuse(self.store, self.sample, self.images, today, self.files, self._inputs_of, clean_rows)
        reuse.set_aside_what_changed(stored)
        inputs: dict[object, tuple[Input, ...]] = {}
        for trial, identity in identities.items():
            if self.fresh:
                self.store.drop_pieces(identity)
            elif (path := self.store.path(identity)) and path.exists():
                if (origin := (trial.under_test, *trial.surrogates, *trial.plugin_files())) not in inputs:
                    inputs[origin] = self._inputs_of(trial)
                self.reused[identity.key] = Details(today, data_state=self.data_state, inputs=inputs[origin])

    def _is_sketched(self, trial: Trial) -> bool:
        return self.sketches and self.store.folder is not None and trial.under_test.model.users_code

    def _clean_rows(self, crop: Crop, trial: Trial, again: bool) -> Rows:
        """For all the images, in the batches and with the draws of a measurement. The model goes over them once."""
        known = trial.under_test.clean_rows
        key = (self.sample.digest, trial.measurement.own_crop, self.batch_size)
        if again or key not in known:
            ranges, parts = batch_ranges(len(self.images), self.batch_size), []
            batches = on_device(partial(load_batch, self.images, crop), ranges, self.runtime)
            with progress(len(self.images), "checking stored results", "image") as bar:
                for indices, pixels in zip(ranges, batches, strict=True):
                    parts.append(self._describe_clean(trial, pixels, later_seed(self.seed, indices.start)))
                    bar.update(len(indices))
            if again:
                return joined(parts)
            known[key] = joined(parts)
        return known[key]

    def _describe_clean(self, trial: Trial, pixels: Tensor, seed: int) -> Rows:
        under_test = trial.under_test
        if trial.measurement.own_crop:
            pixels = resize(pixels[:, :1] if under_test.preprocessing.grey else pixels, under_test.size)
        parts = pixels.split(self.images_per_pass or self.batch_size)
        return joined([under_test.describe_clean(to_unit(part), seed) for part in parts])

    def run_once(
        self,
        trials: Sequence[Trial],
        crop: Crop,
        scorer: Scorer,
        *,
        redo: Callable[[Trial, range], bool] | None = None,
        assess: Assessor | None = None,
    ) -> list[Result]:
        """`run`, for a caller that sees to a lack of memory itself."""
        self._check_stored(trials, crop)
        batch_size = self.batch_size
        identities = {trial: self.identity(trial) for trial in trials}
        results = {trial: found for trial in trials if (found := self._stored(identities[trial]))}
        recorders = {
            trial: Recorder(self.store, identities[trial], self.details(trial, batch_size), replaces=self.fresh)
            for trial in trials
            if trial not in results
        }
        if results:
            log.info("%d of %d results are stored already.", len(results), len(trials))

        def wanted(trial: Trial, indices: range) -> bool:
            return (trial in recorders and not recorders[trial].has(indices)) or bool(redo and redo(trial, indices))

        share = batch_ranges(len(self.images), batch_size * self.batches_at_once)[rank() :: world_size()]
        work = {indices: due for indices in share if (due := [trial for trial in trials if wanted(trial, indices)])}
        total = sum(len(indices) * trial.passes for indices, due in work.items() for trial in due)
        ids = [self.images.ids[indices.start : indices.stop] for indices in work]
        load = partial(load_batch, self.images, crop)
        try:
            with (
                progress(total, trials[-1].condition.kind, "pass") as bar,
                closing(on_device(load, list(work), self.runtime, thread_safe=self.images.thread_safe)) as batches,
            ):
                for (indices, due), (own_ids, next_ids), pixels in zip(
                    work.items(), pairwise([*ids, ()]), batches, strict=True
                ):
                    labels, seed = (
                        self.images.labels[indices.start : indices.stop],
                        later_seed(self.seed, indices.start),
                    )
                    batch = Batch(pixels, own_ids, labels, indices, seed, batch_size, next_ids)
                    sketches: dict[ModelUnderTest, Rows] = {}
                    for trial, rows in scorer(batch, due):
                        if trial in recorders:
                            if SKETCH not in rows and self._is_sketched(trial):
                                if trial.under_test not in sketches:
                                    clean = self._describe_clean(trial, batch.pixels, batch.seed)
                                    sketches[trial.under_test] = {name: clean[name] for name in (SKETCH, SKETCH_SCALE)}
                                rows = rows | sketches[trial.under_test]
                            recorders[trial].add(indices, rows)
                        if isinstance(network := trial.under_test.model.network, FunctionModel):
                            network.charge_queries_to(identities[trial].key)
                        bar.update(len(indices) * trial.passes)
                    release_freed_memory()
        except BaseException:
            with suppress(RobenchError):  # the first error is the one to report
                for recorder in recorders.values():
                    recorder.save()
            raise

        unsaved = gather_from_ranks({recorder.identity.key: recorder.take_unsaved() for recorder in recorders.values()})
        classes = pa.array([as_text(name) for name in self.images.classes]).take(self.images.labels)
        for trial, recorder in recorders.items():
            pieces = [piece for by_key in unsaved for piece in by_key.get(recorder.identity.key, [])]
            results[trial] = recorder.finish(pieces, classes, partial(self._describe, trial, assess))
        return [results[trial] for trial in trials]

    def details(self, trial: Trial, batch_size: int | None = None) -> Details:
        under_test, places = trial.under_test, self.files.places
        request = self.request and narrowed(self.request, under_test.model.spec, self.data_argument)
        details = Details(
            provenance(self.runtime.device_name, batch_size, self.data_argument, request).shareable(places),
            spec=under_test.model.spec and under_test.model.spec.with_paths(places.shareable),
        )
        if self.store.folder is None:
            return details
        if under_test.model.users_code:
            details = replace(
                details,
                model_fingerprint=under_test.pattern_fingerprinter.fingerprint,
                image_fingerprint=under_test.image_fingerprinter.fingerprint,
            )
        plugin = trial.plugin.fingerprint if trial.plugin else None
        return replace(details, plugin_fingerprint=plugin, data_state=self.data_state, inputs=self._inputs_of(trial))

    def _inputs_of(self, trial: Trial) -> tuple[Input, ...]:
        files = [pair for under_test in (trial.under_test, *trial.surrogates) for pair in under_test.model.all_files()]
        files += [("code", path) for path in trial.plugin_files()]
        return (
            *self.data_inputs,
            *(each for role, path in dict.fromkeys(files) for each in self.files.of_files(role, [path])),
        )

    def _describe(self, trial: Trial, assess: Assessor | None, table: pa.Table) -> Details:
        details = self.details(trial, self.batch_size)
        details = assess(trial, table, details) if assess else details
        flags = [*details.flags, *trial.under_test.traits.flags]
        if (table["prediction"].to_numpy() == NO_PREDICTION).any():
            flags.append("non-finite logits")
        return replace(details, flags=tuple(dict.fromkeys(flags)))
