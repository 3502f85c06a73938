import tempfile
from collections.abc import Callable, Sequence
from functools import partial

import timm
import torch
import torchattacks
from pyautoattack import AutoAttack
from torch import nn
from torchvision.transforms import Normalize

import robench
from benchmarks.photos import crops
from benchmarks.timing import Bench, add_figure, require
from benchmarks.yardsticks import Counted, Yardstick, read_yardsticks, resnet_on_photos
from robench.attacks.definition import ATTACKS
from robench.core.condition import ATTACK_SUITE
from robench.data.batches import load_batch
from robench.data.demo import DemoSet
from robench.data.preprocessing import to_unit
from robench.models.runs import load_trained
from robench.runtime.devices import true_float32


class Positive(nn.Module):
    """Plain CW is right only on positive logits, and both sides must solve the same problem."""

    def forward(self, logits: torch.Tensor) -> torch.Tensor:
        return logits + 30


def on_resnet(bench: Bench, preset: str = "paper") -> None:
    """The 13 attacks on the pretrained resnet18, which is downloaded, against a plain torchattacks loop."""
    network = timm.create_model("resnet18.a1_in1k", pretrained=True)
    network = _wrapped(bench, network, network.pretrained_cfg["mean"], network.pretrained_cfg["std"])
    images = to_unit(crops(16))
    with torch.no_grad(), true_float32():
        labels = network(images.to(bench.device)).argmax(dim=1).cpu()
    _race_attacks(bench, "resnet18", network, images, labels, preset, rounds=1)


def on_defended(bench: Bench, preset: str = "paper") -> None:
    """The same on 200 images and a published, defended CIFAR-10 model from the yardsticks."""
    stick, count = _defended(bench), 4 if bench.small else 200
    network = nn.Sequential(stick.network, Positive()).eval().to(bench.device)
    _race_attacks(bench, stick.name, network, stick.images[:count], stick.labels[:count], preset, rounds=6)


def standard_preset(bench: Bench) -> None:
    """Both of those with the `standard` preset, which has fewer steps than `paper`."""
    on_resnet(bench, "standard")
    on_defended(bench, "standard")


def audit(bench: Bench) -> None:
    """The default audit of a deit-nano, trained here, against standard AutoAttack on the same 100 images."""
    with tempfile.TemporaryDirectory() as scratch:
        epochs = 1 if bench.small else None
        model = load_trained(robench.train("deit-nano", "demo", epochs=epochs, root=scratch, device=bench.device))
    network = _wrapped(bench, model.network, model.preprocessing.mean, model.preprocessing.std)
    sample = DemoSet().split("val")
    images, labels = load_batch(sample, model.preprocessing.crop, range(100)) / 255, torch.from_numpy(sample.labels)
    _race_audit(bench, "Default audit of deit-nano", network, images, labels, 2 / 255, fast=False)


def fast_audit(bench: Bench) -> None:
    """`audit --fast` on 200 images and three defended models, the hardest among them, against standard AutoAttack."""
    for name in ("cifar_resnet2b", "cifar_resnet20_adv", "mnist_trades")[: 1 if bench.small else 3]:
        stick = _defended(bench, name)
        network, images, labels = stick.network.to(bench.device), stick.images[:200], stick.labels[:200]
        _race_audit(bench, f"Fast audit of {stick.name}", network, images, labels, stick.eps, fast=True)


def fast_audit_of_resnet(bench: Bench) -> None:
    """The same at full size: the pretrained resnet18, which is downloaded, on 32 photos."""
    stick = resnet_on_photos(bench.shared)
    network = stick.network.to(bench.device)
    _race_audit(bench, "Fast audit of resnet18 at 224 px", network, stick.images, stick.labels, stick.eps, fast=True)


def _defended(bench: Bench, name: str = "cifar_resnet2b") -> Yardstick:
    (stick,) = (each for each in read_yardsticks(bench.shared / "yardsticks") if each.name == name)
    return stick


def _race_audit(
    bench: Bench, name: str, network: nn.Module, images: torch.Tensor, labels: torch.Tensor, eps: float, fast: bool
) -> None:
    if bench.small:  # few images, and a bound at which all of them fall soon
        images, labels, eps = images[:4], labels[:4], 0.25
    network.requires_grad_(False)
    left = {}

    def ours() -> None:
        left["ours"] = robench.audit(network, (images, labels), eps=eps, fast=fast, device=bench.device)["correct"][0]

    def peer() -> None:
        suite = AutoAttack(network, norm="Linf", eps=eps, seed=0, device=bench.device)
        with true_float32():
            on_device = images.to(bench.device), labels.to(bench.device)
            found = suite.run_standard_evaluation(*on_device, batch_size=len(images))[0]
            left["peer"] = int((network(found).argmax(dim=1).cpu() == labels).sum())

    robench.attack(network, (images, labels), "fgsm", device=bench.device)  # sets up kernels for both
    bench.race({name: ours}, peer, 1)
    print(f"{name}: {left['ours']} images left, against {left['peer']}", flush=True)
    add_figure(bench.figures, f"{name}, images left", left=int(left["ours"]), peer_left=left["peer"])
    require(left["ours"] <= left["peer"], f"the images left: {left}")


def _wrapped(bench: Bench, network: nn.Module, mean: Sequence[float], std: Sequence[float]) -> nn.Module:
    return nn.Sequential(Normalize(mean, std), network, Positive()).eval().to(bench.device)


def _race_attacks(
    bench: Bench, model: str, network: nn.Module, images: torch.Tensor, labels: torch.Tensor, preset: str, rounds: int
) -> None:
    """Also print each side's passes, whose ratio is about the most that the same images allow."""
    preset = "standard" if bench.small else preset
    counted = Counted(network).requires_grad_()  # as a model loads
    answers: dict[str, list[int]] = {}
    passes: dict[str, int] = {}

    def ours(stop_early: bool) -> list[int]:
        options = {"preset": preset, "stop_early": stop_early, "batch_size": len(images), "device": bench.device}
        return robench.attack(counted, (images, labels), **options)["correct"].tolist()

    @torch.no_grad()
    def correct(batch: torch.Tensor) -> int:
        return int((counted(batch.to(bench.device)).argmax(dim=1).cpu() == labels).sum())

    def attacked(name: str) -> torch.Tensor:
        torch.manual_seed(0)
        return getattr(torchattacks, name.upper())(counted, **ATTACKS[name].settings_in(preset))(images, labels)

    def plain() -> list[int]:
        with true_float32():
            return [correct(images), *(correct(attacked(name)) for name in ATTACK_SUITE)]

    def noted(side: str, work: Callable[[], list[int]]) -> None:
        before = counted.passes
        answers[side] = work()
        passes[side] = counted.passes - before

    robench.attack(counted, (images, labels), "fgsm", device=bench.device)  # sets up kernels for both
    name = f"13 attacks on {model}, {preset} preset"
    entrants = {
        name: partial(noted, "robench", partial(ours, False)),
        f"{name}, --stop-early": partial(noted, "--stop-early", partial(ours, True)),
    }
    bench.race(entrants, partial(noted, "plain", plain), rounds)
    print(f"{name}, passes: {passes}", flush=True)
    require(all(answer == answers["plain"] for answer in answers.values()), f"accuracy: {answers}")
