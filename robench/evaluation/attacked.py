"""Accuracy under attack."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import pyarrow as pa
import torch
from torch import Tensor

from robench.attacks.attacked_model import AttackedModel, faults_of
from robench.attacks.clean_pass import CleanPass
from robench.attacks.conditions import cannot_reach_its_bound, simplest_equivalent
from robench.attacks.definition import ATTACKS, Problem
from robench.attacks.norms import NORMS
from robench.core.condition import Condition, Settings
from robench.core.hashing import digest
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
    if any(ATTACKS[condition.name].uses_gradients for condition in conditions):
        subject.prepare_gradients()
    reasons = [ATTACKS[condition.name].why_skipped(subject.outputs) for condition in conditions]
    trials = [
        Trial(
            subject,
            condition,
            max(1, round(ATTACKS[condition.name].passes(condition.settings))),
            _witness(runner, subject, condition),
        )
        for condition, reason in zip(conditions, reasons, strict=True)
        if not reason
    ]
    saver = Saver(save, runner) if save else None
    crop, scorer = subject.preprocessing.crop, partial(_score, saver)
    measured = iter(
        runner.run(trials, crop, scorer, rescorer=None, redo=saver.lacks if saver else None, assess=_assess)
        if trials
        else []
    )
    return [
        _skip(runner, subject, condition, reason) if reason else next(measured)
        for condition, reason in zip(conditions, reasons, strict=True)
    ]


def _witness(runner: Runner, subject: Subject, condition: Condition) -> Witness | None:
    if not (attack := ATTACKS[condition.name]).user_code:
        return None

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


def _score(saver: Saver | None, batch: Batch, trials: list[Trial]) -> Iterator[tuple[Trial, Rows]]:
    subject, images = trials[0].subject, to_unit(batch.pixels)
    labels = subject.targets(batch.labels)
    clean, zero = None, torch.zeros(len(images), dtype=torch.bool, device=images.device)
    nan = zero
    if any(ATTACKS[trial.condition.name].uses_gradients for trial in trials):
        with seeded(batch.seed, images.device):
            clean = CleanPass(AttackedModel(subject.classifier, images.device), images, labels)
        zero, nan = faults_of(clean.gradient)

    equivalents: dict[str, tuple[str, Settings, list[Trial]]] = {}
    for trial in trials:
        simplest = simplest_equivalent(
            trial.condition, subject.traits.deterministic, subject.traits.per_image and subject.full_precision
        )
        equivalents.setdefault(digest(simplest), (*simplest, []))[2].append(trial)
    for name, settings, sharing in equivalents.values():
        attack = ATTACKS[name]
        # A user's attack may take second derivatives, which a replayed pass lacks.
        model = AttackedModel(
            subject.classifier, images.device, clean if subject.traits.deterministic and not attack.user_code else None
        )
        adversarial = attack.propose(Problem(model, images, labels, subject.outputs, batch.seed), settings)
        uses_gradients = attack.uses_gradients and settings.get("eps") != 0
        rows = subject.score(adversarial, batch.ids, batch.labels, batch.seed)
        rows |= {key: norm.length(adversarial - images).cpu().numpy() for key, norm in NORMS.items()}
        rows["zero_gradient"] = (zero & uses_gradients).cpu().numpy()
        rows["nan_gradient"] = ((nan | model.saw_nan) & uses_gradients).cpu().numpy()
        for trial in sharing:
            if saver:
                saver.save(trial, batch, adversarial, rows)
            yield trial, rows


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
