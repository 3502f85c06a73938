"""Making sure, before stored work is used again, that it is what would be measured now."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from robench.core.files import slug
from robench.core.grouping import group_by
from robench.data.images import ImageSet
from robench.evaluation.subject import Subject
from robench.evaluation.trial import Trial
from robench.evaluation.witness import Witness
from robench.results.recorder import Rows
from robench.results.store import Result, Store

log = logging.getLogger(__name__)


MIN_RESCORED, MOST_RESCORED = 32, 256
SHARE_RESCORED = 1 / 80  # of the passes that the stored results took
PLUGIN_RESCORED = 4
# Stored work for a trial: its result, or the pieces of an unfinished one.
Stored = Mapping[Trial, list[Result]]


@dataclass(frozen=True)
class Reuse:
    store: Store
    data: str
    images: ImageSet
    device: str
    rescore: Callable[[Trial, Sequence[int]], Rows] | None
    """Scores some of the images again. None where that would cost as much as measuring."""

    def set_aside_what_changed(self, stored: Stored) -> None:
        for subject, trials in group_by(stored, lambda trial: trial.subject).items():
            own = {trial: stored[trial] for trial in trials}
            self._check_model(subject, own)
            for trial in trials:
                if trial.plugin:
                    self._check_plugin(trial, trial.plugin, stored[trial])

    def _check_model(self, subject: Subject, stored: Stored) -> None:
        work = [result for results in stored.values() for result in results]
        if not subject.model.users_code and self._same_labels(subject, work):
            return
        info = subject.model.info
        everything = [r for r in self.store.scan(self.data, f"{slug(info.name)}/*") if r.identity.model == info]

        def is_outdated(result: Result) -> bool:
            if fingerprint := result.details.model_fingerprint:
                return subject.witness.contradicts(fingerprint)
            finished = isinstance(result.source, Path) and not result.details.skipped_because
            return finished and not set(subject.traits.flags) <= set(result.details.flags)

        if subject.model.users_code and any(map(is_outdated, everything + work)):
            everything = [r for r in everything if is_outdated(r) or not r.details.model_fingerprint]
        elif self._same_labels(subject, work) and self._same_rows({t: r for t, r in stored.items() if not t.plugin}):
            return
        log.warning(
            "%s has changed since it was measured. Its %d stored results are set aside.", info.name, len(everything)
        )
        self.store.set_aside(everything, pieces=f"{slug(self.data)}/{slug(info.name)}/*")

    def _check_plugin(self, trial: Trial, witness: Witness, stored: list[Result]) -> None:
        name, settings = trial.condition.name, trial.condition.settings
        everything = [
            r
            for r in self.store.scan(self.data, f"*/{name}-*")
            if all(r.identity.condition.settings.get(key) == settings.get(key) for key in ("code", "source_digest"))
        ]
        stored = [result for result in stored if not isinstance(result.source, Path) or result.source.exists()]
        if any(witness.contradicts(r.details.plugin_fingerprint) for r in everything + stored) or not self._rows_agree(
            trial, stored, PLUGIN_RESCORED
        ):
            log.warning(
                "%s has changed since it was measured. Its %d stored results are set aside.", name, len(everything)
            )
            self.store.set_aside(everything, pieces=f"{slug(self.data)}/*/{name}-*")

    def _same_labels(self, subject: Subject, work: list[Result]) -> bool:
        finished = (result for result in work if isinstance(result.source, Path) and not result.details.skipped_because)
        first = next(finished, None)
        return first is None or np.array_equal(
            first.columns("label")["label"], subject.class_outputs[self.images.labels]
        )

    def _same_rows(self, stored: Stored) -> bool:
        """Most of the effort goes to the first condition, which is the clean one, and the rest to one image each."""
        if not (trials := [trial for trial, results in stored.items() if results]):
            return True
        effort = min(
            max(round(SHARE_RESCORED * len(trials) * len(self.images)), MIN_RESCORED), MOST_RESCORED, len(self.images)
        )
        first, *others = trials
        if stored[first][0].identity.batch_size:  # then only whole batches can be scored again
            others = []
        others = others[:: -(-len(others) // max(1, effort // 2)) or 1][: effort // 2]
        return self._rows_agree(first, stored[first], effort - len(others)) and all(
            self._rows_agree(trial, stored[trial], 1, turn) for turn, trial in enumerate(others, start=1)
        )

    def _rows_agree(self, trial: Trial, stored: list[Result], count: int, turn: int = 0) -> bool:
        if trial.condition.severity:
            # A GPU may round a corrupted pixel otherwise than a CPU does, or than it does itself in another batch.
            stored = [r for r in stored if r.details.provenance.device == self.device == "cpu"]
        if not stored or self.rescore is None:
            return True
        rows = pd.concat([result.rows() for result in stored])
        rows = rows.set_index("index") if "index" in rows else rows
        rows = rows[~rows.index.duplicated()].sort_index()
        places = np.linspace(0, len(rows), min(count, len(rows)), endpoint=False).astype(int)
        indices = sorted(rows.index[(places + turn * 7919) % len(rows)])
        if (batch_size := stored[0].identity.batch_size) and not trial.subject.traits.per_image:
            indices = list(range(batch_size))
            if not set(indices) <= set(rows.index):
                return True
        now, exact = self.rescore(trial, indices), trial.subject.full_precision
        # A model with a generator of its own never agrees with itself, so its rows show nothing.
        return _agree(now, rows.loc[indices], exact) or not _agree(now, self.rescore(trial, indices), exact)


def _agree(now: Rows, before: Any, full_precision: bool) -> bool:
    tolerance = 1e-3 if full_precision else 0.05
    # In low precision, near ties go either way.
    compared = ("confidence", "logit_range", "prediction") if full_precision else ("confidence", "logit_range")
    return all(
        np.array_equal(now[name], before[name])
        if name == "prediction"
        else np.allclose(now[name], before[name], tolerance, tolerance / 10, equal_nan=True)
        for name in compared
        if name in now
    )
