"""The loss and gradient of one global batch, however it is split over processes and passes."""

import itertools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from robench.core.errors import RobenchError
from robench.core.hashing import derive_seed
from robench.core.threat import Threat
from robench.data.preprocessing import Preprocessing
from robench.models import FDT, Gated, GateMode
from robench.models.fdt.block import logistic_noise
from robench.runtime.devices import Runtime, autocast
from robench.runtime.outputs import logits_in
from robench.runtime.ranks import rank, sum_over_ranks, world_size
from robench.runtime.seeds import seeded
from robench.training.methods import Attack, Loss, class_indices, cross_entropy, projected_ascent


class TrainingModel(nn.Module):
    """The `model` that a loss is given: pixels in [0, 1] to float32 logits, in the run's precision.

    It also takes several views of each image, as [images, views, C, H, W]. They pass together, and share FDT's noise.
    """

    def __init__(self, network: nn.Module, preprocessing: Preprocessing, runtime: Runtime, compiled: bool) -> None:
        super().__init__()
        self.network = network
        channels = 1 if preprocessing.grey else 3
        self._mean, self._std = (
            torch.tensor(values[:channels], device=runtime.device).view(-1, 1, 1)
            for values in (preprocessing.mean, preprocessing.std)
        )
        self._precision = runtime.precision
        self.attack_precision = "fp32" if runtime.precision == "fp16" else runtime.precision
        """An attack's gradient has no scaler, and would underflow in fp16."""
        self._learning = torch.compile(self._with_gates) if compiled else self._with_gates
        self._exact: tuple[Tensor, Tensor] | None = None
        self._gate_noise = torch.empty(0)
        self._outputs: list[tuple[Tensor, Tensor]] = []

    def forward(self, pixels: Tensor) -> Tensor:
        if self._exact and pixels is self._exact[0] and not pixels._version and not pixels.requires_grad:
            images, self._exact = self._exact[1], None  # normalising them again would round
        else:
            images = self.normalised(pixels)
        if not self.training:
            # A gradient that gates hide would teach the model to hide it.
            return self._inference(images, "straight_through", self.attack_precision)[0]
        views = images if images.ndim == 5 else images[:, None]
        noise = self._gate_noise
        if len(views) != len(noise):
            noise = noise[torch.arange(len(views), device=noise.device) % len(noise)]
        with autocast(images.device, self._precision):
            logits, fixated = self._learning(views, noise)
        logits = logits.float()
        if logits.requires_grad:
            self._outputs.append((logits.detach()[:, 0], fixated))
        return logits if images.ndim == 5 else logits[:, 0]

    def normalised(self, pixels: Tensor) -> Tensor:
        return (pixels - self._mean) / self._std

    def deployed(self, pixels: Tensor, precision: str) -> tuple[Tensor, Tensor | None]:
        """The logits and any gates, as a measurement sees them."""
        return self._inference(self.normalised(pixels), "hard", precision)

    def _inference(self, images: Tensor, mode: GateMode, precision: str) -> tuple[Tensor, Tensor | None]:
        flat = images.flatten(0, -4)
        with autocast(images.device, precision):
            output, gates = (
                self.network.gated_forward(flat, mode)
                if isinstance(self.network, Gated)
                else (self.network(flat), None)
            )
        return logits_in(output, images.shape[:-3].numel()).float().unflatten(0, images.shape[:-3]), gates

    def _with_gates(self, views: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Logits [images, views, classes], and each FDT block's share of fixated tokens, summed over the images."""
        shape = views.shape[:2]
        images = views.flatten(0, 1)
        if isinstance(self.network, FDT):
            logits, gates = self.network.gated_forward(images, "hard", noise.repeat_interleave(shape[1], dim=0))
            return logits.unflatten(0, shape), gates.mean(dim=2).sum(dim=0) / shape[1]
        return logits_in(self.network(images), len(images)).unflatten(0, shape), images.new_zeros(0)

    def run_loss(
        self, loss: Loss, images: Tensor, labels: Tensor, attack: Attack, gate_noise: Tensor, channels: int | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Call `loss` on normalised `images`. Return it, the summed shares of fixated tokens, and the correct count.

        For an attack, the pixels are clipped and have the `channels` that a measurement perturbs.
        """
        if channels:
            pixels = (images[:, :channels] * self._std[:channels] + self._mean[:channels]).clamp(0, 1)
        else:
            pixels = torch.addcmul(self._mean, images, self._std)
            self._exact = pixels, images
        self._gate_noise, self._outputs = gate_noise, []
        try:
            value = loss(self, pixels, labels, attack)
            outputs = self._outputs
        finally:
            self._exact, self._outputs = None, []
            if not self.training:
                self.train()
        if not outputs:
            raise RobenchError("The loss must call `model` in training mode, with gradients. Call model.train() first.")
        first, fixated = outputs[0]
        if (seen := sum(len(logits) for logits, _ in outputs)) != len(images) or len(outputs) > 1:
            fixated = torch.stack([each for _, each in outputs]).sum(dim=0) / (seen / len(images))
        first = first[: len(images)]
        correct = (first.argmax(dim=1) == class_indices(labels)[: len(first)]).sum()
        return value, fixated, correct


class _Pass(nn.Module):
    """Makes a whole loss one call of `forward`, since DistributedDataParallel expects one for each backward pass."""

    def __init__(self, model: TrainingModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], tuple[Tensor, Tensor, Tensor]]) -> tuple[Tensor, Tensor, Tensor]:
        return work()


@dataclass(frozen=True)
class Adversary:
    """The attack that a loss is given in one step."""

    threat: Threat
    steps: int
    channels: int
    seed: int


@dataclass(frozen=True)
class StepResult:
    """The loss, accuracy and fixation of one step, each averaged over the global batch."""

    loss: Tensor
    accuracy: Tensor
    """On the first images that the loss passes to the model."""
    fixation: Tensor
    """The share of tokens that each FDT block fixated. It is empty for other networks."""


class Objective:
    """A method's loss plus, for FDT, the budget loss (Eqs. 13 and 14 of the FDT paper).

    The budget loss is the squared difference between each block's mean fixation ratio and `budget`.
    """

    def __init__(
        self,
        network: nn.Module,
        runtime: Runtime,
        budget: float | None,
        budget_weight: float,
        compiled: bool = False,
        loss: Loss = cross_entropy,
        preprocessing: Preprocessing | None = None,
    ) -> None:
        self.budget = budget or 0.0
        self.budget_weight = budget_weight
        self.loss = loss
        self.gate_shape = _gate_shape(network)
        self.model = TrainingModel(network, preprocessing or Preprocessing(), runtime, compiled)
        self._pass = DistributedDataParallel(_Pass(self.model)) if world_size() > 1 else _Pass(self.model)
        self.scaler = torch.amp.GradScaler(runtime.device.type, enabled=runtime.precision == "fp16")

    def backward(
        self, images: Tensor, labels: Tensor, seed: int, micro_batch: int, adversary: Adversary | None = None
    ) -> StepResult:
        """Accumulate the batch's gradient. `images` is this process's share, run `micro_batch` images at a time."""
        device = images.device
        total = len(images) * world_size()
        parts, labels_of = images.split(micro_batch), labels.split(micro_batch)
        noise_of = self.gate_noise(total, seed, device).chunk(world_size())[rank()].split(micro_batch)
        attacks = _Attacks(self.model, adversary, images, micro_batch)
        channels = adversary.channels if adversary else None

        def run(index: int) -> tuple[Tensor, Tensor, Tensor]:
            with seeded(derive_seed(seed, rank(), index), device):
                attack = attacks.for_pass(index)
                return self.model.run_loss(self.loss, parts[index], labels_of[index], attack, noise_of[index], channels)

        # Eq. 13 squares a mean over the whole batch, so that mean must be known before any backward pass.
        fixation = None
        if len(parts) > 1 and self.gate_shape[0]:
            fixated_in_each = [run(index)[1].detach() for index in range(len(parts))]
            fixation = sum_over_ranks(torch.stack(fixated_in_each).sum(dim=0)) / total

        sums = images.new_zeros(2)  # the task loss, and the correct predictions
        for index, part in enumerate(parts):
            defer_sync = isinstance(self._pass, DistributedDataParallel) and index < len(parts) - 1
            with self._pass.no_sync() if defer_sync else nullcontext():  # type: ignore[operator]
                task, fixated, correct = self._pass(partial(run, index))
                if fixation is None:
                    fixation = sum_over_ranks(fixated.detach()) / total
                # This has Eq. 13's gradient, as d(m - b)^2 = 2 (m - b) dm.
                budget_loss = self._weighted_mean_over_blocks(2 * (fixation - self.budget) * fixated)
                loss = task * (len(part) / len(images)) + budget_loss / len(images)  # DDP averages over processes
                self.scaler.scale(loss).backward()
            sums += torch.stack([task.detach() * len(part), correct])
        assert fixation is not None
        task_loss, accuracy = sum_over_ranks(sums) / total
        budget_loss = self._weighted_mean_over_blocks((fixation - self.budget) ** 2)
        return StepResult(task_loss + budget_loss, accuracy, fixation)

    def gate_noise(self, total: int, seed: int, device: torch.device) -> Tensor:
        """The logistic noise with which FDT samples its gates, for all `total` images of the global batch."""
        with seeded(seed, device):
            return logistic_noise((total, *self.gate_shape), device)

    def _weighted_mean_over_blocks(self, values: Tensor) -> Tensor:
        return self.budget_weight * values.sum() / max(len(values), 1)


class _Attacks:
    """The attacks of one step. A pass that is run again, for FDT's budget, gets the same images without more work."""

    def __init__(self, model: TrainingModel, adversary: Adversary | None, images: Tensor, micro_batch: int) -> None:
        self._model = model
        self._adversary = adversary
        self._found: dict[tuple[int, int], Tensor] = {}
        if adversary:
            with seeded(adversary.seed, images.device):
                # Drawn for all the ranks, so that their number changes no image's start.
                shape = len(images) * world_size(), adversary.channels, *images.shape[2:]
                starts = 2 * torch.rand(shape, device=images.device) - 1
            self._starts = starts.chunk(world_size())[rank()].split(micro_batch)

    def for_pass(self, index: int) -> Attack:
        calls = itertools.count()

        def attack(images: Tensor, labels: Tensor | None = None) -> Tensor:
            if not (adversary := self._adversary):
                raise RobenchError("The loss calls `attack`, though it did not on its first batch. Give an `eps=`.")
            if (key := (index, next(calls))) not in self._found:
                with seeded(derive_seed(adversary.seed, rank(), *key), images.device):
                    start = self._starts[index]
                    if key[1] or start.shape != images.shape:
                        start = 2 * torch.rand_like(images) - 1
                    found = projected_ascent(self._model, images, labels, start, adversary.threat, adversary.steps)
                self._found[key] = found
            return self._found[key].clone()

        return attack


def calls_attack(
    network: nn.Module, preprocessing: Preprocessing, runtime: Runtime, loss: Loss, pixels: Tensor, labels: Tensor
) -> bool:
    """Try a user's loss on a few images, and tell whether it attacks them. The network is left as it was."""
    state = {name: value.clone() for name, value in network.to(runtime.device).state_dict().items()}
    model = TrainingModel(network, preprocessing, runtime, compiled=False).train()
    attacked = []

    def attack(images: Tensor, labels: Tensor | None = None) -> Tensor:
        attacked.append(True)
        return images.detach().clone()

    with seeded(0, runtime.device):
        noise = logistic_noise((len(pixels), *_gate_shape(network)), runtime.device)
        model.run_loss(loss, model.normalised(pixels), labels, attack, noise, channels=None)
    if any(parameter.grad is not None for parameter in network.parameters()):
        raise RobenchError(
            "The loss calls backward(), which would add to the step's gradient. Use torch.autograd.grad within it."
        )
    network.load_state_dict(state)
    return bool(attacked)


def _gate_shape(network: nn.Module) -> tuple[int, int]:
    """FDT's blocks and patches. Other networks have none."""
    return (len(network.blocks), network.patch_embed.num_patches) if isinstance(network, FDT) else (0, 0)
