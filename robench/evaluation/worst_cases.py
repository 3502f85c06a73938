"""Audits, radii and certificates as stored results. The runner gives the functions of `auditing` a pool at a time."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor

from robench.attacks.adaptive import plain_pgd
from robench.attacks.attacked_model import AttackedModel
from robench.attacks.definition import ATTACKS, Problem
from robench.auditing.audit import Auditor, audit_progress, check_request
from robench.auditing.certificates import certify
from robench.auditing.radius import FOUND, RADIUS_PASSES, RadiusFinder
from robench.auditing.under_test import Rows, showing_progress
from robench.core.condition import Condition
from robench.core.errors import RobenchError
from robench.core.hashing import digest
from robench.core.threat import THREATS, Threat
from robench.data.batches import batch_ranges
from robench.evaluation.attacked import measure_attacks, measure_transfers
from robench.evaluation.fitting import FittedModel
from robench.evaluation.runner import Keeper, Runner, each_trial
from robench.evaluation.saving import FoundImages, found_images, save_worst_case
from robench.evaluation.setup import Setup
from robench.evaluation.trial import PIXELS, Batch, Scorer, Trial
from robench.models.model import Model
from robench.results.metadata import Details
from robench.results.store import Result
from robench.results.worst_case import lowered_by_others, threat_of
from robench.runtime.ranks import rank
from robench.runtime.seeds import seeded

log = logging.getLogger(__name__)

AUDIT_VERSION = 3
REPLAYED_SHARE = 0.03  # of the distance from black to white: the bound at which a radius is replayed
BATCHES_A_STEP = 32  # of a certificate, between two chances to store, so that the one that is not full costs little


@dataclass(frozen=True)
class AuditRequest:
    threat: Threat
    fast: bool
    transfer_from: Sequence[FittedModel] = ()
    attacks: Sequence[Condition] = ()
    """Further attacks, within the threat."""

    def trial(self, under_test: FittedModel) -> Trial:
        sources = [other.model.info.digest for other in self.transfer_from]
        settings: dict[str, object] = {"norm": self.threat.norm, "eps": self.threat.eps, "sources": sources}
        changes = [self.threat.keyed]
        if self.fast:
            settings["fast"] = True
            changes.append("fast")
        if self.attacks:
            settings["attacks"] = {each.name: digest(each.settings, each.version) for each in self.attacks}
        plugins = [each for each in self.attacks if ATTACKS[each.name].user_code]
        return Trial(
            under_test,
            Condition("audit", "worst_case", settings=settings, changes=", ".join(changes), version=AUDIT_VERSION),
            _short_search(self.threat, plugins),
            is_plugin=bool(plugins),
            plugin_files=lambda: [file for each in plugins for file in ATTACKS[each.name].files()],
            surrogates=self.transfer_from,
        )


def _short_search(threat: Threat, plugins: Sequence[Condition] = ()) -> Scorer:
    """Return what a search is replayed by: a random point in its threat, a step on each gradient, and its plug-ins."""

    @each_trial
    def replay(trial: Trial, images: Tensor, batch: Batch) -> Rows:
        under_test, labels = trial.under_test, trial.under_test.targets(batch.labels)
        own = AttackedModel(under_test.classifier, images.device)
        others = [AttackedModel(each.as_surrogate_of(under_test), images.device) for each in trial.surrogates]
        eps = images.new_full((len(images), 1, 1, 1), threat.eps)
        with seeded(batch.seed, images.device), torch.no_grad():
            points = threat.kind.random_point(images, threat.eps)
            for model in [*others, own]:
                points = plain_pgd(model, points, labels, threat.kind, eps, 1, stop_early=False)
            own(points)
            for each in plugins:
                own(ATTACKS[each.name].propose(Problem(own, images, labels, under_test.outputs, 0), each.settings))
        return {}

    return replay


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
    shared, results = setup.runner(gradients=True, default_limit=setup.dataset.attack_limit), []
    for model in setup.models:
        others = [other for other in transfer_from if other.info.digest != model.info.digest]
        if len(others) < len(transfer_from) and len(setup.models) == 1:
            log.warning("`transfer_from=` names %s itself, which adds nothing.", model.info.name)
        with setup.models_under_test(shared, [model, *others]) as (under_test, *surrogates):
            requests = [AuditRequest(threat, fast, surrogates, named) for threat, named in attacks.items()]
            for request in requests:
                check_request(under_test, request.threat, request.attacks)
            for other in surrogates:
                other.prepare_gradients()
            runner = shared.for_many_steps(under_test)
            if save:
                results += _measure_and_save(setup, runner, under_test, requests, save)
            else:
                results += [measure_audit(runner, under_test, request) for request in requests]
    return results


def measure_audit(
    runner: Runner, under_test: FittedModel, request: AuditRequest, keeper: Keeper | None = None
) -> Result:
    trial = request.trial(under_test)

    def run(fitting: Runner) -> Result:
        auditor = Auditor(
            under_test,
            request.threat,
            fitting.seed,
            fast=request.fast,
            batch_size=fitting.batch_size,
            attacks=request.attacks,
            transfer_from=[(other.name, other.as_surrogate_of(under_test)) for other in request.transfer_from],
        )

        def assess(_: Trial, table: pa.Table, details: Details) -> Details:
            audit, flags = auditor.verdict(_columns(table))
            return replace(details, audit=audit, flags=flags)

        pools, expected = auditor.pools(fitting.shrunk_by), replace(trial, passes=auditor.passes_an_image)
        return fitting.run([expected], _of_pools(auditor.attack), batches=pools, keeper=keeper, assess=assess)[0]

    with audit_progress(under_test, request.fast):
        return _stored_or(run, runner, trial, keeper)


def _stored_or(run: Callable[[Runner], Result], runner: Runner, trial: Trial, keeper: Keeper | None) -> Result:
    """Look for the stored result first, since finding a model's gradients is work already."""

    def stored_or_run(fitting: Runner) -> Result:
        if stored := fitting.find([trial], keeper):
            log.info("The result is stored already.")
            return stored[trial]
        return run(fitting)

    return runner.within_memory(stored_or_run)


def _of_pools(attack: Callable[[Sequence[int], Tensor, int], tuple[Tensor, Rows]]) -> Scorer:
    @each_trial
    def scorer(_: Trial, images: Tensor, batch: Batch) -> Rows:
        found, rows = attack(batch.indices, images, batch.seed)
        return rows | {PIXELS: found}

    return scorer


def _columns(table: pa.Table) -> Rows:
    return {name: table[name].to_numpy() for name in table.column_names}


def _measure_and_save(
    setup: Setup, runner: Runner, under_test: FittedModel, requests: Sequence[AuditRequest], save: Path
) -> list[Result]:
    """Audit, and save images that give each figure as it is reported, also where other results have lowered it."""
    with found_images(runner, runner.identity(requests[-1].trial(under_test))) as found:
        audits = [measure_audit(runner, under_test, request, found) for request in requests]
        known = {each.identity.key: each for each in (*setup.others_beside(audits), *audits)}
        known = {key: each for key, each in known.items() if each.identity.model == under_test.model.info}
        known = {
            key: replace(each, revised_columns={}, revised_by=()) for key, each in known.items() if not each.is_derived
        }
        for audit in audits:
            for other in lowered_by_others(audit, [*known.values()]).revised_by:
                if not found.holds(other):
                    again = _measured_again(setup, under_test, other, requests[0].transfer_from, found)
                    known[other.identity.key] = again
            reported = lowered_by_others(audit, [*known.values()])
            if rank() == 0:
                folder = save_worst_case(runner, under_test, reported, [audit, *reported.revised_by], found, save)
                log.info("The images are in %s.", folder)
    return audits


def _measured_again(
    setup: Setup, fitted: FittedModel, stored: Result, sources: Sequence[FittedModel], found: FoundImages
) -> Result:
    """Measure a stored result that has lowered an audit once more, for its images."""
    identity, condition = stored.identity, stored.identity.condition
    runner = setup.runner_of(stored)
    by_digest = {each.model.info.digest: each for each in sources}
    wanted = [*condition.settings.get("sources", ()), *filter(None, [condition.settings.get("source_digest")])]
    results: list[Result] = []
    with setup.models_under_test(runner, [fitted.model]) as (under_test,):
        others = [by_digest[each] for each in wanted if each in by_digest]
        if condition.kind == "radius":
            results = [measure_radius(runner, under_test, **condition.settings, keeper=found)]
        elif condition.kind == "audit":
            request = AuditRequest(threat_of(stored), bool(condition.settings.get("fast")), others)
            if runner.identity(request.trial(under_test)) == identity:
                results = [measure_audit(runner, under_test, request, found)]
        elif condition.name in ATTACKS and not wanted:
            results = measure_attacks(runner, under_test, [condition], found)
        elif condition.name in ATTACKS and others:
            results = measure_transfers(runner, others[0], [under_test], [condition], found)
    if [result.identity.key for result in results] != [identity.key]:
        raise RobenchError(
            f"The worst case also counts the stored {condition.label}, whose images this call cannot make.\n"
            f"Add its plug-in, `attacks=` or `transfer_from=`, or remove it: robench results rm {identity.key}"
        )
    return results[0]


def measure_radius(
    runner: Runner, under_test: FittedModel, norm: str, own_gradients: bool, keeper: Keeper | None = None
) -> Result:
    """Return each image's radius in `norm`. With `own_gradients`, no surrogate is followed."""
    under_test.prepare_gradients()
    trial = _radius_trial(under_test, norm, own_gradients)

    def run(fitting: Runner) -> Result:
        finder = RadiusFinder(under_test, THREATS[norm], fitting.batch_size, own_gradients=own_gradients)
        # Unless a surrogate does better, the model's own gradient comes first, and that search may be stored already.
        goes_on = not (own_gradients or finder.surrogates.adaptation or keeper)
        stored = [*fitting.find([_radius_trial(under_test, norm, own_gradients=True)]).values()] if goes_on else []
        earlier = stored[0].columns(*FOUND, "passes") if stored else {}

        def search(indices: Sequence[int], images: Tensor, seed: int) -> tuple[Tensor, Rows]:
            return finder.search(indices, images, seed, {name: values[indices] for name, values in earlier.items()})

        def assess(_: Trial, table: pa.Table, details: Details) -> Details:
            radii, flags = finder.verdict(_columns(table))
            return replace(details, radii=radii, flags=flags)

        order, size = (
            under_test.images.shuffled(fitting.seed),
            under_test.pool_size(fitting.batch_size, fitting.shrunk_by),
        )
        pools = [order[span.start : span.stop] for span in batch_ranges(len(order), size)]
        expected = replace(trial, passes=RADIUS_PASSES * len(finder.surrogates.by_name))
        return fitting.run([expected], _of_pools(search), batches=pools, keeper=keeper, assess=assess)[0]

    with showing_progress([under_test], "radius", RADIUS_PASSES * len(runner.images)):
        return _stored_or(run, runner.for_many_steps(under_test), trial, keeper)


def _radius_trial(under_test: FittedModel, norm: str, own_gradients: bool) -> Trial:
    settings = {"norm": norm, "own_gradients": own_gradients}
    condition = Condition(
        "radius", "radius", settings=settings, changes=f"{norm}, own gradients" if own_gradients else norm
    )
    bound = REPLAYED_SHARE * THREATS[norm].diameter(under_test.shape)
    return Trial(
        under_test, condition, _short_search(Threat(norm, math.ceil(bound) if THREATS[norm].is_discrete else bound))
    )


def certify_images(runner: Runner, under_test: FittedModel, condition: Condition, selection_samples: int) -> Result:
    """Return the model's certificates."""

    def scorer(batch_size: int, **settings: float) -> Scorer:
        @each_trial
        def score(_: Trial, images: Tensor, batch: Batch) -> Rows:
            with seeded(batch.seed, images.device):  # for a model that is random itself
                return certify(under_test, batch.indices, images, runner.seed, batch_size=batch_size, **chosen)

        chosen: Any = {**condition.settings, "selection_samples": selection_samples, **settings}
        return score

    draws = condition.settings["samples"] + selection_samples
    trial = Trial(under_test, condition, scorer(2, samples=2, selection_samples=2), passes=draws)

    def run(fitting: Runner) -> Result:
        size = fitting.batch_size
        steps = batch_ranges(len(fitting.images), min(size, math.ceil(BATCHES_A_STEP * size / draws)))
        return fitting.run([trial], scorer(size), batches=steps)[0]

    return runner.for_many_steps(under_test).within_memory(run)
