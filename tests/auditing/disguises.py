"""Ways to hide a network's gradient that leave its predictions all but unchanged."""

import numpy as np
import torch

from tests.helpers import Around


class NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, images):
        return images.clone()

    @staticmethod
    def backward(ctx, gradient):
        return torch.zeros_like(gradient)


def thermometer(images):
    """Two ranks of 15 thresholds give all 256 levels."""
    coarse = sum((images > (16 * level - 0.5) / 255).float() for level in range(1, 16)) * 16 / 255
    return coarse + sum((images - coarse > (level - 0.5) / 255).float() for level in range(1, 16)) / 255


def in_numpy(images):
    return torch.from_numpy(np.round(images.detach().cpu().numpy() * 255) / 255).to(images)


def one_by_one(images):
    arrays = [(255 * image).round().byte().permute(1, 2, 0).cpu().numpy() for image in images]
    return torch.stack([torch.tensor(array).permute(2, 0, 1) for array in arrays]).to(images.device) / 255


BEFORE = {
    "rounding": lambda x: (x * 255).round() / 255,
    "a cast": lambda x: (x * 255 + 0.5).to(torch.uint8).float() / 255,
    "thresholds": thermometer,
    "NumPy": in_numpy,
    "rounding in place, under no_grad": torch.no_grad()(lambda x: (x * 255).round_().div_(255)),
    "a table of values": lambda x: torch.linspace(0, 1, 256, device=x.device)[(x * 255 + 0.5).long()],
    "NumPy, image by image": one_by_one,
    "a function of its own": NoGradient.apply,
}
AFTER = {
    "large logits": lambda z: 10_000 * z,
    "saturated softmax": lambda z: (1000 * z).softmax(dim=1),
    "one-hot outputs": lambda z: torch.nn.functional.one_hot(z.argmax(dim=1), z.shape[1]).float(),
}
DISGUISES = {
    **{name: {"before": step} for name, step in BEFORE.items()},
    **{name: {"after": step} for name, step in AFTER.items()},
    "NumPy and softmax": {"before": in_numpy, "after": AFTER["saturated softmax"]},
}


def disguised(network, name):
    return Around(network, **DISGUISES[name])
