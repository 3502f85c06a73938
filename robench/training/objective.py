"""The loss and gradient of one global batch, however it is split over processes and micro-batches."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from robench.core.hashing import derive_seed
from robench.models.fdt import FDT
from robench.models.fdt.block import logistic_noise
from robench.models.outputs import extract_logits
from robench.runtime.devices import Runtime, autocast
from robench.runtime.ranks import rank, sum_over_ranks, world_size
from robench.runtime.seeds import seeded
from robench.training.method import cross_entropy


@dataclass(frozen=True)
class StepResult:
    """The loss, accuracy and fixation of one step, each averaged over the global batch."""

    loss: Tensor
    accuracy: Tensor
    fixation: Tensor
    """The share of tokens that each FDT block fixated. It is empty for other networks."""


class _WithGates(nn.Module):
    """Makes FDT's gates an output of `forward`, since DistributedDataParallel tracks only those."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Logits [images, views, classes], and each block's fixation ratio summed over the images."""
        shape = images.shape[:2]
        images = images.flatten(0, 1)
        if isinstance(self.network, FDT):
            logits, gates = self.network.gated_forward(images, "hard", noise.repeat_interleave(shape[1], dim=0))
            return logits.unflatten(0, shape), gates.mean(dim=2).sum(dim=0) / shape[1]
        return extract_logits(self.network(images)).unflatten(0, shape), images.new_zeros(0)


class Objective:
    """The task loss plus, for FDT, the budget loss (Eqs. 13 and 14 of the FDT paper).

    The budget loss is the squared difference between each block's mean fixation ratio and `budget`.
    """

    def __init__(
        self,
        network: nn.Module,
        runtime: Runtime,
        budget: float | None,
        budget_weight: float,
        compiled: bool = False,
        loss: Callable[[Tensor, Tensor], Tensor] = cross_entropy,
    ) -> None:
        self.runtime = runtime
        self.budget = budget or 0.0
        self.budget_weight = budget_weight
        self.loss = loss
        self.gate_shape = (len(network.blocks), network.patch_embed.num_patches) if isinstance(network, FDT) else (0, 0)
        self.model: nn.Module = _WithGates(network)
        if compiled:
            self.model.compile()
        if world_size() > 1:
            self.model = DistributedDataParallel(self.model)
        self.scaler = torch.amp.GradScaler(runtime.device.type, enabled=runtime.precision == "fp16")

    def backward(self, images: Tensor, targets: Tensor, seed: int, micro_batch: int) -> StepResult:
        """Accumulate the batch's gradient. `images` is this process's share, run `micro_batch` images at a time."""
        images = images if images.ndim == 5 else images[:, None]
        device = images.device
        total = len(images) * world_size()
        noise = self.gate_noise(total, seed, device).chunk(world_size())[rank()]
        passes = list(zip(images.split(micro_batch), targets.split(micro_batch), noise.split(micro_batch), strict=True))

        def forward(index: int) -> tuple[Tensor, Tensor]:
            with seeded(derive_seed(seed, rank(), index), device), autocast(device, self.runtime.precision):
                own_images, _, own_noise = passes[index]
                return self.model(own_images, own_noise)

        # Eq. 13 squares a mean over the whole batch, so that mean must be known before any backward pass.
        fixation = None
        if len(passes) > 1 and self.gate_shape[0]:
            with torch.no_grad():
                fixation = sum_over_ranks(torch.stack([forward(i)[1] for i in range(len(passes))]).sum(dim=0)) / total

        sums = images.new_zeros(2)  # the task loss, and the correct predictions
        for index, (_, target, _) in enumerate(passes):
            defer_sync = isinstance(self.model, DistributedDataParallel) and index < len(passes) - 1
            with self.model.no_sync() if defer_sync else nullcontext():  # type: ignore[operator]
                logits, fixated = forward(index)
                if fixation is None:
                    fixation = sum_over_ranks(fixated.detach()) / total
                task = self.loss(logits.float(), target)
                # The second term has Eq. 13's gradient, as d(m - b)^2 = 2 (m - b) dm.
                loss = task + self._weighted_mean_over_blocks(2 * (fixation - self.budget) * fixated)
                self.scaler.scale(loss * world_size() / total).backward()  # DDP averages over processes
            sums += torch.stack([task.detach(), (logits[:, 0].argmax(dim=1) == target.argmax(dim=1)).sum()])
        assert fixation is not None
        task_loss, accuracy = sum_over_ranks(sums) / total
        return StepResult(
            task_loss + self._weighted_mean_over_blocks((fixation - self.budget) ** 2), accuracy, fixation
        )

    def gate_noise(self, total: int, seed: int, device: torch.device) -> Tensor:
        """The logistic noise with which FDT samples its gates, for all `total` images of the global batch."""
        with seeded(seed, device):
            return logistic_noise((total, *self.gate_shape), device)

    def _weighted_mean_over_blocks(self, values: Tensor) -> Tensor:
        return self.budget_weight * values.sum() / max(len(values), 1)
