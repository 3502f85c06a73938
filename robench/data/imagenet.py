"""ImageNet's classes."""

from collections.abc import Sequence
from functools import cache

from timm.data import ImageNetInfo

MIN_SHARE_OF_SAME_NAMES = 0.7
"""Published lists of ImageNet's class names differ in some words, so they need not match in full."""


@cache
def imagenet_classes() -> tuple[str, ...]:
    """The 1,000 WordNet ids, in the order of a model's outputs."""
    return tuple(ImageNetInfo("imagenet-1k").label_names())


def as_wordnet_ids(names: Sequence[str]) -> tuple[str, ...]:
    """ImageNet's WordNet ids if `names` are its class names in its order, and otherwise `names`."""
    if len(names) != len(imagenet_classes()):
        return tuple(names)
    described = ImageNetInfo("imagenet-1k").label_descriptions()
    same = sum(
        name.split(",")[0].lower() == ours.split(",")[0].lower() for name, ours in zip(names, described, strict=True)
    )
    return imagenet_classes() if same >= MIN_SHARE_OF_SAME_NAMES * len(names) else tuple(names)
