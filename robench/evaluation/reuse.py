"""Checking, before stored work is used again, that it is what would be measured now.

A result's key covers the weights, the images and the settings. For a user's own code, its source files must be the
same too, and so must its clean logits on all of the result's images, and its gradient on a few.
"""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from robench.core.files import slug
from robench.core.flags import MISSES
from robench.core.keywords import group_by
from robench.data.images import ImageSet
from robench.evaluation.fingerprints import Fingerprinter
from robench.evaluation.model_under_test import SKETCH, SKETCH_SCALE, ModelUnderTest
from robench.evaluation.trial import Trial
from robench.results.identity import Sample
from robench.results.inputs import Input, Inputs
from robench.results.provenance import Provenance
from robench.results.recorder import Rows
from robench.results.store import Result, Store, correction_of

log = logging.getLogger(__name__)

TOLERANCE = 1e-3
"""How far an image's logits may move by rounding, relative to their norm."""
LOW_PRECISION_TOLERANCE = 0.05
"""The same in half precision or TF32."""
SHARE_FLIPPED = 0.005
"""The share of images that may differ on another device or in other batches, where rounding can flip a hard gate."""
# Stored work for a trial: its result, or the pieces of an unfinished one.
Stored = Mapping[Trial, list[Result]]


@dataclass(frozen=True)
class Reuse:
    """Compares the stored work on one sample of images with today's models and plug-ins."""

    store: Store
    sample: Sample
    images: ImageSet
    today: Provenance
    files: Inputs
    inputs_of: Callable[[Trial], tuple[Input, ...]]
    clean_rows: Callable[[Trial, bool], Rows]
    """`ModelUnderTest.describe_clean` of all the images, as that model gets them. True asks for a second pass."""

    def set_aside_what_changed(self, stored: Stored) -> None:
        """Move every result that no longer holds out of the store, so that it is measured again."""
        for trial, work in stored.items():
            if outdated := [result for result in work if self._is_outdated(trial, result)]:
                self.store.set_aside(outdated)
                self.store.drop_pieces(outdated[0].identity)
        stored = {trial: list(filter(_still_there, work)) for trial, work in stored.items()}
        for under_test, trials in group_by(stored, lambda trial: trial.under_test).items():
            self._check_model(under_test, {trial: stored[trial] for trial in trials})
        for trial in stored:
            if trial.plugin:
                self._check_plugin(trial, trial.plugin, stored[trial])

    def _is_outdated(self, trial: Trial, result: Result) -> bool:
        """Whether a later release corrects it, or one of its source files was edited. A moved file is no edit."""
        if edited := [each for each in result.details.inputs if each.role == "code" and self.files.changed([each])]:
            known = {each.digest for each in self.inputs_of(trial)}
            edited = [each for each in edited if each.digest not in known]
        return bool(correction_of(result) or edited)

    def _check_model(self, under_test: ModelUnderTest, stored: Stored) -> None:
        """If the model has changed, set aside all its results on this data, except those that are verified."""
        to_check = [(trial, result) for trial, work in stored.items() for result in work]
        same_labels = self._same_labels(under_test, [result for _, result in to_check])
        if same_labels and not under_test.model.users_code:
            return
        info = under_test.model.info
        all_stored = [r for r in self.store.scan(self.sample.data, f"{slug(info.name)}/*") if r.identity.model == info]
        # Add the results that are not asked for now, but that the same pass over these images can verify.
        trial, keys = next(iter(stored)), {result.identity.key for _, result in to_check}
        to_check += [(trial, r) for r in all_stored if r.identity.key not in keys and self._is_like(r, trial)]
        failed = [result for trial, result in to_check if not (same_labels and self._agrees(trial, result))]
        if not failed and not any(self._contradicts(under_test, result) for result in all_stored):
            return
        verified = {result.identity.key for _, result in to_check if SKETCH in result.columns(SKETCH)}
        verified -= {result.identity.key for result in failed}
        changed = [result for result in all_stored if result.identity.key not in verified]
        log.warning("%s has changed since it was measured. %d of its results are set aside.", info.name, len(changed))
        self.store.set_aside(changed, pieces=f"{slug(self.sample.data)}/{slug(info.name)}/*")

    def _check_plugin(self, trial: Trial, fingerprinter: Fingerprinter, stored: list[Result]) -> None:
        """If a user's attack or corruption has changed, set aside its results for every model."""
        name, settings = trial.condition.name, trial.condition.settings
        all_stored = [
            r
            for r in self.store.scan(self.sample.data, f"*/{name}-*")
            if all(r.identity.condition.settings.get(key) == settings.get(key) for key in ("code", "source_digest"))
        ]
        if any(
            fingerprinter.contradicts(r.details.plugin_fingerprint)
            for r in [*all_stored, *filter(_still_there, stored)]
        ):
            log.warning("%s has changed since it was measured. %d of its results are set aside.", name, len(all_stored))
            self.store.set_aside(all_stored, pieces=f"{slug(self.sample.data)}/*/{name}-*")

    def _is_like(self, result: Result, trial: Trial) -> bool:
        """Whether the model got the same pixels for `result` as it gets in `trial`."""
        theirs, ours = result.identity, trial.under_test.identity(self.sample, trial.condition, 0, None)
        return (
            theirs.sample == ours.sample
            and theirs.same_input_as(ours)
            and theirs.seed == trial.under_test.seed
            and "files" not in {*theirs.condition.settings, *ours.condition.settings}
        )

    def _same_labels(self, under_test: ModelUnderTest, work: list[Result]) -> bool:
        """Whether the data's classes still map to the outputs that they did in this stored work."""
        finished = (result for result in work if isinstance(result.source, Path) and not result.details.skipped_because)
        first = next(finished, None)
        return first is None or np.array_equal(
            first.columns("label")["label"], under_test.class_outputs[self.images.labels]
        )

    def _contradicts(self, under_test: ModelUnderTest, result: Result) -> bool:
        """Whether the fingerprints or flags that are stored with `result` differ from the model's now."""
        details = result.details
        if under_test.pattern_fingerprinter.contradicts(details.model_fingerprint):
            return True
        if details.image_fingerprint or not isinstance(result.source, Path) or details.skipped_because:
            return under_test.image_fingerprinter.contradicts(details.image_fingerprint)
        # An earlier release examined the model less closely.
        uses_gradients = result.measurement.adversarial and not details.flags
        return not set(under_test.traits.flags) <= set(details.flags) or (
            uses_gradients and MISSES in under_test.gradient_flags
        )

    def _agrees(self, trial: Trial, result: Result) -> bool:
        """Whether the model still has the fingerprints, and gives the clean logits, that `result` recorded."""
        under_test = trial.under_test
        if self._contradicts(under_test, result):
            return False
        if not (before := _clean_columns(result)):
            return True
        made, is_finished = result.details.provenance, isinstance(result.source, Path)
        indices = slice(None) if is_finished else result.columns("index")["index"]
        same_conditions = (made.device, made.batch_size, made.versions.get("torch")) == (
            self.today.device,
            self.today.batch_size,
            self.today.versions["torch"],
        )
        now = {name: values[indices] for name, values in self.clean_rows(trial, False).items()}
        if _share_differing(now, before, under_test.full_precision) <= (0 if same_conditions else SHARE_FLIPPED):
            return True
        if under_test.traits.per_image:
            return False
        # Its logits repeat only in the same batches, and with a generator of its own not even then.
        again = self.clean_rows(trial, True)
        return (
            not same_conditions or _share_differing(self.clean_rows(trial, False), again, under_test.full_precision) > 0
        )


def _still_there(result: Result) -> bool:
    return not isinstance(result.source, Path) or result.source.exists()


def _clean_columns(result: Result) -> Rows:
    """Return the result's columns that describe the logits on its clean images. Earlier releases stored fewer."""
    condition = result.identity.condition
    is_clean = result.measurement.has_clean_predictions(condition)
    found = result.columns(SKETCH, SKETCH_SCALE, "confidence" if is_clean else "logit_range")
    return {name: found[name] for name in (SKETCH, SKETCH_SCALE)} if SKETCH in found else found


def _share_differing(now: Rows, before: Rows, full_precision: bool) -> float:
    """Return the share of the images on which any column of `before` differs from `now` by more than rounding."""
    tolerance = TOLERANCE if full_precision else LOW_PRECISION_TOLERANCE
    differs = np.zeros(len(now[SKETCH]), dtype=bool)
    for name, values in before.items():
        scale = now[SKETCH_SCALE] if name == SKETCH else np.abs(now[name])
        close = np.abs(now[name] - values) <= tolerance * (scale + 0.01)
        differs |= ~(close | (now[name] == values) | (np.isnan(now[name]) & np.isnan(values)))
    return float(differs.mean())
