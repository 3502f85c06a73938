"""The audit and the radius see through on a GPU what they see through on a CPU."""

import copy

import pytest
import torch

import robench
from robench.attacks.surrogates import smoothing
from tests.auditing.disguises import DISGUISES, disguised
from tests.auditing.test_audit import DeclaredHardGate, HardGate, task, trained_network
from tests.helpers import Around

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("short_autoattack")]


def rounded_in_numpy(images):
    return torch.as_tensor((images.detach().cpu().numpy() * 255).round() / 255, device=images.device)


def channels_last_in_numpy(images):
    array = (images.detach().permute(0, 2, 3, 1).cpu().numpy() * 255).round() / 255
    return torch.from_numpy(array.transpose(0, 3, 1, 2)).to(images.device)


def logits_left_on_the_cpu(logits):
    return torch.from_numpy(logits.detach().cpu().softmax(dim=1).numpy())


WRAPPERS = {
    **{name: lambda network, name=name: disguised(network, name) for name in DISGUISES},
    "as_tensor": lambda network: Around(network, rounded_in_numpy),
    "channels last": lambda network: Around(network, channels_last_in_numpy),
    "logits left on the CPU": lambda network: Around(network, after=logits_left_on_the_cpu),
    "a declared gate": DeclaredHardGate,
    "a hidden gate": HardGate,
}
QUICK = ("as_tensor", "NumPy, image by image", "a declared gate")


def model_and_data(name):
    return WRAPPERS[name](copy.deepcopy(trained_network(adversarial=True))).eval(), task(24, 2)


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.quick] * (name in QUICK)) for name in WRAPPERS])
def test_the_audit_finds_the_cpus_worst_case(name):
    cpu, cuda = (
        robench.audit(*model_and_data(name), eps="32/255", fast=True, device=device).iloc[0]
        for device in ("cpu", "cuda")
    )
    assert cpu["correct"] < 18 and abs(cuda["correct"] - cpu["correct"]) <= 1
    assert bool(cuda["repair"]) == bool(cpu["repair"]) and bool(cuda["flags"]) == bool(cpu["flags"])


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.quick] * (name == "channels last")) for name in WRAPPERS]
)
def test_the_radius_is_the_cpus(name):
    cpu, cuda = (robench.radius(*model_and_data(name), device=device).iloc[0] for device in ("cpu", "cuda"))
    assert cuda["median_radius"] == pytest.approx(cpu["median_radius"], abs=1.5 / 255)
    assert bool(cuda["repair"]) == bool(cpu["repair"])


def test_a_random_model_is_flagged_and_broken_as_on_the_cpu():
    network = Around(copy.deepcopy(trained_network()), lambda x: x + 0.03 * torch.randn_like(x))
    for device in ("cpu", "cuda"):
        for measure, options in ((robench.audit, {"fast": True}), (robench.attack, {"attacks": "eotpgd"})):
            found = measure(network, task(24, 2), eps=0.06, device=device, **options).iloc[-1]
            assert "random outputs" in found["flags"] and found["accuracy"] < 35


@pytest.mark.quick
def test_a_repair_that_only_the_device_denies_stops_the_audit(monkeypatch):
    monkeypatch.setattr(smoothing, "tied", lambda values, stand_in: values + stand_in.cpu())
    with pytest.raises(robench.RobenchError, match=r"fails on cuda.*same device.*\n.*device=cpu"):
        robench.audit(*model_and_data("rounding"), fast=True, device="cuda")
