"""Published, defended models, and what standard AutoAttack makes of them."""

import json
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image
from pyautoattack import AutoAttack
from torch import Tensor, nn

import robench
from robench.core.class_names import imagenet_classes
from robench.core.user_code import Imports

PHOTOS, PHOTO_EPS = 32, 0.1 / 255  # which leaves resnet18 over half of them


class Counted(nn.Module):
    """Counts a network's work. A pass is one image, forward or backward; a call is one forward of any batch."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network.eval().requires_grad_(False)
        self._passes = np.zeros(1, dtype=int)
        self._calls = np.zeros(1, dtype=int)
        self.training = False  # or torchattacks would leave the whole network in train mode

    @property
    def passes(self) -> int:
        return int(self._passes[0])

    @property
    def calls(self) -> int:
        return int(self._calls[0])

    def forward(self, images: Tensor) -> Tensor:
        self._calls += 1
        self._passes += len(images)
        logits = self.network(images)
        if logits.requires_grad:
            logits.register_hook(self._count_backward)
        return logits

    def _count_backward(self, gradient: Tensor) -> None:
        self._passes += len(gradient)


@dataclass(frozen=True)
class Yardstick:
    name: str
    network: nn.Module
    images: Tensor
    labels: Tensor
    eps: float
    proven: float | None = None
    """Robust accuracy on all its images, where that is known exactly."""
    proven_robust: tuple[int, ...] = ()
    norm: str = "linf"


def read_yardsticks(folder: Path) -> list[Yardstick]:
    factories, found = Imports(folder / "nets.py").run(), []
    for row in pd.read_csv(folder / "models.csv").itertuples():
        images, labels = read_images(folder / row.data)
        proven = row.published_verified if row.published_verified == row.published_milp_upper else None
        verdicts, robust = folder / "truth" / f"{row.name}.csv", ()
        if verdicts.exists():
            table = pd.read_csv(verdicts, dtype={"robust": str})
            robust = tuple(table["index"][table["robust"] == "true"])
        found.append(Yardstick(row.name, factories[row.name](), images, labels, row.eps, proven, robust))
    resnet = Imports(folder / "resnets.py").run()["cifar_resnet20_adv"]()
    return [*found, Yardstick("cifar_resnet20_adv", resnet, *read_images(folder / "cifar10_test.npz"), 8 / 255)]


def resnet_on_photos(shared: Path) -> Yardstick:
    """A model of full size, on the first photos of the list."""
    photos, model = shared / "data/photos500", robench.load_model("timm/resnet18.a1_in1k")
    listed = pd.read_csv(photos / "labels.csv")[:PHOTOS]
    images = torch.stack([model.transform(Image.open(photos / name)) for name in listed["file"]])
    labels = torch.tensor([imagenet_classes().index(name) for name in listed["label"]])
    return Yardstick("resnet18", model.requires_grad_(False), images, labels, PHOTO_EPS)


def read_images(file: Path) -> tuple[Tensor, Tensor]:
    arrays = np.load(file)
    return torch.from_numpy(arrays["images"]) / 255, torch.from_numpy(arrays["labels"]).long()


@dataclass(frozen=True)
class Outcome:
    left: list[int]
    """The images that stay correct."""
    passes: int
    calls: int
    seconds: float
    """Of the processor, so that other work on the machine does not count."""


def autoattack(stick: Yardstick, count: int, eps: float, keep: Path | None) -> Outcome:
    """On the first `count` images, as one batch. It takes hours, so its outcomes can be kept in a folder."""
    kept = keep / f"{stick.name}-{count}-{stick.norm}-{eps:.6f}.json" if keep else None
    if kept and kept.exists():
        return Outcome(**json.loads(kept.read_text()))
    model, images, labels = Counted(stick.network), stick.images[:count], stick.labels[:count]
    started = time.process_time()
    suite = AutoAttack(model, norm=stick.norm.capitalize(), eps=eps, seed=0, version="standard", device="cpu")
    adversarial = suite.run_standard_evaluation(images, labels, batch_size=count)[0]
    left = (stick.network(adversarial).argmax(dim=1) == labels).nonzero()[:, 0].tolist()
    outcome = Outcome(left, model.passes, model.calls, time.process_time() - started)
    if kept:
        kept.write_text(json.dumps(asdict(outcome)))
    return outcome
