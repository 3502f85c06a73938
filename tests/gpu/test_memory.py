"""Starved of memory, work goes on with fewer images at a time, or says in two lines why it cannot."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from torch import nn

import robench
from tests.helpers import error_of, records, robench_cli

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("short_autoattack")]

SIDE, COUNT = 16, 20
IMAGE_BYTES = 3 * SIDE**2 * 4
MEASUREMENTS = {
    "evaluate": robench.evaluate,
    "attack": partial(robench.attack, attacks=["bim", "apgdt"], preset="standard", eps="2/255"),
    "corrupt": partial(robench.corrupt, corruptions=["motion_blur", "elastic_transform"], severities=5),
    "audit": partial(robench.audit, eps="2/255"),
    "fast audit": partial(robench.audit, eps="2/255", fast=True),
    "radius": robench.radius,
}


def task(channels):
    """A network whose largest tensor has so many channels, and images with its own predictions."""
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, channels, 1), nn.Tanh(), nn.AvgPool2d(8), nn.Flatten())
    network.append(nn.Linear(4 * channels, 4)).requires_grad_(False)
    images = torch.randint(256, (COUNT, 3, SIDE, SIDE)) / 255
    network[-1].weight *= 30
    network[-1].bias -= network(images).mean(dim=0)
    return network, (images, network(images).argmax(dim=1))


@pytest.mark.parametrize(
    "channels",
    [pytest.param(48, id="the model is large"), pytest.param(3, id="the images are")],
)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.quick] * (name == "corrupt")) for name in MEASUREMENTS]
)
def test_a_measurement_goes_on_with_a_smaller_batch(stand_in, name, channels):
    expected = MEASUREMENTS[name](*task(channels), device="cpu")
    stand_in.activate(memory=max(5 * channels // 3, 12) * IMAGE_BYTES)
    found = MEASUREMENTS[name](*task(channels), device="cuda", root=".")
    assert (found["correct"] - expected["correct"]).abs().max() <= 1 and (found["n"] == COUNT).all()
    if name == "radius":
        assert found["median_radius"][0] == pytest.approx(expected["median_radius"][0], rel=0.05)
    assert min(rows.attrs["provenance"]["batch_size"] for rows in records(".", "[!sp]*").values()) < COUNT
    assert MEASUREMENTS[name](*task(channels), device="cuda", root=".")["key"].tolist() == found["key"].tolist()


@pytest.mark.parametrize(
    "command",
    [
        ("data", "build", "corrupted", "--corruption", "motion_blur", "--severity", "3", "--out", "out"),
        ("visualize", "difficulty", "--model", "fdt-nano", "--count", "2", "--out", "out"),
        ("visualize", "failures", "--model", "fdt-nano", "--condition", "fog:5", "--out", "out"),
        ("train", "fdt-nano", "--seed", "1", "--epochs", "1", "--recipe", "fdt-nano-b0.5-seed0", "--precision", "fp32"),
    ],
    ids=lambda command: " ".join(command[:2]),
)
def test_other_commands_go_on_too(stand_in, trained, command):
    stand_in.activate(memory=1.6e5)
    assert "Out of memory" in robench_cli(*command, "--device", "cuda").stderr
    assert list(Path().glob("out/*.png")) or list(Path().glob("model_zoo/runs/*/*seed1/model.safetensors"))


@pytest.mark.quick
@pytest.mark.parametrize("command", ["evaluate", "attack --all", "audit", "visualize attention", "train"])
def test_a_model_that_does_not_fit_gets_two_lines(stand_in, trained, command):
    stand_in.activate(memory=1000)
    model = ["fdt-nano", "--seed", "1"] if command == "train" else ["--model", "fdt-nano"]
    assert "Out of memory" in error_of(*command.split(), *model, "--device", "cuda")


def test_an_attack_on_fdt_s_fits_a_gigabyte(one_gigabyte):
    network = timm.create_model("fdt_small_patch16_224", num_classes=10).eval()
    data = torch.rand(64, 3, 224, 224), torch.arange(64) % 10
    assert robench.attack(network, data, "fgsm", device="cuda", root=".")["n"].tolist() == [64, 64]
    (rows,) = records(".", "fgsm*").values()
    assert rows.attrs["provenance"]["batch_size"] < 64


def test_training_fdt_s_fits_a_gigabyte(photos, one_gigabyte):
    path = robench.train("fdt-s", photos, epochs=1, device="cuda", workers=2, root=".")
    metrics = pd.read_csv(path.with_name("metrics.csv"))
    assert metrics["images_per_pass"][0] < 64 and np.isfinite(metrics["loss"][0])
