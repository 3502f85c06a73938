import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing
from itertools import count
from pathlib import Path

import pandas as pd
import torch
import torch.nn.functional as F
from timm.data import create_dataset, create_loader

from benchmarks.models import pair
from benchmarks.photos import crops, write_folder
from benchmarks.timing import Bench, Work
from robench.core.workspace import Workspace
from robench.data.named_sets import open_data
from robench.runtime.cores import cpu_count
from robench.runtime.devices import Runtime, autocast
from robench.training.batches import TrainingBatches
from robench.training.loop import Trainer
from robench.training.networks import build_network
from robench.training.objective import Objective
from robench.training.recipe import load_recipe

IMAGENET100_TRAINING_IMAGES = 130_000


def _batch(bench: Bench) -> tuple[torch.Tensor, torch.Tensor]:
    size = 256 if bench.gpu_sized else 8
    return crops(size).to(bench.device) / 255, F.one_hot(torch.arange(size, device=bench.device) % 100, 100).float()


def _fdt_step(bench: Bench, precision: str | None = None, compiled: bool = False, fused: bool = True) -> Work:
    fdt, (images, targets) = pair(bench)[0], _batch(bench)
    objective = Objective(fdt, Runtime.choose(bench.device, precision, training=True), 0.5, 1.0, compiled)
    optimizer = torch.optim.AdamW(fdt.parameters(), 1e-5, fused=fused or None)

    def work() -> None:
        optimizer.zero_grad()
        objective.backward(images, targets, 0, len(images))
        optimizer.step()

    return work


def step(bench: Bench) -> None:
    """One step of FDT-S, with its budget loss, against a plain step of timm's DeiT-S."""
    deit, (images, targets) = pair(bench)[1], _batch(bench)
    precision = Runtime.choose(bench.device, training=True).precision
    optimizer = torch.optim.AdamW(deit.parameters(), 1e-5, fused=True)

    def peer() -> None:
        optimizer.zero_grad()
        with autocast(bench.device, precision):
            loss = F.cross_entropy(deit(images), targets)
        loss.backward()
        optimizer.step()

    bench.race({f"FDT-S training step, batch {len(images)}, {precision}": _fdt_step(bench)}, peer, 11, warm_up=True)


def options(bench: Bench) -> None:
    """A step of FDT-S with --compile, in float32, and without fused AdamW, each against the default step."""
    changed = {
        "With --compile": _fdt_step(bench, compiled=True),
        "With --precision fp32": _fdt_step(bench, "fp32"),
        "Without fused AdamW": _fdt_step(bench, fused=False),
    }
    bench.race(changed, _fdt_step(bench), 11, warm_up=True)


def feeding(bench: Bench) -> None:
    """The paper's first epoch on JPEG files, against the same steps on tensors that are on the device."""
    runtime = Runtime.choose(bench.device, training=True)
    with tempfile.TemporaryDirectory() as scratch:
        workspace = Workspace.at(scratch)
        folder = write_folder(
            Path(scratch, "photos"), IMAGENET100_TRAINING_IMAGES if bench.gpu_sized else 32, ("a", "b")
        )
        recipe = load_recipe(workspace, "paper", "fdt-s", "photos")
        recipe = recipe if bench.gpu_sized else recipe.model_copy(update={"batch_size": 8})
        network, _, _, preprocessing = build_network("fdt-s", recipe, 2)
        loader = TrainingBatches(open_data(folder, workspace).split("val"), recipe, preprocessing, 0, False)
        trainer, synthetic_steps = Trainer(network, loader, 0.5, runtime), min(loader.steps, 30)
        ready = next(loader.iterate(0, Runtime.choose(bench.device, workers=0)))
        trainer.step(*ready, 0)

        def from_files() -> None:
            with closing(loader.iterate(0, runtime)) as batches:
                trainer.train_epoch(0, batches, lambda: None)

        bench.race(
            {f"{loader.steps} steps of {loader.batch_size} from files, {runtime.workers} workers": from_files},
            lambda: [trainer.step(*ready, number) for number in range(synthetic_steps)],
            rounds=3,
            peer_scale=loader.steps / synthetic_steps,
        )


def loader(bench: Bench) -> None:
    """One worker's images under the paper's recipe, against timm's loader on the same JPEG files.

    Both leave normalising, erasing and mixup to the device.
    """
    threads, batch = torch.get_num_threads(), 96
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        workspace, folder = Workspace.at(scratch), write_folder(Path(scratch, "photos"), 5 * batch, ("a", "b"))
        recipe = load_recipe(workspace, "paper", "deit-t", "photos").model_copy(update={"batch_size": batch})
        loader = TrainingBatches(
            open_data(folder, workspace).split("val"), recipe, build_network("deit-t", recipe, 2)[3], 0, False
        )
        files = create_dataset("", str(folder))
        options = {"auto_augment": recipe.auto_augment, "interpolation": recipe.interpolation, "device": bench.device}
        theirs = create_loader(files, 224, batch, True, num_workers=0, persistent_workers=False, **options).loader
        epochs = count()

        def ours() -> None:
            first = next(epochs) * loader.steps
            for number in range(first, first + loader.steps):
                loader.load(number)

        bench.race({f"{len(files)} training images": ours}, lambda: [len(each) for each in theirs], 9, warm_up=True)
    torch.set_num_threads(threads)


def shared_cores(bench: Bench) -> None:
    """`robench train` beside a busy process on each core, against the same on one thread. Start-up is left out."""

    def seconds(threads: int) -> float:
        environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
        with tempfile.TemporaryDirectory() as root:
            line = [sys.executable, "-m", "robench", "train", "fdt-nano", "--epochs", "2", "--device", "cpu"]
            subprocess.run([*line, "--root", root], check=True, capture_output=True, env=environment)
            return float(pd.read_csv(next(Path(root).rglob("metrics.csv")))["seconds"].sum())

    with ExitStack() as stack:
        for _ in range(cpu_count()):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
        ratios = sorted(seconds(1) / seconds(cpu_count()) for _ in range(bench.rounds or 3))
    print(f"Training on shared cores: {statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})")
