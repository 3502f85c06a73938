"""Finding the class scores in whatever a model returns, and telling from their values what they are."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from robench.core.errors import RobenchError

RETURN_THEM_ALONE = "Wrap it so that it returns the logits alone."
SMALLEST_PROBABILITY = 1e-7  # of a binary classifier's one output
PROBABILITY_LEVELS = (256, 255, 100)  # to which quantised files and servers round their probabilities


def named_parts(output: Any) -> dict[Any, Any]:
    """Return each thing that a model returned, by its key or position. A part called `logits` stands alone."""
    if hasattr(output, "logits"):
        return {"logits": output.logits}
    if isinstance(output, Mapping):
        return {"logits": output["logits"]} if "logits" in output else dict(output)
    # Any other list is the scores themselves, row by row.
    is_several = isinstance(output, tuple | list) and any(
        isinstance(part, Tensor) or getattr(part, "ndim", 0) > 1 for part in output
    )
    return dict(enumerate(output)) if is_several else {0: output}


def as_scores(part: Any, count: int) -> Tensor | None:
    """Return it as [count, width], or None if it is no row of numbers for each of `count` images."""
    if not isinstance(part, Tensor):
        array = np.array(part) if isinstance(part, list | tuple | float | int) or hasattr(part, "__array__") else None
        if array is None or array.dtype.kind not in "biuf":
            return None
        part = torch.from_numpy(array.astype(np.float64 if array.dtype.kind == "f" else np.int64))
    has_batch_axis = part.shape[:1] == (count,)  # a squeeze takes that of a single image
    per_image = part.shape[1:] if has_batch_axis else part.shape
    if (has_batch_axis or count == 1) and sum(side > 1 for side in per_image) <= 1:
        return part.reshape(count, -1)
    return None


def key_of_scores(parts: Mapping[Any, Any], count: int, widths: Collection[int], name: str, advice: str) -> Any:
    """Return which of a model's `named_parts` holds its class scores, or raise if that is in doubt.

    Among several, it is the one whose width is in `widths`. `advice` says how the user can settle a doubt.
    """
    found = {key: scores for key, part in parts.items() if (scores := as_scores(part, count)) is not None}
    if len(found) > 1:
        found = {key: scores for key, scores in found.items() if scores.is_floating_point()}
        found = {key: scores for key, scores in found.items() if not _repeats_another(key, found)}
    if len(found) > 1:
        found = {key: scores for key, scores in found.items() if scores.shape[1] in widths}
    if len(found) != 1:
        shapes = {key: list(getattr(part, "shape", ())) or type(part).__name__ for key, part in parts.items()}
        if len(parts) == 1:
            raise RobenchError(
                f"{name} returns {next(iter(shapes.values()))} for {count} images, and robench needs scores of the "
                "shape [batch, classes].\nIf it takes only so many images at a time, give `batch_size=`."
            )
        raise RobenchError(
            f"{name} returns {shapes}, in which robench cannot single out logits of shape [batch, classes].\n{advice}"
        )
    ((key, scores),) = found.items()
    if scores.shape[1] == 1 and not scores.is_floating_point():
        raise RobenchError(
            f"{name} returns one label for each image, and robench needs a score for each class.\n"
            "Return those, as predict_proba does, or else numpy.eye(classes)[labels]."
        )
    return key


def logits_in(output: Any, count: int) -> Any:
    """Return the one part of a network's output that holds class scores for `count` images."""
    parts = named_parts(output)
    return as_scores(parts[key_of_scores(parts, count, (), "The model", RETURN_THEM_ALONE)], count)


def _repeats_another(key: Any, found: Mapping[Any, Tensor]) -> bool:
    """Whether these scores are a copy of earlier ones, or what a softmax or sigmoid makes of others."""
    own, place = found[key].float(), list(found).index(key)
    for other_place, other in enumerate(each.float() for each in found.values()):
        if other_place == place or other.shape != own.shape:
            continue
        if torch.equal(own, other):
            if other_place < place:
                return True
            continue
        forms = other.softmax(dim=1), other.log_softmax(dim=1), other.sigmoid()
        if any(torch.allclose(own, form, atol=1e-3) for form in forms):
            return True
    return False


def as_two_logits(output: Tensor, is_probability: bool) -> Tensor:
    """Turn a binary classifier's one output [batch, 1], the score of the second class, into two logits."""
    logit = output.float().logit(SMALLEST_PROBABILITY) if is_probability else output
    return torch.cat([-logit, logit], dim=1) / 2


def sum_to_one(outputs: Tensor) -> bool:
    """Whether every row of `outputs` could be probabilities, perhaps rounded ones."""
    outputs = outputs.detach().float()
    if not (outputs.min() >= 0 and outputs.max() <= 1):
        return False
    tolerance = 5e-3
    for levels in PROBABILITY_LEVELS:
        if ((outputs * levels).round() - outputs * levels).abs().max() < 1e-3:
            tolerance = max(tolerance, min(0.5, outputs.shape[1] / levels / 2))
    return bool((outputs.sum(dim=1) - 1).abs().max() < tolerance)


def as_logits(probabilities: Tensor) -> Tensor:
    """Return their logarithm, which still shows an attack's progress near 0 and 1. It ranks any numbers alike."""
    above_zero = probabilities.clamp(min=0) + torch.finfo(probabilities.dtype).tiny
    return above_zero.log() + probabilities.clamp(max=0)
