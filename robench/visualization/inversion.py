"""Feature inversion with a Deep Image Prior (Ulyanov, Vedaldi and Lempitsky, 2018), as in Eq. 15 of the FDT paper."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robench.core.errors import RobenchError
from robench.core.progress import progress
from robench.models.fdt import FDT
from robench.runtime.classifier import Classifier
from robench.runtime.seeds import seeded

NOISE_CHANNELS = 32
WIDTHS = (32, 32, 64, 128, 128)
LEARNING_RATE = 2e-3


@dataclass(frozen=True)
class Inversion:
    """The best generated image, with its features' L2 distance from the target at the first and the best step."""

    image: Tensor
    first_distance: float
    distance: float


def _layer(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, padding=1, padding_mode="replicate"),
        nn.InstanceNorm2d(outputs, affine=True),
        nn.LeakyReLU(0.2),
    )


class Prior(nn.Module):
    """The generator: an hourglass without skip connections, which learns smooth structure before fine detail."""

    def __init__(self, size: tuple[int, int]) -> None:
        super().__init__()
        widths = WIDTHS[: max(1, min(size).bit_length() - 5)]  # stop at about 16 px
        self.noise = nn.Buffer(0.1 * torch.rand(1, NOISE_CHANNELS, *size))
        self.down = nn.ModuleList(
            nn.Sequential(_layer(a, b, 2), _layer(b, b)) for a, b in pairwise((NOISE_CHANNELS, *widths))
        )
        self.up = nn.ModuleList(_layer(a, b) for a, b in pairwise((*reversed(widths), widths[0])))
        self.out = nn.Conv2d(widths[0], 3, 1)

    def forward(self) -> Tensor:
        x, sizes = self.noise, []
        for layer in self.down:
            sizes.append(x.shape[-2:])
            x = layer(x)
        for layer in self.up:
            x = layer(F.interpolate(x, sizes.pop(), mode="bilinear"))
        return self.out(x).sigmoid()


def invert(classifier: Classifier, image: Tensor, steps: int, seed: int, name: str) -> Inversion:
    """Generate an image whose class token, or pooled features, match those of `image` [3, H, W]."""
    network: Any = classifier.network
    if not hasattr(network, "forward_head"):
        raise RobenchError(f"{name} lacks timm's forward_features and forward_head, so its features are unknown.")

    def features(pixels: Tensor) -> Tensor:
        pixels = classifier.normalize(pixels)
        # Straight-through gates give the same features, and let the gradient reach patches that are not fixated.
        is_fdt = isinstance(network, FDT)
        tokens = network.gated_features(pixels, "straight_through")[0] if is_fdt else network.forward_features(pixels)
        return network.forward_head(tokens, pre_logits=True)

    target = features(image[None]).detach()
    with seeded(seed, image.device):
        prior = Prior((image.shape[1], image.shape[2])).to(image.device)
    optimizer = torch.optim.Adam(prior.parameters(), LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    distances = []
    best = image
    with progress(steps, f"inverting {name}", "step") as bar:
        for _ in range(steps):
            generated = prior()
            loss = torch.linalg.vector_norm(features(generated) - target)
            distances.append(loss.item())
            if distances[-1] == min(distances):  # a gate that flips makes the loss jump
                best = generated[0].detach()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            bar.update()
    return Inversion(best.cpu(), distances[0], min(distances))
