"""Testing a model for what makes its numbers doubtful: randomness, the batch, squashed outputs, a partial gradient."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Literal

import torch
from torch import Tensor, nn

from robench.attacks.attacked_model import weighted_gradient
from robench.core.errors import RobenchError, is_out_of_memory
from robench.runtime.classifier import Classifier
from robench.runtime.outputs import sum_to_one
from robench.runtime.seeds import generator_states, seeded

FEW_CALLS = 12
"""The repeated calls that look for randomness in any user's model."""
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
def examine(
    classifier: Classifier, probe: Tensor, logits: Tensor, repeats_alone: Callable[[], bool], full_precision: bool
) -> Traits:
    """Find a model's traits from `probe`, the images that gave its first `logits`.

    A library's model gets only the cheap tests. `repeats_alone` looks for a generator of the model's own.
    """
    draws = False
    if classifier.drew_at_first:  # perhaps only to build its layers
        logits, draws = _watched(classifier, [probe])
    if not classifier.users_code:
        rounding = 0 if draws else rounding_of(logits, full_precision)
        deterministic = _gives_again(classifier, probe, logits, MANY_CALLS if draws else 1, rounding)
        return Traits(deterministic=deterministic, outputs=_kind_of_outputs(logits, lambda: logits), draws=draws)
    deterministic = (not draws or _gives_again(classifier, probe, logits, MANY_CALLS, 0)) and repeats_alone()
    with seeded(0, probe.device):
        noise = torch.rand(BATCH_MATES, *probe.shape[1:], device=probe.device) ** 3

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
        return classifier.all_logits(images)


def _watched(classifier: Classifier, batches: Sequence[Tensor]) -> tuple[Tensor, bool]:
    """Return the logits of all `batches`, and whether the model drew from a global generator for them."""
    with seeded(0, device := batches[0].device):
        before = generator_states(device)
        return torch.cat([classifier.all_logits(batch) for batch in batches]), generator_states(device) != before


def _ignores_batch_mates(
    classifier: Classifier, probe: Tensor, logits: Tensor, noise: Tensor, deterministic: bool, full_precision: bool
) -> bool:
    """Whether each image of `probe` still gets its `logits` when images of `noise` share its batch instead."""
    scale = logits.nan_to_num(0, 0, 0).abs().max().item()
    tolerance = (1e-3 if full_precision else 0.05) * scale + 1e-5

    def agree(first: Tensor, second: Tensor) -> bool:
        return torch.allclose(first, second, rtol=0, atol=tolerance, equal_nan=True)

    # A random model's draws repeat only in a batch of the same shape, so try that first.
    same_shape = torch.cat([probe[:1], noise[: len(probe) - 1]])
    beside_noise = _run(classifier, same_shape)
    again = () if deterministic else ((beside_noise, same_shape), (logits, probe))
    if not all(agree(first, _run(classifier, images)) for first, images in again):
        return True  # it has a generator of its own, so no difference can be put down to the batch
    if not agree(logits[:1], beside_noise[:1]):
        return False
    if deterministic:
        for mates in range(BATCH_MATES, 0, -1):
            try:
                return agree(logits[-1:], _run(classifier, torch.cat([noise[:mates], probe[-1:]]))[-1:])
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):  # a batch that does not fit will not be measured either
                    raise
    return True


def repeats(classifier: Classifier, images: Tensor, calls: int, full_precision: bool) -> bool:
    """Whether `calls` more passes give the same logits."""
    return repeated_logits(classifier, [images], calls, full_precision) is not None


@torch.no_grad()
def repeated_logits(
    classifier: Classifier, batches: Sequence[Tensor], calls: int, full_precision: bool
) -> Tensor | None:
    """Return the logits of all `batches`, or None if any of `calls` more calls gives others.

    These go through the batches backwards, so that neither a cycle of calls nor a change between two of them goes
    unseen. A model that draws random numbers here gets more calls.
    """
    logits, draws = _watched(classifier, batches)
    rounding = 0 if draws else rounding_of(logits, full_precision)
    calls = max(calls, FEW_CALLS * len(batches)) if draws else calls
    pairs = list(zip(batches, logits.split([len(batch) for batch in batches]), strict=True))
    for seed, (batch, first) in enumerate(islice(cycle(reversed(pairs)), calls), 1):
        if not _are_same(first, _run(classifier, batch, seed), rounding):
            return None
    return logits


def rounding_of(logits: Tensor, full_precision: bool) -> float:
    """Return how far logits may move between two calls without being random, as when a GPU sums in another order."""
    finite = logits.nan_to_num(0, 0, 0)
    spread, size = torch.stack([(finite.amax(dim=1) - finite.amin(dim=1)).max(), finite.abs().max()]).tolist()
    return 1e-4 * spread + 1e-6 * size if full_precision else 1e-2 * size


def _gives_again(classifier: Classifier, images: Tensor, logits: Tensor, calls: int, rounding: float) -> bool:
    return all(_are_same(logits, _run(classifier, images, seed), rounding) for seed in range(1, 1 + calls))


def _are_same(first: Tensor, second: Tensor, rounding: float) -> bool:
    return torch.allclose(first, second, rtol=1e-5, atol=1e-6 + rounding, equal_nan=True)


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


# Along any path between two images, the gradient of a continuous model integrates to the change in its logits: the
# completeness of integrated gradients. Rounding, a hard gate or a branch outside torch leaves a gap, even where a faint
# side branch keeps the gradient from being zero.

LEAST_EXPLAINED = 0.7
"""The integral must lie between this share of the change and its inverse."""
# Each further sum is taken only if the one before is off, as it can be for a model that is sound but not smooth.
FIRST_POINTS = 4
COARSE_POINTS = 12
FINE_POINTS = 96


def gradient_misses(model: nn.Module, images: Tensor, logits: Tensor, batch_size: int) -> bool:
    """Whether the integral is far from the change in logits, on the median path.

    Each path leads from one of `images` to the other one whose `logits` differ most from its own.
    """

    def centred(values: Tensor) -> Tensor:
        return values - values.mean(dim=1, keepdim=True)

    logits = centred(logits)
    distances = torch.cdist(logits, logits).nan_to_num(0, 0, 0)
    others = distances.argmax(dim=1)
    change, paths = logits[others] - logits, images[others] - images
    if not distances.any():  # the images are all alike
        with torch.no_grad():
            change, paths = centred(model(negative := 1 - images[:1])) - logits, negative - images
    if not (usable := change.isfinite().all(dim=1) & change.any(dim=1)).any():
        return False
    images, paths, change = images[usable], paths[usable], change[usable]

    def shares(points: int, chosen: slice) -> Tensor:
        parts = zip(*(each[chosen].split(batch_size) for each in (images, paths, change)), strict=True)
        return torch.cat([_share_explained(model, points, *part) for part in parts])

    # The median can be off only if half of the paths are, so a sound model seldom needs the second half.
    if not _is_off(shares(FIRST_POINTS, slice(0, None, 2))).any():
        return False
    return all(_is_off(shares(points, slice(None)).nanmedian()) for points in (COARSE_POINTS, FINE_POINTS))


def _is_off(shares: Tensor) -> Tensor:
    """Whether each share is too far from 1. NaN is not, since such gradients have a flag of their own."""
    return (shares < LEAST_EXPLAINED) | (shares > 1 / LEAST_EXPLAINED)


def _share_explained(model: nn.Module, points: int, starts: Tensor, paths: Tensor, change: Tensor) -> Tensor:
    """Return the share of each path's `change` in logits that the gradient at `points` points adds up to."""
    total = starts.new_zeros(len(starts))
    for point in range(points):
        _, gradient = weighted_gradient(model, starts + (point + 0.5) / points * paths, change)
        total += (gradient * paths).flatten(1).sum(dim=1)
    return total / points / change.square().sum(dim=1)


JUMP_POINTS = 8  # on each path, between two of which a jump is then looked for
JUMP_HALVINGS = 12
LEAST_JUMP = 0.1  # of the logits' spread: rounding to 8 bits moves them less


@torch.no_grad()
def has_a_jump(logits_of: Callable[[Tensor], Tensor], images: Tensor) -> bool:
    """Whether the logits jump somewhere between an image and another, its negative, or noise.

    That shows a hard choice which few images meet, as a router's, also where the gradient is right everywhere else.
    """
    starts = images.repeat(3, 1, 1, 1)
    ends = torch.cat([images.roll(1, dims=0), 1 - images, torch.rand_like(images).round()])

    def at(shares: Tensor) -> Tensor:
        logits = logits_of(torch.lerp(starts, ends, shares[:, None, None, None]))
        return logits.nan_to_num(0, 0, 0) - logits.nan_to_num(0, 0, 0).mean(dim=1, keepdim=True)

    grid = torch.linspace(0, 1, JUMP_POINTS, device=images.device)
    along = torch.stack([at(share.expand(len(starts))) for share in grid])
    steps = along.diff(dim=0)
    # A jump stands out from the steps beside it, where a steep slope does not.
    place = (steps - steps.median(dim=0).values).norm(dim=2).argmax(dim=0)
    paths = torch.arange(len(starts), device=images.device)
    low, high, before, after = grid[place], grid[place + 1], along[place, paths], along[place + 1, paths]
    for _ in range(JUMP_HALVINGS):
        middle = (low + high) / 2
        found = at(middle)
        is_before = (found - before).norm(dim=1) > (after - found).norm(dim=1)
        low, high = low.where(is_before, middle), middle.where(is_before, high)
        before, after = before.where(is_before[:, None], found), found.where(is_before[:, None], after)
    return bool(((after - before).norm(dim=1) > LEAST_JUMP * along[0].norm(dim=1).mean()).any())
