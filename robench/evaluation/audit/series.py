"""The audits of one call: each model at each bound, and their images where those are wanted."""

import logging
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from robench.core.condition import Condition
from robench.core.hashing import digest
from robench.core.threat import Threat
from robench.evaluation.audit.measure import Request, measure_audit
from robench.evaluation.audit.saving import save_worst_case
from robench.evaluation.audit.worst_images import WorstImages
from robench.evaluation.model_under_test import ModelUnderTest
from robench.evaluation.runner import Runner
from robench.evaluation.setup import Setup
from robench.evaluation.trial import Trial
from robench.models.model import Model
from robench.results.store import Result
from robench.results.worst_case import lowered_by_others
from robench.runtime.ranks import gather_from_ranks, rank

log = logging.getLogger(__name__)


def measure_audits(
    setup: Setup,
    attacks: Mapping[Threat, Sequence[Condition]],
    transfer_from: Sequence[Model],
    fast: bool,
    save: Path | None,
) -> list[Result]:
    """Audit every model under each threat of `attacks`, smallest first, with the further attacks that it names.

    Each audit is stored by itself. What a smaller bound has broken counts against a larger one when they are read.
    """
    runner = setup.runner(gradients=True, default_limit=setup.dataset.attack_limit)
    results = []
    for model in setup.models:
        others = [other for other in transfer_from if other.info.digest != model.info.digest]
        if len(others) < len(transfer_from) and len(setup.models) == 1:
            log.warning("`transfer_from=` names %s itself, which adds nothing.", model.info.name)
        with setup.models_under_test(runner, [model, *others]) as (under_test, *surrogates):
            requests = [Request(threat, fast, surrogates, named) for threat, named in attacks.items()]
            for request in requests:
                request.threat.kind.check_fits(request.threat.eps, under_test.shape)
            if save:
                results += _measure_and_save(setup, runner, under_test, requests, save)
            else:
                results += [measure_audit(runner, under_test, request) for request in requests]
    return results


def _measure_and_save(
    setup: Setup, runner: Runner, under_test: ModelUnderTest, requests: Sequence[Request], save: Path
) -> list[Result]:
    keys = [runner.identity(Trial(under_test, request.condition)).key for request in requests]
    unfinished = save / f".unfinished-{digest(keys)}"
    kept = [WorstImages(unfinished / key) for key in keys]
    results = [
        measure_audit(runner, under_test, replace(request, kept=images))
        for request, images in zip(requests, kept, strict=True)
    ]
    if rank() == 0:
        known = [
            *results,
            *(each for each in setup.others_beside(results) if each.identity.model == under_test.model.info),
        ]
        for place, result in enumerate(results):
            reported = lowered_by_others(result, known)
            folder = save_worst_case(runner, under_test, reported, kept[place::-1], save)
            log.info("The images are in %s.", folder)
        shutil.rmtree(unfinished, ignore_errors=True)
    gather_from_ranks(None)
    return results
