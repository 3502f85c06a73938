"""The exception that a user's mistake raises, and helpers for wording it."""

import difflib
import re
from collections.abc import Iterable

MAX_WORD_LENGTH = 200
"""A longer word in a message, such as a label file's runaway cell, loses its middle."""
MAX_MESSAGE_LENGTH = 590
"""With the command line's "Error: " in front, a message stays under 600 characters."""


class RobenchError(Exception):
    """A problem that the user can fix. The message names the cause and the fix, in at most two lines.

    Args:
        *args: The message, as for any exception.

    Example:
        >>> import robench
        >>> try:
        ...     robench.train("fdt-nano", "demo", budget=2)
        ... except robench.RobenchError as error:
        ...     print(error)
        `budget=` is the share of tokens to fixate, from 0.01 to 1, and not 2.
    """

    def __str__(self) -> str:
        """The message cut to two lines of bounded length, since it may quote a user's file."""
        words = re.sub(r"\S+", lambda word: _shortened(word[0], MAX_WORD_LENGTH), self.message)
        first, *others = words.splitlines() or [""]
        return _shortened("\n".join([first, " ".join(others)]).rstrip(), MAX_MESSAGE_LENGTH)

    @property
    def message(self) -> str:
        """The full message. A subclass may build it from its own fields."""
        return super().__str__()


def _shortened(text: str, length: int) -> str:
    """Replace the middle of `text` by an ellipsis if it is longer than `length`."""
    return text if len(text) <= length else f"{text[: length // 2]}...{text[3 - length // 2 :]}"


def unknown(kind: str, name: str, valid: Iterable[str]) -> RobenchError:
    """Build the error for a misspelt name. It suggests the closest valid one, or else lists them."""
    by_lowercase = {choice.lower(): choice for choice in valid}
    closest = difflib.get_close_matches(name.lower()[:MAX_WORD_LENGTH], by_lowercase, n=1, cutoff=0.5)
    if closest:
        hint = f"Did you mean '{by_lowercase[closest[0]]}'?"
    else:
        hint = f"Choose from: {some(by_lowercase.values(), limit=16)}."
    return RobenchError(f"Unknown {kind} '{name}'. {hint}")


def some(items: Iterable[object], limit: int = 3) -> str:
    """Join the first `limit` items for a message, as in "a, b, c and 7 more"."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def first_line(error: BaseException) -> str:
    """The first line of an exception's message, or its class name if it has none."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
