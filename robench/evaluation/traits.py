"""What a model does that would make its numbers mean less than they seem to."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from robench.core.device_errors import is_out_of_memory
from robench.core.errors import RobenchError
from robench.models.classifier import Classifier
from robench.runtime.seeds import generator_states, seeded

# How many more passes look for randomness: in any user's model, and in one that is seen to draw random numbers.
FEW_CALLS, MANY_CALLS = 12, 300
BATCH_MATES = 6


@dataclass(frozen=True)
class Traits:
    deterministic: bool = True
    batch_independent: bool = True
    outputs: Literal["logits", "probabilities", "sigmoids"] = "logits"
    draws: bool = False
    """Whether it has been seen to draw from a global generator, even if to no effect."""

    @property
    def seems_never_to_draw(self) -> bool:
        return self.deterministic and not self.draws

    @property
    def per_image(self) -> bool:
        """Whether an image's outputs depend on that image alone."""
        return self.deterministic and self.batch_independent

    @property
    def flags(self) -> list[str]:
        found = {
            "probabilities": self.outputs == "probabilities",
            "sigmoid outputs": self.outputs == "sigmoids",
            "random outputs": not self.deterministic,
            "outputs depend on the batch": not self.batch_independent,
        }
        return [flag for flag, holds in found.items() if holds]


@torch.no_grad()
def examine(classifier: Classifier, probe: Tensor, full_precision: bool, users_code: bool) -> Traits:
    def run(images: Tensor, seed: int = 0) -> Tensor:
        with seeded(seed, images.device):
            return classifier(images)

    with seeded(0, probe.device):
        before = generator_states(probe.device)
        logits, draws = classifier(probe), generator_states(probe.device) != before
        noise = torch.rand(BATCH_MATES, *probe.shape[1:], device=probe.device) ** 3
    calls = MANY_CALLS if draws else FEW_CALLS if users_code else 1
    deterministic = _gives_again(classifier, probe, logits, calls)
    if not users_code:
        return Traits(deterministic, outputs=_kind_of_outputs(logits, lambda: logits), draws=draws)

    def agrees(other: Tensor, rows: slice = slice(None)) -> bool:
        scale = logits.nan_to_num(0, 0, 0).abs().max().item()
        return torch.allclose(logits[rows], other, 0, (1e-3 if full_precision else 0.05) * scale + 1e-5, equal_nan=True)

    # A random model's draws repeat only in a batch of the same shape, if at all.
    independent = not agrees(run(probe)) or agrees(run(torch.cat([probe[:1], noise[: len(probe) - 1]]))[:1], slice(1))
    for mates in range(BATCH_MATES, 0, -1) if deterministic and independent else ():
        try:
            independent = agrees(run(torch.cat([noise[:mates], probe]))[mates:])
            break
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):  # or else no batch that large will be measured
                raise
    extremes = torch.stack([noise[0] * 0, noise[0] * 0 + 1]), torch.stack([50 * noise[0] - 10, -20 * noise[1]])
    return Traits(deterministic, independent, _kind_of_outputs(logits, lambda: torch.cat([*map(run, extremes)])), draws)


@torch.no_grad()
def repeats(classifier: Classifier, images: Tensor, calls: int) -> bool:
    """Whether so many more passes give the same logits. A model that is seen to draw on these images gets more."""
    with seeded(0, images.device):
        before = generator_states(images.device)
        logits, draws = classifier(images), generator_states(images.device) != before
    return _gives_again(classifier, images, logits, max(calls, FEW_CALLS * draws))


def _gives_again(classifier: Classifier, images: Tensor, logits: Tensor, calls: int) -> bool:
    for seed in range(1, 1 + calls):
        with seeded(seed, images.device):
            if not torch.allclose(logits, classifier(images), 1e-5, 1e-6, equal_nan=True):
                return False
    return True


def sum_to_one(outputs: Tensor) -> bool:
    return bool(outputs.min() >= 0 and (outputs.sum(dim=1) - 1).abs().max() < 5e-3)


def _kind_of_outputs(
    usual: Tensor, at_extremes: Callable[[], Tensor]
) -> Literal["logits", "probabilities", "sigmoids"]:
    """Logits too may happen to lie between 0 and 1, but not on inputs far outside the usual."""
    if not (usual.min() >= 0 and usual.max() <= 1):
        return "logits"
    try:
        extreme = at_extremes()
    except RobenchError:  # it checks its input
        extreme = usual
    if sum_to_one(outputs := torch.cat([usual, extreme[extreme.isfinite().all(dim=1)]])):
        return "probabilities"
    return "sigmoids" if extreme is not usual and outputs.min() >= 0 and outputs.max() <= 1 else "logits"
