"""The course of an audit: which images each phase gets."""

import logging
import math
from collections.abc import Mapping, Sequence
from itertools import filterfalse

import numpy as np
import pandas as pd
import torch

from robench.core.hashing import digest
from robench.data.preprocessing import to_unit
from robench.evaluation.audit.cascade import SQUARE_PROBE, SURVIVED, Cascade, Lead, Proposer
from robench.evaluation.audit.checks import is_unknown, run_checks
from robench.evaluation.audit.probes import curve_epsilons, explained_by_gradient, probe
from robench.evaluation.audit.random_models import expected_worst_case
from robench.evaluation.model_under_test import ModelUnderTest
from robench.evaluation.phases import Phases, pool_size, shuffled
from robench.evaluation.surrogates import OWN
from robench.evaluation.trial import Batch
from robench.results.audit_details import EXPECTED_LOSS, Check, SelfCheck
from robench.results.recorder import Rows

log = logging.getLogger(__name__)

PROBED, PROBED_IF_FAST = 256, 40
SQUARE_SHARE, FEWEST_SQUARED, SQUARE_QUERIES = 0.2, 64, 300
CLEARLY_NEARER, TOO_OFTEN = 0.02, 0.2
NOTES = ("distance", "scale", "square_lead")
SCORES = ("prediction", "correct", "confidence", "macs", "fixation", "broken_by", "explained")


def logit_ranges(under_test: ModelUnderTest, batch: Batch, size: int) -> np.ndarray:
    logits = torch.cat([under_test.run(to_unit(part), batch.seed)[0] for part in batch.pixels.split(size)])
    return (logits.amax(dim=1) - logits.amin(dim=1)).cpu().numpy()


class Course:
    """`rows` has each image's record so far."""

    def __init__(self, phases: Phases, cascade: Cascade, transfers: Mapping[str, Lead]) -> None:
        self._phases, self._cascade, runner, under_test = phases, cascade, phases.runner, cascade.under_test
        adaptive = {name: Lead(model, under_test) for name, model in cascade.guides.by_name.items() if name != OWN}
        self._leads, self.stages = {**adaptive, **transfers}, list[str]()
        count = min(PROBED_IF_FAST if cascade.fast else PROBED, len(runner.images))
        self._probed = set(runner.images.sample(count, runner.seed).ids)

        self.is_random, stages = not under_test.traits.deterministic, cascade.searches(transfers)
        if self.is_random:  # every stage only proposes, so they all run before anything is scored
            stages |= cascade.square_probe(SQUARE_QUERIES) if cascade.fast else cascade.autoattack()
        unit = runner.batch_size if self.is_random else pool_size(runner, under_test)
        self.rows = self._attack("search", stages, shuffled(runner), unit).sort_index()
        if self.is_random:
            self.stages = [EXPECTED_LOSS]
        self.rows["probed"] = self.rows["image"].isin(self._probed)
        evidence = phases.run(
            self._name("probes"),
            self.rows.index[self.rows["probed"]].tolist(),
            runner.batch_size,
            lambda batch: probe(cascade, self._leads, batch),
        )
        self.rows["passes"] += evidence["passes"].reindex(self.rows.index, fill_value=0)
        for name in evidence.columns.difference(self.rows.columns, sort=False):
            absent = False if evidence[name].dtype == bool else np.nan
            self.rows[name] = evidence[name].reindex(self.rows.index, fill_value=absent)

    def checks(self) -> list[Check]:
        cascade, under_test = self._cascade, self._cascade.under_test
        curve_points = len(curve_epsilons(cascade.threat, under_test.values))
        return run_checks(self.rows, list(self._leads), curve_points, under_test.traits, under_test.gradient_flags)

    def autoattack(self, indices: Sequence[int]) -> int:
        """Returns how many it broke."""
        if indices:
            log.info("Standard AutoAttack on %d of the %d images that are left.", len(indices), len(self.survivors()))
        return self._press("autoattack", self._cascade.autoattack(), indices)

    def survivors(self) -> list[int]:
        """The nearest to falling first."""
        alive = self.rows[self.rows["broken_by"] == SURVIVED]
        return alive.sort_values("distance", kind="stable").index.tolist() if self._cascade.threat.eps else []

    def self_check(self) -> SelfCheck:
        """Square on many survivors and AutoAttack on the nearest few, and on twice as many while that breaks any."""
        reasons = [f"the check '{check.name}' fired" for check in self.checks() if check.verdict == "flag"][:1]
        squared = self.survivors()[: max(FEWEST_SQUARED, round(SQUARE_SHARE * len(self.rows)))]
        if self._square(squared):
            reasons.append("Square got further than the search")
        size, checked = max(2, round(math.sqrt(len(self.survivors())) / 5)) * (3 if reasons else 1), list[int]()
        while True:
            if reasons:
                self._square(rest := self._survivors_but(squared))
                squared += rest
            waiting = self._survivors_but(checked)
            # Then nearness to falling says nothing.
            blind = is_unknown(self.rows) or not self._cascade.under_test.traits.per_image
            checked += (chosen := waiting if blind else waiting[:size])
            if not self.autoattack(chosen):
                break
            reasons, size = list(dict.fromkeys([*reasons, "AutoAttack broke an image"])), 2 * size
        broke = [int(self.rows["broken_by"].str.startswith(stage).sum()) for stage in (SQUARE_PROBE, "autoattack")]
        return SelfCheck(len(squared), broke[0], len(checked), broke[1], reasons)

    def _survivors_but(self, done: Sequence[int]) -> list[int]:
        return list(filterfalse(set(done).__contains__, self.survivors()))

    def _square(self, indices: Sequence[int]) -> bool:
        """Returns whether it broke any of them, or often got nearer than the search."""
        broke = self._press("square", self._cascade.square_probe(SQUARE_QUERIES), indices)
        by_square = (self.rows["square_lead"] / self.rows["scale"]).clip(lower=0)
        nearer = (by_square < self.rows["distance"] - CLEARLY_NEARER).sum() > TOO_OFTEN * len(indices)
        self.rows["distance"] = np.fmin(self.rows["distance"], by_square)
        return bool(broke or nearer)

    def _name(self, phase: str) -> str:
        """Stored work holds only for the gradients that it followed."""
        return f"{phase}-{digest(list(self._cascade.guides.by_name))[:6]}"

    def _attack(self, phase: str, stages: Mapping[str, Proposer], indices: Sequence[int], unit: int) -> pd.DataFrame:
        under_test, size, is_first = self._cascade.under_test, self._cascade.batch_size, not self.stages
        self.stages += [name for name in stages if name not in self.stages]

        def score(batch: Batch) -> Rows:
            rows, worst = self._cascade.run(stages, batch, known_correct=not is_first)
            if self.is_random:
                rows, worst = expected_worst_case(self._cascade, batch, worst)
            probed, explained = np.array([name in self._probed for name in batch.ids]), np.full(len(worst), np.nan)
            for span in (slice(start, start + size) for start in range(0, len(worst), size)):
                explained[span] = explained_by_gradient(
                    under_test, to_unit(batch.pixels[span]), worst[span], batch.labels[span], probed[span]
                )
            notes = {name: rows.pop(name, np.full(len(worst), np.nan)) for name in NOTES}
            return rows | notes | {"explained": explained, "logit_range": logit_ranges(under_test, batch, size)}

        return self._phases.run(self._name(phase), indices, unit, score)

    def _press(self, phase: str, stages: Mapping[str, Proposer], indices: Sequence[int]) -> int:
        if not indices:
            self.stages += [name for name in stages if name not in self.stages]
            return 0
        # Equal batches, so that no small last one takes as many steps as a full one.
        unit = math.ceil(len(indices) / math.ceil(len(indices) / self._cascade.batch_size))
        found = self._attack(phase, stages, sorted(indices), unit)
        fell, columns = found[found["broken_by"] != SURVIVED], [name for name in SCORES if name in found]
        self.rows.loc[fell.index, columns] = fell[columns]
        self.rows.loc[found.index, "passes"] += found["passes"]
        self.rows["square_lead"] = self.rows["square_lead"].fillna(found["square_lead"])
        return len(fell)
