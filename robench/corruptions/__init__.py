"""ImageNet-C's 15 corruptions (Hendrycks and Dietterich, 2019), as batched torch on any device."""

from robench.corruptions.applying import apply

__all__ = ["apply"]
