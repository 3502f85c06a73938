"""An audit's schedule: which images each stage gets."""

import logging
import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd

from robench.core.flags import EXPECTED_LOSS, SelfCheck
from robench.core.hashing import digest
from robench.data.preprocessing import to_unit
from robench.evaluation.audit.cascade import MISCLASSIFIED, SURVIVED, Cascade, gain_column, relative_margins
from robench.evaluation.audit.checks import Evidence
from robench.evaluation.audit.probes import explained_by_gradient, probe
from robench.evaluation.audit.random_models import expected_worst_case
from robench.evaluation.audit.stages import PlannedAttack
from robench.evaluation.audit.worst_images import WorstImages
from robench.evaluation.phases import Phases, pool_size, shuffled
from robench.evaluation.trial import Batch
from robench.results.recorder import Rows

log = logging.getLogger(__name__)

PROBED = 256  # images that the checks take their evidence from
PROBED_IF_FAST = 40
PATHS_A_BATCH = 16  # of its broken images, those along which the gradient is integrated
# A fast audit widens if its self-check takes a further CLEAR_GAIN of the clean margin off over a share TOO_OFTEN of
# its images. Random search does that on a model that thresholds its input, and seldom on others.
CLEAR_GAIN = 0.01
TOO_OFTEN = 0.34
CLEAR_WIN = 0.03  # the gain with which one broken image is enough; less is only the last push after the search
FEWEST_WIDENED = 6
WIDENED_BY_ROOT = 0.6  # times the square root of the survivors: 8 of 200, and 19 of 1,000
SCORES = ("prediction", "correct", "confidence", "macs", "fixation", "broken_by", "explained")
"""The columns that describe an image's adversarial version."""


class Schedule:
    """Runs an audit's stages in phases, each of which resumes and is shared between ranks.

    Attributes:
        rows: Each image's record so far, by its index.
        stages: The names of the stages so far, in their order.
    """

    def __init__(self, phases: Phases, cascade: Cascade, kept: WorstImages | None = None) -> None:
        self._kept = kept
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
            return self._widen_if_in_doubt()
        self._attack_thoroughly(self._survivors())
        return None

    def _search(self) -> None:
        runner = self._phases.runner
        stages = self._plan.searches()
        self_check = self._plan.self_check()
        self._note_stages([*stages, *self_check])
        score = partial(self._score, stages, self_check=self_check, known_correct=False)
        unit = pool_size(runner, self._under_test)
        self.rows = self._phases.run(self._name("search"), shuffled(runner), unit, score).sort_index()

    def _attack_expected_loss(self) -> None:
        runner = self._phases.runner
        self.stages = [EXPECTED_LOSS]

        def score(batch: Batch) -> Rows:
            rows, worst = expected_worst_case(self._cascade, batch)
            if self._kept:
                self._kept.keep(batch.ids, worst)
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

    def _widen_if_in_doubt(self) -> SelfCheck:
        """Give the thorough attacks the nearest survivors if anything calls for it, and more while they break any."""
        reasons = self._doubts()
        margins_say_nothing = self.evidence.is_unknown() or not self._under_test.traits.per_image
        size = max(FEWEST_WIDENED, round(WIDENED_BY_ROOT * math.sqrt(len(self._survivors()))))
        checked: list[int] = []
        while reasons:
            waiting = self._survivors(but=checked)
            chosen = waiting if margins_say_nothing else waiting[:size]
            checked += chosen
            if not self._attack_thoroughly(chosen):
                break
            size *= 2

        stages = self._plan.self_check()
        black_box = [stage for stage in stages if not stage.attack.uses_gradients]
        white_box = [stage for stage in stages if stage.attack.uses_gradients]
        return SelfCheck(
            square_tried=self._tried_by(black_box),
            square_broke=self._broken_by(black_box),
            autoattack_tried=len(checked),
            autoattack_broke=self._broken_by(self._plan.thorough()),
            widened_because=reasons,
            apgd_tried=self._tried_by(white_box),
            apgd_broke=self._broken_by(white_box),
        )

    def _doubts(self) -> list[str]:
        """Return the reasons not to rely on the search, as clauses."""
        fired = [check.name for check in self.evidence.checks() if check.verdict == "flag"]
        reasons = [f"the check '{name}' fired" for name in fired[:1]]
        if self._plan.threat.kind.is_sparse:  # where swapping pixels at random gains on any model
            return reasons
        for stage in self._plan.self_check():
            gains = self.rows[gain_column(stage)]
            has_clear_win = ((self.rows["broken_by"] == stage.name) & (gains > CLEAR_WIN)).any()
            if has_clear_win or (gains > CLEAR_GAIN).sum() > max(1, TOO_OFTEN * gains.count()):
                reasons.append(f"{stage.name} got further than the search")
        return reasons

    def _tried_by(self, stages: Sequence[PlannedAttack]) -> int:
        return int(self.rows[[gain_column(stage) for stage in stages]].notna().any(axis=1).sum())

    def _broken_by(self, stages: Sequence[PlannedAttack]) -> int:
        return int(self.rows["broken_by"].isin([stage.name for stage in stages]).sum())

    def relative_margins(self) -> pd.Series:
        margins = relative_margins(self.rows["margin"].to_numpy(), self.rows["margin_removed"].to_numpy())
        return pd.Series(margins, self.rows.index)

    def _survivors(self, but: Sequence[int] = ()) -> list[int]:
        """Return their indices, the smallest relative margin first."""
        if not self._plan.threat.eps:
            return []
        is_wanted = (self.rows["broken_by"] == SURVIVED) & ~self.rows.index.isin(but)
        return self.relative_margins()[is_wanted].sort_values(kind="stable").index.tolist()

    def _attack_thoroughly(self, indices: Sequence[int]) -> int:
        """Return how many of these images the thorough stages break."""
        stages = self._plan.thorough()
        self._note_stages(stages)
        if not indices or not stages:
            return 0
        log.info("The thorough attacks get %d of the %d images that are left.", len(indices), len(self._survivors()))
        # Equal batches, so that no small last one takes as many steps as a full one.
        unit = math.ceil(len(indices) / math.ceil(len(indices) / self._cascade.batch_size))
        score = partial(self._score, stages, known_correct=True)
        found = self._phases.run(self._name("thorough"), indices, unit, score)

        rows = self.rows
        broken = found[found["broken_by"] != SURVIVED]
        columns = [name for name in SCORES if name in found]
        rows.loc[broken.index, columns] = broken[columns]
        rows.loc[found.index, "passes"] += found["passes"]
        rows["margin"] = np.fmin(rows["margin"], found["margin"].reindex(rows.index))
        rows["margin_removed"] = np.fmax(rows["margin_removed"], found["margin_removed"].reindex(rows.index))
        return len(broken)

    def _score(
        self,
        stages: Sequence[PlannedAttack],
        batch: Batch,
        *,
        self_check: Sequence[PlannedAttack] = (),
        known_correct: bool,
    ) -> Rows:
        rows, worst = self._cascade.run(stages, batch, self_check=self_check, known_correct=known_correct)
        is_broken = ~np.isin(rows["broken_by"], (SURVIVED, MISCLASSIFIED))
        if self._kept:
            self._kept.forget([batch.ids[place] for place in np.flatnonzero(~is_broken).tolist()])
            broken = np.flatnonzero(is_broken)
            self._kept.keep([batch.ids[place] for place in broken.tolist()], worst[broken])
        chosen = np.flatnonzero(is_broken & np.isin(batch.ids, list(self._probed)))
        rows["explained"] = np.full(len(worst), np.nan)
        chosen = chosen[:PATHS_A_BATCH]
        if len(chosen) and not self._under_test.is_black_box:
            images = to_unit(batch.pixels[chosen])
            rows["explained"][chosen] = explained_by_gradient(
                self._cascade, images, worst[chosen], batch.labels[chosen]
            )
        return rows

    def _note_stages(self, stages: Sequence[PlannedAttack]) -> None:
        self.stages += [stage.name for stage in stages if stage.name not in self.stages]

    def _name(self, phase: str) -> str:
        """Stored work holds only for the surrogates that it followed, and if it kept the images that are wanted."""
        return f"{phase}-{digest(list(self._plan.surrogates.by_name), self._kept and str(self._kept.folder))[:6]}"
