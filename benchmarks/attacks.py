import tempfile
from collections.abc import Sequence
from functools import partial

import timm
import torch
import torchattacks
from torch import nn
from torchvision.transforms import Normalize

import robench
from benchmarks.photos import crops
from benchmarks.timing import Bench, require
from robench.attacks.definition import ATTACKS
from robench.core.suites import ATTACK_SUITE
from robench.data.batches import load_batch
from robench.data.demo import DemoSet
from robench.data.preprocessing import resize, to_unit
from robench.models.runs import load_trained
from robench.runtime.exactness import true_float32


class Positive(nn.Module):
    """Plain CW is right only on positive logits, and both sides must solve the same problem."""

    def forward(self, logits: torch.Tensor) -> torch.Tensor:
        return logits + 30


def on_resnet(bench: Bench) -> None:
    """The 13 attacks on the pretrained resnet18, which is downloaded, against a plain torchattacks loop."""
    network = timm.create_model("resnet18.a1_in1k", pretrained=True)
    network = _wrapped(bench, network, network.pretrained_cfg["mean"], network.pretrained_cfg["std"])
    images = to_unit(crops(16) if bench.on_gpu else resize(crops(4), (96, 96)))
    with torch.no_grad(), true_float32():
        labels = network(images.to(bench.device)).argmax(dim=1).cpu()
    _race_presets(bench, "resnet18", network, images, labels)


def on_demo(bench: Bench) -> None:
    """The same on a deit-nano trained on the demo set. Some images resist APGD, and cost APGDT all its targets."""
    with tempfile.TemporaryDirectory() as scratch:
        model = load_trained(robench.train("deit-nano", "demo", root=scratch, device=bench.device))
    network = _wrapped(bench, model.network, model.preprocessing.mean, model.preprocessing.std)
    sample = DemoSet().split("val").sample(32)
    images, labels = load_batch(sample, model.preprocessing.crop, range(32)) / 255, torch.from_numpy(sample.labels)
    _race_presets(bench, "deit-nano", network, images, labels)


def _wrapped(bench: Bench, network: nn.Module, mean: Sequence[float], std: Sequence[float]) -> nn.Module:
    return nn.Sequential(Normalize(mean, std), network, Positive()).eval().to(bench.device)


def _race_presets(bench: Bench, model: str, network: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> None:
    answers: dict[str, list[int]] = {}

    def ours(preset: str, stop_early: bool = False) -> None:
        rows = robench.attack(network, (images, labels), preset=preset, stop_early=stop_early, device=bench.device)
        answers[f"stop_early={stop_early}"] = rows["correct"].tolist()

    def plain(preset: str) -> None:
        def correct(batch: torch.Tensor) -> int:
            with torch.no_grad():
                return int((network(batch.to(bench.device)).argmax(dim=1).cpu() == labels).sum())

        with true_float32():
            answers["plain"] = [correct(images)]
            for name in ATTACK_SUITE:
                settings = ATTACKS[name].settings_in(preset)
                torch.manual_seed(0)
                answers["plain"].append(
                    correct(getattr(torchattacks, name.upper())(network, **settings)(images, labels))
                )
        network.zero_grad()

    ours("standard")  # sets up kernels for both
    for preset, rounds in (("standard", 7), ("paper", 3)):
        name = f"13 attacks on {model}, {preset} preset"
        entrants = {name: partial(ours, preset), f"{name}, --stop-early": partial(ours, preset, True)}
        bench.race(entrants, partial(plain, preset), rounds)
        require(all(answer == answers["plain"] for answer in answers.values()), f"accuracy: {answers}")
