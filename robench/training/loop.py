"""The training loop: a step, an epoch, and the state from which a run resumes."""

import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from timm.optim import param_groups_weight_decay
from timm.scheduler import CosineLRScheduler, MultiStepLRScheduler
from torch import Tensor, nn

from robench.core.errors import RobenchError, is_out_of_memory
from robench.core.hashing import derive_seed
from robench.data.batches import batch_ranges, load_batch, on_device
from robench.data.images import ImageSet
from robench.data.preprocessing import to_unit
from robench.models import weights
from robench.results.trainings import CHOSEN_BY, Metrics, RunDescription, describe_weights
from robench.runtime.allocator import release_freed_memory
from robench.runtime.devices import Runtime
from robench.runtime.memory import release_device_memory
from robench.runtime.ranks import gather_from_ranks, rank, sum_over_ranks, world_size
from robench.runtime.seeds import seeded
from robench.training.batches import TrainingBatches
from robench.training.methods import METHODS, projected_ascent
from robench.training.objective import Adversary, Objective, StepResult
from robench.training.recipe import Recipe

log = logging.getLogger(__name__)


STEPS_BETWEEN_CHECKS = 20
"""How often the loss is checked for NaN. Not every step, since reading it waits for the GPU."""
MIN_HELD_OUT_STEPS = 10
"""The fewest steps of the PGD that chooses the epoch. A single step would miss catastrophic overfitting."""
VALIDATION_CACHE_BYTES = 2**30
"""Validation crops up to this size stay in memory between epochs."""


class Trainer:
    """Trains a network as its loader's recipe says.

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
        loss = METHODS[recipe.method_name].loss(recipe)
        self.objective = Objective(network, runtime, budget, recipe.budget_weight, compiled, loss, loader.preprocessing)
        self.held_out = held_out and (loader.unaugmented(held_out), torch.from_numpy(held_out.labels).long())
        self.optimizer = _optimizer(network, recipe)
        self.schedule = _schedule(self.optimizer, recipe, loader.steps)
        self._validation_batches: list[Tensor] = []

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
        adversary = self._adversary(number)
        while True:
            self.optimizer.zero_grad()
            try:
                return self.objective.backward(images, targets, seed, self.micro_batch, adversary)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                # Under DDP the other processes are already waiting inside this step, so it cannot be redone.
                if self.micro_batch == 1 or world_size() > 1:
                    raise RobenchError(
                        f"Out of memory at {self.micro_batch} images per pass. Repeat the command with a smaller "
                        "`batch_size=` or on a larger device; it goes on from the last epoch."
                    ) from error
            self.micro_batch = (self.micro_batch + 1) // 2
            log.warning("Out of memory: accumulating the batch over passes of %d images.", self.micro_batch)
            release_device_memory()

    def _adversary(self, number: int) -> Adversary | None:
        """The attack of step `number`, whose bound grows from 0 at the start of training."""
        recipe = self.loader.recipe
        if not recipe.eps:
            return None
        warmup = min(1.0, (number + 1) / max(1.0, recipe.eps_warmup * recipe.epochs * self.loader.steps))
        threat = replace(recipe.threat, eps=warmup * recipe.threat.eps)
        seed = derive_seed(self.loader.seed, "attack", number)
        return Adversary(threat, recipe.attack_steps, self.loader.input_channels, seed)

    def train_epoch(
        self, epoch: int, batches: Iterator[tuple[Tensor, Tensor]], on_step: Callable[[], object]
    ) -> dict[str, float]:
        """Train on one epoch's worth of `batches`, and return its metrics."""
        self.objective.model.train()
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
    def held_out_accuracy(self) -> dict[str, float]:
        """Return the accuracy on the held-out images: clean, and under PGD at the full epsilon."""
        assert self.held_out
        recipe, device = self.loader.recipe, self.runtime.device
        model = self.objective.model.eval()
        steps = max(MIN_HELD_OUT_STEPS, recipe.attack_steps)
        counts = torch.zeros(2, device=device)
        with seeded(0, device):
            for pixels, labels in zip(*(each.split(self.micro_batch) for each in self.held_out), strict=True):
                pixels, labels = to_unit(pixels.to(device)), labels.to(device)
                attacked = projected_ascent(
                    model, pixels, labels, 2 * torch.rand_like(pixels) - 1, recipe.threat, steps
                )
                correct, survived = (
                    model.deployed(each, model.attack_precision)[0].argmax(dim=1) == labels
                    for each in (pixels, attacked)
                )
                counts += torch.stack([correct.sum(), (correct & survived).sum()])
        clean, robust = (100 * count / len(self.held_out[1]) for count in counts.tolist())
        return dict(gather_from_ranks({"held_out_accuracy": clean, CHOSEN_BY: robust})[0])  # the ranks must agree

    @torch.no_grad()
    def validate(self, images: ImageSet) -> dict[str, float]:
        """Return the validation accuracy and, for FDT, the fixation ratios.

        They are only logged, and choose no epoch.
        """
        model = self.objective.model.eval()
        device = self.runtime.device
        preprocessing = self.loader.preprocessing
        ranges = batch_ranges(len(images), self.micro_batch)[rank() :: world_size()]
        load = partial(load_batch, images, preprocessing.crop)
        is_cached = len(images) * 3 * preprocessing.size[0] * preprocessing.size[1] < VALIDATION_CACHE_BYTES
        if is_cached and [len(batch) for batch in self._validation_batches] != [len(indices) for indices in ranges]:
            self._validation_batches = [batch.cpu() for batch in on_device(load, ranges, self.runtime)]
        batches = self._validation_batches if is_cached else on_device(load, ranges, self.runtime)

        blocks = self.objective.gate_shape[0]
        sums = torch.zeros(1 + blocks, device=device)  # correct images, then each block's fixation
        for indices, pixels in zip(ranges, batches, strict=True):
            logits, gates = model.deployed(to_unit(pixels.to(device)), self.runtime.precision)
            if blocks and gates is not None:
                sums[1:] += gates.float().mean(dim=2).sum(dim=0)
            sums[0] += (logits.argmax(dim=1) == torch.from_numpy(images.labels[indices]).to(device)).sum()
        accuracy, *fixation = (total / len(images) for total in sum_over_ranks(sums).tolist())
        metrics = {"val_accuracy": 100 * accuracy}
        if fixation:
            metrics["val_fixation"] = sum(fixation) / len(fixation)
        return metrics | {f"val_fixation_{block}": ratio for block, ratio in enumerate(fixation)}


def _optimizer(network: nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    """AdamW spares biases and norms from weight decay, as DeiT does. SGD does not, as in its papers' code."""
    if recipe.optimizer == "sgd":
        return torch.optim.SGD(network.parameters(), recipe.lr, recipe.momentum, weight_decay=recipe.weight_decay)
    without_decay: set[str] = getattr(network, "no_weight_decay", set)()
    groups = param_groups_weight_decay(network, recipe.weight_decay, no_weight_decay_list=without_decay)
    return torch.optim.AdamW(groups, recipe.lr, fused=True)


def _schedule(optimizer: torch.optim.Optimizer, recipe: Recipe, steps_per_epoch: int) -> Any:
    steps = recipe.epochs * steps_per_epoch
    warmup: dict[str, Any] = {
        "warmup_t": round(recipe.warmup_epochs * steps_per_epoch),
        "warmup_lr_init": recipe.warmup_lr,
        "t_in_epochs": False,
    }
    if recipe.schedule == "step":
        drops = sorted(round(share * steps) + 1 for share in recipe.milestones)  # timm counts steps from 1 here
        return MultiStepLRScheduler(optimizer, drops, recipe.lr_decay, warmup_prefix=False, **warmup)
    return CosineLRScheduler(optimizer, steps, recipe.min_lr, **warmup)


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
    weights.save(
        path, tensors, replace(description, optimizer=type(optimizer).__name__.lower(), scaler=scaler.state_dict())
    )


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
