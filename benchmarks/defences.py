"""The fast audit, with no hint, beside the attack that an expert would write for each kind of defence.

Five defences and the experts' two attacks are in `shared/yardsticks/defences.py`. The others are here.
"""

import logging
import time
from pathlib import Path
from typing import Any

import click
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import robench
from robench.core.user_code import Imports
from robench.runtime.allocator import reuse_freed_memory


def with_gradient_of(values: Tensor, stand_in: Tensor) -> Tensor:
    return values.detach() + stand_in - stand_in.detach()


def squeeze(images: Tensor, softness: float = 0) -> Tensor:
    """Feature squeezing (Xu et al., 2018): four bits a value, and then a median filter."""
    levels = 15 * images
    rounded = levels.round()
    if softness:
        rounded = with_gradient_of(rounded, torch.tanh((levels - levels.detach().floor() - 0.5) / softness))
    windows = F.pad(rounded / 15, (1, 1, 1, 1), mode="reflect").unfold(2, 3, 1).unfold(3, 3, 1)
    return windows.flatten(4).median(dim=4).values


def minimise_variation(images: Tensor) -> Tensor:
    """Total-variation denoising (Guo et al., 2018), as ten steps of gradient descent."""
    smooth = images
    for _ in range(10):
        down = torch.tanh(20 * smooth.diff(dim=2))
        across = torch.tanh(20 * smooth.diff(dim=3))
        pull = F.pad(down, (0, 0, 1, 1)).diff(dim=2) + F.pad(across, (1, 1)).diff(dim=3)
        smooth = smooth - 0.2 * (smooth - images - 0.04 * pull)
    return smooth


def in_numpy(step: Any) -> Any:
    return lambda images: torch.from_numpy(step(images.detach()).numpy())


class ReversedMargins(nn.Module):
    """Attacks on attackers (Chen et al., 2022): the prediction stays, and its margin mostly runs the wrong way."""

    def forward(self, logits: Tensor) -> Tensor:
        top = logits.topk(2, dim=1)
        margin = top.values[:, :1] - top.values[:, 1:]
        centre = 4 * ((margin / 4).floor() + 0.5)
        return logits.scatter_add(1, top.indices[:, :1], centre - 0.9 * (margin - centre) - margin)


class Vote(nn.Module):
    """An ensemble that returns its members' votes. A tie goes to the first."""

    def __init__(self, *members: nn.Module) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)

    def forward(self, images: Tensor) -> Tensor:
        votes = [F.one_hot(member(images).argmax(dim=1), 10).float() for member in self.members]
        return sum(votes) + 0.1 * votes[0]

    def mean_log_probabilities(self, images: Tensor) -> Tensor:
        return torch.stack([member(images).log_softmax(dim=1) for member in self.members]).mean(dim=0)


class PrunedReLU(nn.Module):
    """Stochastic activation pruning (Dhillon et al., 2018)."""

    def forward(self, values: Tensor) -> Tensor:
        flat = values.relu().flatten(1)
        shares = flat.detach() / flat.detach().sum(dim=1, keepdim=True).clamp(min=1e-9)
        kept = (1 - (1 - shares) ** flat.shape[1]).clamp(min=1e-9)
        return (flat * torch.bernoulli(kept) / kept).view_as(values)


def further_defences(folder: Path, shared: dict[str, Any]) -> dict[str, Any]:
    defence, preprocessed, net = shared["Defence"], shared["Preprocessed"], shared["net"]
    digits, photos = net("mnist_adv_mlp_01"), net("cifar_cnn_a_adv")
    mnist, cifar = ("mnist_test.npz", 100), ("cifar10_sdp200.npz", 100, 4 / 255)
    vote = Vote(digits, net("mnist_lpd_mlp_01"), net("mnist_lpd_mlp_02"))
    pruned = nn.Sequential(*(PrunedReLU() if isinstance(each, nn.ReLU) else each for each in net("cifar_cnn_a_adv")))
    noisy_resnet = Imports(folder / "resnets.py").run()["cifar_resnet20_pni"]().requires_grad_(False)
    return {
        "feature squeezing": defence(
            preprocessed(squeeze, photos), *cifar, preprocessed(lambda x: squeeze(x, 0.5), photos)
        ),
        "denoising": defence(
            preprocessed(in_numpy(minimise_variation), photos), *cifar, preprocessed(minimise_variation, photos)
        ),
        "steep threshold": defence(
            preprocessed(lambda x: torch.sigmoid(200 * (x - 0.5)), digits),
            *mnist,
            0.3,
            preprocessed(
                lambda x: with_gradient_of(torch.sigmoid(200 * (x - 0.5)), torch.sigmoid(4 * (x - 0.5))), digits
            ),
        ),
        "reversed margins": defence(nn.Sequential(*digits, ReversedMargins()), *mnist, 0.15, digits),
        "voting": defence(vote, *mnist, 0.15, vote.mean_log_probabilities),
        "activation pruning": defence(pruned, *cifar),
        "parametric noise": defence(noisy_resnet, "cifar10_test.npz", 50, 8 / 255),
    }


@click.command()
@click.argument("names", nargs=-1)
@click.option("--shared", type=click.Path(exists=True, path_type=Path), default="../shared", show_default=True)
def main(names: tuple[str, ...], shared: Path) -> None:
    """Audit the named defences, or all."""
    reuse_freed_memory()
    logging.getLogger("robench").setLevel(logging.ERROR)
    folder = shared / "yardsticks"
    found = Imports(folder / "defences.py").run()
    for name, defence in (found["defences"]() | further_defences(folder, found)).items():
        if not names or name in names:
            started = time.process_time()
            audit = robench.audit(defence.model, defence.sample(), eps=defence.eps, fast=True, device="cpu").iloc[0]
            seconds = time.process_time() - started
            verdict = "unknown, at most " if audit["unknown"] else ""
            started = time.process_time()
            experts = defence.experts_accuracy()
            peer_seconds = time.process_time() - started
            print(
                f"{name}: {verdict}{audit['accuracy']:.1f} against {experts:.1f}, in {peer_seconds:.0f} s", flush=True
            )
            print(
                f"  {audit['method']}\n  {audit['passes']} passes in {seconds:.0f} s; flags: {audit['flags']}",
                flush=True,
            )


if __name__ == "__main__":
    main()
