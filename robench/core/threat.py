"""Threat models: what an attacker may do to an image, and how a bound on that is read and spelled.

A `ThreatKind` is a geometry, such as L-infinity. Each is one file in `robench/threats/`. A `Threat` is a kind with a
bound. Tables and `--help` use both, so neither imports torch: they work through the methods of the tensors they get.
"""

from __future__ import annotations

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from robench.core.errors import RobenchError, unknown
from robench.core.keywords import one_or_more
from robench.core.registry import Registry

if TYPE_CHECKING:
    from torch import Tensor

Shape = Sequence[int]
"""Of one image: channels, height and width."""

DEFAULT_KIND = "linf"
PATCH = "patch"
UNION = "union"
"""Of several threats, as conditions and users name it."""
ROUNDING = 1e-9  # the relative difference below which two bounds are the same, as 25.5/255 and 0.1 are


@dataclass(frozen=True)
class Extent:
    """The largest that any perturbation within a threat can be, by each measure.

    Every kind describes itself in these terms, so that one can tell whether it contains another without knowing it.
    """

    linf: float
    l2: float
    l1: float
    pixels: int
    """How many pixels it can change, each in any of its channels."""
    side: int
    """Of the smallest square that holds the changed pixels."""


class ThreatKind(ABC):
    """The geometry of a threat model.

    `images` are clean images [N, C, H, W] in [0, 1], and `points` are perturbed versions of them. `eps` and `length`
    are one number, or one for each image in the shape [N, 1, 1, 1].
    """

    name: str
    """As `norm=` takes it, and as results store it."""
    title: str
    """As a sentence spells it."""
    axis_label: str = "Epsilon"
    """For a figure with its bounds along one axis."""
    default_eps: float | None = None
    """None where the user must give a bound."""
    is_sparse: bool = False
    """Whether its strongest perturbations change few pixels by a lot, which takes other starts and steps to find."""
    is_discrete: bool = False
    """Whether its distances are whole numbers. Its methods round a fractional bound down."""

    def check_bound(self, eps: float, typed: str, keyword: str) -> None:
        """Raise a `RobenchError` for a bound that cannot be meant. `eps` is 0 or more, and was written as `typed`."""
        return

    def check_fits(self, eps: float, shape: Shape) -> None:
        """Raise a `RobenchError` for a bound that cannot be meant for images of this shape."""
        return

    def spell(self, eps: float) -> str:
        """Return the bound as the keys of stored results hold it. This must never change."""
        return f"{eps:g}"

    def describe(self, bound: str) -> str:
        """Return what it allows within a bound that is spelled already, for a sentence."""
        return f"{self.title} perturbations of at most {bound}"

    @abstractmethod
    def diameter(self, shape: Shape) -> float:
        """Return the distance from a black image to a white one, which is the bound that allows any image."""

    @abstractmethod
    def extent(self, eps: float, shape: Shape) -> Extent:
        """Return how large a perturbation within the positive bound `eps` can be."""

    @abstractmethod
    def bound_around(self, extent: Extent) -> float:
        """Return the smallest bound of this kind that allows every perturbation of that extent."""

    @abstractmethod
    def distance(self, points: Tensor, images: Tensor) -> Tensor:
        """Return how far each point is from its image, as a tensor [N]."""

    @abstractmethod
    def project(self, points: Tensor, images: Tensor, eps: Tensor | float) -> Tensor:
        """Return a point near each of `points` that lies both within `eps` of its image and in [0, 1]."""

    @abstractmethod
    def steepest(self, gradient: Tensor, points: Tensor) -> Tensor:
        """Return the change of length 1 that follows `gradient` best.

        A sparse kind needs `points`, so as not to spend its length on values that are at 0 or 1 already.
        """

    def step(
        self, points: Tensor, gradient: Tensor, images: Tensor, eps: Tensor | float, length: Tensor | float
    ) -> Tensor:
        """Take one step of projected gradient ascent, of `length` in the units of `eps`.

        Every search moves through this method, so a kind for which that is not the best step can override it.
        """
        return self.project(points + length * self.steepest(gradient, points), images, eps)

    def descent_within(self, images: Tensor, eps: Tensor | float) -> Callable[[Tensor, Tensor, Any], Tensor]:
        """Return a step against the gradient, from (points, gradient, length), for many within the same bound."""
        return lambda points, gradient, length: self.step(points, -gradient, images, eps, length)

    def random_point(self, images: Tensor, eps: Tensor | float) -> Tensor:
        """Return a random start within `eps` of each image, drawn from the global generator."""
        noise = 2 * images.new_empty(images.shape).uniform_() - 1
        return self.project(images + eps * noise, images, eps)

    def random_neighbour(self, points: Tensor, images: Tensor, eps: float, shares: Tensor) -> Tensor:
        """Return each point with about a share [N, 1, 1, 1] of its perturbation drawn anew, for a random search.

        As in the Square attack, that is a square window in which each channel moves up or down as one.
        """
        count, channels, height, width = images.shape
        window = _random_spans(height, shares).mT & _random_spans(width, shares)
        signs = images.new_empty(count, channels, 1, 1).normal_().sign()
        redrawn = images + signs * eps / self.diameter(images.shape[1:])
        return self.project(redrawn.where(window, points), images, eps)


def _random_spans(size: int, shares: Tensor) -> Tensor:
    """Return a mask [N, 1, 1, size] with one run of places in each row: a side of a square of that share."""
    lengths = (size * shares.sqrt()).round().clamp(1, size)
    starts = (shares.new_empty(shares.shape).uniform_() * (size - lengths + 1)).floor()
    places = shares.new_ones(size).cumsum(dim=0) - 1
    return (places >= starts) & (places < starts + lengths)


THREATS: Registry[ThreatKind] = Registry("norm", "robench.threats")


def threat_names() -> list[str]:
    """Return the names that `norm=` takes, with the default first."""
    return sorted((kind.name for kind in THREATS), key=lambda name: (name != DEFAULT_KIND, name))


@dataclass(frozen=True)
class Threat:
    """A kind of threat, by its name, and a bound.

    >>> threat = Threat.parse("linf", "8/255")
    >>> str(threat), threat.contains(Threat("l2", 0.03), shape=(3, 32, 32))
    ('linf 8/255', True)
    """

    norm: str
    eps: float

    @classmethod
    def parse(cls, norm: str, eps: float | str | None) -> Self:
        """Return the threat that a user names, or raise a `RobenchError`. Without `eps` it has its default bound."""
        norm = norm.lower()
        if norm not in THREATS:
            raise unknown("norm", norm, threat_names())
        if eps is not None:
            return cls(norm, parse_eps(eps, norm))
        default = THREATS[norm].default_eps
        if default is None:
            raise RobenchError(f"`norm={norm}` has no usual bound. Give one with `eps=`.")
        return cls(norm, default)

    @property
    def kind(self) -> ThreatKind:
        return THREATS[self.norm]

    def __str__(self) -> str:
        return as_people_write(self.keyed)

    @property
    def keyed(self) -> str:
        """The spelling in the keys of stored results."""
        return f"{self.norm} {keyed_eps(self.eps, self.norm)}"

    @property
    def in_words(self) -> str:
        """The spelling for a sentence, such as "L-infinity perturbations of at most 8/255"."""
        return self.kind.describe(format_eps(self.eps, self.norm))

    def contains(self, other: Threat, shape: Shape) -> bool:
        """Return whether this threat allows every perturbation that `other` allows, on any image of that shape."""
        if other.eps == 0:
            return True
        needed = self.kind.bound_around(other.kind.extent(other.eps, shape))
        return needed <= self.eps * (1 + ROUNDING)

    def distance(self, points: Tensor, images: Tensor) -> Tensor:
        """Return how far each point is from its image."""
        return self.kind.distance(points, images)

    def project(self, points: Tensor, images: Tensor) -> Tensor:
        """Return valid images within the bound. A value that is NaN goes back to the image's."""
        return self.kind.project(images.where(points.isnan(), points.nan_to_num()), images, self.eps)

    def step(self, points: Tensor, gradient: Tensor, images: Tensor, length: float) -> Tensor:
        """Take one step of projected gradient ascent. Values of `gradient` that are not finite count as 0."""
        return self.kind.step(points, gradient.nan_to_num(0, 0, 0), images, self.eps, length)


def parse_eps(value: float | str, norm: str = DEFAULT_KIND, keyword: str = "eps") -> float:
    """Return a bound that is given as a number or a fraction. An error names the setting as `keyword`."""
    try:
        top, slash, bottom = str(value).partition("/")
        eps = float(top) / (float(bottom) if slash else 1)
    except (ValueError, ZeroDivisionError) as error:
        raise RobenchError(f"`{keyword}=` takes a number or a fraction such as 8/255, not '{value}'.") from error
    if not math.isfinite(eps) or eps < 0:
        raise RobenchError(f"`{keyword}=` must be 0 or more, not {value}.")
    THREATS[norm].check_bound(eps, str(value), keyword)
    return eps


def format_eps(eps: float, norm: str | None) -> str:
    """Return a bound for display, in 255ths where that is how people would write it."""
    return as_people_write(keyed_eps(eps, norm))


def as_people_write(text: str) -> str:
    """Return `text` with 0.1 for 25.5/255, and likewise for each bound that is a round decimal."""

    def shortest(fraction: re.Match[str]) -> str:
        eps = float(fraction[1]) / 255
        decimal = round(eps, 3)
        return f"{decimal:g}" if 0 < decimal < 1 and math.isclose(decimal, eps, rel_tol=ROUNDING) else fraction[0]

    return re.sub(r"(?:(?<=eps=)|(?<=alpha=)|(?<=linf )|^)(\d+(?:\.\d+)?)/255", shortest, text)


def keyed_eps(eps: float, norm: str | None) -> str:
    """Return a bound as `Condition.changes` spells it, which is part of the keys of stored results."""
    if norm is not None and norm in THREATS:
        return THREATS[norm].spell(eps)
    return f"{eps:g}"


def in_levels(largest: float, norm: str) -> bool:
    """Return whether people would give bounds up to this one in 255ths."""
    return norm == "linf" and largest < 0.125


def radius_in_words(radius: float, norm: str) -> str:
    """Return a measured radius for display, in L-infinity also in 255ths."""
    return f"{radius:.4g}" + (f" ({255 * radius:.3g}/255)" if norm == "linf" else "")


def exact_eps(eps: float) -> str:
    """Return the shortest spelling that gives this very number again, whatever the norm."""
    in_255ths = f"{eps * 255:g}/255"
    return repr(eps) if len(repr(eps)) <= len(in_255ths) or parse_eps(in_255ths, "l2") != eps else in_255ths


def threats_from(eps: object, norm: str, patch: object) -> list[Threat]:
    """Return the threats that an audit's keywords name, from the smallest bound to the largest."""
    if not (sides := one_or_more(patch)):
        threats = [Threat.parse(norm, bound) for bound in one_or_more(eps) or [None]]
    elif one_or_more(eps) or norm.lower() not in (DEFAULT_KIND, PATCH):
        raise RobenchError("`patch=` is a threat of its own, and takes no `eps=` or `norm=`. Run an audit for each.")
    else:
        threats = [Threat(PATCH, parse_eps(side, PATCH, "patch")) for side in sides]
    return sorted(set(threats), key=lambda threat: threat.eps)
