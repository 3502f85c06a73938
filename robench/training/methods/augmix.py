"""AugMix (Hendrycks et al., 2020): each image and two mixtures of its augmentations should get the same outputs."""

from timm.data.auto_augment import AugMixAugment, augmix_ops
from timm.loss import JsdCrossEntropy
from torch import Tensor

from robench.training.method import METHODS, Method, ViewTransform
from robench.training.recipe import Recipe

OPERATIONS = [
    *("AutoContrast", "Equalize", "PosterizeIncreasing", "SolarizeIncreasing"),
    *("Rotate", "ShearX", "ShearY", "TranslateXRel", "TranslateYRel"),
]
"""The paper's nine. timm would add colour, contrast, brightness and sharpness, which overlap with the test corruptions.
"""
SEVERITY = 3
"""The largest magnitude of an operation, out of 10. It is the paper's."""
CONSISTENCY_WEIGHT = 12
"""The weight of the Jensen-Shannon loss, as in the paper."""


def extra_views(_: Recipe) -> list[ViewTransform]:
    up_to_the_severity = {"magnitude_std": float("inf"), "translate_pct": 1 / 3}
    return [AugMixAugment(augmix_ops(SEVERITY, up_to_the_severity, OPERATIONS))] * 2


def loss(logits: Tensor, targets: Tensor, recipe: Recipe) -> Tensor:
    mean_loss = JsdCrossEntropy(3, CONSISTENCY_WEIGHT, recipe.label_smoothing)
    return len(logits) * mean_loss(logits.transpose(0, 1).flatten(0, 1), targets.argmax(dim=1))


METHODS.add(Method("augmix", loss, extra_views))
