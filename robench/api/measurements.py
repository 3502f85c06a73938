"""The measurements. Each returns one row per model and condition, as the command's --json does.

`model` is an nn.Module that maps images in [0, 1] to logits, anything that --model takes, or a list of
those. `data` is a name, a path, a Dataset of (image, label) pairs, or a pair of tensors.
"""

import logging
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import pandas as pd

from robench.core.condition import Condition
from robench.core.errors import RobenchError, some
from robench.core.threat import Threat
from robench.core.workspace import PathLike
from robench.corruptions.conditions import corruption_conditions
from robench.data.dataset import CorruptedSet
from robench.evaluation.clean import measure_clean
from robench.evaluation.corrupted import measure_corruptions
from robench.evaluation.setup import Options, Setup
from robench.models.loading import Models
from robench.results.store import Result
from robench.results.summary import summary_frame

log = logging.getLogger(__name__)


def evaluate(model: Models, data: Any = None, **options: Unpack[Options]) -> pd.DataFrame:
    """Clean accuracy, GMACs and effective fixation."""
    setup = Setup(model, data, options)
    runner = setup.runner()
    with setup.subjects(runner.images) as subjects:
        return summary_frame(measure_clean(runner, subjects), setup.store)


def attack(
    model: Models,
    data: Any = None,
    attacks: str | Iterable[str] = "all",
    *,
    preset: str = "paper",
    eps: float | str | None = None,
    steps: int | None = None,
    stop_early: bool = False,
    save: PathLike | None = None,
    **options: Unpack[Options],
) -> pd.DataFrame:
    """Accuracy under each attack, after the clean accuracy on the same images. `save` keeps the adversarial images.

    With `stop_early`, APGD and APGDT leave an image once it is misclassified. The accuracy stays the same.
    """
    from robench.attacks.conditions import attack_conditions
    from robench.evaluation.attacked import measure_attacks

    conditions = attack_conditions(attacks, preset, eps, steps, stop_early)
    setup = Setup(model, data, options)
    runner = setup.runner(gradients=True, default_limit=setup.dataset.attack_limit)
    results = []
    for loaded in setup.models:
        with setup.subjects(runner.images, [loaded]) as (subject,):
            results += measure_clean(runner, [subject])
            results += measure_attacks(runner, subject, conditions, Path(save) if save else None)
    return summary_frame(results, setup.store)


def corrupt(
    model: Models,
    data: Any = None,
    corruptions: str | Iterable[str] = "all",
    *,
    severities: int | Iterable[int] | None = None,
    flavor: str | None = None,
    **options: Unpack[Options],
) -> pd.DataFrame:
    """Accuracy under each corruption and severity, after severity 0: the same crop, untouched.

    `flavor` is "imagenet-c", the default, or "imagecorruptions". Data that is corrupted already is scored as it is.
    """
    names = [corruptions] if isinstance(corruptions, str) else list(corruptions)
    levels = [severities] if isinstance(severities, int) else severities
    conditions = corruption_conditions(names, levels, flavor or "imagenet-c")
    setup = Setup(model, data, options)
    if isinstance(setup.dataset, CorruptedSet):
        results = _score_prebuilt(setup, setup.dataset, conditions[1:], flavor, everything=names == ["all"])
    else:
        runner = setup.runner()
        with setup.subjects(runner.images) as subjects:
            results = measure_corruptions(runner, subjects, conditions)
    order = {loaded.info: index for index, loaded in enumerate(setup.models)}
    return summary_frame(sorted(results, key=lambda result: order[result.identity.model]), setup.store)


def audit(
    model: Models,
    data: Any = None,
    *,
    eps: float | str | None = None,
    norm: str = "linf",
    transfer_from: Models = (),
    **options: Unpack[Options],
) -> pd.DataFrame:
    """Worst-case accuracy under one threat model, with what each stage removed and the gradient-masking checks.

    `eps` defaults to 4/255 for "linf" and to 0.5 for "l2".
    """
    from robench.evaluation.audit.measure import measure_audit  # AutoAttack is slow to import

    threat = Threat.parse(norm, eps)
    setup = Setup(model, data, options)
    sources = setup.load(transfer_from, {})
    runner = setup.runner(gradients=True, default_limit=setup.dataset.attack_limit)
    results = []
    for loaded in setup.models:
        others = [source for source in sources if source.info.digest != loaded.info.digest]
        with setup.subjects(runner.images, [loaded, *others]) as (subject, *surrogates):
            results.append(measure_audit(runner, subject, threat, surrogates))
    return summary_frame(results, setup.store)


def _score_prebuilt(
    setup: Setup, dataset: CorruptedSet, conditions: list[Condition], flavor: str | None, everything: bool
) -> list[Result]:
    built_as = dataset.flavor
    if flavor not in (None, built_as):
        raise RobenchError(f"These images are corrupted already, as {built_as}, so --flavor {flavor} cannot apply.")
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
