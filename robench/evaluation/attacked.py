"""Accuracy under attack."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import safetensors.torch
import torch

from robench.attacks.adapter import Target, distance, faults_of, propose, what_to_run, why_skipped
from robench.attacks.clean_pass import CleanPass
from robench.core.files import slug, write_bytes
from robench.core.hashing import digest
from robench.core.suites import ATTACKS
from robench.data.preprocessing import to_unit
from robench.evaluation.runner import Batch, Job, Rows, Runner
from robench.evaluation.subject import Subject
from robench.results.provenance import provenance
from robench.results.record import Condition
from robench.results.store import Result, write_result
from robench.runtime.seeds import seeded

SAVED_FORMAT = 1
FAULTS = {"zero_gradient": "zero gradients", "nan_gradient": "NaN gradients"}


def measure_attacks(
    runner: Runner, subject: Subject, conditions: Sequence[Condition], save: Path | None
) -> list[Result]:
    jobs = [Job(subject, condition) for condition in conditions if not why_skipped(condition.name, subject.outputs)]
    saver = _Saver(save, runner) if save else None
    crop, scorer = subject.model.preprocessing.crop, partial(_score, saver)
    measured = iter(runner.run(jobs, crop, scorer, redo=saver.lacks if saver else None, assess=_assess) if jobs else [])
    return [
        _skip(runner, subject, condition, why)
        if (why := why_skipped(condition.name, subject.outputs))
        else next(measured)
        for condition in conditions
    ]


class _Saver:
    """Keeps adversarial images as float32, because rounding them to 8 bits undoes the smallest perturbations."""

    def __init__(self, folder: Path, runner: Runner) -> None:
        self.folder, self.runner = folder, runner

    def _path(self, job: Job, indices: range) -> Path:
        key = job.subject.identity(self.runner.sample, job.condition, self.runner.seed, self.runner.batch_size).key
        name = f"{indices.start:07}-{indices.stop - 1:07}.safetensors"
        return self.folder / slug(job.subject.name) / f"{job.condition.name}-{key}" / name

    def lacks(self, job: Job, indices: range) -> bool:
        return not self._path(job, indices).exists()

    def save(self, job: Job, batch: Batch, images: torch.Tensor, rows: Rows) -> None:
        path = self._path(job, batch.indices)
        # Files from a larger batch that then ran out of memory would hold these images a second time.
        for other in path.parent.glob(f"{batch.indices.start:07}-*.safetensors"):
            other.unlink()
        tensors = {"images": images.cpu().contiguous(), "labels": torch.from_numpy(rows["label"]).long()}
        description = {"format": SAVED_FORMAT, "ids": list(batch.ids), "condition": asdict(job.condition)}
        write_bytes(path, safetensors.torch.save(tensors, {"robench": json.dumps(description)}))


def _score(saver: _Saver | None, batch: Batch, jobs: list[Job]) -> Iterator[tuple[Job, Rows]]:
    subject, images = jobs[0].subject, to_unit(batch.pixels)
    labels = subject.targets(batch.labels)
    with seeded(batch.seed, images.device):
        clean = CleanPass(Target(subject.classifier, images.device), images, labels)
    zero, nan = faults_of(clean.gradient)

    equivalents: dict[str, tuple[str, dict[str, Any], list[Job]]] = {}
    for job in jobs:
        condition = job.condition
        simplest = what_to_run(condition.name, condition.settings, subject.deterministic, subject.runtime.precision)
        equivalents.setdefault(digest(simplest), (*simplest, []))[2].append(job)
    for name, settings, sharing in equivalents.values():
        # A user's attack may take second derivatives, which a replayed pass lacks.
        target = Target(subject.classifier, images.device, clean if subject.deterministic and name in ATTACKS else None)
        adversarial = propose(target, name, settings, images, labels, subject.outputs, batch.seed)
        uses_gradients = name != "gn" and settings.get("eps") != 0
        rows = subject.score(adversarial, batch.ids, batch.labels, batch.seed) | {
            "linf": distance(adversarial, images, "linf").cpu().numpy(),
            "l2": distance(adversarial, images, "l2").cpu().numpy(),
            "zero_gradient": (zero & uses_gradients).cpu().numpy(),
            "nan_gradient": ((nan | target.saw_nan) & uses_gradients).cpu().numpy(),
        }
        for job in sharing:
            if saver:
                saver.save(job, batch, adversarial, rows)
            yield job, rows


def _assess(job: Job, table: pa.Table) -> dict[str, Any]:
    """A faulty gradient matters where the image then counted as robust."""
    survived = table["correct"].to_numpy()
    return {"flags": [flag for column, flag in FAULTS.items() if (table[column].to_numpy() & survived).any()]}


def _skip(runner: Runner, subject: Subject, condition: Condition, reason: str) -> Result:
    """A result without rows, so that a report can tell an attack that cannot run from one that has not."""
    identity = subject.identity(runner.sample, condition, runner.seed, runner.batch_size)
    details = {"flags": [], "skipped_because": reason, "provenance": provenance(runner.runtime.device_name)}
    empty = pa.table({"image": pa.array([], pa.string()), "correct": pa.array([], pa.bool_())})
    return runner.store.find(identity) or write_result(runner.store.path(identity), identity, empty, details)
