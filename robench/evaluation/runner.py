"""The one loop behind every measurement: load each batch once, score it for every trial, store the rows."""

import logging
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import TypeVar

import numpy as np
import pyarrow as pa

from robench.core.errors import RobenchError
from robench.core.progress import progress
from robench.data.batches import Crop, batch_ranges, load_batch, on_device
from robench.data.images import ImageSet
from robench.data.spelling import as_text
from robench.evaluation.reuse import Reuse
from robench.evaluation.subject import NO_PREDICTION
from robench.evaluation.trial import Assessor, Batch, Scorer, Trial, later_seed
from robench.results.details import DataState, Details
from robench.results.identity import Identity, Sample
from robench.results.provenance import provenance
from robench.results.recorder import Recorder, Rows, read_pieces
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
    data_argument: str | None = None
    data_state: DataState | None = None
    fresh: bool = False
    chosen_batch_size: bool = True
    """False where `batch_size` is only the default."""
    batches_at_once: int = 1
    """For a scorer that takes each `Batch` apart again."""
    shrunk_by: int = 1
    """The factor by which a lack of memory has cut the batch size."""

    def run(
        self,
        trials: Sequence[Trial],
        crop: Crop,
        scorer: Scorer,
        *,
        rescorer: Scorer | None,
        redo: Callable[[Trial, range], bool] | None = None,
        assess: Assessor | None = None,
    ) -> list[Result]:
        """Each trial's result, measuring only what is not stored or what `redo` asks for. `assess` adds details.

        `rescorer` gives some columns of a few images again, by which stored work is checked.
        """
        return self.within_memory(
            lambda runner: runner.run_once(trials, crop, scorer, rescorer=rescorer, redo=redo, assess=assess)
        )

    def within_memory(self, work: Callable[["Runner"], Outcome]) -> Outcome:
        """`work` on this runner or, if that runs out of memory, on one with a smaller batch size."""

        def with_batch_size(size: int) -> Outcome:
            return work(replace(self, batch_size=size, shrunk_by=self.shrunk_by * self.batch_size // size))

        return halving_batches(with_batch_size, self.batch_size)

    def find(self, trial: Trial, crop: Crop, rescorer: Scorer | None) -> Result | None:
        """The stored result, if it is what would be measured now."""
        self._check_stored([trial], crop, rescorer)
        return self.store.find(self.identity(trial))

    def identity(self, trial: Trial) -> Identity:
        """The batch size is part of it where the rows depend on the batches."""
        subject, condition = trial.subject, trial.condition
        if condition.kind in ("clean", "corruption"):
            alone = subject.identity(self.sample, condition, self.seed, None)
            # A result with a fingerprint was made after the model was examined, and that need not be repeated.
            if (
                not self.fresh and (stored := self.store.find(alone)) and stored.details.model_fingerprint
            ) or subject.traits.per_image:
                return alone
        return subject.identity(self.sample, condition, self.seed, self.batch_size)

    def _check_stored(self, trials: Sequence[Trial], crop: Crop, rescorer: Scorer | None) -> None:
        if self.store.folder and rank() == 0:
            self._set_aside_stale(trials, crop, rescorer)
        gather_from_ranks(None)

    def _set_aside_stale(self, trials: Sequence[Trial], crop: Crop, rescorer: Scorer | None) -> None:
        def rescore(trial: Trial, indices: Sequence[int]) -> Rows:
            assert rescorer is not None
            parts = []
            for some_of in (indices[span.start : span.stop] for span in batch_ranges(len(indices), self.batch_size)):
                chosen, pixels = (
                    self.images.take(some_of),
                    load_batch(self.images, crop, some_of).to(self.runtime.device),
                )
                parts += [
                    rows
                    for _, rows in rescorer(
                        Batch(pixels, chosen.ids, chosen.labels, range(len(chosen)), self.seed % 2**32), [trial]
                    )
                ]
            return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

        identities = {trial: self.identity(trial) for trial in trials}
        stored: dict[Trial, list[Result]] = {trial: [] for trial in trials}
        for trial, identity in identities.items():
            with suppress(RobenchError) if self.fresh else nullcontext():  # it also replaces a damaged file
                stored[trial] = [found] if (found := self.store.find(identity)) else read_pieces(self.store, identity)
        # With `fresh` too, since a change outdates the results that are not measured now.
        reuse = Reuse(
            self.store, self.sample.data, self.images, self.runtime.device_name, rescore if rescorer else None
        )
        reuse.set_aside_what_changed(stored)
        for identity in identities.values() if self.fresh else ():
            self.store.forget(identity)

    def run_once(
        self,
        trials: Sequence[Trial],
        crop: Crop,
        scorer: Scorer,
        *,
        rescorer: Scorer | None,
        redo: Callable[[Trial, range], bool] | None = None,
        assess: Assessor | None = None,
    ) -> list[Result]:
        """`run`, for a caller that sees to a lack of memory itself."""
        self._check_stored(trials, crop, rescorer)
        batch_size = self.batch_size
        identities = {trial: self.identity(trial) for trial in trials}
        results = {trial: found for trial in trials if (found := self.store.find(identities[trial]))}
        recorders = {
            trial: Recorder(self.store, identities[trial], self.details(trial, batch_size))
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
        classes = pa.array([as_text(name) for name in self.images.classes]).take(self.images.labels)
        for trial, recorder in recorders.items():
            pieces = [piece for by_key in unsaved for piece in by_key.get(recorder.identity.key, [])]
            results[trial] = recorder.finish(pieces, classes, partial(self._describe, trial, assess))
        return [results[trial] for trial in trials]

    def details(self, trial: Trial, batch_size: int | None = None) -> Details:
        model, kept = trial.subject.model, self.store.folder is not None
        return Details(
            provenance(self.runtime.device_name, batch_size, self.data_argument),
            spec=model.spec,
            model_fingerprint=trial.subject.witness.fingerprint if kept and model.users_code else None,
            plugin_fingerprint=trial.plugin.fingerprint if kept and trial.plugin else None,
            data_state=self.data_state,
        )

    def _describe(self, trial: Trial, assess: Assessor | None, table: pa.Table) -> Details:
        details = self.details(trial, self.batch_size)
        details = assess(trial, table, details) if assess else details
        flags = [*details.flags, *trial.subject.traits.flags]
        if (table["prediction"].to_numpy() == NO_PREDICTION).any():
            flags.append("non-finite logits")
        return replace(details, flags=tuple(dict.fromkeys(flags)))
