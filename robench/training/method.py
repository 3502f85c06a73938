"""The registry of training methods. A method says which views of each image a step sees, and their loss."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from robench.core.registry import Registry
from robench.training.adversary import Adversary
from robench.training.recipe import Recipe

ViewTransform = Callable[[Image.Image], Image.Image]
"""Makes a further view from an augmented image."""


def cross_entropy(logits: Tensor, targets: Tensor, _: Recipe | None = None) -> Tensor:
    """The cross-entropy of the first view, summed over the images."""
    return F.cross_entropy(logits[:, 0], targets, reduction="sum")


@dataclass(frozen=True)
class Method:
    """A way of training, such as PGD or AugMix. Plain training has the empty name."""

    name: str
    loss: Callable[[Tensor, Tensor, Recipe], Tensor] = cross_entropy
    """Maps logits [images, views, classes] and soft targets to the loss, summed over the images."""
    extra_views: Callable[[Recipe], Sequence[ViewTransform]] = lambda recipe: ()
    """The transforms with which the loader makes further views of each image."""
    attacked: Callable[[Adversary, Tensor, Tensor, Tensor], Sequence[Tensor]] | None = None
    """For adversarial training: makes the views from pixels, soft targets and uniform noise in [-1, 1]."""
    perturbation: Callable[[Tensor, Recipe], Tensor] | None = None
    """Makes what is added to a batch of pixels in [0, 1], in the shape of the tensor it is given. It is not clipped."""


METHODS: Registry[Method] = Registry("method of training", "robench.training.methods")
