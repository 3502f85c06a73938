"""The one loop behind every measurement: load each batch once, score it for every trial, store the rows."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Protocol, TypeVar

import numpy as np
import pyarrow as pa
from torch import Tensor

from robench.auditing.under_test import NO_PREDICTION, Rows, joined, showing_progress
from robench.core.class_names import as_text
from robench.core.commands import Call
from robench.core.errors import RobenchError
from robench.core.hashing import later_seed
from robench.core.progress import progress
from robench.data.batches import batch_ranges, load_batch, on_device
from robench.data.images import ImageSet
from robench.data.preprocessing import resize, to_unit
from robench.evaluation.fitting import SKETCH, SKETCH_SCALE, FittedModel
from robench.evaluation.recorder import Recorder, read_pieces
from robench.evaluation.reuse import Replayer, Reuse, fingerprinter_of, replayer_of
from robench.evaluation.trial import PIXELS, Batch, Scorer, Trial
from robench.results.inputs import Input, Inputs
from robench.results.metadata import DataState, Details, Identity, Sample
from robench.results.provenance import narrowed, provenance
from robench.results.store import Result, Store
from robench.runtime.allocator import release_freed_memory
from robench.runtime.devices import Runtime
from robench.runtime.memory import halving_batches
from robench.runtime.ranks import gather_from_ranks, rank, world_size

log = logging.getLogger(__name__)

REPLAYED_IMAGES = 2

Outcome = TypeVar("Outcome")
Assessor = Callable[[Trial, pa.Table, Details], Details]
"""Adds what a finished result's rows show to its details."""


class Keeper(Protocol):
    """Keeps the images that a scorer returns as `PIXELS`. Stored rows count only together with their images."""

    def keep(self, identity: Identity, batch: Batch, pixels: Tensor, rows: Rows) -> None: ...

    def holds(self, stored: Result) -> bool:
        """Whether it has the very images that gave the rows of this result, or piece of one."""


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
    queries: Counter[str]
    """Collects, by their keys, how many images each result's model was given for it."""
    request: Call | None = None
    """Each result stores it, narrowed to its model."""
    data_argument: str | None = None
    data_state: DataState | None = None
    data_inputs: tuple[Input, ...] = ()
    fresh: bool = False
    chosen_batch_size: bool = True
    """False where `batch_size` is only the default."""
    shrunk_by: int = 1
    """The factor by which a lack of memory has cut the batch size."""
    sketches: bool = True
    """Whether the rows of a user's own model get a sketch of its clean logits, by which they are checked later."""

    def within_memory(self, work: Callable[["Runner"], Outcome]) -> Outcome:
        """`work` on this runner or, if that runs out of memory, on one with a smaller batch size."""

        def with_batch_size(size: int) -> Outcome:
            return work(replace(self, batch_size=size, shrunk_by=self.shrunk_by * self.batch_size // size))

        return halving_batches(with_batch_size, self.batch_size)

    def for_many_steps(self, under_test: FittedModel) -> "Runner":
        """Return it with the larger default batch that a small model needs for thousands of steps."""
        if self.chosen_batch_size:
            return self
        return replace(self, batch_size=under_test.batch_for_many_steps(self.batch_size))

    def identity(self, trial: Trial) -> Identity:
        """The batch size is part of it where the rows depend on the batches."""
        under_test, condition = trial.under_test, trial.condition
        if not trial.measurement.depends_on_batch:
            alone = under_test.identity(self.sample, condition, self.seed, None)
            # A result with a replay was made after the model was examined, and that need not be repeated.
            stored = None if self.fresh else self.store.find(alone)
            if (stored and stored.details.replay) or under_test.traits.per_image:
                return alone
        return under_test.identity(self.sample, condition, self.seed, self.batch_size)

    def find(self, trials: Sequence[Trial], keeper: Keeper | None = None) -> dict[Trial, Result]:
        """Return the stored results that are what would be measured now. Stored work that is not, is set aside."""
        if self.store.folder is None:
            return {}
        identities = {trial: self.identity(trial) for trial in trials}
        if rank() == 0:
            self._set_aside_stale(identities, keeper)
        gather_from_ranks(None)
        found = {trial: self.store.find(identity) for trial, identity in identities.items() if not self.fresh}
        held = {trial: result for trial, result in found.items() if result and (not keeper or keeper.holds(result))}
        for trial, result in held.items():
            trial.under_test.confirmed.add(result.identity.key)
        if keeper:  # no rank may write images before all have looked
            gather_from_ranks(None)
        return held

    def _set_aside_stale(self, identities: dict[Trial, Identity], keeper: Keeper | None) -> None:
        stored: dict[Trial, list[Result]] = {trial: [] for trial in identities}
        for trial, identity in identities.items():
            with suppress(RobenchError) if self.fresh else nullcontext():  # it also replaces a damaged file
                stored[trial] = [*filter(None, [self.store.find(identity)]), *read_pieces(self.store, identity)]
        today = provenance(self.runtime.device_name, self.batch_size)
        # With `fresh` too, since a change outdates the results that are not measured now.
        reuse = Reuse(
            self.store, self.sample, self.images, today, self.files, self._inputs_of, self._clean_rows, self._replayer
        )
        reuse.set_aside_what_changed(stored)
        inputs: dict[object, tuple[Input, ...]] = {}
        for trial, identity in identities.items():
            if self.fresh or (keeper and not all(map(keeper.holds, read_pieces(self.store, identity)))):
                self.store.drop_pieces(identity)
            if not self.fresh and (path := self.store.path(identity)) and path.exists():
                if (origin := (trial.under_test, *trial.surrogates, *trial.plugin_files())) not in inputs:
                    inputs[origin] = self._inputs_of(trial)
                self.reused[identity.key] = Details(today, data_state=self.data_state, inputs=inputs[origin])

    def _clean_rows(self, trial: Trial, again: bool) -> Rows:
        """For all the images, in the batches and with the draws of a measurement. The model goes over them once."""
        known = trial.under_test.clean_rows
        key = (self.sample.digest, trial.measurement.own_crop, self.batch_size)
        if again or key not in known:
            ranges, parts = batch_ranges(len(self.images), self.batch_size), []
            batches = on_device(partial(load_batch, self.images, trial.crop), ranges, self.runtime)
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
        return under_test.describe_clean(to_unit(pixels), seed)

    def _sketch(self, trial: Trial, batch: Batch, in_order: bool) -> Rows:
        """Return the columns by which a later run checks the clean logits. They come from the batches that it uses."""
        if in_order:
            parts = [self._describe_clean(trial, part.pixels, part.seed) for part in batch.parts(self.batch_size)]
            return {name: joined(parts)[name] for name in (SKETCH, SKETCH_SCALE)}
        return {name: self._clean_rows(trial, False)[name][batch.indices] for name in (SKETCH, SKETCH_SCALE)}

    def _replayer(self, trial: Trial) -> Replayer | None:
        def two_images() -> Batch:
            indices = self.images.spread(REPLAYED_IMAGES)
            return self._batch(indices, load_batch(self.images, trial.crop, indices).to(self.runtime.device), self.seed)

        return replayer_of(trial, self.sample, two_images)

    def _batch(self, indices: Sequence[int], pixels: Tensor, seed: int, upcoming: Sequence[int] = ()) -> Batch:
        ids, next_ids = ([self.images.ids[index] for index in each] for each in (indices, upcoming))
        return Batch(pixels, ids, self.images.labels[indices], indices, seed, next_ids)

    def run(
        self,
        trials: Sequence[Trial],
        scorer: Scorer,
        *,
        batches: Sequence[Sequence[int]] | None = None,
        keeper: Keeper | None = None,
        assess: Assessor | None = None,
    ) -> list[Result]:
        """Return each trial's result, measuring only what is not stored. The trials share their crop.

        Args:
            trials: What to measure.
            scorer: Makes the rows of a batch.
            batches: The indices of the images that it gets at a time. By default `batch_size` in their order.
            keeper: Where the scorer's images go.
            assess: Adds details.
        """
        results = self.find(trials, keeper)
        if results:
            log.info("%d of %d results are stored already.", len(results), len(trials))
        replaces = self.fresh or keeper is not None
        recorders = {
            trial: Recorder(self.store, self.identity(trial), self.details(trial), replaces=replaces)
            for trial in trials
            if trial not in results
        }
        try:
            self._record(recorders, scorer, batches or batch_ranges(len(self.images), self.batch_size), keeper)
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
            trial.under_test.confirmed.add(recorder.identity.key)
        return [results[trial] for trial in trials]

    def _record(
        self, recorders: dict[Trial, Recorder], scorer: Scorer, batches: Sequence[Sequence[int]], keeper: Keeper | None
    ) -> None:
        """Score this rank's share of the batches that are not recorded yet."""
        starts = np.cumsum([0, *map(len, batches)]).tolist()
        work = [
            (indices, later_seed(self.seed, start), due)
            for indices, start in list(zip(batches, starts, strict=False))[rank() :: world_size()]
            if (due := [trial for trial, recorder in recorders.items() if not recorder.has(indices)])
        ]
        if not work:
            return
        first, wanted = next(iter(recorders)), [indices for indices, _, _ in work]
        total = sum(len(indices) * trial.passes for indices, _, due in work for trial in due)
        load = partial(load_batch, self.images, first.crop)
        models = [each for trial in recorders for each in (trial.under_test, *trial.surrogates)]
        with (
            showing_progress(models, first.condition.kind, total) as meter,
            closing(on_device(load, wanted, self.runtime, thread_safe=self.images.thread_safe)) as loaded,
        ):
            meter.expect(total)
            for (indices, seed, due), (_, upcoming), pixels in zip(work, pairwise([*wanted, ()]), loaded, strict=True):
                batch = self._batch(indices, pixels, seed, upcoming)
                in_order = isinstance(indices, range) and indices.start % self.batch_size == 0
                in_order = in_order and (len(indices) % self.batch_size == 0 or indices[-1] == len(self.images) - 1)
                sketches: dict[FittedModel, Rows] = {}
                for trial, scored in scorer(batch, due):
                    under_test, recorder = trial.under_test, recorders[trial]
                    rows = {"image": list(batch.ids)} | {name: each for name, each in scored.items() if name != PIXELS}
                    if SKETCH not in rows and self.sketches and self.store.folder and under_test.model.users_code:
                        if under_test not in sketches:
                            sketches[under_test] = self._sketch(trial, batch, in_order)
                        rows |= sketches[under_test]
                    if keeper:
                        keeper.keep(recorder.identity, batch, scored[PIXELS], rows)
                    recorder.add(indices, rows)
                    self.queries[recorder.identity.key] += under_test.new_queries()
                    total -= len(indices) * trial.passes
                    meter.expect(total)
                release_freed_memory()

    def details(self, trial: Trial) -> Details:
        under_test, places = trial.under_test, self.files.places
        request = self.request and narrowed(self.request, under_test.model.spec, self.data_argument)
        details = Details(
            provenance(self.runtime.device_name, self.batch_size, self.data_argument, request).shareable(places),
            spec=under_test.model.spec and under_test.model.spec.with_paths(places.shareable),
        )
        if self.store.folder is None:
            return details
        pattern, replayer = fingerprinter_of(under_test), self._replayer(trial)
        return replace(
            details,
            model_fingerprint=pattern.fingerprint if pattern else None,
            replay=replayer.fingerprint if replayer else None,
            data_state=self.data_state,
            inputs=self._inputs_of(trial),
        )

    def _inputs_of(self, trial: Trial) -> tuple[Input, ...]:
        files = [pair for under_test in (trial.under_test, *trial.surrogates) for pair in under_test.all_files()]
        files += [("code", path) for path in trial.plugin_files()]
        return (
            *self.data_inputs,
            *(each for role, path in dict.fromkeys(files) for each in self.files.of_files(role, [path])),
        )

    def _describe(self, trial: Trial, assess: Assessor | None, table: pa.Table) -> Details:
        details = self.details(trial)
        details = assess(trial, table, details) if assess else details
        flags = [*details.flags, *trial.under_test.traits.flags]
        if (table["prediction"].to_numpy() == NO_PREDICTION).any():
            flags.append("non-finite logits")
        return replace(details, flags=tuple(dict.fromkeys(flags)), other_classes=self._other_classes(trial, table))

    def _other_classes(self, trial: Trial, table: pa.Table) -> dict[int, str] | None:
        under_test = trial.under_test
        names = dict(enumerate(under_test.model.classes or ()))
        names |= zip(under_test.class_outputs.tolist(), self.images.classes, strict=True)
        others = np.setdiff1d(table["prediction"].to_numpy(), table["label"].to_numpy()).tolist()
        return {output: as_text(names[output]) for output in others if output in names} or None


def each_trial(score: Callable[[Trial, Tensor, Batch], Rows]) -> Scorer:
    """Return a scorer for trials that share nothing but the batch, whose images `score` gets in [0, 1]."""

    def scorer(batch: Batch, trials: list[Trial]) -> Iterator[tuple[Trial, Rows]]:
        for trial in trials:
            yield trial, score(trial, to_unit(batch.pixels), batch)

    return scorer
