"""The exceptions that users see, how they are worded, and how a device's own errors are recognised."""

import difflib
import re
from collections.abc import Iterable, Sequence
from typing import Any

MAX_WORD_LENGTH = 200
"""A longer word in a message, such as a label file's runaway cell, loses its middle."""
MAX_MESSAGE_LENGTH = 570
"""With the command line's "Error: " and indents, a message stays under 600 characters."""
MIN_SIMILARITY = 0.8
"""A name is suggested from this similarity on, which is one wrong letter in five."""
MIN_ABBREVIATION = 4
"""The fewest letters that count as the beginning of a longer name, as "jpeg" does for "jpeg_compression"."""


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
    """Build the error for a misspelt name. It suggests a valid one that is close, or else lists them."""
    choices = list(dict.fromkeys(valid))
    if meant := likely_meant(name, choices):
        hint = "Did you mean " + " or ".join(f"'{choice}'" for choice in meant) + "?"
    else:
        hint = f"Choose from: {some(choices, limit=16)}."
    return RobenchError(f"Unknown {kind} '{name}'. {hint}")


def likely_meant(name: str, choices: Sequence[str]) -> list[str]:
    """The one or two `choices` that `name` is a slip of the keys or an abbreviation for. Often there is none."""
    typed = _plain(name[:MAX_WORD_LENGTH])
    similarity = {choice: _similarity(typed, _plain(choice)) for choice in choices}
    best = max(similarity.values(), default=0)
    if best >= MIN_SIMILARITY:
        meant = [choice for choice in choices if similarity[choice] == best]
    else:
        meant = [choice for choice in choices if len(typed) >= MIN_ABBREVIATION and _plain(choice).startswith(typed)]
    return meant if len(meant) <= 2 else []


def _plain(name: str) -> str:
    return re.sub(r"[-_ ]", "", name.lower())


def _similarity(typed: str, choice: str) -> float:
    """difflib's ratio, from 0 to 1. Two swapped neighbours always count as close, which it misses in short names."""
    if typed != choice and len(typed) == len(choice):
        for at in range(len(typed) - 1):
            if typed[:at] + typed[at + 1] + typed[at] + typed[at + 2 :] == choice:
                return 0.99
    return difflib.SequenceMatcher(None, typed, choice).ratio()


def some(items: Iterable[object], limit: int = 3) -> str:
    """Join the first `limit` items for a message, as in "a, b, c and 7 more"."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def first_line(error: BaseException) -> str:
    """The first line of an exception's message, or its class name if it has none."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


class GateFailed(RobenchError):
    """Results miss `fail_under=`, `fail_on_flag=` or `fail_if_worse=`. The command line exits with 3.

    Args:
        message: Which rows failed, and why.
        rows: The DataFrame that the call would have returned. The results are stored all the same.

    Example:
        >>> import robench, torch
        >>> images = torch.rand(20, 3, 1, 1, generator=torch.Generator().manual_seed(0))
        >>> labels = images.flatten(1).argmax(dim=1)  # the brightest channel
        >>> try:
        ...     robench.attack(torch.nn.Flatten(), (images, labels), "fgsm", eps=0.2, fail_under=90)
        ... except robench.GateFailed as failure:
        ...     failure.rows["condition"].tolist()
        ['clean', 'fgsm']
    """

    def __init__(self, message: str, rows: Any = None) -> None:
        super().__init__(message)
        self.rows = rows


OUT_OF_MEMORY = re.compile(
    "|".join(
        [
            "can't allocate memory",  # the CPU
            "out of memory",  # the CUDA driver, and MPS
            r"CU[A-Z]+_\w*ALLOC\w*_FAILED",  # cuBLAS, cuDNN and cuFFT, which bypass torch's allocator
            "CUBLAS_STATUS_NOT_INITIALIZED",  # no room for its handle
            "[Uu]nable to find (an engine|a valid cuDNN algorithm)",  # no room for any convolution's workspace
        ]
    )
)
DEVICE_FAULT = re.compile(
    "|".join(
        [
            "same device",
            r"Input type \(torch\.(cuda\.)?(\w+)\) and weight type \(torch\.(cuda\.)?\2\)",  # conv on two devices
            "CUDA error",
            r"CU[A-Z]+_STATUS_",
            "cudnn RNN backward",
            "from the '(CUDA|MPS)' backend",  # an operation that has no kernel there
        ]
    )
)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the work that raised `error` might succeed on fewer images."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and bool(OUT_OF_MEMORY.search(str(error)))


def is_device_fault(error: BaseException) -> bool:
    """Whether the same work might succeed on a CPU. Such an error does not mean that a model has no gradient."""
    return is_out_of_memory(error) or bool(DEVICE_FAULT.search(str(error.__cause__ or error)))
