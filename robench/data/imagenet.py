"""ImageNet's classes."""

from functools import cache

from timm.data import ImageNetInfo


@cache
def imagenet_classes() -> tuple[str, ...]:
    return tuple(ImageNetInfo("imagenet-1k").label_names())
