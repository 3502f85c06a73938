"""Each image beside two mixtures of its augmentations, which must get its outputs (Hendrycks et al., 2020)."""

from timm.data.auto_augment import AugMixAugment, augmix_ops
from timm.loss import JsdCrossEntropy
from torch import Tensor

from robench.training.method import METHODS, Method, Redraw
from robench.training.recipe import Recipe

# The paper's nine. timm adds colour, contrast, brightness and sharpness, which the corruptions test.
OPERATIONS = [
    *("AutoContrast", "Equalize", "PosterizeIncreasing", "SolarizeIncreasing"),
    *("Rotate", "ShearX", "ShearY", "TranslateXRel", "TranslateYRel"),
]
SEVERITY, CONSISTENCY_WEIGHT = 3, 12


def redrawn(_: Recipe) -> list[Redraw]:
    up_to_the_severity = {"magnitude_std": float("inf"), "translate_pct": 1 / 3}
    return [AugMixAugment(augmix_ops(SEVERITY, up_to_the_severity, OPERATIONS))] * 2


def loss(logits: Tensor, targets: Tensor, recipe: Recipe) -> Tensor:
    mean_loss = JsdCrossEntropy(3, CONSISTENCY_WEIGHT, recipe.label_smoothing)
    return len(logits) * mean_loss(logits.transpose(0, 1).flatten(0, 1), targets.argmax(dim=1))


METHODS.add(Method("augmix", loss, redrawn))
