"""`robench doctor` passes on a sound device, and each check fails once its path is made wrong."""

import sys
import time

import pytest
import torch

from robench.attacks import attacked_model
from robench.attacks.attacked_model import SearchModel
from robench.corruptions import definition, jpeg
from robench.doctor import checks, machine
from robench.doctor.checks import CHECKS
from robench.evaluation import runner
from robench.models.fdt import network
from robench.training import objective, run
from tests.helpers import robench_cli


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    monkeypatch.setattr(checks, "SIDES", {"cifar-10-c": 32})
    monkeypatch.setattr(checks, "ATTACK_SUITE", ("pgd", "apgd"))
    monkeypatch.setattr(machine, "WORK", {"Copying": lambda pixels, _: pixels.clone, "Broken": lambda *_: 1 / 0})
    monkeypatch.setattr(machine, "SECONDS", 0)


def changing(function, change):
    return lambda *arguments, **options: change(function(*arguments, **options))


def forgetting_the_optimizer(path, model, optimizer, *others, load=run.load_checkpoint):
    metrics = load(path, model, optimizer, *others)
    optimizer.state.clear()
    return metrics


FAULTS = {
    "gaussian_noise": (definition.Draws, "normal", lambda self, *shape: torch.randn(len(self.seeds), *shape)),
    "final JPEG": (jpeg, "_upsample_chroma", changing(jpeg._upsample_chroma, lambda chroma: chroma + 1)),
    "packed FDT": (
        network,
        "run_packed",
        changing(network.run_packed, lambda pair: (pair[0].bfloat16().float(), pair[1])),
    ),
    "13 attacks": (attacked_model.AttackedModel, "forward", changing(attacked_model.AttackedModel.forward, torch.neg)),
    "audit and radius": (
        SearchModel,
        "gradient",
        changing(SearchModel.gradient, lambda pair: (pair[0], pair[1].relu())),
    ),
    "training step": (objective, "derive_seed", lambda *_: 1 / 0),
    "resumed training": (run, "load_checkpoint", forgetting_the_optimizer),
    "resumed attack": (runner, "later_seed", lambda *_: time.monotonic_ns() % 2**32),
}


@pytest.mark.usefixtures("short_autoattack")
def test_a_sound_device_passes_without_opencv():
    output = robench_cli("doctor", "--device", "cpu", "--verbose").stdout
    assert output.startswith(f"All {len(CHECKS)} checks passed")
    assert output.count("\nok ") == len(CHECKS) and torch.__version__.partition("+")[0] in output
    assert "images/s" in output and "ZeroDivisionError" in output


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.usefixtures("short_autoattack")
def test_a_wrong_path_fails(monkeypatch, name):
    monkeypatch.setattr("robench.doctor.checks.CHECKS", {name: CHECKS[name]})
    monkeypatch.setattr(*FAULTS[name])
    result = robench_cli("doctor", "--device", "cpu", fails=True)
    assert f"FAILED  {name}" in result.stdout and f"cpu failed {name}" in result.stderr
    assert ("limit" in result.stdout) == (name != "training step")
