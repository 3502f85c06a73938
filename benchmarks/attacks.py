import tempfile
from functools import partial

import torch
import torchattacks
from torchvision.transforms import Normalize

import robench
from benchmarks.timing import Bench, require
from robench.attacks.catalog import PRESETS
from robench.data.batches import load_batch
from robench.data.demo import DemoSet
from robench.models.loading import load_trained
from robench.runtime import true_float32


class Positive(torch.nn.Module):
    """Plain CW is right only on positive logits, and both sides must solve the same problem."""

    def forward(self, logits: torch.Tensor) -> torch.Tensor:
        return logits + 30


def presets(bench: Bench) -> None:
    """The 13 attacks on a deit-nano trained on the demo set, against a plain torchattacks loop."""
    with tempfile.TemporaryDirectory() as scratch:
        model = load_trained(robench.train("deit-nano", "demo", root=scratch, device=bench.device))
    normalize = Normalize(model.preprocessing.mean, model.preprocessing.std)
    network = torch.nn.Sequential(normalize, model.network, Positive()).eval().to(bench.device)
    sample = DemoSet().split("val").sample(32)
    images, labels = load_batch(sample, model.preprocessing.crop, range(32)) / 255, torch.from_numpy(sample.labels)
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
            for name, settings in PRESETS[preset].items():
                torch.manual_seed(0)
                answers["plain"].append(
                    correct(getattr(torchattacks, name.upper())(network, **settings)(images, labels))
                )
        network.zero_grad()

    ours("standard")  # sets up kernels for both
    for preset, rounds in (("standard", 7), ("paper", 3)):
        name = f"13 attacks, {preset} preset"
        entrants = {name: partial(ours, preset), f"{name}, --stop-early": partial(ours, preset, True)}
        bench.race(entrants, partial(plain, preset), rounds)
        require(all(answer == answers["plain"] for answer in answers.values()), f"accuracy: {answers}")
