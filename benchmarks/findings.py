"""The figures of docs/findings.md, by the rules that model_zoo/studies/imagenette-64.toml fixed in advance.

Usage: python -m benchmarks.findings [WORKSPACE]

Without a workspace, it reads the records in reports/imagenette.
"""

import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
from scipy import special

import robench
from benchmarks.study_records import DATA, unpacked
from robench.auditing.plan import OWN
from robench.auditing.pool import MISCLASSIFIED
from robench.core.workspace import Workspace
from robench.results.current import read_all_sets, require_results
from robench.results.radii import radii_of
from robench.results.statistics import Z95, Difference, mean_difference, seed_difference
from robench.results.store import Result

FDT, DEIT = "fdt-nano-b0.5", "deit-nano"
PGD_FDT, PGD_DEIT = "fdt-nano-pgd-b0.5", "deit-nano-pgd"
TINTED = f"{FDT}-tinted", f"{DEIT}-tinted"
BUDGETS = {"FDT 0.2": "fdt-nano-b0.2", "FDT 1.0": "fdt-nano-b1.0"}
PGD_EPS = 4 / 255
ATTACKS, CORRUPTIONS = "mean of 13 attacks", "mean of 75 corruption cells"
AUDIT = "worst_case (linf 1.5/255, fast)"
ADAPTIVE_RADIUS = "mean radius (linf)"
RADII = {"The model's own gradients": "mean radius (linf, own gradients)", "Adaptive gradients": ADAPTIVE_RADIUS}
RADIUS_ROWS = {f"Radius: {title.lower()}": name for title, name in RADII.items()}
MEANS = {"Mean of the 75 corruption cells": CORRUPTIONS, "Mean of the 13 attacks": ATTACKS}
ACCURACIES = {"Clean": "clean", **MEANS, "Audit at 1.5/255": AUDIT}
HEADINGS = ("Images", "DeiT", "FDT 0.5", "Gain (95% interval)", "Detectable")
LEAST_SAVING = 30
# A true effect of this many half-widths gives an interval above zero four times in five.
DETECTABLE = 1 + float(special.ndtri(0.8)) / Z95

SeedTest = Callable[[np.ndarray, np.ndarray], Difference | None]


@dataclass(frozen=True)
class Effect:
    images: int
    value: float
    baseline: float
    half_width: float
    """Of the 95% interval over images and seeds together."""

    @classmethod
    def of(cls, row: pd.Series, scale: float = 1) -> Self:
        """From a row of `robench.compare`."""
        widths = (row[f"{over}_high"] - row[f"{over}_low"] for over in ("images", "seeds"))
        return cls(row["n"], scale * row["first"], scale * row["second"], scale * _half_of_both(widths))

    @classmethod
    def between(cls, a: np.ndarray, b: np.ndarray, over_seeds: SeedTest = seed_difference) -> Self:
        """From values [seeds, images], of which `b` is the baseline."""
        tests = mean_difference(a.mean(axis=0), b.mean(axis=0)), over_seeds(a.mean(axis=1), b.mean(axis=1))
        widths = (test.high - test.low if test else math.nan for test in tests)
        return cls(a.shape[1], a.mean(), b.mean(), _half_of_both(widths))

    @property
    def gain(self) -> float:
        """In percent of the baseline, like the paper's."""
        return 100 * (self.value / self.baseline - 1)

    @property
    def margin(self) -> float:
        return 100 * self.half_width / self.baseline

    @property
    def interval(self) -> str:
        return f"{self.gain:+.1f}% ({self.gain - self.margin:+.1f} to {self.gain + self.margin:+.1f})"

    def cells(self, digits: int = 1) -> list[str]:
        return [*self._both(digits), self.interval, f"{DETECTABLE * self.margin:.1f}%"]

    def change(self, digits: int = 1) -> list[str]:
        """With a difference in place of the gain, for baselines too near zero to divide by."""
        change = self.value - self.baseline
        middle, low, high = (f"{change + side * self.half_width:+.{digits}f}" for side in (0, -1, 1))
        return [*self._both(digits), f"{middle} ({low} to {high})"]

    def _both(self, digits: int) -> list[str]:
        return [f"{self.images:,}", f"{self.baseline:.{digits}f}", f"{self.value:.{digits}f}"]


def _half_of_both(widths: Iterable[float]) -> float:
    return math.hypot(*widths) / 2


def verdict_on_gain(effect: Effect, published: float) -> str:
    if published > effect.gain + effect.margin:
        return "Refuted"
    return "Supported" if effect.gain > effect.margin else "Undecided"


def verdict_on_saving(effect: Effect) -> str:
    if abs(-effect.gain - LEAST_SAVING) <= effect.margin:
        return "Undecided"
    return "Supported" if -effect.gain > LEAST_SAVING else "Refuted"


@cache
def compared(root: Path, first: str, second: str) -> pd.DataFrame:
    return robench.compare(first, second, DATA, root=root).set_index("condition")


@cache
def results_of(root: Path, configuration: str) -> list[Result]:
    return require_results(configuration, list(read_all_sets(Workspace.at(root), DATA)))


def millions_of_macs(root: Path, configuration: str = FDT) -> Effect:
    fdt, deit = (
        np.stack([r.columns("macs")["macs"] / 1e6 for r in results_of(root, name) if _is_whole_clean(r)])
        for name in (configuration, DEIT)
    )
    return Effect.between(fdt, deit)


def _is_whole_clean(result: Result) -> bool:
    sample = result.identity.sample
    return result.identity.condition.kind == "clean" and sample.count == sample.available


def claims(root: Path) -> str:
    plain, macs = compared(root, FDT, DEIT), millions_of_macs(root)
    gains = {
        "Mean of the 13 attacks": (plain.loc[ATTACKS], 27),
        "After tinted training": (compared(root, *TINTED).loc["clean"], 6),
        "Mean of the 75 corruption cells": (plain.loc[CORRUPTIONS], 3),
    }
    rows = [["Millions of MACs", *macs.cells(), "-34%", verdict_on_saving(macs)]]
    for title, (row, published) in gains.items():
        rows.append([title, *Effect.of(row).cells(), f"{published:+}%", verdict_on_gain(Effect.of(row), published)])
    return markdown(["Claim", *HEADINGS, "Published", "Verdict"], rows)


def gain_rows(table: pd.DataFrame, measures: Mapping[str, str], scale: float = 1, digits: int = 1) -> list[list[str]]:
    return [[title, *Effect.of(table.loc[name], scale).cells(digits)] for title, name in measures.items()]


def radii(root: Path) -> str:
    rows = gain_rows(compared(root, FDT, DEIT), RADII, scale=255, digits=3)
    return markdown(["Mean radius, in 1/255", *HEADINGS], rows)


def audits(root: Path) -> str:
    """The audit's first search follows the model's own gradient, and its later ones the gates."""
    fdt, deit = (
        np.stack([r.columns("broken_by")["broken_by"] for r in results_of(root, name) if r.details.audit])
        for name in (FDT, DEIT)
    )
    own = Effect.between(*(100.0 * ~np.isin(stages, (MISCLASSIFIED, OWN)) for stages in (fdt, deit)))
    whole = Effect.of(compared(root, FDT, DEIT).loc[AUDIT])
    rows = [
        ["After the search with the model's own gradients", *own.cells()],
        ["After the whole audit", *whole.cells()],
    ]
    return markdown(["Accuracy at 1.5/255", *HEADINGS], rows)


def found_radii(root: Path, configuration: str, own_gradients: bool = False) -> np.ndarray:
    """[seeds, images]"""
    results = (r for r in results_of(root, configuration) if r.details.radii)
    return np.stack([radii_of(r) for r in results if r.identity.condition.settings["own_gradients"] == own_gradients])


def hidden_by_the_gates(root: Path, configuration: str = FDT) -> str:
    """The same weights under both searches, so here the seeds are paired too."""
    adaptive, own = (found_radii(root, configuration, own_gradients) for own_gradients in (False, True))
    effect = Effect.between(adaptive, own, mean_difference)
    return f"{-effect.gain:.1f}% ({-effect.gain - effect.margin:z.1f} to {-effect.gain + effect.margin:.1f})"


def bought_by_pgd(root: Path) -> str:
    table = compared(root, PGD_DEIT, DEIT)
    rows = [[title, *Effect.of(table.loc[name]).change()] for title, name in ACCURACIES.items()]
    unbroken = Effect.between(*(100.0 * (found_radii(root, name) > PGD_EPS) for name in (PGD_DEIT, DEIT)))
    rows.append(["Radius above 4/255", *unbroken.change()])
    rows.append(["Mean radius, in 1/255", *Effect.of(table.loc[ADAPTIVE_RADIUS], 255).change(2)])
    return markdown(["DeiT", "Images", "Plain", "PGD-trained", "Difference (95% interval)"], rows)


def both_under_pgd(root: Path) -> str:
    table = compared(root, PGD_FDT, PGD_DEIT)
    rows = gain_rows(table, ACCURACIES) + gain_rows(table, RADIUS_ROWS, scale=255, digits=2)
    return markdown(["Both PGD-trained", *HEADINGS], rows)


def hidden_after_pgd(root: Path) -> str:
    return hidden_by_the_gates(root, PGD_FDT)


def tinted(root: Path) -> str:
    rows = gain_rows(compared(root, *TINTED), MEANS)
    return markdown(["After tinted training", *HEADINGS], rows)


def budgets(root: Path) -> str:
    measures = {"Clean": "clean", **MEANS, **RADIUS_ROWS}
    tables = [compared(root, name, DEIT) for name in BUDGETS.values()]
    rows = [
        ["MACs", *(millions_of_macs(root, name).interval for name in BUDGETS.values())],
        *([title, *(Effect.of(table.loc[name]).interval for table in tables)] for title, name in measures.items()),
        ["Share of the radius that the gates hide", *(hidden_by_the_gates(root, name) for name in BUDGETS.values())],
    ]
    return markdown(["Gain over DeiT (95% interval)", *BUDGETS], rows)


def markdown(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (headings, *rows)]
    return "\n".join([lines[0], "|---" * len(headings) + "|", *lines[1:]])


FINDINGS = (
    *(claims, radii, audits, hidden_by_the_gates, tinted),
    *(budgets, bought_by_pgd, both_under_pgd, hidden_after_pgd),
)

if __name__ == "__main__":
    with nullcontext(Path(sys.argv[1])) if sys.argv[1:] else unpacked() as workspace:
        print(*(find(workspace) for find in FINDINGS), sep="\n\n")
