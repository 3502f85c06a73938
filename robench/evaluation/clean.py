"""Clean accuracy, under each model's own preprocessing."""

from collections.abc import Iterator, Sequence

from robench.core.condition import CLEAN, Condition
from robench.data.preprocessing import Preprocessing, to_unit
from robench.evaluation.model_under_test import ModelUnderTest
from robench.evaluation.runner import Runner
from robench.evaluation.trial import Batch, Trial
from robench.results.recorder import Rows
from robench.results.store import Result


def measure_clean(
    runner: Runner, models_under_test: Sequence[ModelUnderTest], condition: Condition = CLEAN
) -> list[Result]:
    groups: dict[Preprocessing, list[Trial]] = {}
    for under_test in models_under_test:
        groups.setdefault(under_test.preprocessing, []).append(Trial(under_test, condition))
    return [
        result for preprocessing, trials in groups.items() for result in runner.run(trials, preprocessing.crop, _score)
    ]


def _score(batch: Batch, trials: list[Trial]) -> Iterator[tuple[Trial, Rows]]:
    pixels = to_unit(batch.pixels)
    for trial in trials:
        yield (
            trial,
            trial.under_test.score(
                pixels, batch.ids, batch.labels, batch.seed, sketch=trial.under_test.model.users_code
            ),
        )
