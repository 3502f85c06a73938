"""Accuracy under corruption."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

from robench.core.condition import Condition
from robench.core.errors import RobenchError, some
from robench.corruptions.applying import apply_condition
from robench.data.dataset import CorruptedSet
from robench.data.preprocessing import as_stored, imagenet_c_crop, resize, to_unit
from robench.evaluation.runner import Batch, Runner, Trial
from robench.evaluation.setup import Setup
from robench.evaluation.subject import Subject
from robench.results.recorder import Rows
from robench.results.store import Result

log = logging.getLogger(__name__)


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


def measure_prebuilt(
    setup: Setup, dataset: CorruptedSet, conditions: list[Condition], flavor: str | None, everything: bool
) -> list[Result]:
    built_as = dataset.flavor
    if flavor not in (None, built_as):
        raise RobenchError(f"These images are corrupted already, as {built_as}, so `flavor={flavor}` cannot apply.")
    cells = {f"{condition.name}/{condition.severity}": condition for condition in conditions}
    present = [cell for cell in cells if cell in dataset.splits]
    if absent := [cell for cell in cells if cell not in present]:
        if not everything or not present:
            raise RobenchError(f"This corrupted set lacks {some(absent)}.")
        log.warning("This corrupted set lacks %d of the %d cells: %s.", len(absent), len(cells), some(absent))
    results = []
    with setup.subjects(dataset.split(present[0]).sample(2).without_unreadable()) as subjects:
        classes = dataset.split(present[0]).classes
        for cell in present:
            runner = setup.runner(cell)
            if runner.images.classes != classes:
                raise RobenchError(f"{cell} has other class folders than {present[0]}. Is it unpacked completely?")
            # Every cell has its own pixels, but they are one sample as long as they list the same images.
            settings = {"files": runner.sample.digest}
            runner = replace(runner, sample=replace(runner.sample, digest=runner.images.listing_digest))
            condition = replace(cells[cell], variant=f"{built_as} files", settings=settings)
            results += measure_corruptions(runner, subjects, [condition], prebuilt=True)
    return results
