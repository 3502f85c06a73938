"""Accuracy under attack."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import pyarrow as pa

from robench.attacks.attacked_model import AttackedModel, faults_of
from robench.attacks.clean_pass import CleanPass
from robench.attacks.conditions import simplest_equivalent
from robench.attacks.definition import ATTACKS, Problem
from robench.attacks.norms import NORMS
from robench.core.condition import Condition, Settings
from robench.core.hashing import digest
from robench.data.preprocessing import to_unit
from robench.evaluation.runner import Batch, Runner, Trial
from robench.evaluation.saving import Saver
from robench.evaluation.subject import Subject
from robench.results.details import Details
from robench.results.recorder import Rows
from robench.results.store import Result, write_result
from robench.runtime.seeds import seeded

FAULTS = {"zero_gradient": "zero gradients", "nan_gradient": "NaN gradients"}


def measure_attacks(
    runner: Runner, subject: Subject, conditions: Sequence[Condition], save: Path | None
) -> list[Result]:
    reasons = [ATTACKS[condition.name].why_skipped(subject.outputs) for condition in conditions]
    trials = [
        Trial(subject, condition, max(1, round(ATTACKS[condition.name].passes(condition.settings))))
        for condition, reason in zip(conditions, reasons, strict=True)
        if not reason
    ]
    saver = Saver(save, runner) if save else None
    crop, scorer = subject.model.preprocessing.crop, partial(_score, saver)
    measured = iter(
        runner.run(trials, crop, scorer, redo=saver.lacks if saver else None, assess=_assess) if trials else []
    )
    return [
        _skip(runner, subject, condition, reason) if reason else next(measured)
        for condition, reason in zip(conditions, reasons, strict=True)
    ]


def _score(saver: Saver | None, batch: Batch, trials: list[Trial]) -> Iterator[tuple[Trial, Rows]]:
    subject, images = trials[0].subject, to_unit(batch.pixels)
    labels = subject.targets(batch.labels)
    with seeded(batch.seed, images.device):
        clean = CleanPass(AttackedModel(subject.classifier, images.device), images, labels)
    zero, nan = faults_of(clean.gradient)

    equivalents: dict[str, tuple[str, Settings, list[Trial]]] = {}
    for trial in trials:
        simplest = simplest_equivalent(trial.condition, subject.deterministic, subject.runtime.precision)
        equivalents.setdefault(digest(simplest), (*simplest, []))[2].append(trial)
    for name, settings, sharing in equivalents.values():
        attack = ATTACKS[name]
        # A user's attack may take second derivatives, which a replayed pass lacks.
        model = AttackedModel(
            subject.classifier, images.device, clean if subject.deterministic and not attack.user_code else None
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


def _assess(table: pa.Table, details: Details) -> Details:
    """A faulty gradient matters where the image then counted as robust."""
    survived = table["correct"].to_numpy()
    return replace(
        details, flags=tuple(flag for column, flag in FAULTS.items() if (table[column].to_numpy() & survived).any())
    )


def _skip(runner: Runner, subject: Subject, condition: Condition, reason: str) -> Result:
    """A result without rows, so that a report can tell an attack that cannot run from one that has not."""
    identity = subject.identity(runner.sample, condition, runner.seed, runner.batch_size)
    details = replace(runner.details(subject), skipped_because=reason)
    empty = pa.table({"image": pa.array([], pa.string()), "correct": pa.array([], pa.bool_())})
    return runner.store.find(identity) or write_result(runner.store.path(identity), identity, empty, details)
