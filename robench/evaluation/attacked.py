"""Accuracy under attack."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from robench.attacks.attacked_model import AttackedModel, CleanPass, faults_of, margin
from robench.attacks.conditions import cannot_reach_its_bound, simplest_equivalent, varied
from robench.attacks.definition import ATTACKS, Attack, Problem
from robench.attacks.surrogates.surrogate import Resized
from robench.auditing.under_test import Rows, joined
from robench.core.condition import STOP_EARLY, Condition, Settings
from robench.core.errors import RobenchError
from robench.core.flags import FLAT, TIED
from robench.core.hashing import derive_seed, digest
from robench.core.keywords import group_by
from robench.core.threat import THREATS
from robench.data.batches import batch_ranges
from robench.data.preprocessing import to_unit
from robench.evaluation.fitting import FittedModel
from robench.evaluation.runner import Keeper, Runner
from robench.evaluation.trial import PIXELS, Batch, Trial
from robench.results.metadata import Details
from robench.results.store import Result, write_result
from robench.runtime.classifier import Normalisation
from robench.runtime.devices import to_host
from robench.runtime.seeds import seeded

MOST_TIED = 0.01  # the share of Square's queries with tied logits above which its result is flagged
BATCHES_POOLED = {"cuda": 4, "mps": 4}  # by device, for APGDT; a CPU gains little from a full batch
STORED_DISTANCES = ("linf", "l2")  # the columns that give each perturbation's size
FAULTS = {"zero_gradient": "zero gradients", "nan_gradient": "NaN gradients"}


def measure_attacks(
    runner: Runner, under_test: FittedModel, conditions: Sequence[Condition], keeper: Keeper | None
) -> list[Result]:
    """Return the model's result under each attack. `keeper` gets the adversarial images."""
    return _measure(runner, under_test, [under_test], conditions, keeper)


def measure_transfers(
    runner: Runner,
    source: FittedModel,
    models_under_test: Sequence[FittedModel],
    conditions: Sequence[Condition],
    keeper: Keeper | None,
) -> list[Result]:
    """Return each model's result under attacks that are made on `source`, once for all that get the same pixels."""
    named = {"source": source.name, "source_digest": source.model.info.digest}
    conditions = [
        each if "source" in each.settings else varied(each, f"from {source.name}", **named) for each in conditions
    ]
    groups = group_by(models_under_test, lambda each: replace(each.preprocessing, **vars(Normalisation())))
    return [result for same in groups.values() for result in _measure(runner, source, same, conditions, keeper)]


def _measure(
    runner: Runner,
    source: FittedModel,
    models_under_test: Sequence[FittedModel],
    conditions: Sequence[Condition],
    keeper: Keeper | None,
) -> list[Result]:
    if any(ATTACKS[condition.name].uses_gradients for condition in conditions):
        source.prepare_gradients()
    for condition in conditions:
        if norm := ATTACKS[condition.name].norm_under(condition.settings):
            THREATS[norm].check_fits(condition.settings["eps"], source.shape)
    pairs = [
        (under_test, _stored_equal(runner, under_test, each))
        for under_test, each in product(models_under_test, conditions)
    ]
    reasons = [ATTACKS[condition.name].why_skipped(source.outputs) for _, condition in pairs]
    trials = [
        Trial(
            under_test,
            condition,
            partial(_score, runner, source, 2),
            passes=1 + round(2 * ATTACKS[condition.name].passes(condition.settings) / len(models_under_test)),
            is_plugin=ATTACKS[condition.name].user_code is not None,
            plugin_files=ATTACKS[condition.name].files,
            surrogates=[source],
        )
        for under_test, condition in pairs
    ]
    able = [trial for trial, reason in zip(trials, reasons, strict=True) if not reason]
    is_pooled = any(ATTACKS[each.name].pooled for each in conditions) and runner.runtime.device.type in BATCHES_POOLED
    at_once = BATCHES_POOLED[runner.runtime.device.type] if is_pooled and not keeper and _is_exact(source) else 1

    def run(fitting: Runner) -> list[Result]:
        scorer = partial(_score, fitting, source, fitting.batch_size)
        batches = batch_ranges(len(fitting.images), at_once * fitting.batch_size)
        return fitting.run(able, scorer, batches=batches, keeper=keeper, assess=partial(_assess, source))

    measured = iter(runner.within_memory(run) if able else [])
    return [
        _skip(runner, trial, reason) if reason else next(measured)
        for trial, reason in zip(trials, reasons, strict=True)
    ]


def _is_exact(under_test: FittedModel) -> bool:
    return under_test.traits.per_image and under_test.full_precision


def _stored_equal(runner: Runner, under_test: FittedModel, condition: Condition) -> Condition:
    """Return the condition to look up or measure. A stored result that did not stop early serves for one that may."""
    if not condition.settings.get(STOP_EARLY) or runner.fresh:
        return condition
    full = replace(condition, settings={key: value for key, value in condition.settings.items() if key != STOP_EARLY})
    stored = (
        each
        for each in (condition, full)
        if runner.store.find(under_test.identity(runner.sample, each, runner.seed, runner.batch_size))
    )
    return next(stored, condition)


def _score(
    runner: Runner, source: FittedModel, batch_size: int, pool: Batch, trials: list[Trial]
) -> Iterator[tuple[Trial, Rows]]:
    transferred = "source" in trials[0].condition.settings
    network = (
        source.classifier
        if trials[0].under_test is source and not transferred
        else Resized(source.classifier, source.size)
    )
    needs_gradients = any(ATTACKS[trial.condition.name].uses_gradients for trial in trials)
    batches = [_AttackedBatch(runner, source, network, batch) for batch in pool.parts(batch_size)]
    if needs_gradients:
        for batch in batches:
            batch.take_clean_pass()

    equivalents: dict[str, tuple[str, Settings, list[Trial]]] = {}
    for trial in trials:
        exact = _is_exact(source) and not transferred
        name, settings = simplest_equivalent(trial.condition, source.traits.deterministic, exact)
        _, _, sharing = equivalents.setdefault(digest(name, settings), (name, settings, []))
        sharing.append(trial)
    for name, settings, sharing in equivalents.values():
        attack = ATTACKS[name]
        problems = [batch.problem(attack, settings) for batch in batches]
        found = attack.propose_for_all(problems, settings)
        saw_nan = torch.stack([problem.model.saw_nan for problem in problems]).any()
        for under_test, own in group_by(sharing, lambda trial: trial.under_test).items():
            parts = [
                batch.rows(under_test, attack, settings, images, saw_nan)
                for batch, images in zip(batches, found, strict=True)
            ]
            rows = joined(parts)
            for column in problems[0].counts if not transferred else ():
                rows[column] = torch.cat([each.counts[column] for each in problems]).cpu().numpy()
            if attack.queries_scores:
                rows["tied_queries"] = np.full(len(pool.ids), np.mean([each.model.share_tied for each in problems]))
            pixels = found[0] if len(found) == 1 else torch.cat(found)
            for trial in own:
                yield trial, rows | {PIXELS: pixels}


class _AttackedBatch:
    """One batch, with what all the attacks on it share."""

    def __init__(self, runner: Runner, source: FittedModel, network: nn.Module, batch: Batch) -> None:
        self.runner = runner
        self.source = source
        self.network = network
        self.batch = batch
        self.images = to_unit(batch.pixels)
        self.labels = source.targets(batch.labels)
        self.clean: CleanPass | None = None
        self.zero_gradient = torch.zeros_like(self.labels, dtype=torch.bool)
        self.nan_gradient = self.zero_gradient

    def take_clean_pass(self) -> None:
        """Take the gradient at the clean images, which shows its faults and which several attacks begin with."""
        with seeded(self.batch.seed, self.images.device):
            self.clean = CleanPass(AttackedModel(self.network, self.images.device), self.images, self.labels)
        self.zero_gradient, self.nan_gradient = faults_of(self.clean.gradient)

    def problem(self, attack: Attack, settings: Settings) -> Problem:
        # A targeted attack begins with the gradient of another loss.
        replays = attack.starts_clean and self.source.traits.deterministic and not settings.get("targeted")
        model = AttackedModel(self.network, self.images.device, self.clean if replays else None)
        targets = self.source.targets(_target_classes(self.runner, self.batch)) if settings.get("targeted") else None
        return Problem(model, self.images, self.labels, self.source.outputs, self.batch.seed, targets)

    def rows(
        self, under_test: FittedModel, attack: Attack, settings: Settings, adversarial: Tensor, saw_nan: Tensor
    ) -> Rows:
        batch = self.batch
        uses_gradients = attack.uses_gradients and settings.get("eps") != 0
        # On the draws that the attack has seen, a random model would look weaker than it is.
        seed = batch.seed if under_test.traits.deterministic else derive_seed(batch.seed, "score")
        rows = under_test.score(adversarial, batch.ids, batch.labels, seed)
        del rows["image"]
        rows |= to_host(
            **{norm: THREATS[norm].distance(adversarial, self.images) for norm in STORED_DISTANCES},
            zero_gradient=self.zero_gradient & uses_gradients,
            nan_gradient=(self.nan_gradient | saw_nan) & uses_gradients,
        )
        if attack.queries_scores and settings["eps"]:
            rows["flat_scores"] = self._scores_stand_still(attack.norm_under(settings), settings["eps"])
        if settings.get("targeted"):
            rows["target"] = under_test.class_outputs[_target_classes(self.runner, batch)].astype(np.int32)
        return rows

    def _scores_stand_still(self, norm: str | None, eps: float) -> np.ndarray:
        """Return for each image whether a random change as large as the bound leaves its margin exactly as it is."""
        with torch.no_grad(), seeded(self.batch.seed, self.images.device):
            changed = THREATS[str(norm)].random_point(self.images, eps)
            before, after = (margin(self.network(pixels), self.labels) for pixels in (self.images, changed))
        return (before == after).cpu().numpy()


def _target_classes(runner: Runner, batch: Batch) -> np.ndarray:
    """Return another of the data's classes for each image, at random, and the same for every model and batch."""
    if (classes := len(runner.images.classes)) < 2:
        raise RobenchError("`targeted=True` needs data of at least two classes.")
    offsets = np.array([derive_seed(runner.seed, "target", name) % (classes - 1) for name in batch.ids])
    return (batch.labels + 1 + offsets) % classes


def _assess(source: FittedModel, trial: Trial, table: pa.Table, details: Details) -> Details:
    """Add the flags. A faulty gradient matters only where the image then counted as robust."""
    survived = table["correct"].to_numpy()
    flags = [flag for column, flag in FAULTS.items() if (table[column].to_numpy() & survived).any()]
    attack = ATTACKS[trial.condition.name]
    if survived.any() and attack.uses_gradients and trial.condition.settings.get("eps") != 0 and not flags:
        flags += source.gradient_flags
    if "tied_queries" in table.column_names and survived.any() and table["tied_queries"].to_numpy().mean() > MOST_TIED:
        flags.append(TIED)
    if "flat_scores" in table.column_names and (table["flat_scores"].to_numpy() & survived).mean() > MOST_TIED:
        flags.append(FLAT)
    if cannot_reach_its_bound(trial.condition):
        flags.append("its steps cannot reach the bound")
    return replace(details, flags=tuple(flags), norm=attack.norm_under(trial.condition.settings))


def _skip(runner: Runner, trial: Trial, reason: str) -> Result:
    """Store a result without rows, so that a report can tell an attack that cannot run from one that has not."""
    identity = runner.identity(trial)
    details = replace(runner.details(replace(trial, replay=lambda *_: iter(()))), skipped_because=reason)
    empty = pa.table({"image": pa.array([], pa.string()), "correct": pa.array([], pa.bool_())})
    return runner.store.find(identity) or write_result(runner.store.path(identity), identity, empty, details)
