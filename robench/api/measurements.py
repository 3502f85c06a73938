"""The measurements. Each returns one row per model and condition.

`model` is an nn.Module that maps images in [0, 1] to logits, the name or path of a model, or a list of
those. `data` is a name, a path, a Dataset of (image, label) pairs, or a pair of tensors.
"""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Unpack

import pandas as pd

from robench.core.errors import RobenchError
from robench.core.threat import Threat
from robench.core.workspace import PathLike
from robench.corruptions.conditions import corruption_conditions
from robench.data.corruptible import flavor_for
from robench.data.dataset import CorruptedSet
from robench.evaluation.clean import measure_clean
from robench.evaluation.corrupted import measure_corruptions, measure_prebuilt
from robench.evaluation.options import Options
from robench.evaluation.setup import Setup
from robench.models.loading import Models
from robench.results.store import Result

log = logging.getLogger(__name__)


def evaluate(model: Models, data: Any = None, **options: Unpack[Options]) -> pd.DataFrame:
    """Clean accuracy, GMACs and effective fixation."""
    setup = Setup(model, data, options)
    runner = setup.runner()
    with setup.models_under_test(runner) as models_under_test:
        return setup.summary(measure_clean(runner, models_under_test))


def attack(
    model: Models,
    data: Any = None,
    attacks: str | Iterable[str] = "all",
    *,
    preset: str = "paper",
    eps: float | str | Sequence[float | str] | None = None,
    steps: int | None = None,
    alpha: float | str | None = None,
    stop_early: bool = False,
    save: PathLike | None = None,
    targeted: bool = False,
    transfer_from: Models = (),
    **options: Unpack[Options],
) -> pd.DataFrame:
    """Accuracy under each attack, after the clean accuracy on the same images. `save` keeps the adversarial images.

    Several `eps` give a row each. With `stop_early`, APGD, APGDT and CW end once images are misclassified.
    The accuracy stays the same. `targeted` aims each image at a random other class. With `transfer_from`, the attacks
    are made on each of those models instead, and scored on `model`.
    """
    from robench.attacks.conditions import attack_conditions
    from robench.evaluation.attacked import measure_attacks, measure_transfers

    conditions = attack_conditions(attacks, preset, eps, steps, stop_early, alpha, bool(targeted))
    setup = Setup(model, data, options)
    runner = setup.runner(gradients=True, default_limit=setup.dataset.attack_limit)
    results, folder = [], Path(save) if save else None
    if sources := setup.load(transfer_from, {}):
        if len({source.info.name for source in sources}) < len(sources):
            raise RobenchError("Two models of `transfer_from=` have one name. Save them, or attack from one at a time.")
        with setup.models_under_test(runner, [*setup.models, *sources]) as ready:
            results += measure_clean(runner, models_under_test := ready[: len(setup.models)])
            for source in ready[len(models_under_test) :]:
                results += measure_transfers(runner, source, models_under_test, conditions, folder)
    for loaded in () if sources else setup.models:
        with setup.models_under_test(runner, [loaded]) as (under_test,):
            results += measure_clean(runner, [under_test])
            results += measure_attacks(runner, under_test, conditions, folder)
    return setup.summary(_by_model(setup, results))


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

    By default small images get the `flavor` "cifar-10-c" or "tiny-imagenet-c", and others "imagenet-c".
    Data that is corrupted already is scored as it is.
    """
    names = [corruptions] if isinstance(corruptions, str) else list(corruptions)
    levels = None if severities is None else list(severities) if isinstance(severities, Iterable) else [severities]
    setup = Setup(model, data, options)
    if isinstance(setup.dataset, CorruptedSet):
        results = measure_prebuilt(setup, setup.dataset, names, levels, flavor)
    else:
        flavor = flavor_for(setup.dataset.split("val"), flavor)
        conditions, runner = corruption_conditions(names, levels, flavor, setup.runtime.device.type), setup.runner()
        with setup.models_under_test(runner) as models_under_test:
            results = measure_corruptions(runner, models_under_test, conditions, flavor)
    return setup.summary(_by_model(setup, results))


def _by_model(setup: Setup, results: Iterable[Result]) -> list[Result]:
    order = {loaded.info: index for index, loaded in enumerate(setup.models)}
    return sorted(results, key=lambda result: order[result.identity.model])


def audit(
    model: Models,
    data: Any = None,
    *,
    eps: float | str | None = None,
    norm: str = "linf",
    transfer_from: Models = (),
    fast: bool = False,
    **options: Unpack[Options],
) -> pd.DataFrame:
    """Worst-case accuracy under one threat model, with what each stage removed and the gradient-masking checks.

    `eps` defaults to 4/255 for "linf" and to 0.5 for "l2". With `fast`, AutoAttack runs only on the survivors that
    are nearest to falling, and on more if that gives cause.
    """
    from robench.evaluation.audit.measure import measure_audit  # torchattacks is slow to import

    threat = Threat.parse(norm, eps)
    setup = Setup(model, data, options)
    sources = setup.load(transfer_from, {})
    runner = setup.runner(gradients=True, default_limit=setup.dataset.attack_limit)
    results = []
    for loaded in setup.models:
        others = [source for source in sources if source.info.digest != loaded.info.digest]
        if len(others) < len(sources) and len(setup.models) == 1:
            log.warning("`transfer_from=` names %s itself, which adds nothing.", loaded.info.name)
        with setup.models_under_test(runner, [loaded, *others]) as (under_test, *surrogates):
            results.append(measure_audit(runner, under_test, threat, surrogates, bool(fast)))
    return setup.summary(results)


def radius(
    model: Models, data: Any = None, *, norm: str = "linf", own_gradients: bool = False, **options: Unpack[Options]
) -> pd.DataFrame:
    """The median of each image's smallest breaking perturbation, and the `curve` of accuracy against epsilon.

    It follows the audit's adaptive gradients, or with `own_gradients` the model's own alone.
    """
    from robench.evaluation.radius import measure_radius

    if options.get("per_class"):
        raise RobenchError("`per_class=True` is for accuracies. robench.records has each image's radius and class.")
    norm, setup = Threat.parse(norm, None).norm, Setup(model, data, options)
    runner, results = setup.runner(gradients=True, default_limit=setup.dataset.attack_limit), []
    for loaded in setup.models:
        with setup.models_under_test(runner, [loaded]) as (under_test,):
            results.append(measure_radius(runner, under_test, norm, bool(own_gradients)))
    return setup.summary(results)
