"""A way of training: the versions of an image that a step sees, and their loss."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from robench.core.registry import Registry
from robench.training.adversary import Adversary
from robench.training.recipe import Recipe

Redraw = Callable[[Image.Image], Image.Image]


def cross_entropy(logits: Tensor, targets: Tensor, _: Recipe | None = None) -> Tensor:
    return F.cross_entropy(logits[:, 0], targets, reduction="sum")


@dataclass(frozen=True)
class Method:
    name: str
    loss: Callable[[Tensor, Tensor, Recipe], Tensor] = cross_entropy
    """Of logits [images, versions, classes] and soft targets, summed over the images."""
    redrawn: Callable[[Recipe], Sequence[Redraw]] = lambda recipe: ()
    """What makes each further version of an augmented picture, in the loader."""
    attacked: Callable[[Adversary, Tensor, Tensor, Tensor], Sequence[Tensor]] | None = None
    """The versions, from pixels, soft targets and uniform noise from -1 to 1."""


METHODS: Registry[Method] = Registry("method of training", "robench.training.methods")
