"""Signs of gradient masking (after Athalye, Carlini and Wagner, 2018), judged from an audit's records."""

import math
from collections.abc import Sequence
from itertools import combinations

import pandas as pd

from robench.core.flags import MAX_P, MEANINGS, MIN_GAIN, MISSES, MOST_MISMATCH, NO_GRADIENT, Check
from robench.evaluation.audit.cascade import gain_column
from robench.evaluation.audit.probes import mismatch_column
from robench.evaluation.audit.stages import Plan
from robench.evaluation.surrogates import OWN
from robench.results.statistics import sign_test

MUCH_LEFT = 0.1  # of the clean margin
FEWEST_PATHS = 3  # broken images, for a median of what the gradient explains


class Evidence:
    """An audit's records so far. The columns of the probes are read only on the images that those attacked."""

    def __init__(self, rows: pd.DataFrame, plan: Plan) -> None:
        self.rows = rows
        self.plan = plan
        self.under_test = plan.surrogates.under_test
        self.probed = rows[rows["attacked"]]
        self.count = len(self.probed)

    def checks(self) -> list[Check]:
        surrogates = self.plan.surrogates
        if self.under_test.is_black_box:
            return [self._no_gradient(), *self._outputs(), *([self._black_box()] if surrogates.transfers else [])]
        adaptive = [name for name in surrogates.by_name if name not in (OWN, *surrogates.transfers)]
        return [
            self._zero_gradients(),
            self._saturated_logits(),
            self._nan_gradients(),
            *self._outputs(),
            self._hard_steps(),
            self._gradient_misses(),
            self._one_step(),
            self._black_box(),
            self._surrogates("adaptive beats white-box", adaptive, "no surrogate did better in a trial"),
            self._surrogates("transfer beats white-box", surrogates.transfers, "no model to transfer from was given"),
            self._curve(),
            self._unbounded(),
        ]

    def is_unknown(self) -> bool:
        """Return whether even the best gradient fails, so that the survivors show nothing."""
        if self.under_test.is_black_box:
            fails = not self._smallest_mismatch()[0] <= MOST_MISMATCH and bool(self.plan.threat.eps)
        else:
            fails = self._left("survives every unbounded search") >= max(2, 0.1 * self.count)
        loses_to_queries = self._broken_without_gradients() >= max(3, 0.05 * len(self.rows))
        return bool(self.rows["correct"].any()) and (fails or loses_to_queries)

    def _left(self, column: str) -> int:
        return int(self.probed[column].sum())

    def _broken_without_gradients(self) -> int:
        """The self-check starts where the gradients ended, so it counts only where they had left much to do."""
        broken_by = self.rows["broken_by"]
        count = broken_by.isin([stage.name for stage in self.plan.thorough() if not stage.attack.uses_gradients]).sum()
        for stage in self.plan.self_check():
            if not stage.attack.uses_gradients and gain_column(stage) in self.rows:
                count += ((broken_by == stage.name) & (self.rows[gain_column(stage)] > MUCH_LEFT)).sum()
        return int(count)

    def _beats(self, challenger: str, holder: str) -> bool:
        """Return whether the attack of one column of survivors breaks clearly more images than that of another."""
        wins = int((self.probed[holder] & ~self.probed[challenger]).sum())
        losses = int((self.probed[challenger] & ~self.probed[holder]).sum())
        return wins - losses >= MIN_GAIN * self.count and sign_test(wins, losses) < MAX_P

    def _of_probes(self, name: str, flagged: bool, evidence: str) -> Check:
        if not self.count:
            return _not_applicable(name, "no probed image is classified correctly")
        return _verdict(name, flagged, evidence)

    def _smallest_mismatch(self) -> tuple[float, str]:
        """Return the median mismatch of the model to transfer from that is most like this one, and its name."""
        medians = {name: self.probed[mismatch_column(name)].median() for name in self.plan.surrogates.transfers}
        return min(((value, name) for name, value in medians.items() if pd.notna(value)), default=(math.inf, ""))

    def _no_gradient(self) -> Check:
        mismatch, name = self._smallest_mismatch()
        evidence = f"{self.under_test.why_black_box}; "
        if not self.plan.surrogates.transfers:
            evidence += "no model to transfer from was given"
        elif not name:
            evidence += "its scores do not follow those of any model to transfer from"
        else:
            verdict = "a close copy" if mismatch <= MOST_MISMATCH else "no close copy"
            other = name.removeprefix("transfer from ")
            evidence += f"{other} is {verdict}, since an attack moves their logits {mismatch:.0%} differently"
        return _verdict(NO_GRADIENT, True, evidence)

    def _zero_gradients(self) -> Check:
        flat = self._left("zero_margin_gradient")
        evidence = f"the logits have no gradient on {flat} of {self.count} images"
        return self._of_probes("zero gradients", flat > 0.01 * self.count, evidence)

    def _saturated_logits(self) -> Check:
        saturated = int((self.probed["zero_gradient"] & ~self.probed["zero_margin_gradient"]).sum())
        evidence = (
            f"cross-entropy alone has no gradient on {saturated} of {self.count} images; "
            f"the logits span {self.rows['logit_range'].median():.3g}"
        )
        return self._of_probes("saturated logits", saturated > 0.01 * self.count, evidence)

    def _nan_gradients(self) -> Check:
        faulty = self._left("nan_gradient")
        return self._of_probes(
            "NaN gradients", faulty > 0, f"the gradient is not finite on {faulty} of {self.count} images"
        )

    def _outputs(self) -> list[Check]:
        traits = self.under_test.traits
        repeats = f"repeated passes over the same images {'agree' if traits.deterministic else 'differ'}"
        kind = f"the outputs look like {traits.outputs}"
        in_company = (
            f"an image's outputs {'stay the same' if traits.batch_independent else 'change'} beside other images"
        )
        return [
            _verdict("random outputs", not traits.deterministic, repeats),
            _verdict("probabilities", traits.outputs == "probabilities", kind),
            _verdict("sigmoid outputs", traits.outputs == "sigmoids", kind),
            _verdict("outputs depend on the batch", not traits.batch_independent, in_company),
        ]

    def _hard_steps(self) -> Check:
        name = "hard steps hide the gradient"
        explained = self.rows["explained"].dropna()
        if len(explained) < FEWEST_PATHS:
            return _not_applicable(name, "too few images were broken, or the gradient is random or not finite")
        evidence = (
            f"the gradient explains {explained.median():.0%} of the logits' change on {len(explained)} broken images"
        )
        return _verdict(name, explained.median() < 0.5, evidence)

    def _gradient_misses(self) -> Check:
        misses = MISSES in self.under_test.gradient_flags
        has_a_gradient = self._left("zero_margin_gradient") < self.count  # or "zero gradients" says it all
        how = "falls short of" if misses else "is not seen to miss any of"
        return self._of_probes(
            MISSES, misses and has_a_gradient, f"between two images, the gradient {how} the logits' change"
        )

    def _one_step(self) -> Check:
        one, many = "survives one step", "survives many steps"
        evidence = f"of {self.count} images, one step leaves {self._left(one)} and many {self._left(many)}"
        return self._of_probes("one step beats many", self._beats(one, many), evidence)

    def _black_box(self) -> Check:
        broken = self._broken_without_gradients()
        left_by_gradients = broken + int(self.rows["correct"].sum())
        evidence = f"attacks without a gradient broke {broken} of the {left_by_gradients} images that gradients left"
        return self._of_probes("black-box beats white-box", broken >= max(2, 0.01 * len(self.rows)), evidence)

    def _surrogates(self, name: str, surrogates: Sequence[str], why_none: str) -> Check:
        if not surrogates:
            return _not_applicable(name, why_none)
        own = "survives many steps"
        best = min(surrogates, key=lambda surrogate: self._left(f"survives {surrogate}"))
        evidence = (
            f"of {self.count} images, {best} leaves {self._left(f'survives {best}')}, "
            f"and the same attack on the model's own gradient {self._left(own)}"
        )
        return self._of_probes(name, any(self._beats(f"survives {each}", own) for each in surrogates), evidence)

    def _curve(self) -> Check:
        columns = [name for name in self.rows.columns if name.startswith("survives curve")]
        left = [self._left(column) for column in columns]
        rises = any(self._beats(smaller, larger) for smaller, larger in combinations(columns, 2))
        peak = max(left) if len(left) > 1 else self.count
        stays = left[-1] > 1 and left[-1] >= 0.9 * peak and left[-1] >= 0.1 * self.count
        evidence = f"of {self.count} images, growing epsilons leave {', '.join(map(str, left))}"
        return self._of_probes("accuracy does not fall with epsilon", rises or stays, evidence)

    def _unbounded(self) -> Check:
        left = self._left("survives unbounded")
        evidence = f"{left} of {self.count} images survive an attack that may change every pixel freely"
        return self._of_probes("unbounded attack fails", left >= max(2, 0.05 * self.count), evidence)


def _verdict(name: str, flagged: bool, evidence: str) -> Check:
    return Check(name, "flag" if flagged else "pass", evidence, MEANINGS[name].advice)


def _not_applicable(name: str, reason: str) -> Check:
    return Check(name, "n/a", reason, MEANINGS[name].advice)
