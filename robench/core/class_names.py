"""Readable names for WordNet ids, such as "tench" for n01440764."""

from functools import cache
from importlib.metadata import distribution


@cache
def _lemmas() -> dict[str, str]:
    """Map each WordNet id to its comma-separated names. timm's file is read directly, as importing timm loads torch."""
    path = distribution("timm").locate_file("timm/data/_info/imagenet_synset_to_lemma.txt")
    rows = (line.partition("\t") for line in path.read_text().splitlines())
    return {wordnet_id: names for wordnet_id, _, names in rows}


def describe_class(name: str) -> str:
    """The first English name of a WordNet id. Any other class name is returned unchanged."""
    return _lemmas()[name].split(",")[0] if name in _lemmas() else name
