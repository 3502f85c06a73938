"""Class names: ImageNet's, and those that look the same to a person but are different strings."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from functools import cache, lru_cache
from importlib.metadata import distribution

from robench.core.errors import RobenchError, some

IMAGENET_CLASSES = 1000
MIN_SHARE_OF_SAME_NAMES = 0.7
"""Published lists of ImageNet's class names differ in some words, so they need not match in full."""


def _timm_lines(name: str) -> list[str]:
    """The file is read directly, as importing timm loads torch."""
    return distribution("timm").locate_file(f"timm/data/_info/{name}.txt").read_text().splitlines()


@cache
def imagenet_classes() -> tuple[str, ...]:
    """The 1,000 WordNet ids, in the order of a model's outputs."""
    return tuple(_timm_lines("imagenet_synsets"))


@cache
def _english_names() -> dict[str, str]:
    rows = (line.partition("\t") for line in _timm_lines("imagenet_synset_to_lemma"))
    return {wordnet_id: names.split(",")[0] for wordnet_id, _, names in rows}


def describe_class(name: str) -> str:
    """The first English name of a WordNet id. Any other class name is returned unchanged."""
    return _english_names().get(name, name)


def as_wordnet_ids(names: Sequence[str]) -> tuple[str, ...]:
    """ImageNet's WordNet ids if `names` are its class names in its order, and otherwise `names`."""
    if len(names) != len(imagenet_classes()):
        return tuple(names)
    described = map(describe_class, imagenet_classes())
    same = sum(name.split(",")[0].lower() == ours.lower() for name, ours in zip(names, described, strict=True))
    return imagenet_classes() if same >= MIN_SHARE_OF_SAME_NAMES * len(names) else tuple(names)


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
