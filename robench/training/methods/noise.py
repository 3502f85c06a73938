"""Gaussian noise augmentation, which prepares a network for randomised smoothing (Cohen et al., 2019)."""

import torch
from torch import Tensor

from robench.training.method import METHODS, Method
from robench.training.recipe import Recipe


def gaussian_noise(like: Tensor, recipe: Recipe) -> Tensor:
    return recipe.noise * torch.randn_like(like)


METHODS.add(Method("noise", perturbation=gaussian_noise))
