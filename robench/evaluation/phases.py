"""A measurement in phases, each of which picks its images by what the earlier ones found.

A phase is a run of the runner into a scratch store, so it resumes and is shared between ranks like any other.
"""

import logging
import math
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from filelock import FileLock

from robench.core.hashing import digest
from robench.evaluation.model_under_test import SKETCH, SKETCH_SCALE, ModelUnderTest
from robench.evaluation.runner import Runner
from robench.evaluation.trial import Assessor, Batch, Trial
from robench.results.recorder import Rows
from robench.results.store import Result, Store
from robench.runtime.ranks import gather_from_ranks, rank

log = logging.getLogger(__name__)

# The default batch of a small model grows until one of these is reached.
FULL_MACS = 3e8  # for each image of the default batch
MOST_FOLD = 16
MOST_VALUES = 2**22  # in the batch's images

FEWEST_POOLED = 256  # images
BATCHES_POOLED = 4
MOST_POOLED_VALUES = 2**27


def for_thousands_of_steps(runner: Runner, under_test: ModelUnderTest) -> Runner:
    """On a small model a step's overhead outweighs its passes, unless the default batch grows."""
    if runner.chosen_batch_size or math.isnan(under_test.static_macs):
        return runner
    room = min(FULL_MACS / under_test.static_macs, MOST_VALUES / (runner.batch_size * under_test.values), MOST_FOLD)
    return replace(runner, batch_size=runner.batch_size * 2 ** max(0, math.floor(math.log2(room))))


def pool_size(runner: Runner, under_test: ModelUnderTest) -> int:
    """How many images a search holds at a time, and shares its effort among."""
    wanted = max(FEWEST_POOLED // runner.shrunk_by, BATCHES_POOLED * runner.batch_size)
    return max(runner.batch_size, min(wanted, MOST_POOLED_VALUES // runner.shrunk_by // under_test.values))


def shuffled(runner: Runner) -> list[int]:
    """Folders are sorted by class, and a pool should hold them all."""
    return sorted(range(len(runner.images)), key=lambda index: digest(runner.seed, runner.images.ids[index]))


@dataclass(frozen=True)
class Phases:
    runner: Runner
    trial: Trial
    scratch: Store

    def run(self, name: str, indices: Sequence[int], unit: int, score: Callable[[Batch], Rows]) -> pd.DataFrame:
        """The rows of those images, by their index, with the `passes` that they took. `score` gets `unit` at a time."""
        runner, under_test = self.runner, self.trial.under_test
        sample = replace(runner.sample, digest=digest(runner.sample.digest, list(indices)), count=len(indices))
        part = replace(
            runner,
            images=runner.images.take(indices),
            sample=sample,
            store=self.scratch,
            batch_size=unit,
            images_per_pass=runner.batch_size,
            fresh=False,
            reused={},
        )

        def scorer(batch: Batch, trials: list[Trial]) -> Iterator[tuple[Trial, Rows]]:
            before, rows = under_test.classifier.passes, score(batch)
            yield (
                trials[0],
                rows | {"passes": np.full(len(batch.ids), (under_test.classifier.passes - before) / len(batch.ids))},
            )

        trial = replace(self.trial, condition=replace(self.trial.condition, name=name))
        (result,) = part.run_once([trial], under_test.preprocessing.crop, scorer)
        return scorers_rows(result).set_axis(list(indices))


def scorers_rows(result: Result) -> pd.DataFrame:
    """Without the columns that the runner has added."""
    return result.rows().drop(columns=["class", SKETCH, SKETCH_SCALE], errors="ignore")


Work = Callable[[Phases], tuple[pd.DataFrame, Assessor]]


def in_phases(runner: Runner, trial: Trial, work: Work, *, again: bool = False) -> Result:
    """Return the stored result, or else what `work` makes: a row for each image, and what adds the details.

    With `again`, a stored result is replaced, but interrupted phases still go on where they were.

    A phase cannot answer a lack of memory, since the batches that reach the model are not those that it loads. So all
    of `work` starts again, and must take its batch size from `Phases.runner`.
    """
    return runner.within_memory(lambda fitting: _in_phases(fitting, trial, work, again))


def _in_phases(runner: Runner, trial: Trial, work: Work, again: bool) -> Result:
    crop = trial.under_test.preprocessing.crop
    with _scratch(runner, trial) as scratch:
        if (stored := runner.find(trial, crop)) and not again:
            log.info("The result is stored already.")
            return stored
        rows, assess = work(Phases(runner, trial, scratch))

        def scorer(batch: Batch, _: list[Trial]) -> Iterator[tuple[Trial, Rows]]:
            yield trial, {name: column.to_numpy() for name, column in rows.loc[list(batch.indices)].items()}

        return replace(runner, fresh=runner.fresh or again).run_once([trial], crop, scorer, assess=assess)[0]


@contextmanager
def _scratch(runner: Runner, trial: Trial) -> Iterator[Store]:
    """It outlives an interruption. A second command for the same result waits for the first."""
    if (path := runner.store.path(runner.identity(trial))) is None:
        yield Store(None)
        return
    folder = path.with_suffix(".phases")
    with ExitStack() as stack:
        if rank() == 0:
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path.with_name(f".{path.stem}.lock")))
            if runner.fresh:
                shutil.rmtree(folder, ignore_errors=True)
        yield Store(folder)
        gather_from_ranks(None)
        if rank() == 0:
            shutil.rmtree(folder, ignore_errors=True)
