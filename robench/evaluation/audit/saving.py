"""An audit's worst case as files, which give its figure when they are scored."""

import logging
from collections.abc import Sequence
from pathlib import Path

from robench.core.errors import some
from robench.data.batches import batch_ranges, load_batch
from robench.data.preprocessing import to_unit
from robench.evaluation.attacked import replay
from robench.evaluation.audit.worst_images import WorstImages
from robench.evaluation.model_under_test import ModelUnderTest
from robench.evaluation.runner import Runner
from robench.evaluation.saving import Saver
from robench.evaluation.trial import Batch, Trial, later_seed
from robench.results.store import Result

log = logging.getLogger(__name__)


def save_worst_case(
    runner: Runner, under_test: ModelUnderTest, audit: Result, found: Sequence[WorstImages], folder: Path
) -> Path:
    """Write every image: its first version among `found`, or else the clean one. Return the folder of the files.

    `audit` is the result as it is reported. A stored attack that has lowered it runs again, for its images.
    """
    columns = audit.columns("image", "correct")
    broken = set(columns["image"][~columns["correct"]])
    for other in audit.revised_by:
        wanted = {name for name in broken if not any(each.has(name) for each in found)}
        for names, versions_found in replay(runner, under_test, other, wanted):
            found[0].keep(names, versions_found)

    saver = Saver(folder, runner)
    trial = Trial(under_test, audit.identity.condition)
    correct = 0
    for indices in batch_ranges(len(runner.images), runner.batch_size):
        ids = runner.images.ids[indices.start : indices.stop]
        labels = runner.images.labels[indices.start : indices.stop]
        images = to_unit(load_batch(runner.images, under_test.preprocessing.crop, indices)).clone()
        for place, name in enumerate(ids):
            versions = (each.get(name) for each in found)
            images[place] = next((version for version in versions if version is not None), images[place])
        batch = Batch(images, ids, labels, indices, later_seed(runner.seed, indices.start))
        rows = under_test.score(images.to(under_test.runtime.device), ids, labels, batch.seed)
        saver.save(trial, batch, images, rows)
        correct += int(rows["correct"].sum())

    if correct != columns["correct"].sum() and audit.revised_by:
        log.warning(
            "The saved images leave %d correct, and the worst case %d. It also counts the stored %s, whose images "
            "cannot be made again here. Name such an attack with `attacks=`, or such a bound with `eps=`.",
            correct,
            columns["correct"].sum(),
            some([other.identity.condition.label for other in audit.revised_by]),
        )
    return saver.folder_of(trial)
