"""An audit's schedule: which images each stage gets."""

import logging
import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd

from robench.core.hashing import digest
from robench.data.preprocessing import to_unit
from robench.evaluation.audit.cascade import MISCLASSIFIED, SURVIVED, Cascade
from robench.evaluation.audit.checks import Evidence
from robench.evaluation.audit.probes import explained_by_gradient, probe
from robench.evaluation.audit.random_models import expected_worst_case
from robench.evaluation.audit.stages import PlannedAttack
from robench.evaluation.phases import Phases, pool_size, shuffled
from robench.evaluation.trial import Batch
from robench.results.audit_details import EXPECTED_LOSS, SelfCheck
from robench.results.recorder import Rows

log = logging.getLogger(__name__)

PROBED = 256  # images that the checks take their evidence from
PROBED_IF_FAST = 40
FEWEST_CHECKED = 64
CLEARLY_NEARER = 0.02
TOO_OFTEN = 0.2
SCORES = ("prediction", "correct", "confidence", "macs", "fixation", "broken_by", "explained")
"""The columns that describe an image's adversarial version."""


class Schedule:
    """Runs an audit's stages in phases, each of which resumes and is shared between ranks.

    Attributes:
        rows: Each image's record so far, by its index.
        stages: The names of the stages so far, in their order.
    """

    def __init__(self, phases: Phases, cascade: Cascade) -> None:
        self._phases = phases
        self._cascade = cascade
        self._plan = cascade.plan
        self._under_test = cascade.under_test
        runner = phases.runner
        count = min(PROBED_IF_FAST if self._plan.fast else PROBED, len(runner.images))
        self._probed = set(runner.images.sample(count, runner.seed).ids)
        self.rows = pd.DataFrame()
        self.stages: list[str] = []

    @property
    def evidence(self) -> Evidence:
        return Evidence(self.rows, self._plan)

    def run(self) -> SelfCheck | None:
        """Run the whole audit. Return what a fast one's self-check found."""
        if not self._under_test.traits.deterministic:
            self._attack_expected_loss()
            self._probe()
            return None
        self._search()
        self._probe()
        if self._plan.fast:
            return self._self_check()
        self._attack_thoroughly(self._survivors())
        return None

    def _search(self) -> None:
        runner = self._phases.runner
        stages = self._plan.searches()
        self._note_stages(stages)
        score = partial(self._score, stages, known_correct=False)
        unit = pool_size(runner, self._under_test)
        self.rows = self._phases.run(self._name("search"), shuffled(runner), unit, score).sort_index()

    def _attack_expected_loss(self) -> None:
        runner = self._phases.runner
        self.stages = [EXPECTED_LOSS]

        def score(batch: Batch) -> Rows:
            rows, _ = expected_worst_case(self._cascade, batch)
            return rows | {"explained": np.full(len(batch.ids), np.nan)}

        self.rows = self._phases.run(self._name("search"), shuffled(runner), runner.batch_size, score).sort_index()

    def _probe(self) -> None:
        rows = self.rows
        rows["probed"] = rows["image"].isin(self._probed)
        indices = rows.index[rows["probed"]].tolist()
        found = self._phases.run(self._name("probes"), indices, self._cascade.batch_size, partial(probe, self._cascade))
        rows["passes"] += found["passes"].reindex(rows.index, fill_value=0)
        for name in found.columns.difference(rows.columns, sort=False):
            absent = False if found[name].dtype == bool else np.nan
            rows[name] = found[name].reindex(rows.index, fill_value=absent)

    def _self_check(self) -> SelfCheck:
        reasons = [f"the check '{check.name}' fired" for check in self.evidence.checks() if check.verdict == "flag"][:1]
        stages = self._plan.self_check()
        share = max((stage.share for stage in stages), default=0)
        squared = self._survivors()[: max(FEWEST_CHECKED, round(share * len(self.rows)))]
        if self._attack_survivors("square", stages, squared):
            reasons.append("Square got further than the search")
        size = max(2, round(math.sqrt(len(self._survivors())) / 5)) * (3 if reasons else 1)
        checked: list[int] = []
        while True:
            if reasons:
                rest = self._survivors(but=squared)
                self._attack_survivors("square", stages, rest)
                squared += rest
            waiting = self._survivors(but=checked)
            margins_say_nothing = self.evidence.is_unknown() or not self._under_test.traits.per_image
            chosen = waiting if margins_say_nothing else waiting[:size]
            checked += chosen
            if not self._attack_thoroughly(chosen):
                break
            reasons = list(dict.fromkeys([*reasons, "AutoAttack broke an image"]))
            size *= 2
        return SelfCheck(
            square_tried=len(squared),
            square_broke=self._broken_by(stages),
            autoattack_tried=len(checked),
            autoattack_broke=self._broken_by(self._plan.thorough()),
            widened_because=reasons,
        )

    def _broken_by(self, stages: Sequence[PlannedAttack]) -> int:
        return int(self.rows["broken_by"].isin([stage.name for stage in stages]).sum())

    def relative_margins(self) -> pd.Series:
        """Each survivor's margin as a share of the most that was taken off it, so that the logits' scale is no matter."""
        floor = 1e-3 * self.rows["margin"].abs().median()
        return self.rows["margin"].clip(lower=0) / (self.rows["margin_removed"].clip(lower=0) + floor)

    def _survivors(self, but: Sequence[int] = ()) -> list[int]:
        """Return their indices, the smallest relative margin first."""
        if not self._plan.threat.eps:
            return []
        is_wanted = (self.rows["broken_by"] == SURVIVED) & ~self.rows.index.isin(but)
        return self.relative_margins()[is_wanted].sort_values(kind="stable").index.tolist()

    def _attack_thoroughly(self, indices: Sequence[int]) -> int:
        if indices:
            log.info(
                "The thorough attacks get %d of the %d images that are left.", len(indices), len(self._survivors())
            )
        return self._attack_survivors("thorough", self._plan.thorough(), indices)

    def _attack_survivors(self, phase: str, stages: Sequence[PlannedAttack], indices: Sequence[int]) -> int:
        """Return how many of them the stages break."""
        self._note_stages(stages)
        if not indices or not stages:
            return 0
        # Equal batches, so that no small last one takes as many steps as a full one.
        unit = math.ceil(len(indices) / math.ceil(len(indices) / self._cascade.batch_size))
        score = partial(self._score, stages, known_correct=True)
        found = self._phases.run(self._name(phase), sorted(indices), unit, score)

        rows = self.rows
        broken = found[found["broken_by"] != SURVIVED]
        columns = [name for name in SCORES if name in found]
        rows.loc[broken.index, columns] = broken[columns]
        rows.loc[found.index, "passes"] += found["passes"]
        rows["margin"] = np.fmin(rows["margin"], found["margin"].reindex(rows.index))
        rows["margin_removed"] = np.fmax(rows["margin_removed"], found["margin_removed"].reindex(rows.index))
        return len(broken)

    def _score(self, stages: Sequence[PlannedAttack], batch: Batch, *, known_correct: bool) -> Rows:
        rows, worst = self._cascade.run(stages, batch, known_correct=known_correct)
        is_broken = ~np.isin(rows["broken_by"], (SURVIVED, MISCLASSIFIED))
        chosen = np.flatnonzero(is_broken & np.isin(batch.ids, list(self._probed)))
        rows["explained"] = np.full(len(worst), np.nan)
        if len(chosen):
            images = to_unit(batch.pixels[chosen])
            rows["explained"][chosen] = explained_by_gradient(
                self._cascade, images, worst[chosen], batch.labels[chosen]
            )
        return rows

    def _note_stages(self, stages: Sequence[PlannedAttack]) -> None:
        self.stages += [stage.name for stage in stages if stage.name not in self.stages]

    def _name(self, phase: str) -> str:
        """Stored work holds only for the surrogates that it followed."""
        return f"{phase}-{digest(list(self._plan.surrogates.by_name))[:6]}"
