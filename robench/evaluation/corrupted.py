"""Accuracy on clean and on corrupted images."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from robench.auditing.under_test import Rows
from robench.core.condition import CLEAN, EXTRA_CORRUPTIONS, SEVERITIES, Condition
from robench.core.errors import RobenchError, some
from robench.core.keywords import group_by
from robench.corruptions.applying import Cell, DrawsAhead, apply_condition, corruption_conditions
from robench.corruptions.definition import CORRUPTIONS
from robench.data.corruptible import as_stored, crop_for
from robench.data.dataset import CorruptedSet
from robench.data.preprocessing import resize, to_unit
from robench.evaluation.fitting import FittedModel
from robench.evaluation.runner import Runner, each_trial
from robench.evaluation.setup import Setup
from robench.evaluation.trial import Batch, Trial
from robench.results.store import Result

log = logging.getLogger(__name__)


def measure_clean(runner: Runner, models_under_test: Sequence[FittedModel]) -> list[Result]:
    """Score the images as they are, under each model's own preprocessing."""

    @each_trial
    def scorer(trial: Trial, images: Tensor, batch: Batch) -> Rows:
        return trial.under_test.score(
            images, batch.ids, batch.labels, batch.seed, sketch=trial.under_test.model.users_code
        )

    trials = [Trial(under_test, CLEAN, scorer) for under_test in models_under_test]
    groups = group_by(trials, lambda trial: trial.under_test.preprocessing).values()
    return [
        result for same in groups for result in runner.within_memory(partial(Runner.run, trials=same, scorer=scorer))
    ]


def measure_corruptions(
    runner: Runner, models_under_test: Sequence[FittedModel], conditions: Sequence[Condition], flavor: str | None
) -> list[Result]:
    """Without a `flavor`, the runner's images are one cell of a corrupted set and are scored as they are."""
    prebuilt = flavor is None
    crop, device = crop_for(flavor, runner.whole) if flavor else as_stored, runner.runtime.device
    scorer = partial(_score, runner.seed, prebuilt)
    plugins = {each.name: CORRUPTIONS[each.name] for each in conditions if "code" in each.settings}
    trials = [
        Trial(
            under_test,
            condition,
            scorer,
            own_crop=crop,
            is_plugin=condition.name in plugins,
            plugin_files=plugins[condition.name].files if condition.name in plugins else tuple,
        )
        for condition in conditions
        for under_test in models_under_test
    ]
    # On a CPU, the threads would only take cores from the model.
    with DrawsAhead(runner.seed, device) if device.type == "cuda" and not prebuilt else nullcontext() as ahead:
        return runner.within_memory(lambda fitting: fitting.run(trials, partial(scorer, ahead=ahead)))


def _score(
    seed: int, prebuilt: bool, batch: Batch, trials: list[Trial], ahead: DrawsAhead | None = None
) -> Iterator[tuple[Trial, Rows]]:
    def form(under_test: FittedModel) -> tuple[tuple[int, int], torch.memory_format]:
        return under_test.size, torch.channels_last if under_test.takes_channels_last else torch.contiguous_format

    if ahead:
        batches = [batch.ids, batch.next_ids] if batch.next_ids else [batch.ids]
        ahead.expect([Cell.of(trial.condition, ids) for ids in batches for trial in trials], *batch.pixels.shape[2:])
    for (condition, grey), group in groupby(
        trials, key=lambda trial: (trial.condition, trial.under_test.preprocessing.grey)
    ):
        sharing, pixels = list(group), batch.pixels[:, :1] if grey else batch.pixels
        draws = ahead.take(Cell.of(condition, batch.ids)) if ahead else None
        corrupted = pixels if prebuilt else apply_condition(pixels, condition, seed, batch.ids, draws=draws)
        inputs = {
            (size, layout): to_unit(resize(corrupted, size), layout)
            for size, layout in {form(trial.under_test) for trial in sharing}
        }
        for trial in sharing:
            images = inputs[form(trial.under_test)]
            yield trial, trial.under_test.score(images, batch.ids, batch.labels, batch.seed)


def measure_prebuilt(
    setup: Setup, dataset: CorruptedSet, names: list[str], levels: Sequence[int] | None, flavor: str | None
) -> list[Result]:
    built_as = dataset.flavor
    if flavor not in (None, built_as):
        raise RobenchError(f"These images are corrupted already, as {built_as}, so `flavor={flavor}` cannot apply.")
    extras, everything = [name for name in names if name in EXTRA_CORRUPTIONS], names == ["all"]
    standard = [name for name in names if name not in extras]
    conditions = corruption_conditions(standard, levels, built_as)[1:] if standard or not extras else []
    conditions += [Condition("corruption", name, level) for name in extras for level in levels or SEVERITIES]
    cells = {f"{condition.name}/{condition.severity}": condition for condition in conditions}
    present = [cell for cell in cells if cell in dataset.splits]
    if absent := [cell for cell in cells if cell not in present]:
        if not everything or not present:
            raise RobenchError(f"This corrupted set lacks {some(absent)}.")
        log.warning("This corrupted set lacks %d of the %d cells: %s.", len(absent), len(cells), some(absent))
    results = []
    with setup.models_under_test(setup.runner(present[0])) as models_under_test:
        classes = dataset.split(present[0]).classes
        for cell in present:
            runner = setup.runner(cell)
            if runner.images.classes != classes:
                raise RobenchError(f"{cell} has other class folders than {present[0]}. Is it unpacked completely?")
            # Every cell has its own pixels, but they are one sample as long as they list the same images.
            settings = {"files": runner.sample.digest}
            runner = replace(
                runner,
                sample=replace(runner.sample, digest=runner.images.listing_digest),
                data_state=None,
                sketches=cell == present[0],
            )
            condition = replace(cells[cell], variant=f"{built_as} files", settings=settings)
            results += measure_corruptions(runner, models_under_test, [condition], None)
    return results
