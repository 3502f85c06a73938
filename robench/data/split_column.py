"""A column that says which split each row belongs to."""

import re
from collections.abc import Sequence

import numpy as np

from robench.core.errors import RobenchError, some

SPLITS = {"train": r"train(ing)?", "val": r"val(id|idation)?|dev", "test": r"test(ing)?"}
NAMING = ("split", "splits", "subset", "partition", "set", "usage", "phase")
"""Headers, without case or punctuation. The first two can mean nothing else."""
YES_AND_NO = {
    **dict.fromkeys(("isvalid", "isval", "isvalidation"), ("val", "train")),
    **dict.fromkeys(("istest",), ("test", "train")),
    **dict.fromkeys(("istrain", "istraining", "istrainingimg", "istrainingimage"), ("train", "test")),
}


def may_tell_splits(header: str) -> bool:
    return plain_header(header) in (*NAMING, *YES_AND_NO)


def rows_by_split(header: str, values: Sequence[object], origin: object) -> dict[str, np.ndarray] | None:
    """The indices of the rows of `train` and `val`, where the test rows are `val` if there is no other.

    None if the column turns out to mean something else.
    """
    header, words = plain_header(header), np.array([str(value).strip().lower() for value in values])
    meaning: dict[str, str | None] = {}
    for word in map(str, np.unique(words)):
        if header in YES_AND_NO:
            yes, no = YES_AND_NO[header]
            meaning[word] = yes if word in ("true", "1", "yes") else no if word in ("false", "0", "no") else None
        else:
            meaning[word] = next((split for split, pattern in SPLITS.items() if re.fullmatch(pattern, word)), None)
    if header in NAMING[2:] and not any(meaning.values()):
        return None
    if strange := [repr(word) for word, split in meaning.items() if split is None]:
        raise RobenchError(
            f"{origin} has {some(strange)} in its column '{header}', so it is not clear which rows are for training.\n"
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


def plain_header(header: str) -> str:
    return re.sub(r"[^a-z]", "", header.lower())
