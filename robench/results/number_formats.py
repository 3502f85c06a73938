"""How the numbers of a column are written."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from robench.core.threat import in_levels


@dataclass(frozen=True)
class NumberFormat:
    mean: Callable[[float], str]
    precise_below: float = 0
    """A smaller mean has its standard deviation written like itself, and not with two decimals."""

    def deviation(self, mean: float, std: float | None) -> str:
        if std is None:
            return ""
        return self.mean(std) if abs(mean) < self.precise_below else f"{std:.2f}"

    def signed(self, value: float) -> str:
        """For a difference."""
        text = self.mean(value)
        return text if text.startswith(("-", "+")) else f"+{text}"


def three_digits(value: float) -> str:
    return np.format_float_positional(value, precision=3, fractional=False, trim="-")


PERCENT = NumberFormat("{:.1f}".format)
RATIO = NumberFormat("{:.2f}".format)
COUNT = NumberFormat("{:.0f}".format)
CHANGE = NumberFormat(lambda value: f"{value:+.2f}" if value else "0")
COST = NumberFormat(lambda value: f"{value:.2f}" if abs(value) >= 0.1 else f"{value:.4f}", precise_below=0.1)
THREE_DIGITS = NumberFormat(three_digits, precise_below=np.inf)
GREY_LEVELS = NumberFormat(lambda value: f"{three_digits(255 * value)}/255", precise_below=np.inf)
P_VALUE = NumberFormat(lambda value: f"{value:.3f}" if value >= 0.001 else "<0.001")


def radius_format(norm: str, largest: float) -> NumberFormat:
    """In 255ths, where people would give radii up to `largest` in that way."""
    return GREY_LEVELS if in_levels(largest, norm) else THREE_DIGITS
