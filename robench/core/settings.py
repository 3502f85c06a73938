"""A measurement's own settings. One declaration gives the keyword, the flag, the key of a study and their help."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any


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
