"""A threat model: how far an attacker may move an image."""

import math
import re
from dataclasses import dataclass
from typing import Self

from robench.core.errors import RobenchError, unknown

DEFAULT_EPS = {"linf": 4 / 255, "l2": 0.5}
NORM_NAMES = tuple(DEFAULT_EPS)


@dataclass(frozen=True)
class Threat:
    norm: str
    eps: float

    @classmethod
    def parse(cls, norm: str, eps: float | str | None) -> Self:
        if (norm := norm.lower()) not in NORM_NAMES:
            raise unknown("norm", norm, NORM_NAMES)
        return cls(norm, DEFAULT_EPS[norm] if eps is None else parse_eps(eps, norm))

    def __str__(self) -> str:
        return as_people_write(self.keyed)

    @property
    def keyed(self) -> str:
        return f"{self.norm} {keyed_eps(self.eps, self.norm)}"


def parse_eps(value: float | str, norm: str = "linf", keyword: str = "eps") -> float:
    try:
        top, slash, bottom = str(value).partition("/")
        eps = float(top) / (float(bottom) if slash else 1)
    except (ValueError, ZeroDivisionError) as error:
        raise RobenchError(f"`{keyword}=` takes a number or a fraction such as 8/255, not '{value}'.") from error
    if not math.isfinite(eps) or eps < 0:
        raise RobenchError(f"`{keyword}=` must be 0 or more, not {value}.")
    if norm == "linf" and eps >= 1 and not (slash and eps == 1):
        raise RobenchError(
            f"`{keyword}={value}` would allow any image, since pixels lie in [0, 1]. Did you mean {eps:g}/255?"
        )
    return eps


def format_eps(eps: float, norm: str | None) -> str:
    """In 255ths where that is how people would write it."""
    return as_people_write(keyed_eps(eps, norm))


def as_people_write(text: str) -> str:
    """With 0.1 for 25.5/255, and likewise for each bound that is a round decimal."""

    def shortest(fraction: re.Match[str]) -> str:
        decimal = round(eps := float(fraction[1]) / 255, 3)
        return f"{decimal:g}" if 0 < decimal < 1 and math.isclose(decimal, eps, rel_tol=1e-9) else fraction[0]

    return re.sub(r"(?:(?<=eps=)|(?<=alpha=)|(?<=linf )|^)(\d+(?:\.\d+)?)/255", shortest, text)


def keyed_eps(eps: float, norm: str | None) -> str:
    """The spelling in `Condition.changes`, which is part of the keys of stored results."""
    levels = eps * 255
    return f"{levels:g}/255" if norm == "linf" and eps and abs(levels * 40 - round(levels * 40)) < 1e-9 else f"{eps:g}"


def in_levels(largest: float, norm: str) -> bool:
    """Whether people would give bounds up to this one in 255ths."""
    return norm == "linf" and largest < 0.125


def radius_in_words(radius: float, norm: str) -> str:
    return f"{radius:.4g}" + (f" ({255 * radius:.3g}/255)" if norm == "linf" else "")


def exact_eps(eps: float) -> str:
    """The shortest spelling that gives this very number again, whatever the norm."""
    in_255ths = f"{eps * 255:g}/255"
    return repr(eps) if len(repr(eps)) <= len(in_255ths) or parse_eps(in_255ths, "l2") != eps else in_255ths
