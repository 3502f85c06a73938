"""Accuracy under attack."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from robench.attacks.attacked_model import AttackedModel, faults_of
from robench.attacks.clean_pass import CleanPass
from robench.attacks.conditions import cannot_reach_its_bound, simplest_equivalent, varied
from robench.attacks.definition import ATTACKS, Problem
from robench.attacks.norms import NORMS
from robench.core.condition import Condition, Settings
from robench.core.errors import RobenchError
from robench.core.grouping import group_by
from robench.core.hashing import derive_seed, digest
from robench.data.batches import load_batch
from robench.data.preprocessing import to_unit
from robench.evaluation.runner import Runner
from robench.evaluation.saving import Saver
from robench.evaluation.subject import Subject
from robench.evaluation.trial import Batch, Trial
from robench.evaluation.witness import Witness
from robench.results.details import Details
from robench.results.recorder import Rows
from robench.results.store import Result, write_result
from robench.runtime.seeds import seeded

WITNESSED_IMAGES = 4
FAULTS = {"zero_gradient": "zero gradients", "nan_gradient": "NaN gradients"}


def measure_attacks(
    runner: Runner, subject: Subject, conditions: Sequence[Condition], save: Path | None
) -> list[Result]:
    return _measure(runner, subject, [subject], conditions, save)


def measure_transfers(
    runner: Runner, source: Subject, subjects: Sequence[Subject], conditions: Sequence[Condition], save: Path | None
) -> list[Result]:
    """The attacks are made on `source`, once for all the subjects that get the same pixels."""
    named = {"source": source.name, "source_digest": source.model.info.digest}
    conditions = [varied(condition, f"from {source.name}", **named) for condition in conditions]
    groups = group_by(subjects, lambda each: replace(each.preprocessing, mean=(0, 0, 0), std=(1, 1, 1)))
    return [result for same in groups.values() for result in _measure(runner, source, same, conditions, save)]


def _measure(
    runner: Runner, source: Subject, subjects: Sequence[Subject], conditions: Sequence[Condition], save: Path | None
) -> list[Result]:
    if any(ATTACKS[condition.name].uses_gradients for condition in conditions):
        source.prepare_gradients()
    pairs = list(product(subjects, conditions))
    reasons = [ATTACKS[condition.name].why_skipped(source.outputs) for _, condition in pairs]
    trials = [
        Trial(
            subject,
            condition,
            max(1, round(ATTACKS[condition.name].passes(condition.settings) / len(subjects))),
            _witness(runner, source, condition),
        )
        for (subject, condition), reason in zip(pairs, reasons, strict=True)
        if not reason
    ]
    saver = Saver(save, runner) if save else None
    crop, scorer = subjects[0].preprocessing.crop, partial(_score, runner, source, saver)
    measured = iter(
        runner.run(trials, crop, scorer, rescorer=None, redo=saver.lacks if saver else None, assess=_assess)
        if trials
        else []
    )
    return [
        _skip(runner, *pair, reason) if reason else next(measured) for pair, reason in zip(pairs, reasons, strict=True)
    ]


def _witness(runner: Runner, subject: Subject, condition: Condition) -> Witness | None:
    if not (attack := ATTACKS[condition.name]).user_code:
        return subject.witness if "source" in condition.settings and subject.model.users_code else None

    def respond() -> list[Tensor]:
        indices = runner.images.spread(WITNESSED_IMAGES)
        images = to_unit(load_batch(runner.images, subject.preprocessing.crop, indices).to(subject.runtime.device))
        model, labels = AttackedModel(subject.classifier, images.device), subject.targets(runner.images.labels[indices])
        return [attack.propose(Problem(model, images, labels, subject.outputs, 0), condition.settings) - images]

    return Witness(
        attack.user_code,
        respond,
        f"{runner.runtime.device_name} {subject.identity(runner.sample, condition, 0, None).key}",
    )


def _score(
    runner: Runner, source: Subject, saver: Saver | None, batch: Batch, trials: list[Trial]
) -> Iterator[tuple[Trial, Rows]]:
    images, labels = to_unit(batch.pixels), source.targets(batch.labels)
    network = (
        source.classifier
        if trials[0].subject is source and "source" not in trials[0].condition.settings
        else source.for_foreign_pixels()
    )
    clean, zero = None, torch.zeros(len(images), dtype=torch.bool, device=images.device)
    nan = zero
    if any(ATTACKS[trial.condition.name].uses_gradients for trial in trials):
        with seeded(batch.seed, images.device):
            clean = CleanPass(AttackedModel(network, images.device), images, labels)
        zero, nan = faults_of(clean.gradient)

    equivalents: dict[str, tuple[str, Settings, list[Trial]]] = {}
    for trial in trials:
        exact = source.traits.per_image and source.full_precision and "source" not in trial.condition.settings
        simplest = simplest_equivalent(trial.condition, source.traits.deterministic, exact)
        equivalents.setdefault(digest(simplest), (*simplest, []))[2].append(trial)
    for name, settings, sharing in equivalents.values():
        attack, aims = ATTACKS[name], _aims(runner, batch) if settings.get("targeted") else None
        # A user's attack may take second derivatives, which a replayed pass lacks.
        model = AttackedModel(
            network, images.device, clean if source.traits.deterministic and not attack.user_code else None
        )
        targets = None if aims is None else source.targets(aims)
        adversarial = attack.propose(Problem(model, images, labels, source.outputs, batch.seed, targets), settings)
        uses_gradients = attack.uses_gradients and settings.get("eps") != 0
        about = {key: norm.length(adversarial - images).cpu().numpy() for key, norm in NORMS.items()}
        about["zero_gradient"] = (zero & uses_gradients).cpu().numpy()
        about["nan_gradient"] = ((nan | model.saw_nan) & uses_gradients).cpu().numpy()
        for subject, own in group_by(sharing, lambda trial: trial.subject).items():
            rows = subject.score(adversarial, batch.ids, batch.labels, batch.seed) | about
            if aims is not None:
                rows["target"] = subject.class_outputs[aims].astype(np.int32)
            for trial in own:
                if saver:
                    saver.save(trial, batch, adversarial, rows)
                yield trial, rows


def _aims(runner: Runner, batch: Batch) -> np.ndarray:
    """Another of the data's classes for each image, at random, and the same for every model and batch."""
    if (classes := len(runner.images.classes)) < 2:
        raise RobenchError("`targeted=True` needs data of at least two classes.")
    offsets = np.array([derive_seed(runner.seed, "target", name) % (classes - 1) for name in batch.ids])
    return (batch.labels + 1 + offsets) % classes


def _assess(trial: Trial, table: pa.Table, details: Details) -> Details:
    """A faulty gradient matters where the image then counted as robust."""
    survived = table["correct"].to_numpy()
    flags = [flag for column, flag in FAULTS.items() if (table[column].to_numpy() & survived).any()]
    if cannot_reach_its_bound(trial.condition):
        flags.append("its steps cannot reach the bound")
    return replace(details, flags=tuple(flags))


def _skip(runner: Runner, subject: Subject, condition: Condition, reason: str) -> Result:
    """A result without rows, so that a report can tell an attack that cannot run from one that has not."""
    identity = subject.identity(runner.sample, condition, runner.seed, runner.batch_size)
    details = replace(runner.details(Trial(subject, condition)), skipped_because=reason)
    empty = pa.table({"image": pa.array([], pa.string()), "correct": pa.array([], pa.bool_())})
    return runner.store.find(identity) or write_result(runner.store.path(identity), identity, empty, details)
