"""The one exception that a user's mistake raises."""

import difflib
from collections.abc import Iterable


class RobenchError(Exception):
    """A problem that the user can fix. The message names the cause and the fix."""


def unknown(kind: str, name: str, valid: Iterable[str]) -> RobenchError:
    """The error for a misspelt name, pointing at the nearest valid one."""
    by_lower = {choice.lower(): choice for choice in valid}
    nearest = difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=0.5)
    hint = f"Did you mean '{by_lower[nearest[0]]}'?" if nearest else f"Choose from: {', '.join(by_lower.values())}."
    return RobenchError(f"Unknown {kind} '{name}'. {hint}")


def some(items: Iterable[object], limit: int = 3) -> str:
    """The first few of a possibly long list, for a message."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
