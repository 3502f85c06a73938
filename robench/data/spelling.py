"""Comparing class names that look the same to a person but are different strings."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection
from functools import lru_cache

from robench.core.errors import RobenchError, some

IMAGENET_CLASSES = 1000


@lru_cache(maxsize=2**16)
def visible_text(name: str) -> str:
    """The name in normal Unicode form, without invisible characters, and with single plain spaces."""
    plain = " ".join(re.sub(r"\x1b\[[\d;]*m", "", unicodedata.normalize("NFKC", name)).split())  # no terminal colours
    return "".join(each for each in plain if unicodedata.category(each) not in ("Cf", "Cc")).strip()


@lru_cache(maxsize=2**16)
def as_meant(name: str) -> str:
    """`visible_text` without letter case or a final full stop. A single letter keeps its case, as in EMNIST."""
    seen = visible_text(name)
    return seen.casefold().removesuffix(".") if len(seen) > 1 else seen


def spelt_as(name: str, known: Collection[str]) -> str | None:
    """The one name in `known` that is a spelling of `name`, or None."""
    if name in known:
        return name
    alike = [other for other in known if as_meant(other) == as_meant(name)]
    return alike[0] if len(alike) == 1 else None


def refuse_lookalike_names(names: Collection[str], where: object) -> None:
    """Refuse class names that differ only in spelling, since they would split one class in two."""
    if len(names) == IMAGENET_CLASSES:  # it has both Cardigan, the dog, and cardigan, the garment
        return
    spellings = Counter(map(as_meant, names))
    if lookalikes := sorted(name for name in names if spellings[as_meant(name)] > 1):
        raise RobenchError(
            f"{where} has classes that differ only in letter case, Unicode form, a full stop or invisible spaces: "
            f"{some(map(ascii, lookalikes), 4)}. Spell each one way."
        )


def as_text(name: str) -> str:
    """Escape the bytes of a file name that are not UTF-8, so that it can be stored as text."""
    return name if name.isascii() else name.encode(errors="backslashreplace").decode()
