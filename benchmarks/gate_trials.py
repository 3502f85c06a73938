"""Short runs that choose how FDT's gates learn, and the learning rate. They never see the validation set.

Usage: python -m benchmarks.gate_trials DATA OUTPUT.csv

Each trial is 3 epochs of the `imagenette` recipe on seven eighths of the training images, with one seed, scored on the
other 1,184. reports/imagenette/gate-trials.csv has the outcome, in which differences of under 3 points are within the
noise. The study `imagenette-64` uses the bounded gradient, a gain of 6 and a learning rate of 1.4e-3.
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from multiprocessing import get_context

import pandas as pd
import torch

from robench.core.workspace import Workspace
from robench.data.batches import presized
from robench.data.named_sets import open_data
from robench.runtime.allocator import reuse_freed_memory
from robench.runtime.cores import cpu_count
from robench.runtime.devices import Runtime
from robench.runtime.seeds import seeded
from robench.training.batches import TrainingBatches
from robench.training.loop import Trainer
from robench.training.networks import build_network
from robench.training.recipe import load_recipe

EPOCHS = 3
HOLD_OUT_EVERY = 8


@dataclass(frozen=True)
class Trial:
    model: str
    budget: float | None = None
    gate_gradient: str | None = None
    gate_gain: float | None = None
    lr: float = 7e-4


TRIALS = [
    *(
        Trial("fdt-nano", budget, gradient, gain)
        for gradient, gain in (("bounded", 6), ("blend", 6), ("blend", 1))
        for budget in (0.2, 0.5)
    ),
    Trial("fdt-nano", 0.5, "bounded", 6, lr=1.4e-3),
    Trial("deit-nano"),
    Trial("deit-nano", lr=1.4e-3),
]


def run(data: str, trial: Trial) -> dict[str, object]:
    torch.set_num_threads(1)
    reuse_freed_memory()
    workspace = Workspace.at(None)
    recipe = load_recipe(workspace, "imagenette", trial.model, data, EPOCHS)
    changes = {key: getattr(trial, key) for key in ("gate_gradient", "gate_gain", "lr")}
    recipe = recipe.model_copy(update={key: value for key, value in changes.items() if value})
    images = presized(open_data(data, workspace).split("train"), recipe.presize, workspace.datasets / "cache", 0)
    held_out = range(0, len(images), HOLD_OUT_EVERY)
    kept = [index for index in range(len(images)) if index not in held_out]
    with seeded(0, torch.device("cpu")):
        network, _, _, preprocessing = build_network(trial.model, recipe, len(images.classes))
    loader = TrainingBatches(images.take(kept), recipe, preprocessing, seed=0, tinted=False)
    trainer = Trainer(network, loader, trial.budget, Runtime.choose(workers=0))
    batches = trainer.loader.iterate(0, trainer.runtime)
    losses = [trainer.train_epoch(epoch, batches, lambda: None)["loss"] for epoch in range(EPOCHS)]
    measured = trainer.validate(images.take(list(held_out)))
    row = asdict(trial) | {
        "train_loss": losses[-1],
        "held_out_images": len(held_out),
        "held_out_accuracy": measured["val_accuracy"],
        "held_out_fixation": measured.get("val_fixation"),
    }
    print(row, flush=True)
    return row


if __name__ == "__main__":
    with ProcessPoolExecutor(cpu_count(), get_context("spawn")) as pool:
        rows = list(pool.map(partial(run, sys.argv[1]), TRIALS))
    pd.DataFrame(rows).to_csv(sys.argv[2], index=False, float_format="%.4g")
