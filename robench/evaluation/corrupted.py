"""Accuracy under corruption."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby

from robench.corruptions.catalog import apply_condition
from robench.data.preprocessing import as_stored, imagenet_c_crop, resize, to_unit
from robench.evaluation.runner import Batch, Job, Rows, Runner
from robench.evaluation.subject import Subject
from robench.results.record import Condition
from robench.results.store import Result


def measure_corruptions(
    runner: Runner, subjects: Sequence[Subject], conditions: Sequence[Condition], *, prebuilt: bool = False
) -> list[Result]:
    """With `prebuilt`, the runner's images are one cell of a corrupted set and are scored as they are."""
    jobs = [Job(subject, condition) for condition in conditions for subject in subjects]
    return runner.run(jobs, as_stored if prebuilt else imagenet_c_crop, partial(_score, runner.seed, prebuilt))


def _score(seed: int, prebuilt: bool, batch: Batch, jobs: list[Job]) -> Iterator[tuple[Job, Rows]]:
    for condition, group in groupby(jobs, key=lambda job: job.condition):
        sharing = list(group)
        corrupted = batch.pixels if prebuilt else apply_condition(batch.pixels, condition, seed, batch.ids)
        inputs = {
            (size, layout): to_unit(resize(corrupted, size)).contiguous(memory_format=layout)
            for size, layout in {(job.subject.size, job.subject.fastest_layout) for job in sharing}
        }
        for job in sharing:
            images = inputs[job.subject.size, job.subject.fastest_layout]
            yield job, job.subject.score(images, batch.ids, batch.labels, batch.seed)
