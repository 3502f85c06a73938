"""The audit: each image's worst case within a threat, and whether that figure can be trusted.

First come the checks. Then the images go through the stages a pool at a time: two batches, or in a fast audit 256
images or more. On a small model the default batch grows up to sixteenfold. Each stage gets the survivors of the last.
The search runs on each gradient, and the attacks that the user names run with their `standard` settings.

A default audit then gives all survivors the *thorough* stages. In L-infinity, L2 and L1 these are AutoAttack from
`pyautoattack`: APGD-CE, APGD-T and FAB-T as in its standard version, and then Square. Square gives up on an image that
it could not break at twice its recent pace, and makes the last 1,000 of its 5,000 queries eight at a time. In L0 and
for a patch they are the search of `radius`, and 5,000 queries of random search.

A fast audit runs a *self-check* instead, on the survivors with the smallest margins. The library's APGD gets 2% of the
pool, with its targets and restarts side by side in a batch. A random search without gradients gets 5%, and goes on from
the search's best images. If either breaks an image, it gets twice as many more, until it breaks none.

If either clearly beats the search, or a check fires, the fast audit *widens*. All survivors get a second and longer
search, unless they had one on a surrogate already. Then the nearest few get further APGD and a long random search, and
twice as many more for as long as any breaks. If no gradient works, or the model's outputs depend on its batch, margins
tell nothing, and all survivors get the thorough stages.

In L1, L0 and a patch, random search gains a little on any model. So there only a check can widen a fast audit, and its
nearest survivors then get the thorough stages.
"""

import logging
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager

import numpy as np
from torch import Tensor

from robench.attacks.definition import ATTACKS, Role
from robench.auditing.checks import Evidence, curve_epsilons, explained_by_gradient, glance, is_odd, probe
from robench.auditing.plan import OWN, Plan, PlannedAttack, Transfers, audit_surrogates
from robench.auditing.pool import DRAWS_TO_SCORE, MISCLASSIFIED, SURVIVED, Pool, expected_worst_case
from robench.auditing.under_test import ModelUnderTest, Rows, joined, showing_progress
from robench.core.condition import Condition
from robench.core.errors import RobenchError
from robench.core.flags import EXPECTED_LOSS, UNKNOWN, Audit, ComputeAttack, CurvePoint, SelfCheck, Stage
from robench.core.hashing import later_seed
from robench.core.progress import Meter
from robench.core.threat import Threat

log = logging.getLogger(__name__)

PROBED = 256  # images that the checks take their evidence from
PROBED_IF_FAST = 40
PROBED_FIRST = 8  # of those that are correct: all that a fast audit probes, if none of them behaves oddly
PATHS_A_STEP = 16  # of the probed images that a step has broken, those along which the gradient is integrated
BATCHES_IF_THOROUGH = 2  # in a pool: enough for its survivors to fill one, and little to lose in an interruption

# A fast audit widens if its self-check takes a further CLEAR_GAIN of the clean margin off over a share TOO_OFTEN of
# its images. Random search does that on a model that thresholds its input, and seldom on others.
CLEAR_GAIN = 0.01
TOO_OFTEN = 0.34
CLEAR_WIN = 0.03  # the gain with which one broken image is enough; less is only the last push after the search
FEWEST_WIDENED = 6
WIDENED_BY_ROOT = 0.6  # times the square root of the survivors: 8 of 200

# Typical passes, for the time that is left.
CHECK_PASSES = 2000  # in all
SEARCH_PASSES = 140  # for an image that is correct
ADAPTED_FACTOR = 5
THOROUGH_PASSES = 7000  # for a survivor
RANDOM_PASSES = {True: 1800, False: 10_000}  # for an image of a random model, by whether the audit is fast

LAST_STAGES = "last_stages"
"""The column with the role of the stages that an image got after the self-check, if any."""
BY_THE_MARGIN = "the margin of the logits, which no scale saturates"


def check_request(under_test: ModelUnderTest, threat: Threat, attacks: Sequence[Condition]) -> None:
    """Raise if this audit cannot run on the model."""
    threat.kind.check_fits(threat.eps, under_test.shape)
    named = [ATTACKS[each.name] for each in attacks]
    if not under_test.is_black_box or any(attack.uses_gradients for attack in named):
        under_test.prepare_gradients()
    for attack in named:
        if reason := attack.why_skipped(under_test.outputs):
            raise RobenchError(f"{attack.name} cannot run, as {reason}.")


def audit_progress(under_test: ModelUnderTest, fast: bool) -> AbstractContextManager[Meter]:
    """Return the context in which a whole audit, its checks included, shows its progress."""
    passes = CHECK_PASSES + len(under_test.images) * (SEARCH_PASSES + (0 if fast else THOROUGH_PASSES / 2))
    advice = "Fewer images (`limit=`) shorten it" + (", as does a GPU." if under_test.device.type == "cpu" else ".")
    if not fast:
        advice = f"That depends on how many images survive; `fast=True` takes about a fortieth. {advice}"
    return showing_progress([under_test], "audit", passes, advice)


class Auditor:
    """Audits one model within one threat.

    Building it finds the gradients to follow and probes them. Then `attack` takes the images a pool at a time, in any
    process and order, and `verdict` judges the records of them all.
    """

    def __init__(
        self,
        under_test: ModelUnderTest,
        threat: Threat,
        seed: int,
        *,
        fast: bool,
        batch_size: int,
        attacks: Sequence[Condition] = (),
        transfer_from: Transfers = (),
    ) -> None:
        self.under_test = under_test
        images, cost = under_test.images, under_test.classifier.cost
        passes_before = cost.passes
        self._seed = seed
        self._is_random = not under_test.traits.deterministic
        self._glanced = images.balanced(PROBED_IF_FAST if fast else PROBED, seed)
        with under_test.at_full_speed():
            self.plan = Plan(audit_surrogates(under_test, batch_size, transfer_from), threat, fast, batch_size, attacks)
            self._glances = joined([glance(self.plan, self._glanced[at], own) for at, own in self._batches(0, None)])
            self._probes = self._probe()
        self._passes_an_image = (cost.passes - passes_before) / len(images)

    @property
    def passes_an_image(self) -> int:
        """Roughly, by what the probes have shown."""
        attacked: np.ndarray = self._probes["attacked"]
        left: np.ndarray = self._probes.get("survives many steps", attacked)
        searches = max(1, len(self.plan.surrogates.by_name)) * (ADAPTED_FACTOR if self.plan.is_adapted else 1)
        if self._is_random:
            return RANDOM_PASSES[self.plan.fast] * searches
        is_thorough = not self.plan.fast or self.under_test.is_black_box
        return math.ceil(1 + SEARCH_PASSES * searches * attacked.mean() + THOROUGH_PASSES * is_thorough * left.mean())

    def _batches(self, start: int, stop: int | None) -> list[tuple[slice, int]]:
        """Return these places of the glanced images in batches, each with its seed."""
        stop, size = stop or len(self._glanced), self.plan.batch_size
        return [(slice(at, min(at + size, stop)), later_seed(self._seed, at)) for at in range(start, stop, size)]

    def _probe(self) -> Rows:
        """Probe the first few of the glanced images, and all of them unless the model seems sound in every way."""
        plan, under_test, correct = self.plan, self.under_test, self._glances["correct"]

        def probed(start: int, stop: int | None) -> list[Rows]:
            return [probe(plan, self._glanced[at], correct[at], seed) for at, seed in self._batches(start, stop)]

        has_faults = any(values.any() for name, values in self._glances.items() if name.endswith("_gradient"))
        is_plain = list(plan.surrogates.by_name) == [OWN] and not (under_test.traits.flags or under_test.gradient_flags)
        if has_faults or not (plan.fast and is_plain) or correct.sum() <= PROBED_FIRST:
            return joined(probed(0, None))
        count = int(np.flatnonzero(correct)[PROBED_FIRST])
        first = probed(0, count)
        return joined([*first, *probed(count, None)] if is_odd(joined(first)) else first)

    def pools(self, shrunk_by: int = 1) -> list[list[int]]:
        """Return the indices of each pool's images. `shrunk_by` is how far a lack of memory has cut the batches."""
        plan, order = self.plan, self.under_test.images.shuffled(self._seed)
        if self._is_random:
            size = plan.batch_size
        elif plan.fast:
            size = self.under_test.pool_size(plan.batch_size, shrunk_by)
        else:
            size = BATCHES_IF_THOROUGH * plan.batch_size
        if len(order) > size:  # one pool should hold enough of the probed images to judge by
            probed = set(self._glanced)
            order.sort(key=lambda index: index not in probed)
        return [order[start : start + size] for start in range(0, len(order), size)]

    def attack(self, indices: Sequence[int], images: Tensor, seed: int) -> tuple[Tensor, Rows]:
        """Return the worst version and the record of each image of one pool. One that survives stays as it is."""
        cost, targets = self.under_test.classifier.cost, self.under_test.images.targets[indices]
        passes_before, probed = cost.passes, np.isin(indices, self._glanced)
        if not self._is_random:
            with self.under_test.at_full_speed():
                pool = Pool(self.plan, images, targets, seed)
                self._attack(pool, probed)
            worst, rows = pool.worst, pool.rows | {"distance": pool.distances()}
        else:
            worst, rows = expected_worst_case(self.plan, images, targets, seed)
            rows["explained"] = np.full(len(images), np.nan)
        place_of = {index: place for place, index in enumerate(self._glanced)}
        places = np.array([place_of.get(index, len(place_of)) for index in indices])
        for name, values in (self._glances | self._probes).items():
            padded = np.append(values, False if values.dtype == bool else np.nan)
            rows.setdefault(name, padded[places.clip(max=len(values))])
        rows["probed"] = places < len(self._probes["attacked"])
        passes = (cost.passes - passes_before) / len(images) + self._passes_an_image
        return worst, rows | {"passes": np.full(len(images), passes)}

    def _attack(self, pool: Pool, probed: np.ndarray) -> None:
        plan, count = self.plan, len(probed)
        pool.rows |= {"explained": np.full(count, np.nan), LAST_STAGES: np.full(count, "", dtype=object)}
        pool.run(plan.searches())
        for stage in plan.self_check():
            pool.check_with(stage)
        self._explain(pool, np.flatnonzero(probed))
        evidence = Evidence(plan, pool.rows, self._glances, self._probes)
        reasons = self._doubts(evidence) if plan.fast else []
        pool.rows["widened_because"] = np.full(count, "\n".join(reasons), dtype=object)
        if plan.fast and not reasons:
            return
        # A fast audit gives the last stages the nearest survivors, and twice as many more while they break any.
        gets_all = not plan.fast or evidence.is_unknown() or not self.under_test.traits.per_image
        role = Role.THOROUGH if gets_all or plan.threat.kind.is_sparse else Role.WIDENED
        if role is Role.WIDENED and not plan.is_adapted:  # on a surrogate, the first search was a long one
            pool.run(plan.on_the_best_surrogate(Role.SECOND_SEARCH))
        size = max(FEWEST_WIDENED, round(WIDENED_BY_ROOT * math.sqrt(len(pool.survivors()))))
        while True:
            waiting = pool.nearest_first(pool.survivors()[pool.rows[LAST_STAGES][pool.survivors()] == ""])
            chosen = waiting if gets_all else waiting[:size]
            if not len(chosen) or not self._attack_last(role, pool, chosen, probed):
                return
            size *= 2

    def _attack_last(self, role: Role, pool: Pool, places: np.ndarray, probed: np.ndarray) -> int:
        """Return how many of these images the stages of that role break."""
        log.debug(
            "The %s attacks get %d of the %d images that are left.", role.value, len(places), len(pool.survivors())
        )
        pool.rows[LAST_STAGES][places] = role.value
        # Equal batches, so that no small last one takes as many steps as a full one.
        batches = np.array_split(places, math.ceil(len(places) / self.plan.batch_size))
        broken = sum(pool.run(self.plan.on_the_best_surrogate(role), batch) for batch in batches)
        self._explain(pool, places[probed[places]])
        return broken

    def _explain(self, pool: Pool, places: np.ndarray) -> None:
        """For those of these images that were broken, note how much of that the model's gradient explains."""
        broken = places[~np.isin(pool.rows["broken_by"][places], (SURVIVED, MISCLASSIFIED))][:PATHS_A_STEP]
        if len(broken) and not self.under_test.is_black_box:
            path = pool.images[broken], pool.worst[broken], pool.labels[broken]
            pool.rows["explained"][broken] = explained_by_gradient(self.plan, *path)

    def _doubts(self, evidence: Evidence) -> list[str]:
        """Return the reasons not to rely on the search, as clauses."""
        fired = [check.name for check in evidence.checks() if check.verdict == "flag"]
        reasons = [f"the check '{name}' fired" for name in fired[:1]]
        if self.plan.threat.kind.is_sparse:  # where swapping pixels at random gains on any model
            return reasons
        for stage in self.plan.self_check():
            gains = evidence.rows[stage.gain_column]
            has_clear_win = ((evidence.rows["broken_by"] == stage.name) & (gains > CLEAR_WIN)).any()
            if has_clear_win or (gains > CLEAR_GAIN).sum() > max(1, TOO_OFTEN * (~np.isnan(gains)).sum()):
                reasons.append(f"{stage.name} got further than the search")
        return reasons

    def verdict(self, rows: Rows) -> tuple[Audit, tuple[str, ...]]:
        """Return what the records of all pools show, and the flags on their figure."""
        plan, evidence = self.plan, Evidence(self.plan, rows, self._glances, self._probes)
        checks, unknown = evidence.checks(), evidence.is_unknown()
        flags = [check.name for check in checks if check.verdict == "flag"]
        is_random = self._is_random
        roles = [role for role in Role if role.value in rows.get(LAST_STAGES, ())] if plan.fast else [Role.THOROUGH]
        last = [stage for role in roles for stage in plan.on_the_best_surrogate(role)]
        second = plan.on_the_best_surrogate(Role.SECOND_SEARCH) if Role.WIDENED in roles and not plan.is_adapted else []
        self_check = _self_check(plan, last, rows) if plan.fast and not is_random else None
        names = [stage.name for stage in (*plan.searches(), *plan.self_check(), *second, *last)]
        stages = _stage_counts(rows["broken_by"], [EXPECTED_LOSS] if is_random else names)
        audit = Audit(
            threat=str(plan.threat),
            clean_accuracy=100 * float((rows["broken_by"] != MISCLASSIFIED).mean()),
            stages=stages,
            checks=checks,
            curve=_curve(self._probes, curve_epsilons(plan.threat, self.under_test.shape)),
            compute=_compute_attack(self._probes),
            fast=plan.fast,
            self_check=self_check,
            passes=round(rows["passes"].sum()),
            repair=None if unknown else _what_worked(plan, flags),
            unknown=unknown,
            method=_method_in_words(plan, stages, last, rows, is_random),
        )
        return audit, (*flags, *[UNKNOWN] * unknown)


def _stage_counts(broken_by: np.ndarray, names: Sequence[str]) -> list[Stage]:
    counts, left = [], len(broken_by)
    for name in dict.fromkeys([MISCLASSIFIED, *names, *sorted({*broken_by} - {SURVIVED})]):
        removed = int((broken_by == name).sum())
        left -= removed
        counts.append(Stage(name, removed, left))
    return counts


def _tried_by(stages: Sequence[PlannedAttack], rows: Rows) -> int:
    return int(np.any([~np.isnan(rows[stage.gain_column]) for stage in stages], axis=0).sum())


def _self_check(plan: Plan, last: Sequence[PlannedAttack], rows: Rows) -> SelfCheck:
    def broken_by(stages: Sequence[PlannedAttack]) -> int:
        return int(np.isin(rows["broken_by"], [stage.name for stage in stages]).sum())

    black_box = [stage for stage in plan.self_check() if not stage.attack.uses_gradients]
    white_box = [stage for stage in plan.self_check() if stage.attack.uses_gradients]
    reasons = (reason for of_a_pool in dict.fromkeys(rows["widened_because"]) for reason in of_a_pool.splitlines())
    return SelfCheck(
        square_tried=_tried_by(black_box, rows),
        square_broke=broken_by(black_box),
        autoattack_tried=int((rows[LAST_STAGES] != "").sum()),
        autoattack_broke=broken_by(last),
        widened_because=list(dict.fromkeys(reasons)),
        apgd_tried=_tried_by(white_box, rows),
        apgd_broke=broken_by(white_box),
    )


def _what_worked(plan: Plan, flags: Sequence[str]) -> str | None:
    """Return the way round a hidden gradient, if one was needed and found."""
    surrogates = plan.surrogates
    if plan.under_test.is_black_box:
        return f"the {surrogates.best}" if surrogates.transfers else None
    return surrogates.adaptation or (BY_THE_MARGIN if "saturated logits" in flags else None)


def _curve(probes: Rows, bounds: Sequence[float]) -> list[CurvePoint]:
    columns = {0.0: "attacked"} | {eps: f"survives curve {index}" for index, eps in enumerate(bounds)}
    return [CurvePoint(eps, 100 * float(probes[column].mean())) for eps, column in columns.items() if column in probes]


def _compute_attack(probes: Rows) -> ComputeAttack | None:
    if "clean_fixation" not in probes:
        return None

    def means(when: str) -> tuple[float, float | None]:
        macs = probes[f"{when}_macs"].mean()
        return float(probes[f"{when}_fixation"].mean()), None if np.isnan(macs) else float(macs) / 1e9

    return ComputeAttack(*means("clean"), *means("attacked"))


def _method_in_words(
    plan: Plan, stages: Sequence[Stage], last: Sequence[PlannedAttack], rows: Rows, is_random: bool
) -> str:
    """Name the gradients that broke images and the attacks that followed, in a sentence that could go into a paper."""
    surrogates = plan.surrogates
    removed = {stage.stage: stage.removed for stage in stages}
    worked = [name for name in surrogates.by_name if removed.get(name) or name == surrogates.best]
    gradients = _listed([surrogates.in_words(name) for name in worked])
    named = [stage.title for stage in plan.named()]
    if is_random:
        first = [f"PGD on the expected loss over its randomness (EOT), through {gradients}"] if worked else []
        return (
            f"The model was attacked with {_listed([*first, *named]) or 'queries alone'}, and each "
            f"image's worst version was scored on {DRAWS_TO_SCORE} fresh draws."
        )
    attacks = [f"multi-targeted margin PGD through {gradients}"] if worked else []
    attacks += named
    if checks := _listed([stage.title for stage in plan.self_check() if _tried_by([stage], rows)]):
        attacks.append(f"{checks} on the survivors with the smallest margins")
    thorough = _listed([stage.title for stage in last])
    if not plan.fast:
        attacks.append(f"{thorough} on every image that was left")
    elif count := (rows[LAST_STAGES] != "").sum():
        attacks.append(f"{thorough} on {count} survivors")
    return f"The model was attacked with {', then '.join(attacks)}; the unmodified model scored every image."


def _listed(items: Sequence[str]) -> str:
    return " and ".join(items) if len(items) < 3 else f"{', '.join(items[:-1])} and {items[-1]}"
