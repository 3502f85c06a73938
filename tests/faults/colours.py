"""Inputs whose right answer is plain: flat colours, and a model that names the brightest channel."""

from pathlib import Path

import torch
from PIL import Image
from torch import nn

NAMES = ("a-red", "b-green", "c-blue")


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, images):
        return self.function(images)


def channel_logits(images):
    return 20 * (images.mean(dim=(2, 3)) - 0.5)


def shade(channel, lead):
    return tuple(100 + lead * (index == channel) for index in range(3))


def swatch(path, channel, lead=60, size=(32, 32), **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, shade(channel, lead)).save(path, **options)


def swatches(folder="set", names=NAMES, each=2, **options):
    for channel, name in enumerate(names):
        for index in range(each):
            swatch(f"{folder}/{name}/{index}.png", channel % 3, 60 + index, **options)
    return folder


def swatch_tensors(count=12, lead=60, side=32):
    labels = torch.arange(count) % 3
    return torch.tensor([shade(label, lead) for label in labels]).div(255)[..., None, None].repeat(
        1, 1, side, side
    ), labels
