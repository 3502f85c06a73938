"""ImageNet's classes."""

from collections.abc import Sequence
from functools import cache

from timm.data import ImageNetInfo


@cache
def imagenet_classes() -> tuple[str, ...]:
    return tuple(ImageNetInfo("imagenet-1k").label_names())


def as_wordnet_ids(names: Sequence[str]) -> tuple[str, ...]:
    """`names`, or their ids if they describe ImageNet's classes in its order. Lists differ in a few words."""
    if len(names) != len(imagenet_classes()):
        return tuple(names)
    described = ImageNetInfo("imagenet-1k").label_descriptions()
    same = sum(
        name.split(",")[0].lower() == ours.split(",")[0].lower() for name, ours in zip(names, described, strict=True)
    )
    return imagenet_classes() if same >= 0.7 * len(names) else tuple(names)
