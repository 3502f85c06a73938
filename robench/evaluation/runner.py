"""The one loop behind every measurement: load each batch once, score it for every job, store the rows."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from robench.core.errors import RobenchError
from robench.core.progress import progress
from robench.data.batches import Crop, batch_ranges, load_batch, on_device
from robench.data.images import ImageSet
from robench.evaluation.subject import NO_PREDICTION, Subject
from robench.results.provenance import provenance
from robench.results.record import Condition, Sample
from robench.results.store import Recorder, Result, Store
from robench.runtime.allocator import release_freed_memory
from robench.runtime.devices import Runtime
from robench.runtime.ranks import gather_from_ranks, rank, world_size

log = logging.getLogger(__name__)

SEED_STRIDE = 1_000_003  # a prime, so that the batches of nearby seeds share no draws


@dataclass(frozen=True, eq=False)
class Job:
    subject: Subject
    condition: Condition

    @property
    def passes(self) -> int:
        """Per image, roughly, for the estimate of the time left."""
        return int(self.condition.settings.get("steps", 1))


@dataclass(frozen=True)
class Batch:
    pixels: Tensor
    ids: Sequence[str]
    labels: np.ndarray
    indices: range
    seed: int
    """The evaluation's seed for the first batch, and a different one for each later batch."""


Rows = dict[str, Any]
Scorer = Callable[[Batch, list[Job]], Iterator[tuple[Job, Rows]]]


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
        jobs: Sequence[Job],
        crop: Crop,
        scorer: Scorer,
        *,
        redo: Callable[[Job, range], bool] | None = None,
        assess: Callable[[Job, pa.Table], dict[str, Any]] | None = None,
    ) -> list[Result]:
        """Each job's result, measuring only what is not stored or what `redo` asks for. `assess` adds details."""
        batch_size = self.batch_size
        while True:
            try:
                return self._run(jobs, crop, scorer, batch_size, redo, assess)
            except torch.OutOfMemoryError as error:
                if batch_size == 1 or world_size() > 1:
                    raise RobenchError(
                        f"Out of memory at batch size {batch_size}. Finished work is kept; use a smaller "
                        "--batch-size or a larger device."
                    ) from error
            batch_size //= 2
            log.warning("Out of memory: going on with batch size %d.", batch_size)

    def _run(
        self,
        jobs: Sequence[Job],
        crop: Crop,
        scorer: Scorer,
        batch_size: int,
        redo: Callable[[Job, range], bool] | None,
        assess: Callable[[Job, pa.Table], dict[str, Any]] | None,
    ) -> list[Result]:
        identities = {job: job.subject.identity(self.sample, job.condition, self.seed, batch_size) for job in jobs}
        results = {job: found for job in jobs if (found := self.store.find(identities[job]))}
        recorders = {job: Recorder(self.store, identities[job]) for job in jobs if job not in results}
        for job, result in results.items():
            job.subject.check_unchanged(result)
        if results:
            log.info("%d of %d results are stored already.", len(results), len(jobs))

        def wanted(job: Job, indices: range) -> bool:
            return (job in recorders and not recorders[job].has(indices)) or bool(redo and redo(job, indices))

        share = batch_ranges(len(self.images), batch_size)[rank() :: world_size()]
        work = {indices: due for indices in share if (due := [job for job in jobs if wanted(job, indices)])}
        total = sum(len(indices) * job.passes for indices, due in work.items() for job in due)
        try:
            with progress(total, jobs[-1].condition.kind, "pass") as bar:
                batches = on_device(partial(load_batch, self.images, crop), list(work), self.runtime)
                for (indices, due), pixels in zip(work.items(), batches, strict=True):
                    span = slice(indices.start, indices.stop)
                    seed = (self.seed + SEED_STRIDE * indices.start) % 2**32
                    batch = Batch(pixels, self.images.ids[span], self.images.labels[span], indices, seed)
                    for job, rows in scorer(batch, due):
                        if job in recorders:
                            recorders[job].add(indices, rows)
                        bar.update(len(indices) * job.passes)
                    release_freed_memory()
        except BaseException:
            with suppress(RobenchError):  # the first error is the one to report
                for recorder in recorders.values():
                    recorder.save()
            raise

        unsaved = gather_from_ranks({recorder.identity.key: recorder.take_unsaved() for recorder in recorders.values()})
        for job, recorder in recorders.items():
            pieces = [piece for by_key in unsaved for piece in by_key.get(recorder.identity.key, [])]
            results[job] = recorder.finish(pieces, partial(self._describe, job, batch_size, assess))
        return [results[job] for job in jobs]

    def _describe(
        self, job: Job, batch_size: int, assess: Callable[[Job, pa.Table], dict[str, Any]] | None, table: pa.Table
    ) -> dict[str, Any]:
        details = assess(job, table) if assess else {}
        broken = ["non-finite logits"] * bool((table["prediction"].to_numpy() == NO_PREDICTION).any())
        return details | {
            "flags": list(dict.fromkeys([*details.get("flags", []), *job.subject.flags, *broken])),
            "signature": job.subject.signature,
            "provenance": provenance(self.runtime.device_name) | {"batch_size": batch_size, "data": self.data_argument},
        }
