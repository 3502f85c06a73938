"""The one exception that a user's mistake raises."""

import difflib
import re
from collections.abc import Iterable

LONGEST_WORD = 200
LONGEST_MESSAGE = 590


class RobenchError(Exception):
    """A problem that the user can fix. The message names the cause and the fix."""

    def __str__(self) -> str:
        """Short, whatever a file or a user put into it."""
        words = re.sub(r"\S+", lambda word: _shortened(word[0], LONGEST_WORD), self.message)
        first, *others = words.splitlines() or [""]
        return _shortened("\n".join([first, " ".join(others)]).rstrip(), LONGEST_MESSAGE)

    @property
    def message(self) -> str:
        return super().__str__()


def _shortened(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length // 2]}...{text[3 - length // 2 :]}"


def unknown(kind: str, name: str, valid: Iterable[str]) -> RobenchError:
    """The error for a misspelt name, pointing at the nearest valid one."""
    by_lower = {choice.lower(): choice for choice in valid}
    nearest = difflib.get_close_matches(name.lower()[:LONGEST_WORD], by_lower, n=1, cutoff=0.5)
    hint = f"Did you mean '{by_lower[nearest[0]]}'?" if nearest else f"Choose from: {some(by_lower.values(), 16)}."
    return RobenchError(f"Unknown {kind} '{name}'. {hint}")


def some(items: Iterable[object], limit: int = 3) -> str:
    """The first few of a possibly long list, for a message."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
