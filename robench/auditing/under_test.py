"""A model with the images that it is tested on: scoring them, and finding out what makes its numbers doubtful."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from robench.attacks.attacked_model import AttackedModel
from robench.auditing.traits import FEW_CALLS, Traits, examine, gradient_misses, repeated_logits, repeats
from robench.core.errors import RobenchError, first_line, is_device_fault, is_out_of_memory
from robench.core.flags import MISSES
from robench.core.hashing import digest
from robench.core.progress import Meter
from robench.runtime.classifier import Classifier, count_macs
from robench.runtime.devices import to_host
from robench.runtime.memory import halving_batches
from robench.runtime.outputs import sum_to_one
from robench.runtime.seeds import generator_states, seeded

log = logging.getLogger(__name__)

Rows = dict[str, Any]
"""Columns by name, with one value for each image."""

FurtherColumns = Callable[[Tensor], dict[str, Tensor]]
"""Makes them of a batch's logits."""

NO_PREDICTION = -1
"""The prediction for an image whose logits are not finite."""
CHECKED_IMAGES = 8
"""These are tested for randomness one by one, and the gradient along paths between them."""
MOST_CLASSES_PROBED = 1000
"""A user's model is tested for randomness on one image of each class, up to this many."""
PROBED_AT_ONCE = 16

# The default batch of a small model grows until one of these is reached.
FULL_MACS = 3e8  # for each image of the default batch
MOST_FOLD = 16
MOST_VALUES = 2**22  # in the batch's images

CHANNELS_LAST_FROM = 2e6  # MACs an image, below which converting the layout costs more than it saves

FEWEST_POOLED = 256  # images
BATCHES_POOLED = 4
MOST_POOLED_VALUES = 2**27


def joined(parts: Sequence[Rows]) -> Rows:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def rank_among(logits: Tensor, targets: np.ndarray) -> Tensor:
    """Return each target's place, from 1. Of equal logits the earlier comes first, as it does for argmax."""
    places = torch.from_numpy(targets).to(logits.device, torch.long, non_blocking=logits.is_cuda)[:, None]
    own, is_earlier = logits.gather(1, places), torch.arange(logits.shape[1], device=logits.device) < places
    return 1 + torch.where(is_earlier, logits >= own, logits > own).sum(dim=1)


@dataclass(frozen=True)
class Images:
    """The images under test, which need not fit in memory together."""

    load: Callable[[Sequence[int]], Tensor]
    """Returns those at the given indices: floats in [0, 1], on the model's device."""
    targets: np.ndarray
    """The index of each one's class among the logits that compete."""
    ids: Sequence[str]

    def __len__(self) -> int:
        return len(self.ids)

    def spread(self, count: int) -> list[int]:
        """Return up to `count` evenly spaced indices."""
        return list(dict.fromkeys(np.linspace(0, len(self) - 1, count).round().astype(int).tolist()))

    def shuffled(self, seed: int) -> list[int]:
        """Folders are sorted by class, and a pool should hold them all."""
        return sorted(range(len(self)), key=lambda index: digest(seed, self.ids[index]))

    def balanced(self, count: int, seed: int) -> list[int]:
        """Return a seeded sample that takes from each class in turn, in that order."""
        taken: dict[int, int] = {}
        ranked = []
        for index in self.shuffled(seed):
            target = int(self.targets[index])
            taken[target] = turn = taken.get(target, -1) + 1
            ranked.append((turn, digest(seed, turn, str(target)), index))
        return [index for _, _, index in sorted(ranked)[:count]]


class ModelUnderTest:
    """What every measurement scores images with. `classifier` is in use, and has given `logits` on `probe`."""

    def __init__(self, classifier: Classifier, images: Images, probe: Tensor, logits: Tensor) -> None:
        self.classifier = classifier
        self.images = images
        self.name = classifier.name
        self.device = probe.device
        self.probe = probe
        self._probe_logits = logits
        self.size = (probe.shape[2], probe.shape[3])
        self.shape = tuple(probe.shape[1:])
        """Of one image: channels, height and width."""
        self.all_outputs = logits.shape[1]
        self._kept = np.arange(self.all_outputs) if classifier.outputs is None else classifier.outputs.cpu().numpy()
        self.outputs = len(self._kept)
        """The number of classes that compete."""
        assert classifier.answers is not None
        is_half = classifier.answers.are_half_precision or classifier.input_dtype not in (torch.float32, torch.float64)
        self.full_precision = classifier.precision == "fp32" and not is_half
        self._sums_to_one = sum_to_one(logits)

    # Scoring

    @torch.no_grad()
    def run(self, pixels: Tensor, seed: int) -> tuple[Tensor, Tensor | None]:
        """Return the logits and, for a gated model, the gates. A random model draws from `seed`."""
        classifier = self.classifier
        with seeded(seed, pixels.device):
            # A model may be random only on some inputs, such as attacked ones, so keep watching the generators.
            watched = classifier.users_code and "traits" in vars(self) and self.traits.seems_never_to_draw
            before = generator_states(pixels.device) if watched else None
            outputs = classifier.gated_forward(pixels, "hard") if classifier.is_gated else (classifier(pixels), None)
            has_drawn = watched and generator_states(pixels.device) != before
        if has_drawn:
            deterministic = repeats(classifier, pixels, FEW_CALLS, self.full_precision)
            self.traits = replace(self.traits, draws=True, deterministic=deterministic)
        return outputs

    def records(self, pixels: Tensor, targets: np.ndarray, seed: int, also: FurtherColumns | None = None) -> Rows:
        """Return one record for each image. Its `label` and `prediction` index all of the model's outputs."""
        logits, gates = self.run(pixels, seed)
        on_device = {
            "confidence": self.confidence(logits),
            "choice": logits.argmax(dim=1),
            "valid": logits.amax(dim=1).isfinite(),  # argmax would call a row of NaNs class 0
            "label_rank": rank_among(logits, targets),
            **(also(logits) if also else {}),
        }
        if gates is not None:
            on_device["fixation"] = gates.flatten(1).mean(dim=1)  # the stored name of the share of open gates
            if (macs := self.macs(gates)) is not None:
                on_device["macs"] = macs
        found = to_host(**on_device)
        found["label_rank"] = np.where(found["valid"], found["label_rank"], np.inf).astype(np.float32)
        prediction = np.where(found.pop("valid"), self.output_of(found.pop("choice")), NO_PREDICTION)
        label = self.output_of(targets)
        costs = found.pop("macs", np.full(len(pixels), self.static_macs if gates is None else np.nan))
        return {
            "label": label,
            "prediction": prediction.astype(np.int32),
            "correct": prediction == label,
            **found,
            "macs": costs.astype(float),
        }

    def records_in_batches(
        self, pixels: Tensor, targets: np.ndarray, seed: int, size: int, also: FurtherColumns | None = None
    ) -> Rows:
        spans = [slice(start, start + size) for start in range(0, len(pixels), size)]
        return joined([self.records(pixels[span], targets[span], seed, also) for span in spans])

    def output_of(self, targets: np.ndarray) -> np.ndarray:
        """Turn indices among the logits that compete into indices among all."""
        return self._kept[targets].astype(np.int32)

    def on_device(self, targets: np.ndarray) -> Tensor:
        return torch.from_numpy(targets).to(self.device)

    def confidence(self, logits: Tensor) -> Tensor:
        return (logits if self._sums_to_one else logits.softmax(dim=1)).amax(dim=1)

    # What it costs

    def macs(self, gates: Tensor) -> Tensor | None:
        """Return each image's MACs under these gates, if the model reports them."""
        counter = getattr(self.classifier.network, "gated_macs", None)
        return counter(gates) if counter else None

    @cached_property
    def static_macs(self) -> float:
        """The MACs of one image, or NaN if the model uses no counted operation or cannot run under the counter."""
        classifier = self.classifier
        if self.is_black_box:
            return math.nan
        with suppress(RobenchError), seeded(0, self.device):
            if classifier.is_exported:
                with classifier.running(self.device):
                    return float(classifier.network.count_macs(classifier.normalize(self.probe[:1]))) or math.nan
            before = classifier.cost.passes  # it may pad the batch
            return count_macs(classifier.all_logits, self.probe[:1]) / (classifier.cost.passes - before) or math.nan
        return math.nan

    def batch_for_many_steps(self, default: int) -> int:
        """On a small model a step's overhead outweighs its passes, unless the default batch grows."""
        if math.isnan(self.static_macs):
            return default
        room = min(FULL_MACS / self.static_macs, MOST_VALUES / (default * math.prod(self.shape)), MOST_FOLD)
        return default * 2 ** max(0, math.floor(math.log2(room)))

    @cached_property
    def takes_channels_last(self) -> bool:
        """Whether it gives the same logits for images in that layout, in which a CPU convolves faster."""
        classifier = self.classifier
        if not (self.device.type == "cpu" and classifier.is_module and self.traits.per_image):
            return False
        with suppress(RobenchError), torch.no_grad(), seeded(0, self.device):
            usual = classifier.all_logits(self.probe)
            with classifier.in_channels_last():
                return torch.allclose(classifier.all_logits(self.probe), usual, rtol=1e-4, atol=1e-4)
        return False

    def at_full_speed(self) -> AbstractContextManager[None]:
        """A context for robench's own searches, whose rounding need not be that of a library's attack."""
        gains = self.static_macs > CHANNELS_LAST_FROM and self.takes_channels_last
        return self.classifier.in_channels_last() if gains else nullcontext()

    def pool_size(self, batch_size: int, shrunk_by: int = 1) -> int:
        """How many images a search holds at a time, and shares its effort among. A lack of memory shrinks it."""
        wanted = max(FEWEST_POOLED // shrunk_by, BATCHES_POOLED * batch_size)
        return max(batch_size, min(wanted, MOST_POOLED_VALUES // shrunk_by // math.prod(self.shape)))

    # What makes its numbers doubtful

    @cached_property
    def traits(self) -> Traits:
        """Whether the model is random, depends on the batch or returns probabilities."""
        traits = examine(
            self.classifier, self.probe, self._probe_logits, lambda: self._logits_alone is not None, self.full_precision
        )
        if not (self.classifier.users_code and traits.deterministic):
            return traits
        one_a_class = [index for index in self._one_a_class if index not in self._checked]

        def repeats_on_every_class(size: int) -> bool:
            parts = (one_a_class[start : start + size] for start in range(0, len(one_a_class), size))
            return all(repeats(self.classifier, self.images.load(part), 1, self.full_precision) for part in parts)

        return replace(traits, deterministic=halving_batches(repeats_on_every_class, PROBED_AT_ONCE))

    @cached_property
    def _one_a_class(self) -> list[int]:
        return np.unique(self.images.targets, return_index=True)[1][:MOST_CLASSES_PROBED].tolist()

    @cached_property
    def _checked(self) -> list[int]:
        """The indices of a few images, of as many classes as there are."""
        of_classes = self._one_a_class[:: max(1, len(self._one_a_class) // CHECKED_IMAGES)]
        return list(dict.fromkeys([*of_classes, *self.images.spread(CHECKED_IMAGES)]))[:CHECKED_IMAGES]

    @cached_property
    def _logits_alone(self) -> Tensor | None:
        one_by_one = self.images.load(self._checked).split(1)
        return repeated_logits(self.classifier, one_by_one, FEW_CALLS, self.full_precision)

    @cached_property
    def gradient_flags(self) -> list[str]:
        """The flag for a user's model whose gradient misses part of it. A random model has a flag already."""
        classifier = self.classifier
        if self.is_black_box or not (classifier.users_code and self.traits.per_image and classifier.differentiable):
            return []
        assert self._logits_alone is not None
        model, images = AttackedModel(classifier, self.device), self.images.load(self._checked)
        check = partial(gradient_misses, model, images, classifier.competing(self._logits_alone))
        with seeded(0, self.device):
            misses = halving_batches(check, CHECKED_IMAGES)
        return [MISSES] if misses else []

    @cached_property
    def why_black_box(self) -> str | None:
        """Why a function or a file gives only scores. None for a module, whose gradient can be approximated."""
        classifier = self.classifier
        assert classifier.answers is not None
        if classifier.is_module:
            return None
        reason: str | None = "it returns no torch tensor"
        if classifier.answers.are_tensors or classifier.is_exported:
            count = CHECKED_IMAGES if classifier.is_exported else len(self.probe)  # a copy is compared on them
            gradient = self.gradient_on(self.images.load(self.images.spread(count)))[1]
            reason = "its scores are detached from its input" if gradient is None else None
            if isinstance(gradient, Exception):
                cause = first_line(gradient.__cause__ or gradient)[:120].rstrip(".")
                reason = cause if classifier.is_exported else f"taking one fails ({cause})"
        classifier.differentiable = reason is None
        return reason

    @property
    def is_black_box(self) -> bool:
        """Whether the model gives scores and nothing else: no gradient, and no code to approximate one from."""
        return self.why_black_box is not None

    @property
    def has_converted_gradient(self) -> bool:
        """Whether the logits come from the exported file, and the gradient from a checked copy of it in torch."""
        return self.classifier.is_exported and not self.is_black_box and self.classifier.network.has_a_copy

    def prepare_gradients(self) -> None:
        """Call this before any attack that needs gradients. It raises for a black box.

        A module whose backward pass fails is run without a graph from now on, so its attacks are flagged for zero
        gradients, and the audit can still approximate them.
        """
        if self.is_black_box:
            raise RobenchError(
                f"{self.name} has no gradient, since {self.why_black_box}.\n"
                "Run the audit or the attack with `transfer_from=` a model that has one, or use the attack square."
            )
        if not (self.classifier.users_code and self.classifier.is_module and self.classifier.differentiable):
            return
        if (failure := self._failure_of_backward) is None:
            return
        reason = first_line(failure.__cause__ or failure)[:100]
        if is_device_fault(failure):
            raise RobenchError(
                f"{self.name} gives no gradient on {self.device}: {reason}\nUse `device=cpu`."
            ) from failure
        log.warning("%s has no gradient (%s), so gradient attacks cannot work. Use the audit.", self.name, reason)
        self.classifier.differentiable = False

    @cached_property
    def _failure_of_backward(self) -> Exception | None:
        gradient = self.gradient_on(self.probe[:1])[1]
        return gradient if isinstance(gradient, Exception) else None

    def pattern(self) -> Tensor:
        """Return two fixed images, which are the same for all data."""
        places = torch.arange(2 * math.prod(self.shape), device=self.device)
        return places.mul(0.37).sin().add(1).div(2).view(2, *self.shape)

    def gradient_on(self, pixels: Tensor) -> tuple[Tensor, Tensor | Exception | None]:
        """Return the logits, and the gradient of the first two's difference: None if cut off, or else the error."""
        images = pixels.clone().requires_grad_()
        try:
            with seeded(0, self.device), torch.enable_grad():
                logits = self.classifier.all_logits(images)
                if not logits.requires_grad:
                    return logits, None
                self.classifier.cost.passes += len(images)
                (gradient,) = torch.autograd.grad((logits[:, 0] - logits[:, 1]).sum(), images)
                return logits.detach(), gradient
        except (RobenchError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
            with seeded(0, self.device), torch.no_grad():
                return self.classifier.all_logits(pixels), error


@contextmanager
def showing_progress(models: Sequence[ModelUnderTest], work: str, passes: float, advice: str = "") -> Iterator[Meter]:
    """Within the block, a bar follows these models' passes. `advice` is given if they will take long."""
    costs = [each.classifier.cost for each in dict.fromkeys(models)]
    if larger := costs[0].meter:  # this is part of other work, which has a bar
        yield larger
        return
    with closing(Meter(work, passes, lambda: sum(cost.passes for cost in costs), advice)) as meter:
        for cost in costs:
            cost.meter = meter
        try:
            yield meter
        finally:
            for cost in costs:
                cost.meter = None
