"""The one loop behind every measurement: load each batch once, score it for every trial, store the rows."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from robench.core.condition import Condition
from robench.core.errors import RobenchError
from robench.core.progress import progress
from robench.data.batches import Crop, batch_ranges, load_batch, on_device
from robench.data.images import ImageSet
from robench.evaluation.subject import NO_PREDICTION, Subject
from robench.results.details import Details
from robench.results.identity import Sample
from robench.results.provenance import provenance
from robench.results.recorder import Recorder, Rows
from robench.results.store import Result, Store
from robench.runtime.allocator import release_freed_memory
from robench.runtime.devices import Runtime
from robench.runtime.ranks import gather_from_ranks, rank, world_size

log = logging.getLogger(__name__)

SEED_STRIDE = 1_000_003  # a prime, so that the batches of nearby seeds share no draws


@dataclass(frozen=True, eq=False)
class Trial:
    """One model under one condition, which makes one result."""

    subject: Subject
    condition: Condition
    passes: int = 1
    """Per image, roughly, for the estimate of the time left."""


@dataclass(frozen=True)
class Batch:
    pixels: Tensor
    ids: Sequence[str]
    labels: np.ndarray
    indices: range
    seed: int
    """The evaluation's seed for the first batch, and a different one for each later batch."""


# Adds what a finished result's rows show to its details.
Assessor = Callable[[pa.Table, Details], Details]
Scorer = Callable[[Batch, list[Trial]], Iterator[tuple[Trial, Rows]]]


@dataclass(frozen=True)
class Runner:
    images: ImageSet
    sample: Sample
    store: Store
    runtime: Runtime
    seed: int
    batch_size: int
    data_argument: str | None = None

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
        batch_size = self.batch_size
        while True:
            try:
                return self._run(trials, crop, scorer, batch_size, redo, assess)
            except torch.OutOfMemoryError as error:
                if batch_size == 1 or world_size() > 1:
                    raise RobenchError(
                        f"Out of memory at batch size {batch_size}. Finished work is kept; use a smaller "
                        "`batch_size=` or a larger device."
                    ) from error
            batch_size //= 2
            log.warning("Out of memory: going on with batch size %d.", batch_size)

    def _run(
        self,
        trials: Sequence[Trial],
        crop: Crop,
        scorer: Scorer,
        batch_size: int,
        redo: Callable[[Trial, range], bool] | None,
        assess: Assessor | None,
    ) -> list[Result]:
        identities = {
            trial: trial.subject.identity(self.sample, trial.condition, self.seed, batch_size) for trial in trials
        }
        results = {trial: found for trial in trials if (found := self.store.find(identities[trial]))}
        recorders = {trial: Recorder(self.store, identities[trial]) for trial in trials if trial not in results}
        for trial, result in results.items():
            trial.subject.check_unchanged(result)
        if results:
            log.info("%d of %d results are stored already.", len(results), len(trials))

        def wanted(trial: Trial, indices: range) -> bool:
            return (trial in recorders and not recorders[trial].has(indices)) or bool(redo and redo(trial, indices))

        share = batch_ranges(len(self.images), batch_size)[rank() :: world_size()]
        work = {indices: due for indices in share if (due := [trial for trial in trials if wanted(trial, indices)])}
        total = sum(len(indices) * trial.passes for indices, due in work.items() for trial in due)
        try:
            with progress(total, trials[-1].condition.kind, "pass") as bar:
                batches = on_device(partial(load_batch, self.images, crop), list(work), self.runtime)
                for (indices, due), pixels in zip(work.items(), batches, strict=True):
                    span = slice(indices.start, indices.stop)
                    seed = (self.seed + SEED_STRIDE * indices.start) % 2**32
                    batch = Batch(pixels, self.images.ids[span], self.images.labels[span], indices, seed)
                    for trial, rows in scorer(batch, due):
                        if trial in recorders:
                            recorders[trial].add(indices, rows)
                        bar.update(len(indices) * trial.passes)
                    release_freed_memory()
        except BaseException:
            with suppress(RobenchError):  # the first error is the one to report
                for recorder in recorders.values():
                    recorder.save()
            raise

        unsaved = gather_from_ranks({recorder.identity.key: recorder.take_unsaved() for recorder in recorders.values()})
        for trial, recorder in recorders.items():
            pieces = [piece for by_key in unsaved for piece in by_key.get(recorder.identity.key, [])]
            results[trial] = recorder.finish(pieces, partial(self._describe, trial, batch_size, assess))
        return [results[trial] for trial in trials]

    def details(self, subject: Subject, batch_size: int | None = None) -> Details:
        made = provenance(self.runtime.device_name, batch_size, self.data_argument)
        return Details(made, signature=subject.signature, spec=subject.model.spec)

    def _describe(self, trial: Trial, batch_size: int, assess: Assessor | None, table: pa.Table) -> Details:
        details = self.details(trial.subject, batch_size)
        details = assess(table, details) if assess else details
        flags = [*details.flags, *trial.subject.flags]
        if (table["prediction"].to_numpy() == NO_PREDICTION).any():
            flags.append("non-finite logits")
        return replace(details, flags=tuple(dict.fromkeys(flags)))
