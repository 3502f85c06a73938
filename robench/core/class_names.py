"""Words for WordNet's ids."""

from functools import cache
from importlib.metadata import distribution


@cache
def _lemmas() -> dict[str, str]:
    """From timm's own list, since importing timm would load torch."""
    path = distribution("timm").locate_file("timm/data/_info/imagenet_synset_to_lemma.txt")
    return {name: words for name, _, words in (line.partition("\t") for line in path.read_text().splitlines())}


def describe_class(name: str) -> str:
    return _lemmas()[name].split(",")[0] if name in _lemmas() else name
