"""What each hot loop asks of a GPU: kernel launches, syncs with the host, and uploads.

The counts come from the stand-in for a CUDA device in the shared folder, so they need no GPU and do not vary between
runs. A launch is one of torch's operators, which may be several kernels on a real card.
"""

import logging
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass
from importlib import import_module
from pathlib import Path
from typing import Self

import click
import timm
import torch
import torchattacks
from torch import Tensor, nn

import robench
from benchmarks.models import calibrate
from benchmarks.photos import crops
from robench.attacks.attacked_model import AttackedModel, SearchModel
from robench.attacks.definition import ATTACKS
from robench.attacks.search.bounded import BoundedSearch
from robench.attacks.search.smallest import SmallestSearch
from robench.auditing.under_test import CHECKED_IMAGES
from robench.core.condition import CORRUPTION_SUITE, SEVERITIES
from robench.core.threat import THREATS, Threat
from robench.core.workspace import Workspace
from robench.data.demo import DemoSet
from robench.doctor.examples import small_task
from robench.runtime.devices import Runtime
from robench.training.batches import TrainingBatches
from robench.training.loop import Trainer
from robench.training.networks import build_network
from robench.training.recipe import load_recipe

GPU = torch.device("cuda", 0)
FIXED_STEP_ATTACKS = ("bim", "mifgsm", "pgd", "pgdl2", "rfgsm", "tpgd", "apgd")
FEW_STEPS, MANY_STEPS = 10, 30
BATCHES = (8, 128)


@dataclass(frozen=True)
class Cost:
    launches: float
    syncs: float
    uploads: float

    def __sub__(self, other: Self) -> "Cost":
        return Cost(*(ours - theirs for ours, theirs in zip(astuple(self), astuple(other), strict=True)))

    def __truediv__(self, divisor: float) -> "Cost":
        return Cost(*(each / divisor for each in astuple(self)))


def counted(work: Callable[[], object]) -> Cost:
    with import_module("stand_in").counting() as counts:
        work()
    return Cost(counts.launches, counts.syncs, counts.uploads)


def attack_step(name: str, batch: int, *, plain: bool = False) -> Cost:
    """With the small model's passes. `plain` counts torchattacks alone."""
    network, images, labels = small_task(batch)

    def attack(steps: int) -> None:
        if plain:
            settings = {**ATTACKS[name].settings, "eps": 1e-4, "steps": steps}
            getattr(torchattacks, name.upper())(network.requires_grad_(False).to(GPU), **settings)(images, labels)
        else:
            options = {"preset": "standard", "eps": 1e-4, "steps": steps, "batch_size": batch}
            robench.attack(network, (images, labels), name, device=GPU, **options)

    attack(1)  # moves the plain model
    return (counted(lambda: attack(MANY_STEPS)) - counted(lambda: attack(FEW_STEPS))) / (MANY_STEPS - FEW_STEPS)


def further_batch(measure: Callable[..., object], network: nn.Module, images: Tensor, labels: Tensor) -> Cost:
    """What a further batch of these images adds to a measurement, which leaves out all that is done once."""

    def run(batches: int) -> None:
        data = images.repeat(batches, 1, 1, 1), labels.repeat(batches)
        measure(network, data, batch_size=len(images), device=GPU)

    fewest = math.ceil(CHECKED_IMAGES / len(images))  # up to there, the checks grow with the sample
    run(fewest)  # builds the tables
    return counted(lambda: run(fewest + 1)) - counted(lambda: run(fewest))


def attacked_batch(batch: int) -> Cost:
    """Clean, and under five attacks whose number of steps is fixed."""

    def attack(*arguments: object, **options: object) -> None:
        robench.attack(*arguments, ["fgsm", "bim", "pgd", "pgdl2", "gn"], preset="standard", **options)

    return further_batch(attack, *small_task(batch))


def corruption_cell(batch: int) -> Cost:
    """The mean over Tiny-ImageNet-C's cells at 24 px, with the final JPEG and the small model's pass."""
    network = nn.Sequential(nn.AdaptiveAvgPool2d(16), small_task(1)[0])

    def corrupt(*arguments: object, **options: object) -> None:
        robench.corrupt(*arguments, flavor="tiny-imagenet-c", **options)

    cells = 1 + len(CORRUPTION_SUITE) * len(SEVERITIES)
    return further_batch(corrupt, network, crops(batch)[..., :24, :24], torch.arange(batch) % 10) / cells


def search_step(kind: str, batch: int) -> Cost:
    """The mean over a whole search, with the small model's passes."""
    network, images, labels = (each.to(GPU) for each in small_task(batch))
    target, steps = SearchModel(AttackedModel(network.requires_grad_(False), GPU), batch), []
    network.register_forward_hook(lambda *_: steps.append(1))

    def search() -> None:
        torch.manual_seed(0)
        if kind == "audit":
            searching = BoundedSearch(target, Threat("linf", 1 / 255), images, labels)
            searching.first_look()
            searching.attack_nearest(patience=3)
        else:
            smallest = SmallestSearch(target, THREATS["linf"], images, labels)
            smallest.first_look()
            smallest.refine()

    return counted(search) / len(steps)


def inference(name: str, batch: int, side: int = 224) -> Cost:
    torch.manual_seed(0)
    network = timm.create_model(f"{name}_small_patch16_224", img_size=side).eval()
    images = (crops(batch)[..., :side, :side] / 255 - 0.45) / 0.225
    with torch.no_grad():
        if name == "fdt":
            calibrate(network, images)
        network, images = network.to(GPU), images.to(GPU)
        return counted(lambda: network(images))


def training_step(name: str, batch: int) -> Cost:
    """The mean of four steps of the paper's recipe, with erasing and mixup. The image size changes no count."""
    recipe = load_recipe(Workspace.at("."), "paper", f"{name}-s", "demo")
    recipe = recipe.model_copy(update={"img_size": 32, "batch_size": batch})
    network, _, _, preprocessing = build_network(f"{name}-s", recipe, 10)
    loader = TrainingBatches(DemoSet().split("train"), recipe, preprocessing, 0, False)
    runtime = Runtime.choose(GPU, workers=0, training=True)
    trainer, batches = Trainer(network, loader, 0.5, runtime), loader.iterate(0, runtime)
    trainer.step(*next(batches), 0)  # makes the optimiser's state
    return counted(lambda: [trainer.step(*next(batches), number) for number in range(1, 5)]) / 4


def _rows() -> Iterator[tuple[str, Cost]]:
    for name in ("fdt", "deit"):
        for batch in (1, 8):
            yield f"{name}-s inference, batch {batch}", inference(name, batch)
        for batch in BATCHES:
            yield f"{name}-s training step, batch {batch}", training_step(name, batch)
    for name in FIXED_STEP_ATTACKS:
        yield f"{name} step", attack_step(name, BATCHES[0])
        yield f"{name} step, plain torchattacks", attack_step(name, BATCHES[0], plain=True)
    for batch in BATCHES:
        yield f"five attacks, batch {batch}", attacked_batch(batch)
        yield f"corruption cell, batch {batch}", corruption_cell(batch)
        for kind in ("audit", "radius"):
            yield f"{kind} search step, batch {batch}", search_step(kind, batch)


@click.command()
@click.option("--shared", type=click.Path(exists=True, path_type=Path), default="../shared", show_default=True)
def main(shared: Path) -> None:
    """Count launches, syncs and uploads. On a machine with a GPU, hide it with CUDA_VISIBLE_DEVICES=''."""
    sys.path.append(str(shared))
    import_module("stand_in").activate()
    logging.getLogger("robench").setLevel(logging.ERROR)
    print(f"{'':40}{'launches':>10}{'syncs':>8}{'uploads':>9}")
    for name, cost in _rows():
        print(f"{name:40}{cost.launches:10.1f}{cost.syncs:8.1f}{cost.uploads:9.1f}", flush=True)


if __name__ == "__main__":
    main()
