"""Finding the logits in what a network returns."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from robench.core.errors import RobenchError

SMALLEST_PROBABILITY = 1e-7


def extract_logits(output: Any, widths: Collection[int] = (), advice: str | None = None) -> Tensor:
    """Return the logits [batch, classes] from a tensor, tuple, dictionary or object with `.logits`.

    Among several tensors, they are the one called `logits`, or else the one whose width is in `widths`. If that leaves
    a doubt, `advice` says how the user can settle it.
    """
    if hasattr(output, "logits"):
        output = output.logits
    elif isinstance(output, Mapping) and "logits" in output:
        output = output["logits"]
    parts = output.values() if isinstance(output, Mapping) else output if isinstance(output, tuple | list) else [output]
    tensors = [part for part in parts if isinstance(part, Tensor) and part.is_floating_point()]
    # A convolutional head leaves [batch, classes, 1, 1].
    candidates = [part.flatten(1) for part in tensors if part.ndim >= 2 and part.shape[2:].numel() == 1]
    if not candidates and len(tensors) == 1 and tensors[0].ndim <= 1:  # one logit, squeezed
        return tensors[0].reshape(-1, 1)
    if len(candidates) > 1:
        candidates = [part for part in candidates if part.shape[1] in widths]
    if len(candidates) != 1:
        shapes = [list(part.shape) if isinstance(part, Tensor) else type(part).__name__ for part in parts]
        described = dict(zip(output, shapes, strict=True)) if isinstance(output, Mapping) else shapes
        raise RobenchError(
            f"The model returns {described}, in which robench cannot single out logits of shape [batch, classes].\n"
            + (advice or "Wrap it so that it returns the logits alone.")
        )
    return candidates[0]


def as_two_logits(output: Tensor, is_probability: bool) -> Tensor:
    """Turn a binary classifier's one output [batch, 1], the score of the second class, into two logits."""
    logit = output.float().logit(SMALLEST_PROBABILITY) if is_probability else output
    return torch.cat([-logit, logit], dim=1) / 2


def sum_to_one(outputs: Tensor) -> bool:
    """Whether every row of `outputs` could be probabilities."""
    return bool(outputs.min() >= 0 and (outputs.sum(dim=1) - 1).abs().max() < 5e-3)


def as_logits(probabilities: Tensor) -> Tensor:
    """Return their logarithm, which ranks the classes alike, and still shows an attack's progress near 0 and 1."""
    return (probabilities.cpu().double() + torch.finfo(torch.float64).tiny).log()
