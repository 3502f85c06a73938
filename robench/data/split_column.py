"""A column that says which split each row belongs to."""

import re
from collections.abc import Sequence

import numpy as np

from robench.core.errors import RobenchError, some

SPLITS = {"train": r"train(ing)?", "val": r"val(id|idation)?|dev", "test": r"test(ing)?"}
SPLIT_HEADERS = ("split", "splits")
"""Headers, without case or punctuation, of a column that names each row's split."""
AMBIGUOUS_HEADERS = ("subset", "partition", "set", "usage", "phase")
"""Headers of a column that does so only if some of its values are names of splits."""
BOOLEAN_HEADERS = {
    **dict.fromkeys(("isvalid", "isval", "isvalidation"), ("val", "train")),
    **dict.fromkeys(("istest",), ("test", "train")),
    **dict.fromkeys(("istrain", "istraining", "istrainingimg", "istrainingimage"), ("train", "test")),
}
"""Headers of a yes-or-no column, each with the splits that yes and no stand for."""


def is_split_header(header: str) -> bool:
    """Whether a column with this header may say which split each row belongs to."""
    return normal_header(header) in (*SPLIT_HEADERS, *AMBIGUOUS_HEADERS, *BOOLEAN_HEADERS)


def rows_by_split(header: str, values: Sequence[object], origin: object) -> dict[str, np.ndarray] | None:
    """The row indices of "train" and "val", or None if the column turns out to mean something else.

    The test rows serve as "val" if there are no validation rows.
    """
    header = normal_header(header)
    words = np.array([str(value).strip().lower() for value in values])
    meaning = {word: _split_meant(word, header) for word in map(str, np.unique(words))}
    if header in AMBIGUOUS_HEADERS and not any(meaning.values()):
        return None
    if unclear := [repr(word) for word, split in meaning.items() if split is None]:
        raise RobenchError(
            f"{origin} has {some(unclear)} in its column '{header}', so it is not clear which rows are for training.\n"
            "Mark each row train, val or test, or take the column out."
        )
    found = {
        split: np.flatnonzero(np.isin(words, [word for word in meaning if meaning[word] == split]))
        for split in SPLITS
        if split in meaning.values()
    }
    if "test" in found:
        found.setdefault("val", found.pop("test"))
    return found


def _split_meant(word: str, header: str) -> str | None:
    if header not in BOOLEAN_HEADERS:
        return next((split for split, pattern in SPLITS.items() if re.fullmatch(pattern, word)), None)
    if_yes, if_no = BOOLEAN_HEADERS[header]
    if word in ("true", "1", "yes"):
        return if_yes
    return if_no if word in ("false", "0", "no") else None


def normal_header(header: str) -> str:
    """A header in lower case, with its letters only."""
    return re.sub(r"[^a-z]", "", header.lower())
