"""Keywords: declaring a measurement's own, and checking their values where they enter."""

import math
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Any, TypeVar, cast

from robench.core.errors import RobenchError, unknown

MOST_STEPS = 100_000
LARGEST_SIDE = 4096
MAX_SIGMA = 4
"""The most Gaussian noise that can be meant for pixels in [0, 1]. Published work goes up to 3.5."""


def whole_number(keyword: str, value: Any, least: int, most: float = math.inf) -> int:
    """Return `value` as an int from `least` to `most`, or raise. 10.0 and NumPy's integers are accepted."""
    if isinstance(value, bool) or not isinstance(value, Real | float) or not float(value).is_integer():
        raise RobenchError(f"`{keyword}=` takes a whole number, and not {value!r}.")
    if not least <= (number := int(cast(float, value))) <= most:
        limits = f"at least {least}" if most == math.inf else f"from {least} to {most:,}"
        raise RobenchError(f"`{keyword}=` must be {limits}, and not {number}.")
    return number


RANGES = {
    "limit": (1, math.inf),
    "batch_size": (1, math.inf),
    "workers": (0, 256),
    "eval_seed": (0, math.inf),
    "seed": (0, math.inf),
}
SWITCHES = ("fail_on_flag", "fresh", "per_class", "restrict_classes", "shard", "skip_unreadable", "tinted")


def checked_keywords(given: Mapping[str, object], valid: Collection[str] | None = None) -> Any:
    """Return the keywords that are not None, checked and converted. Raise for any that is not in `valid`."""
    for key in given:
        if valid is not None and key not in valid:
            raise unknown("option", key, valid)
    return {key: _checked(key, value) for key, value in given.items() if value is not None}


def _checked(key: str, value: Any) -> object:
    value = value.tolist() if hasattr(value, "tolist") else value
    if key == "input_size":
        return _input_size(value)
    if key in RANGES:
        return whole_number(key, value, *RANGES[key])
    if key in SWITCHES and value not in (True, False):
        raise RobenchError(f"`{key}=` is True or False, and not {value!r}.")
    if key in ("budget", "crop_pct") and not isinstance(value, Real):
        raise RobenchError(f"`{key}=` takes a number, and not {value!r}.")
    if key in ("mean", "std") and isinstance(value, Real):
        return (value,)
    if key in ("mean", "std") and not (
        isinstance(value, list | tuple) and all(isinstance(each, Real) for each in value)
    ):
        raise RobenchError(f"`{key}=` takes a number for each channel, and not {value!r}.")
    return value


def _input_size(value: Any) -> int | tuple[int, int]:
    """Parse one side, or a height and a width, which may also be written "32x48"."""
    if isinstance(value, str):
        if not re.fullmatch(r"\s*\d+\s*([xX,]\s*\d+\s*)?", value):
            raise RobenchError(f"`input_size=` takes a side, or a height and a width as in 32x48, and not {value!r}.")
        value = [int(side) for side in re.findall(r"\d+", value)]
    sides = list(value) if isinstance(value, list | tuple) and len(value) in (1, 2) else [value]
    height, width = (whole_number("input_size", side, 1, LARGEST_SIDE) for side in (sides[0], sides[-1]))
    return height if height == width else (height, width)


def checked_sigma(keyword: str, value: Any) -> float:
    """The standard deviation of Gaussian noise on pixels in [0, 1]."""
    if isinstance(value, bool) or not isinstance(value, Real | float):
        raise RobenchError(f"`{keyword}=` takes the standard deviation of the noise, such as 0.25, and not {value!r}.")
    sigma = float(value)
    if not sigma > 0:  # NaN fails too
        raise RobenchError(
            f"`{keyword}=` must be above 0, such as 0.25, and not {sigma:g}: without noise, nothing can be certified."
        )
    if sigma > MAX_SIGMA:
        raise RobenchError(
            f"`{keyword}=` applies to pixels from 0 to 1, and {sigma:g} is too much. For grey levels, divide by 255."
        )
    return sigma


def one_or_more(value: Any) -> list[Any]:
    """Return a list, from one name, path or number, from several, or from None."""
    if value is None:
        return []
    is_single = isinstance(value, str) or not isinstance(value, Iterable) or getattr(value, "ndim", 1) == 0
    return [value] if is_single else list(value)


class Bound:
    """The type of a setting that is a number, or a fraction in text such as "8/255"."""


@dataclass(frozen=True)
class Setting:
    """How a field of a settings class is typed on a command line or in a study."""

    name: str
    default: Any
    help: str
    type: type
    """`str`, `int`, `float`, `bool` or `Bound`."""
    choices: Sequence[str] = ()
    least: int | None = None
    most: int | None = None
    repeatable: bool = False
    positional: bool = False
    """Whether its values are plain words after the command, with `--all` for the standard ones."""
    metavar: str | None = None
    in_studies: bool = True


def setting(default: Any, help: str, type: type = str, **details: Any) -> Any:
    """Declare a field of a measurement's settings, which becomes its keyword, its flag and its key in a study.

    Args:
        default: Its value where none is given. A boolean makes the flag a switch.
        help: One sentence, for `--help`.
        type: `str`, `int` or `float`.
        **details: `choices` for text, `least` and `most` for an integer, or `repeatable=True`.

    Returns:
        A field for a frozen dataclass.

    Example:
        >>> import dataclasses, robench
        >>> @dataclasses.dataclass(frozen=True)
        ... class ShiftSettings:
        ...     pixels: int = robench.setting(1, "How far to shift.", int, least=1)
        >>> ShiftSettings().pixels
        1
    """
    value_type = bool if isinstance(default, bool) else type
    return field(default=default, metadata={"help": help, "type": value_type, **details})


def settings_of(settings_class: type) -> list[Setting]:
    """Describe each field of a dataclass whose fields were declared with `setting`."""
    return [Setting(each.name, each.default, **each.metadata) for each in fields(settings_class)]


@dataclass(frozen=True)
class NoSettings:
    """For a measurement that has only the options that all share."""


def settings_text(settings: Mapping[str, Any]) -> str:
    """Spell stored settings as `name=value`, for people."""
    return " ".join(
        f"{name}={value:.6g}" if isinstance(value, float) else f"{name}={value}" for name, value in settings.items()
    )


K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


def group_by(values: Iterable[V], key: Callable[[V], K]) -> dict[K, list[V]]:
    """Group `values` by `key`. Groups and their members keep the order in which they first appear."""
    groups: dict[K, list[V]] = {}
    for value in values:
        groups.setdefault(key(value), []).append(value)
    return groups
