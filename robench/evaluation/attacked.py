"""Accuracy under attack."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from robench.attacks.attacked_model import AttackedModel, CleanPass, faults_of
from robench.attacks.conditions import cannot_reach_its_bound, simplest_equivalent, varied
from robench.attacks.definition import ATTACKS, Attack, Problem
from robench.core.condition import STOP_EARLY, Condition, Settings
from robench.core.errors import RobenchError
from robench.core.flags import TIED
from robench.core.hashing import derive_seed, digest
from robench.core.keywords import group_by
from robench.core.threat import THREATS
from robench.data.batches import batch_ranges, load_batch
from robench.data.preprocessing import to_unit
from robench.evaluation.fingerprints import Fingerprinter
from robench.evaluation.model_under_test import ModelUnderTest
from robench.evaluation.runner import Runner
from robench.evaluation.saving import Saver
from robench.evaluation.trial import Batch, Trial, later_seed
from robench.results.details import Details
from robench.results.recorder import Rows, joined
from robench.results.store import Result, write_result
from robench.runtime.devices import to_host
from robench.runtime.seeds import seeded

FINGERPRINTED_IMAGES = 4  # on which a plug-in runs again, to show whether it still gives the same images
MOST_TIED = 0.01  # the share of Square's queries with tied logits above which its result is flagged
BATCHES_POOLED = {"cuda": 4, "mps": 4}  # by device, for APGDT; a CPU gains little from a full batch
STORED_DISTANCES = ("linf", "l2")  # the columns that give each perturbation's size
FAULTS = {"zero_gradient": "zero gradients", "nan_gradient": "NaN gradients"}


def measure_attacks(
    runner: Runner, under_test: ModelUnderTest, conditions: Sequence[Condition], save: Path | None
) -> list[Result]:
    """Return the model's result under each attack. `save` is a folder for the adversarial images."""
    return _measure(runner, under_test, [under_test], conditions, save)


def measure_transfers(
    runner: Runner,
    source: ModelUnderTest,
    models_under_test: Sequence[ModelUnderTest],
    conditions: Sequence[Condition],
    save: Path | None,
) -> list[Result]:
    """Return each model's result under attacks that are made on `source`, once for all that get the same pixels."""
    named = {"source": source.name, "source_digest": source.model.info.digest}
    conditions = [varied(condition, f"from {source.name}", **named) for condition in conditions]
    groups = group_by(models_under_test, lambda each: replace(each.preprocessing, mean=(0, 0, 0), std=(1, 1, 1)))
    return [result for same in groups.values() for result in _measure(runner, source, same, conditions, save)]


def _measure(
    runner: Runner,
    source: ModelUnderTest,
    models_under_test: Sequence[ModelUnderTest],
    conditions: Sequence[Condition],
    save: Path | None,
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
            passes=max(1, round(ATTACKS[condition.name].passes(condition.settings) / len(models_under_test))),
            plugin=attack_fingerprinter(runner, source, condition),
            plugin_files=ATTACKS[condition.name].files,
            surrogates=[source],
        )
        for (under_test, condition), reason in zip(pairs, reasons, strict=True)
        if not reason
    ]
    saver = Saver(save, runner) if save else None
    crop = models_under_test[0].preprocessing.crop
    scorer = partial(_score, runner, source, saver)
    pooled = BATCHES_POOLED.get(runner.runtime.device.type)
    if pooled and not saver and any(ATTACKS[each.name].pooled for each in conditions) and _is_exact(source):
        runner = replace(runner, batches_at_once=pooled)
    measured = iter(
        runner.run(trials, crop, scorer, redo=saver.lacks if saver else None, assess=partial(_assess, source))
        if trials
        else []
    )
    return [
        _skip(runner, under_test, condition, reason) if reason else next(measured)
        for (under_test, condition), reason in zip(pairs, reasons, strict=True)
    ]


def replay(
    runner: Runner, under_test: ModelUnderTest, stored: Result, wanted: Collection[str]
) -> Iterator[tuple[list[str], Tensor]]:
    """Run a stored attack again on the batches with `wanted` images, and yield the names and versions that it broke.

    Nothing comes of another kind of result, or of an attack that needs what is not at hand.
    """
    identity, condition = stored.identity, stored.identity.condition
    is_at_hand = condition.kind == "attack" and condition.name in ATTACKS and "source" not in condition.settings
    if not is_at_hand or identity.sample.digest != runner.sample.digest:
        return
    attack = ATTACKS[condition.name]
    runner = replace(runner, seed=identity.seed)
    was_broken = ~stored.columns("correct")["correct"]
    for indices in batch_ranges(len(runner.images), identity.batch_size or runner.batch_size):
        span = slice(indices.start, indices.stop)
        ids = runner.images.ids[span]
        if places := [place for place, name in enumerate(ids) if name in wanted and was_broken[span][place]]:
            pixels = load_batch(runner.images, under_test.preprocessing.crop, indices).to(under_test.runtime.device)
            batch = Batch(pixels, ids, runner.images.labels[span], indices, later_seed(runner.seed, indices.start))
            problem = _AttackedBatch(runner, under_test, under_test.classifier, batch).problem(
                attack, condition.settings
            )
            yield [ids[place] for place in places], attack.propose(problem, condition.settings)[places]


def _is_exact(under_test: ModelUnderTest) -> bool:
    return under_test.traits.per_image and under_test.full_precision


def _stored_equal(runner: Runner, under_test: ModelUnderTest, condition: Condition) -> Condition:
    """Return the condition to look up or measure. A stored result that did not stop early serves for one that may."""
    if not condition.settings.get(STOP_EARLY) or runner.fresh:
        return condition
    full = replace(condition, settings={key: value for key, value in condition.settings.items() if key != STOP_EARLY})
    stored = (each for each in (condition, full) if runner.store.find(runner.identity(Trial(under_test, each))))
    return next(stored, condition)


def attack_fingerprinter(runner: Runner, under_test: ModelUnderTest, condition: Condition) -> Fingerprinter | None:
    """Return what notices a change in the user's code behind an attack: a plug-in, or the model that it is made on."""
    attack = ATTACKS[condition.name]
    if not attack.user_code:
        return (
            under_test.pattern_fingerprinter if "source" in condition.settings and under_test.model.users_code else None
        )

    def respond() -> list[Tensor]:
        indices = runner.images.spread(FINGERPRINTED_IMAGES)
        images = to_unit(
            load_batch(runner.images, under_test.preprocessing.crop, indices).to(under_test.runtime.device)
        )
        model = AttackedModel(under_test.classifier, images.device)
        labels = under_test.targets(runner.images.labels[indices])
        return [attack.propose(Problem(model, images, labels, under_test.outputs, 0), condition.settings) - images]

    return Fingerprinter(
        respond,
        f"{runner.runtime.device_name} {under_test.identity(runner.sample, condition, 0, None).key}",
    )


def _score(
    runner: Runner, source: ModelUnderTest, saver: Saver | None, pool: Batch, trials: list[Trial]
) -> Iterator[tuple[Trial, Rows]]:
    transferred = "source" in trials[0].condition.settings
    network = source.classifier if trials[0].under_test is source and not transferred else source.for_foreign_pixels()
    needs_gradients = any(ATTACKS[trial.condition.name].uses_gradients for trial in trials)
    batches = [_AttackedBatch(runner, source, network, batch) for batch in pool.parts()]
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
            for trial in own:
                if saver:
                    saver.save(trial, pool, torch.cat(found), rows)
                yield trial, rows


class _AttackedBatch:
    """One batch, with what all the attacks on it share."""

    def __init__(self, runner: Runner, source: ModelUnderTest, network: nn.Module, batch: Batch) -> None:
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
        self, under_test: ModelUnderTest, attack: Attack, settings: Settings, adversarial: Tensor, saw_nan: Tensor
    ) -> Rows:
        batch = self.batch
        uses_gradients = attack.uses_gradients and settings.get("eps") != 0
        # On the draws that the attack has seen, a random model would look weaker than it is.
        seed = batch.seed if under_test.traits.deterministic else derive_seed(batch.seed, "score")
        rows = under_test.score(adversarial, batch.ids, batch.labels, seed)
        rows |= to_host(
            **{norm: THREATS[norm].distance(adversarial, self.images) for norm in STORED_DISTANCES},
            zero_gradient=self.zero_gradient & uses_gradients,
            nan_gradient=(self.nan_gradient | saw_nan) & uses_gradients,
        )
        if settings.get("targeted"):
            rows["target"] = under_test.class_outputs[_target_classes(self.runner, batch)].astype(np.int32)
        return rows


def _target_classes(runner: Runner, batch: Batch) -> np.ndarray:
    """Return another of the data's classes for each image, at random, and the same for every model and batch."""
    if (classes := len(runner.images.classes)) < 2:
        raise RobenchError("`targeted=True` needs data of at least two classes.")
    offsets = np.array([derive_seed(runner.seed, "target", name) % (classes - 1) for name in batch.ids])
    return (batch.labels + 1 + offsets) % classes


def _assess(source: ModelUnderTest, trial: Trial, table: pa.Table, details: Details) -> Details:
    """Add the flags. A faulty gradient matters only where the image then counted as robust."""
    survived = table["correct"].to_numpy()
    flags = [flag for column, flag in FAULTS.items() if (table[column].to_numpy() & survived).any()]
    attack = ATTACKS[trial.condition.name]
    if survived.any() and attack.uses_gradients and trial.condition.settings.get("eps") != 0 and not flags:
        flags += source.gradient_flags
    if "tied_queries" in table.column_names and survived.any() and table["tied_queries"].to_numpy().mean() > MOST_TIED:
        flags.append(TIED)
    if cannot_reach_its_bound(trial.condition):
        flags.append("its steps cannot reach the bound")
    return replace(details, flags=tuple(flags), norm=attack.norm_under(trial.condition.settings))


def _skip(runner: Runner, under_test: ModelUnderTest, condition: Condition, reason: str) -> Result:
    """Store a result without rows, so that a report can tell an attack that cannot run from one that has not."""
    identity = under_test.identity(runner.sample, condition, runner.seed, runner.batch_size)
    details = replace(runner.details(Trial(under_test, condition)), skipped_because=reason)
    empty = pa.table({"image": pa.array([], pa.string()), "correct": pa.array([], pa.bool_())})
    return runner.store.find(identity) or write_result(runner.store.path(identity), identity, empty, details)
