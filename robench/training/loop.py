"""The training loop."""

import logging
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

import torch
from timm.optim import param_groups_weight_decay
from timm.scheduler import CosineLRScheduler
from torch import Tensor, nn

from robench.core.errors import RobenchError, is_out_of_memory
from robench.core.hashing import derive_seed
from robench.data.batches import batch_ranges, load_batch, on_device
from robench.data.images import ImageSet
from robench.data.preprocessing import to_unit
from robench.models.classifier import Classifier
from robench.runtime.allocator import release_freed_memory
from robench.runtime.devices import Runtime
from robench.runtime.memory import release_device_memory
from robench.runtime.ranks import rank, sum_over_ranks, world_size
from robench.training.adversarial import AdversarialTraining
from robench.training.batches import TrainingBatches
from robench.training.objective import Objective, StepResult

log = logging.getLogger(__name__)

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
