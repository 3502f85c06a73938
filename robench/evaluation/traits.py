"""Testing a model for what makes its numbers doubtful: randomness, dependence on the batch, squashed outputs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from robench.core.errors import RobenchError, is_out_of_memory
from robench.models.classifier import Classifier
from robench.models.outputs import sum_to_one
from robench.runtime.seeds import generator_states, seeded

FEW_CALLS = 12
"""The passes that look for randomness in any user's model."""
MANY_CALLS = 300
"""The same for a model that is seen to draw random numbers, which may change its output only now and then."""
BATCH_MATES = 6
"""The noise images that are put beside the real ones, to see whether that changes their logits."""


@dataclass(frozen=True)
class Traits:
    """What `examine` found."""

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
        """The flags that every result of such a model gets."""
        found = {
            "probabilities": self.outputs == "probabilities",
            "sigmoid outputs": self.outputs == "sigmoids",
            "random outputs": not self.deterministic,
            "outputs depend on the batch": not self.batch_independent,
        }
        return [flag for flag, holds in found.items() if holds]


@torch.no_grad()
def examine(classifier: Classifier, probe: Tensor, full_precision: bool, users_code: bool) -> Traits:
    """Find a model's traits from a few images, `probe`. A library's model gets only the cheap tests."""
    with seeded(0, probe.device):
        before = generator_states(probe.device)
        logits = classifier(probe)
        draws = generator_states(probe.device) != before
        noise = torch.rand(BATCH_MATES, *probe.shape[1:], device=probe.device) ** 3
    calls = MANY_CALLS if draws else FEW_CALLS if users_code else 1
    deterministic = _gives_again(classifier, probe, logits, calls)
    if not users_code:
        return Traits(deterministic=deterministic, outputs=_kind_of_outputs(logits, lambda: logits), draws=draws)

    def at_extremes() -> Tensor:
        black_and_white = torch.stack([torch.zeros_like(noise[0]), torch.ones_like(noise[0])])
        out_of_range = torch.stack([50 * noise[0] - 10, -20 * noise[1]])
        return torch.cat([_run(classifier, black_and_white), _run(classifier, out_of_range)])

    return Traits(
        deterministic=deterministic,
        batch_independent=_ignores_batch_mates(classifier, probe, logits, noise, deterministic, full_precision),
        outputs=_kind_of_outputs(logits, at_extremes),
        draws=draws,
    )


def _run(classifier: Classifier, images: Tensor, seed: int = 0) -> Tensor:
    with seeded(seed, images.device):
        return classifier(images)


def _ignores_batch_mates(
    classifier: Classifier, probe: Tensor, logits: Tensor, noise: Tensor, deterministic: bool, full_precision: bool
) -> bool:
    """Whether `probe` still gets its `logits` when images of `noise` share its batch."""
    scale = logits.nan_to_num(0, 0, 0).abs().max().item()
    tolerance = (1e-3 if full_precision else 0.05) * scale + 1e-5

    def agree(first: Tensor, second: Tensor) -> bool:
        return torch.allclose(first, second, rtol=0, atol=tolerance, equal_nan=True)

    if not agree(logits, _run(classifier, probe)):
        return True  # it has a generator of its own, so no difference can be put down to the batch
    # A random model's draws repeat only in a batch of the same shape, so try that first.
    same_shape = torch.cat([probe[:1], noise[: len(probe) - 1]])
    if not agree(logits[:1], _run(classifier, same_shape)[:1]):
        return False
    if deterministic:
        for mates in range(BATCH_MATES, 0, -1):
            try:
                return agree(logits, _run(classifier, torch.cat([noise[:mates], probe]))[mates:])
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):  # a batch that does not fit will not be measured either
                    raise
    return True


@torch.no_grad()
def repeats(classifier: Classifier, images: Tensor, calls: int) -> bool:
    """Whether `calls` more passes give the same logits. A model that draws random numbers here gets more passes."""
    with seeded(0, images.device):
        before = generator_states(images.device)
        logits = classifier(images)
        if generator_states(images.device) != before:
            calls = max(calls, FEW_CALLS)
    return _gives_again(classifier, images, logits, calls)


def _gives_again(classifier: Classifier, images: Tensor, logits: Tensor, calls: int) -> bool:
    for seed in range(1, 1 + calls):
        if not torch.allclose(logits, _run(classifier, images, seed), rtol=1e-5, atol=1e-6, equal_nan=True):
            return False
    return True


def _kind_of_outputs(
    usual: Tensor, at_extremes: Callable[[], Tensor]
) -> Literal["logits", "probabilities", "sigmoids"]:
    """Tell logits from probabilities and sigmoids.

    Logits too may happen to lie between 0 and 1, but not on the extreme inputs that `at_extremes` tries.
    """
    if not (usual.min() >= 0 and usual.max() <= 1):
        return "logits"
    try:
        extreme = at_extremes()
    except RobenchError:  # the model rejects such input
        extreme = usual
    if sum_to_one(outputs := torch.cat([usual, extreme[extreme.isfinite().all(dim=1)]])):
        return "probabilities"
    return "sigmoids" if extreme is not usual and outputs.min() >= 0 and outputs.max() <= 1 else "logits"
