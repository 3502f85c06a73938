"""Images and networks that need no download."""

import numpy as np
import timm
import torch
from torch import Tensor, nn

from robench.data.demo import draw
from robench.models import FDT
from robench.runtime.seeds import seeded

CPU = torch.device("cpu")
CLASSES = 10


def pictures(count: int, side: int) -> Tensor:
    """Images of the demo set, as uint8 [count, 3, side, side]."""
    drawn = np.stack([np.asarray(draw("val", index)[0].resize((side, side))) for index in range(count)])
    return torch.from_numpy(drawn).permute(0, 3, 1, 2).contiguous()


def nano(**options: object) -> FDT:
    """An untrained FDT-nano, the same on every call."""
    with seeded(0, CPU):
        network = timm.create_model("fdt_nano_patch8_64", num_classes=CLASSES, **options)  # type: ignore[arg-type]
    assert isinstance(network, FDT)
    return network.eval()


@torch.no_grad()
def small_task(count: int) -> tuple[nn.Module, Tensor, Tensor]:
    """A small convolutional network, random images, and its predictions for them.

    Its logits are positive, which torchattacks' CW needs.
    """
    with seeded(0, CPU):
        head, images = nn.Linear(72, CLASSES), torch.rand(count, 3, 16, 16)
        network = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.ReLU(), nn.AvgPool2d(2), nn.Flatten(), head).eval()
    head.weight.mul_(30)
    head.bias.add_(30 - network(images).mean(dim=0))
    return network, images, network(images).argmax(dim=1)
