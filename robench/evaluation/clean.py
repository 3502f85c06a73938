"""Clean accuracy, under each model's own preprocessing."""

from collections.abc import Iterator, Sequence

from robench.data.preprocessing import Preprocessing, to_unit
from robench.evaluation.runner import Batch, Job, Rows, Runner
from robench.evaluation.subject import Subject
from robench.results.record import Condition
from robench.results.store import Result

CLEAN = Condition("clean", "clean")


def measure_clean(runner: Runner, subjects: Sequence[Subject], condition: Condition = CLEAN) -> list[Result]:
    groups: dict[Preprocessing, list[Job]] = {}
    for subject in subjects:
        groups.setdefault(subject.model.preprocessing, []).append(Job(subject, condition))
    return [result for preprocessing, jobs in groups.items() for result in runner.run(jobs, preprocessing.crop, _score)]


def _score(batch: Batch, jobs: list[Job]) -> Iterator[tuple[Job, Rows]]:
    pixels = to_unit(batch.pixels)
    for job in jobs:
        yield job, job.subject.score(pixels, batch.ids, batch.labels, batch.seed)
