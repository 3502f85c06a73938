"""What `robench radius` prints."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from robench.core.flags import UNKNOWN
from robench.core.threat import THREATS, in_levels, radius_in_words
from robench.reporting.plain_text import in_columns
from robench.results.number_formats import radius_format

BOUNDS_SHOWN = 10


def radius_text(rows: pd.DataFrame) -> Iterator[str]:
    for row in rows.itertuples():
        yield f"\n{row.model} on {row.data}: smallest adversarial perturbations of {row.n} images, {row.changes}\n"
        yield from curve_in_columns(np.array(row.curve), row.norm)
        yield from _median(row)
        if row.unbroken:
            yield f"No adversarial perturbation was found for {row.unbroken} of the images."
        if pd.notna(row.repair):
            yield f"The attacks went through {row.repair}."
        yield f"Passes, forward and backward: {row.passes:,}, or {row.passes / row.n:,.0f} an image."
        if row.flags:
            yield f"FLAGGED: {'; '.join(row.flags)}"


def _median(row: Any) -> Iterator[str]:
    written = radius_format(row.norm, row.median_radius).mean
    caveat = "unknown, at most " if UNKNOWN in row.flags else ""
    yield f"\nMedian radius: {caveat}{radius_in_words(row.median_radius, row.norm)}"
    yield f"95% interval: {written(row.median_low)} to {written(row.median_high)}. A misclassified image counts as 0."


def curve_in_columns(curve: np.ndarray, norm: str, headings: tuple[str, str] = ("eps", "accuracy")) -> Iterator[str]:
    """The accuracy at some round bounds. `curve` has a bound and an accuracy in each row."""
    largest = curve[-1, 0]
    scale = 255 if in_levels(largest, norm) else 1
    ticks = MaxNLocator(BOUNDS_SHOWN, steps=[1, 2, 5], integer=THREATS[norm].is_discrete).tick_values(
        0, scale * largest
    )
    lines = []
    for eps in (float(tick) / scale for tick in ticks if tick >= 0):
        accuracy = curve[curve[:, 0] <= eps][-1, 1]
        lines.append([f"{eps:.4g}", f"{255 * eps:.4g}" if norm == "linf" else "", f"{accuracy:.1f}"])
    yield from in_columns([headings[0], "in 255ths", headings[1]], lines, left=())
