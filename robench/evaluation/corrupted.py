"""Accuracy under corruption."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby

from robench.core.condition import Condition
from robench.corruptions.applying import apply_condition
from robench.data.preprocessing import as_stored, imagenet_c_crop, resize, to_unit
from robench.evaluation.runner import Batch, Runner, Trial
from robench.evaluation.subject import Subject
from robench.results.recorder import Rows
from robench.results.store import Result


def measure_corruptions(
    runner: Runner, subjects: Sequence[Subject], conditions: Sequence[Condition], *, prebuilt: bool = False
) -> list[Result]:
    """With `prebuilt`, the runner's images are one cell of a corrupted set and are scored as they are."""
    trials = [Trial(subject, condition) for condition in conditions for subject in subjects]
    return runner.run(trials, as_stored if prebuilt else imagenet_c_crop, partial(_score, runner.seed, prebuilt))


def _score(seed: int, prebuilt: bool, batch: Batch, trials: list[Trial]) -> Iterator[tuple[Trial, Rows]]:
    for condition, group in groupby(trials, key=lambda trial: trial.condition):
        sharing = list(group)
        corrupted = batch.pixels if prebuilt else apply_condition(batch.pixels, condition, seed, batch.ids)
        inputs = {
            (size, layout): to_unit(resize(corrupted, size)).contiguous(memory_format=layout)
            for size, layout in {(trial.subject.size, trial.subject.fastest_layout) for trial in sharing}
        }
        for trial in sharing:
            images = inputs[trial.subject.size, trial.subject.fastest_layout]
            yield trial, trial.subject.score(images, batch.ids, batch.labels, batch.seed)
