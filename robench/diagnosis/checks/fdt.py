"""Packed FDT against the reference block on the CPU."""

from collections.abc import Iterator

import torch
from torch import Tensor

from robench.diagnosis.check import CHECKS, Deviation, DeviceCheck, relative_error
from robench.diagnosis.examples import nano, pictures


def _input_gradient(logits: Tensor, images: Tensor) -> Tensor:
    return torch.autograd.grad(logits[:, 0].sum(), images)[0]


def _packed(device: torch.device) -> Iterator[Deviation]:
    network, packed = nano(), nano().to(device)
    for count in (1, 5):
        images = (pictures(count, 64) / 64 - 2).requires_grad_()
        tokens = network.embed(images)
        for block in network.foveated_blocks:
            tokens = block(tokens)
        expected, found = network.forward_head(network.norm(tokens)), packed(images.to(device))
        yield Deviation(f"logits at batch {count}", relative_error(found, expected), 1e-3)
        yield Deviation(
            f"gradient at batch {count}",
            relative_error(_input_gradient(found, images), _input_gradient(expected, images)),
            1e-3,
        )
        with torch.inference_mode():
            yield Deviation(f"inference at batch {count}", relative_error(packed(images.to(device)), expected), 1e-3)


CHECKS.add(DeviceCheck("packed FDT", _packed))
