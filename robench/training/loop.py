"""The training loop: the gradient of a batch, a step, an epoch, and the state from which a run resumes."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path

import torch
from timm.optim import param_groups_weight_decay
from timm.scheduler import CosineLRScheduler
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from robench.core.errors import RobenchError, is_out_of_memory
from robench.core.hashing import derive_seed
from robench.data.batches import batch_ranges, load_batch, on_device
from robench.data.images import ImageSet
from robench.data.preprocessing import to_unit
from robench.models import weights
from robench.models.classifier import Classifier
from robench.models.fdt import FDT
from robench.models.fdt.block import logistic_noise
from robench.models.outputs import extract_logits
from robench.results.trainings import Metrics, RunDescription, describe_weights
from robench.runtime.allocator import release_freed_memory
from robench.runtime.devices import Runtime, autocast
from robench.runtime.memory import release_device_memory
from robench.runtime.ranks import rank, sum_over_ranks, world_size
from robench.runtime.seeds import seeded
from robench.training.adversarial import AdversarialTraining
from robench.training.batches import TrainingBatches
from robench.training.method import cross_entropy

log = logging.getLogger(__name__)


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


STEPS_BETWEEN_CHECKS = 20
"""How often the loss is checked for NaN. Not every step, since reading it waits for the GPU."""
VALIDATION_CACHE_BYTES = 2**30
"""Validation crops up to this size stay in memory between epochs."""


class Trainer:
    """Trains a network with AdamW and a cosine schedule.

    `budget` is FDT's fixation budget, and None for other networks. `micro_batch` is the most images in one forward
    pass; larger batches are accumulated. `held_out` are the images on which adversarial training chooses its epoch.
    """

    def __init__(
        self,
        network: nn.Module,
        loader: TrainingBatches,
        budget: float | None,
        runtime: Runtime,
        micro_batch: int | None = None,
        compiled: bool = False,
        held_out: ImageSet | None = None,
    ) -> None:
        recipe = loader.recipe
        self.network = network.to(runtime.device)
        self.loader = loader
        self.runtime = runtime
        share = loader.batch_size // world_size()
        self.micro_batch = min(micro_batch or share, share)
        self.objective = Objective(
            network,
            runtime,
            budget,
            recipe.budget_weight,
            compiled,
            lambda logits, targets: loader.method.loss(logits, targets, recipe),
        )
        # An attack's gradient has no scaler, and would underflow in fp16.
        attack_precision = "fp32" if runtime.precision == "fp16" else runtime.precision
        self.adversarial = (
            AdversarialTraining(self._classifier(attack_precision), loader, held_out) if held_out else None
        )
        without_decay: set[str] = getattr(network, "no_weight_decay", set)()
        groups = param_groups_weight_decay(network, recipe.weight_decay, no_weight_decay_list=without_decay)
        self.optimizer = torch.optim.AdamW(groups, recipe.lr, fused=True)
        self.schedule = CosineLRScheduler(
            self.optimizer,
            t_initial=recipe.epochs * loader.steps,
            lr_min=recipe.min_lr,
            warmup_t=round(recipe.warmup_epochs * loader.steps),
            warmup_lr_init=recipe.warmup_lr,
            t_in_epochs=False,
        )
        self._validation_batches: list[Tensor] = []

    def _classifier(self, precision: str) -> Classifier:
        classifier = Classifier(self.network, self.loader.preprocessing, precision).to(self.runtime.device)
        classifier.channels = self.loader.channels
        return classifier

    def step(self, images: Tensor, targets: Tensor, number: int) -> StepResult:
        """Take optimizer step `number`, counted from the start of training."""
        self.schedule.step_update(number)
        result = self._backward(images, targets, number)
        scaler = self.objective.scaler
        if self.loader.recipe.clip_grad:
            scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.network.parameters(), self.loader.recipe.clip_grad)
        scaler.step(self.optimizer)
        scaler.update()
        return result

    def _backward(self, images: Tensor, targets: Tensor, number: int) -> StepResult:
        """Compute the gradient of one batch, halving the micro-batch for as long as memory runs out."""
        seed = derive_seed(self.loader.seed, "step", number)
        attack_seed = derive_seed(self.loader.seed, "attack", number)
        while True:
            self.optimizer.zero_grad()
            try:
                views = images
                if self.adversarial:
                    views = self.adversarial.views(images, targets, number, attack_seed, self.micro_batch)
                return self.objective.backward(views, targets, seed, self.micro_batch)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                self.network.train()
                # Under DDP the other processes are already waiting inside this step, so it cannot be redone.
                if self.micro_batch == 1 or world_size() > 1:
                    raise RobenchError(
                        f"Out of memory at {self.micro_batch} images per pass. Repeat the command with a smaller "
                        "`batch_size=` or on a larger device; it goes on from the last epoch."
                    ) from error
            self.micro_batch = (self.micro_batch + 1) // 2
            log.warning("Out of memory: accumulating the batch over passes of %d images.", self.micro_batch)
            release_device_memory()

    def train_epoch(
        self, epoch: int, batches: Iterator[tuple[Tensor, Tensor]], on_step: Callable[[], object]
    ) -> dict[str, float]:
        """Train on one epoch's worth of `batches`, and return its metrics."""
        self.network.train()
        started = time.monotonic()
        results = []
        for step, (images, targets) in enumerate(islice(batches, self.loader.steps)):
            results.append(self.step(images, targets, epoch * self.loader.steps + step))
            if step % STEPS_BETWEEN_CHECKS == 0:
                _require_finite([results[-1].loss], epoch)
                release_freed_memory()
            on_step()
        loss = torch.stack([result.loss for result in results]).mean()
        _require_finite([loss, *self.network.parameters()], epoch)
        fixation = torch.stack([result.fixation for result in results]).mean(dim=0).tolist()
        return {
            "epoch": epoch + 1,
            "lr": self.optimizer.param_groups[0]["lr"],
            "loss": loss.item(),
            "train_accuracy": 100 * torch.stack([result.accuracy for result in results]).mean().item(),
            "images_per_pass": self.micro_batch,
            "seconds": time.monotonic() - started,
        } | {f"train_fixation_{block}": ratio for block, ratio in enumerate(fixation)}

    @torch.no_grad()
    def validate(self, images: ImageSet) -> dict[str, float]:
        """Return the validation accuracy and, for FDT, the fixation ratios.

        They are only logged, and choose no epoch.
        """
        self.network.eval()
        device = self.runtime.device
        preprocessing = self.loader.preprocessing
        classifier = self._classifier(self.runtime.precision)
        ranges = batch_ranges(len(images), self.micro_batch)[rank() :: world_size()]
        load = partial(load_batch, images, preprocessing.crop)
        is_cached = len(images) * 3 * preprocessing.size[0] * preprocessing.size[1] < VALIDATION_CACHE_BYTES
        if is_cached and [len(batch) for batch in self._validation_batches] != [len(indices) for indices in ranges]:
            self._validation_batches = [batch.cpu() for batch in on_device(load, ranges, self.runtime)]
        batches = self._validation_batches if is_cached else on_device(load, ranges, self.runtime)

        sums = torch.zeros(
            1 + self.objective.gate_shape[0], device=device
        )  # correct images, then each block's fixation
        for indices, pixels in zip(ranges, batches, strict=True):
            pixels = to_unit(pixels.to(device))
            if classifier.is_gated:
                logits, gates = classifier.gated_forward(pixels, "hard")
                sums[1:] += gates.mean(dim=2).sum(dim=0)
            else:
                logits = classifier(pixels)
            sums[0] += (logits.argmax(dim=1) == torch.from_numpy(images.labels[indices]).to(device)).sum()
        accuracy, *fixation = (total / len(images) for total in sum_over_ranks(sums).tolist())
        metrics = {"val_accuracy": 100 * accuracy}
        if fixation:
            metrics["val_fixation"] = sum(fixation) / len(fixation)
        return metrics | {f"val_fixation_{block}": ratio for block, ratio in enumerate(fixation)}


def _require_finite(tensors: list[Tensor], epoch: int) -> None:
    if not torch.stack([tensor.isfinite().all() for tensor in tensors]).all():
        kept = f"The checkpoint of epoch {epoch} is kept." if epoch else "No epoch was finished."
        raise RobenchError(
            f"The loss stopped being finite in epoch {epoch + 1}. {kept}\n"
            "Go on with `precision=fp32`, or start again (`overwrite=True`) with a lower lr or with clip_grad."
        )


def save_checkpoint(
    path: Path,
    network: nn.Module,
    optimizer: torch.optim.Optimizer,
    scaler: torch.amp.GradScaler,
    best: dict[str, torch.Tensor],
    description: RunDescription,
) -> None:
    """Save the network, the optimizer and the `best` epoch's weights in one safetensors file.

    No random state is needed, because every step derives its own seeds.
    """
    tensors = {f"model/{name}": value for name, value in network.state_dict().items()}
    tensors |= {f"best/{name}": value for name, value in best.items()}
    for index, state in optimizer.state_dict()["state"].items():
        tensors |= {f"optimizer/{index}/{key}": value for key, value in state.items()}
    weights.save(path, tensors, replace(description, optimizer="adamw", scaler=scaler.state_dict()))


def load_checkpoint(
    path: Path,
    network: nn.Module,
    optimizer: torch.optim.Optimizer,
    scaler: torch.amp.GradScaler,
    best: dict[str, torch.Tensor],
) -> list[Metrics]:
    """Restore the state, and return the metrics of the finished epochs."""
    description, model = describe_weights(path), {}
    assert description is not None
    state: dict[int, dict[str, torch.Tensor]] = {}
    for name, value in weights.read(path).items():
        part, _, key = name.partition("/")
        if part == "model":
            model[key] = value
        elif part == "best":
            best[key] = value
        else:
            index, _, key = key.partition("/")
            state.setdefault(int(index), {})[key] = value
    weights.load_into(network, model, path)
    optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})
    if description.scaler:
        scaler.load_state_dict(dict(description.scaler))
    return list(description.metrics)
