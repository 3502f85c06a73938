"""Packed FDT against the reference block on the CPU."""

from collections.abc import Iterator

import torch
from torch import Tensor

from robench.diagnosis.check import CHECKS, DeviceCheck, Gap, relative_gap
from robench.diagnosis.examples import nano, pictures


def _slope(logits: Tensor, images: Tensor) -> Tensor:
    return torch.autograd.grad(logits[:, 0].sum(), images)[0]


def _packed(device: torch.device) -> Iterator[Gap]:
    network, packed = nano(), nano().to(device)
    for count in (1, 5):
        images = (pictures(count, 64) / 64 - 2).requires_grad_()
        tokens = network.embed(images)
        for block in network.foveated_blocks:
            tokens = block(tokens)
        expected, found = network.forward_head(network.norm(tokens)), packed(images.to(device))
        yield Gap(f"logits at batch {count}", relative_gap(found, expected), 1e-3)
        yield Gap(f"gradient at batch {count}", relative_gap(_slope(found, images), _slope(expected, images)), 1e-3)
        with torch.inference_mode():
            yield Gap(f"inference at batch {count}", relative_gap(packed(images.to(device)), expected), 1e-3)


CHECKS.add(DeviceCheck("packed FDT", _packed))
