"""Class names that look alike to people, and differ to a computer."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection
from functools import lru_cache

from robench.core.errors import RobenchError, some

IMAGENET_CLASSES = 1000


@lru_cache(maxsize=2**16)
def as_seen(name: str) -> str:
    """Without what cannot be seen: the Unicode form, invisible characters, and the kind and number of spaces."""
    plain = " ".join(re.sub(r"\x1b\[[\d;]*m", "", unicodedata.normalize("NFKC", name)).split())  # no terminal colours
    return "".join(each for each in plain if unicodedata.category(each) not in ("Cf", "Cc")).strip()


@lru_cache(maxsize=2**16)
def as_meant(name: str) -> str:
    """Also without a full stop and letter case, except for single letters, whose case is their class."""
    seen = as_seen(name)
    return seen.casefold().removesuffix(".") if len(seen) > 1 else seen


def spelt_as(name: str, known: Collection[str]) -> str | None:
    """The one of `known` that `name` means."""
    if name in known:
        return name
    alike = [other for other in known if as_meant(other) == as_meant(name)]
    return alike[0] if len(alike) == 1 else None


def refuse_twins(names: Collection[str], where: object) -> None:
    if len(names) == IMAGENET_CLASSES:  # its Cardigan is a dog
        return
    spellings = Counter(map(as_meant, names))
    if twins := sorted(name for name in names if spellings[as_meant(name)] > 1):
        raise RobenchError(
            f"{where} has classes that differ only in letter case, Unicode form, a full stop or invisible spaces: "
            f"{some(map(ascii, twins), 4)}. Spell each one way."
        )


def as_text(name: str) -> str:
    """A file's name need not be UTF-8, but a stored row must."""
    return name if name.isascii() else name.encode(errors="backslashreplace").decode()
