"""Checking, before stored work is used again, that it is what would be measured now.

A result's key covers the weights, the images and the settings. No digest covers all that a user's code can read, so
such code is run again: its files must be unchanged, its clean logits must match on all of the result's images, and the
result's own scorer must give the same on two of them.

The scorer is compared by the logits in the first four calls of its attack, corruption or noise, and in all calls of a
plug-in's. The model must also give the same logits and gradient on a fixed pattern. If it fails, all its results on
that data set are set aside. From about 60 images on, repeating a finished `attack --all` or `corrupt --all` takes under
a twentieth of the first run's passes.
"""

import logging
import math
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from robench.auditing.under_test import Rows
from robench.core.errors import RobenchError
from robench.core.files import slug
from robench.core.flags import MISSES
from robench.core.keywords import group_by
from robench.data.images import ImageSet
from robench.evaluation.fitting import SKETCH, SKETCH_SCALE, FittedModel
from robench.evaluation.trial import Batch, Trial
from robench.models.model import Model, customize
from robench.results.inputs import Input, Inputs
from robench.results.metadata import Fingerprint, Sample
from robench.results.provenance import Provenance
from robench.results.store import Result, Store, correction_of, newest

log = logging.getLogger(__name__)

TOLERANCE = 1e-3
"""How far an image's logits may move by rounding, relative to their norm."""
LOW_PRECISION_TOLERANCE = 0.05
"""The same in half precision or TF32."""
SHARE_FLIPPED = 0.005
"""The share of images that may differ on another device or in other batches, where rounding can flip a hard gate."""
REPLAYED_CALLS = 4
"""Of the model, after which the replay of one of robench's own scorers ends. A plug-in's runs to its end."""

Stored = Mapping[Trial, list[Result]]
"""Stored work for a trial: its result, and the pieces of an unfinished one."""


@dataclass(frozen=True)
class Replayer:
    """Runs a user's code on fixed inputs when that is first needed, and condenses its answers to a fingerprint."""

    respond: Callable[[], Sequence[Tensor]]
    circumstances: str
    """Such as the device. Fingerprints are compared only if these are the same."""

    @cached_property
    def fingerprint(self) -> Fingerprint:
        return Fingerprint(self.circumstances, self._responses())

    def contradicts(self, stored: Fingerprint | None) -> bool:
        """Whether `stored` shows that the code has changed. False if the two cannot be compared."""
        if stored is None or stored.circumstances != self.circumstances:
            return False
        return not _agree(stored.responses, self.fingerprint.responses) and self._repeats

    @cached_property
    def _repeats(self) -> bool:
        """Whether a second run agrees with the first. It does not for code with a random generator of its own."""
        return _agree(self.fingerprint.responses, self._responses())

    def _responses(self) -> list[float]:
        """Run the code. Return each output's log norm, and its cosine with two fixed directions."""
        found = []
        for response in self.respond():
            values = response.detach().cpu().double().nan_to_num(0, 0, 0).flatten()
            length, places = values.norm().item(), torch.arange(len(values))
            waves = [torch.cos(places * step).double() for step in (0.7, 1.9)]
            found += [
                math.log(length + 1e-30),
                *((values @ wave / wave.norm()).item() / (length + 1e-30) for wave in waves),
            ]
        return found


def _agree(first: list[float], second: list[float]) -> bool:
    return len(first) == len(second) and all(abs(a - b) <= TOLERANCE for a, b in zip(first, second, strict=True))


def fingerprinter_of(under_test: FittedModel) -> Replayer | None:
    """Return what notices a change in a user's model under any data and condition: its answer to a fixed pattern."""

    def respond() -> list[Tensor]:
        pattern = under_test.pattern()
        if under_test.is_black_box:
            return [under_test.gradient_on(pattern)[0]]
        logits, gradient = under_test.gradient_on(pattern)
        return [logits] if isinstance(gradient, Exception) else [logits, 0 * pattern if gradient is None else gradient]

    if not under_test.model.users_code:
        return None
    return under_test.replayers.setdefault("pattern", Replayer(respond, _circumstances(under_test)))


class _EnoughCalls(BaseException):
    """Ends a replay. No user's code catches it."""


def replayer_of(trial: Trial, sample: Sample, two_images: Callable[[], Batch]) -> Replayer | None:
    """Return what notices a change in any user's code behind a trial: all that its models answer to its scorer."""
    models = {trial.under_test, *trial.surrogates}

    def respond() -> list[Tensor]:
        answers: list[Tensor] = []

        def listen(logits: Tensor) -> None:
            answers.append(logits.detach())
            if len(answers) == REPLAYED_CALLS and not trial.is_plugin:
                raise _EnoughCalls

        for model in models:
            model.classifier.listener = listen
        try:
            for _, rows in trial.replay(two_images(), [trial]):
                numbers = (np.asarray(values) for values in rows.values() if not isinstance(values, Tensor))
                answers += [torch.tensor(each, dtype=torch.float64) for each in numbers if each.dtype.kind in "biuf"]
        except _EnoughCalls:
            pass
        finally:
            for model in models:
                model.classifier.listener = None
        # A plug-in may make thousands of calls, and the last ones tell most.
        return answers if len(answers) <= 32 else [*answers[:REPLAYED_CALLS], *answers[-24:]]

    if not (trial.is_plugin or any(each.model.users_code for each in models)):
        return None
    key = trial.under_test.identity(sample, trial.condition, trial.under_test.seed, None).key
    return trial.under_test.replayers.setdefault(key, Replayer(respond, _circumstances(trial.under_test)))


def _circumstances(under_test: FittedModel) -> str:
    return f"{under_test.runtime.device_name} {under_test.runtime.precision} {under_test.size}"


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
    """`FittedModel.describe_clean` of all the images, as that model gets them. True asks for a second pass."""
    replayer: Callable[[Trial], Replayer | None]

    def set_aside_what_changed(self, stored: Stored) -> None:
        """Move every result that no longer holds out of the store, so that it is measured again."""
        for trial, work in stored.items():
            if outdated := [each for each in work if correction_of(each) or self._has_edited_code(trial, each)]:
                self.store.set_aside(outdated)
                self.store.drop_pieces(outdated[0].identity)
        for under_test, trials in group_by(stored, lambda trial: trial.under_test).items():
            self._check_model(under_test, {trial: list(filter(_still_there, stored[trial])) for trial in trials})

    def _has_edited_code(self, trial: Trial, result: Result) -> bool:
        """A moved file is no edit."""
        edited = [each for each in result.details.inputs if each.role == "code" and self.files.changed([each])]
        return bool(edited) and bool({each.digest for each in edited} - {each.digest for each in self.inputs_of(trial)})

    def _check_model(self, under_test: FittedModel, stored: Stored) -> None:
        """If the model has changed, set aside all its results on this data. If a plug-in has, all of that plug-in's."""
        info, asked = under_test.model.info, [(trial, result) for trial, work in stored.items() for result in work]
        same_labels = self._same_labels(under_test, [result for _, result in asked])
        failed = [(trial, result) for trial, result in asked if self._replay_fails(trial, result)]
        own, has_changed = [], not same_labels
        if fingerprinter := fingerprinter_of(under_test):
            own = self._stored_of(under_test)
            # Add the results that are not asked for now, but that the same pass over these images can verify.
            first, keys = next(iter(stored)), {result.identity.key for _, result in asked}
            others = [(first, each) for each in own if each.identity.key not in keys and self._is_like(each, first)]
            differing = [each for each in own if fingerprinter.contradicts(each.details.model_fingerprint)]
            differing += [each for trial, each in [*asked, *others] if not self._same_clean_logits(trial, each)]
            differing += [
                each for trial, each in failed if not (trial.is_plugin or len({*trial.surrogates} - {under_test}))
            ]
            _refuse_if_it_may_be_another(
                under_test.model, [r for r in differing if not self.files.changed(r.details.inputs)]
            )
            has_changed |= bool(differing)
        if has_changed:
            own = [each for each in own or self._stored_of(under_test) if each.identity.key not in under_test.confirmed]
            log.warning("%s has changed since it was measured. %d of its results are set aside.", info.name, len(own))
            self.store.set_aside(own, pieces=f"{slug(self.sample.data)}/{slug(info.name)}/*")
        for trial, result in [] if has_changed else failed:
            self._set_aside_condition(trial, result)
        for _, result in asked:
            if _was_examined_less(under_test, result):
                self.store.set_aside([result])
                self.store.drop_pieces(result.identity)

    def _stored_of(self, under_test: FittedModel) -> list[Result]:
        info = under_test.model.info
        return [r for r in self.store.scan(self.sample.data, f"{slug(info.name)}/*") if r.identity.model == info]

    def _replay_fails(self, trial: Trial, result: Result) -> bool:
        replayer = self.replayer(trial)
        return replayer is not None and replayer.contradicts(result.details.replay)

    def _set_aside_condition(self, trial: Trial, failed: Result) -> None:
        """A user's plug-in, or the model that an attack was made on, has changed for every model's results."""
        name, settings = trial.condition.name, trial.condition.settings
        same = [
            r
            for r in self.store.scan(self.sample.data, f"*/{name}-*")
            if all(
                r.identity.condition.settings.get(key) == settings.get(key)
                for key in ("code", "source_digest", "sources", "attacks")
            )
        ]
        log.warning("%s has changed since it was measured. %d of its results are set aside.", name, len(same))
        self.store.set_aside([failed, *same], pieces=f"{slug(self.sample.data)}/*/{name}-*")

    def _is_like(self, result: Result, trial: Trial) -> bool:
        """Whether the model got the same pixels for `result` as it gets in `trial`."""
        theirs, ours = result.identity, trial.under_test.identity(self.sample, trial.condition, 0, None)
        return (
            theirs.sample == ours.sample
            and theirs.same_input_as(ours)
            and theirs.seed == trial.under_test.seed
            and "files" not in {*theirs.condition.settings, *ours.condition.settings}
        )

    def _same_labels(self, under_test: FittedModel, work: list[Result]) -> bool:
        """Whether the data's classes still map to the outputs that they did in this stored work."""
        finished = (result for result in work if isinstance(result.source, Path) and not result.details.skipped_because)
        first = next(finished, None)
        return first is None or np.array_equal(
            first.columns("label")["label"], under_test.class_outputs[self.images.labels]
        )

    def _same_clean_logits(self, trial: Trial, result: Result) -> bool:
        under_test = trial.under_test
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
        is_unrepeatable = _share_differing(self.clean_rows(trial, False), again, under_test.full_precision) > 0
        return not same_conditions or is_unrepeatable


def _was_examined_less(under_test: FittedModel, result: Result) -> bool:
    """Whether a result of an earlier release, which has no replay, lacks a flag or has a false one."""
    details = result.details
    if details.replay or details.skipped_because or not (under_test.model.users_code and result.file):
        return False
    flags = set(under_test.traits.flags)
    if not flags <= set(details.flags) or ("random outputs" in details.flags and "random outputs" not in flags):
        return True
    if details.radii and not (details.flags or details.radii.repair):
        return True  # it was not checked for a hard choice
    return result.measurement.adversarial and not details.flags and MISSES in under_test.gradient_flags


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


# A default name must not come to stand for another model or data set, whose results it would replace.

_digests_of: dict[int, set[str]] = {}
"""By its id, the digests that each object has been measured under. Changed, it is still that model to its user."""


def _measured_as(model: Model) -> set[str]:
    owner = getattr(model.network, "__self__", model.network)  # a bound method is made anew each time
    if id(owner) not in _digests_of:
        with suppress(TypeError):  # it takes no weak reference
            weakref.finalize(owner, _digests_of.pop, id(owner), None)
            _digests_of[id(owner)] = set()
    return _digests_of.get(id(owner), set())


def _taken(model: Model, data: str) -> RobenchError:
    return RobenchError(
        f"Results of a different {model.info.name} are stored on {data}.\n"
        "Give this one a `name=`. Under a name that you give, newer results replace older ones."
    )


def _refuse_if_it_may_be_another(model: Model, differing: Sequence[Result]) -> None:
    """Raise if an object with a default name answers otherwise than stored, and is not known to have made those."""
    if differing and model.is_passed and model.spec and not model.spec.name and not _measured_as(model):
        raise _taken(model, differing[0].identity.sample.data)


def note_as_measured(model: Model) -> None:
    _measured_as(model).add(model.info.digest)


def refuse_taken_model_name(model: Model, data: str, store: Store, files: Inputs) -> None:
    """Raise if the model has a default name under which another model's results are stored on `data`."""
    if model.spec is None or model.spec.name:
        return
    name, own_digests = model.info.name, _measured_as(model)
    stored = store.scan(data, f"{slug(name)}/*")
    if stored and not {model.info.digest, *own_digests} & {result.identity.model.digest for result in stored}:
        if model.is_passed and not _differs_only_in_keywords(model, newest(stored)):
            raise _taken(model, data)
        ours = {files.places.place_of(path) for _, path in model.all_files()}
        if other := _elsewhere(newest(stored), ("weights", "code", "read by code"), ours, files):
            raise RobenchError(f"On {data}, {name} stands for the model in {other}.\nGive this one another `name=`.")


def _differs_only_in_keywords(model: Model, result: Result) -> bool:
    """Whether `result` is of this same network, under other keywords such as `mean=`."""
    if model.as_loaded and result.details.spec:
        with suppress(RobenchError):  # its class list is gone
            return customize(model.as_loaded, result.details.spec).info.digest == result.identity.model.digest
    return False


def refuse_taken_data_name(name: str, whole: ImageSet, ours: Iterable[Input], store: Store, files: Inputs) -> None:
    """Raise if the name of the data's folder stands for other images in the store. A copy may keep the name."""
    if not (result := store.latest(name)) or "files" in result.identity.condition.settings:
        return
    if other := _elsewhere(result, ("labels", "images"), {each.place for each in ours}, files):
        sample, state = result.identity.sample, result.details.data_state
        is_copy = state is not None and state.edition == whole.edition
        if not is_copy or (
            not sample.skipped and whole.sample(sample.count, result.identity.seed).digest != sample.digest
        ):
            raise RobenchError(
                f"The name {name} stands for the images in {other}, which differ from these.\n"
                "Give these a name of their own: robench data add NAME PATH"
            )


def _elsewhere(result: Result, roles: tuple[str, ...], our_places: set[str], files: Inputs) -> str | None:
    """Return a file that `result` came from and that is not in `our_places`, provided its files are all unchanged."""
    inputs = [each for each in result.details.inputs if each.role in roles]
    paths = [files.places.path_of(each.place) for each in inputs if each.place not in our_places]
    return str(paths[0]) if paths and all(path.exists() for path in paths) and not files.changed(inputs) else None
