"""Trains a small MNIST network with noise, certifies it, and attacks the smoothed classifier within each radius."""

import logging
import tempfile
from pathlib import Path

import click
import numpy as np
import torch
from scipy import stats
from torch import Tensor, nn

import robench
from benchmarks import mnist_cnn
from benchmarks.timing import require
from benchmarks.yardsticks import read_images
from robench.core.threat import THREATS

SIGMA = 0.5
IMAGES = 100
SAMPLES = 10_000
STEPS = 20
DRAWS_A_STEP = 64
DRAWS_TO_PREDICT = 2000


def attack_smoothed(model: nn.Module, image: Tensor, label: int, radius: float) -> Tensor:
    """PGD on the mean probability of the true class under noise: SmoothAdv (Salman et al., 2019)."""
    point = image
    for _ in range(STEPS):
        point = point.detach().requires_grad_()
        noisy = point + SIGMA * torch.randn(DRAWS_A_STEP, *image.shape[1:])
        (gradient,) = torch.autograd.grad(model(noisy).softmax(dim=1)[:, label].mean().log(), point)
        point = THREATS["l2"].step(point.detach(), -gradient, image, radius, 2.5 * radius / STEPS)
    return point


@torch.no_grad()
def is_broken(model: nn.Module, point: Tensor, label: int) -> bool:
    """Whether the smoothed classifier clearly prefers another class, by the test of Cohen et al.'s PREDICT."""
    counts = model(point + SIGMA * torch.randn(DRAWS_TO_PREDICT, *point.shape[1:])).argmax(dim=1).bincount(minlength=10)
    own, other = int(counts[label]), int(np.delete(counts.numpy(), label).max())
    return other > own and stats.binomtest(other, own + other).pvalue < 0.001


@click.command()
@click.option("--shared", type=click.Path(exists=True, path_type=Path), default="../shared", show_default=True)
def main(shared: Path) -> None:
    """The same attack at twice each radius shows that it can break this model."""
    logging.getLogger("robench").setLevel(logging.ERROR)
    torch.manual_seed(0)
    folder = shared / "yardsticks"
    images, labels = (each[:IMAGES] for each in read_images(folder / "mnist_test.npz"))
    with tempfile.TemporaryDirectory() as root:
        weights = robench.train(f"{mnist_cnn.__file__}:build", folder / "mnist", noise=SIGMA, epochs=3, root=root)
        model = robench.load_model(weights)
        robench.certify(model, (images, labels), sigma=SIGMA, samples=SAMPLES, device="cpu", root=root)
        radii = robench.records(root=root)["radius"].to_numpy()
    print(", ".join(f"{100 * (radii > radius).mean():.0f}% at {radius}" for radius in (0, 0.5, 1, 1.5)), flush=True)
    for factor in (1, 2):
        broken = sum(
            is_broken(model, attack_smoothed(model, image[None], int(label), factor * radius), int(label))
            for image, label, radius in zip(images, labels, radii.tolist(), strict=True)
            if radius
        )
        print(f"At {factor} times its radius, the attack breaks {broken} of {(radii > 0).sum()} certified images.")
        require(factor > 1 or not broken, "a certified image is broken")


if __name__ == "__main__":
    main()
