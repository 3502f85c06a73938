import tempfile
from functools import partial
from pathlib import Path

import timm
import torch
import torch.nn.functional as F

from benchmarks.photos import crops, write_folder
from benchmarks.timing import Bench, require
from robench.data.registry import open_data
from robench.models import FDT
from robench.runtime import Runtime, autocast, true_float32
from robench.training.feed import Feed
from robench.training.loop import Trainer
from robench.training.objective import Objective
from robench.training.recipe import load_recipe
from robench.training.run import build_network
from robench.workspace import Workspace

FIXATION = 0.56


def _pair(bench: Bench) -> tuple[FDT, torch.nn.Module]:
    torch.manual_seed(0)
    fdt, deit = (timm.create_model(f"{name}_small_patch16_224", num_classes=100) for name in ("fdt", "deit"))
    return fdt.to(bench.device), deit.to(bench.device)


def _calibrate(fdt: FDT, images: torch.Tensor) -> None:
    """Shift each gate until it fixates the paper's share of these images' patches. Counts still vary by image."""
    x = fdt.embed(images)
    for block in fdt.foveated_blocks:
        block.fixation.linear.bias[0] -= block.fixation(block.foveation(block.norm1(x))).quantile(1 - FIXATION)
        x = block(x)


@torch.no_grad()
def inference(bench: Bench) -> None:
    """FDT-S at fixation 0.56 against timm's DeiT-S, in float32."""
    fdt, deit = (network.eval() for network in _pair(bench))
    for batch in (256, 16, 1) if bench.on_gpu else (16, 1):
        images = (crops(batch).to(bench.device) / 255 - 0.45) / 0.225
        with true_float32():
            _calibrate(fdt, images)
            (packed, gates), dense = fdt.gated_forward(images, "hard"), fdt.gated_forward(images, "straight_through")[0]
            require(abs(gates.mean() - FIXATION) < 0.005, "the fixation ratio")
            require((packed - dense).abs().amax(dim=1).median() < 1e-3, "packed and dense logits")
            deit(images)
            ours = {f"FDT-S inference, batch {batch}": partial(fdt, images)}
            bench.race(ours, partial(deit, images), 9 if batch > 1 else 61)


def training_step(bench: Bench) -> None:
    """One step of FDT-S, with its budget loss, against a plain step of timm's DeiT-S."""
    (fdt, deit), runtime = _pair(bench), Runtime.choose(bench.device, training=True)
    batch = 256 if bench.on_gpu else 8
    images = crops(batch).to(bench.device) / 255
    targets = F.one_hot(torch.arange(batch, device=bench.device) % 100, 100).float()
    objective = Objective(fdt, runtime, 0.5, 1.0)
    optimizers = [torch.optim.AdamW(network.parameters(), 1e-5, fused=True) for network in (fdt, deit)]

    def ours() -> None:
        optimizers[0].zero_grad()
        objective.backward(images, targets, 0, batch)
        optimizers[0].step()

    def peer() -> None:
        optimizers[1].zero_grad()
        with autocast(bench.device, runtime.precision):
            loss = F.cross_entropy(deit(images), targets)
        loss.backward()
        optimizers[1].step()

    ours()
    peer()
    bench.race({f"FDT-S training step, batch {batch}, {runtime.precision}": ours}, peer, 7)


def feeding(bench: Bench) -> None:
    """An epoch of the paper's recipe on JPEG files, against the same steps on tensors that are on the device."""
    batch, steps = (256, 48) if bench.on_gpu else (8, 4)
    runtime = Runtime.choose(bench.device, training=True)
    with tempfile.TemporaryDirectory() as scratch:
        workspace = Workspace.at(scratch)
        images = open_data(write_folder(Path(scratch, "photos"), batch * steps, ("a", "b")), workspace).split("val")
        recipe = load_recipe(workspace, "paper", "fdt-s", "photos").model_copy(update={"batch_size": batch})
        network, _, _, preprocessing = build_network("fdt-s", recipe, 2)
        trainer = Trainer(network, Feed(images, recipe, preprocessing, 0, False), 0.5, runtime)
        ready = next(trainer.feed.epoch(0, runtime))
        trainer.step(*ready, 0)
        name = f"Training from files with {runtime.workers} workers, against synthetic tensors"
        bench.race(
            {name: lambda: trainer.train_epoch(0, lambda: None)},
            lambda: [trainer.step(*ready, step) for step in range(steps)],
            rounds=3,
        )
