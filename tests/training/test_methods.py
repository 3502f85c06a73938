"""Adversarial training, AugMix, users' own networks and the tint's strength."""

import copy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from scipy.special import log_softmax, rel_entr, softmax
from torch import nn

import robench
from robench.core.threat import Threat
from robench.core.workspace import Workspace
from robench.data.named_sets import open_data
from robench.data.preprocessing import Preprocessing
from robench.data.tint import tint
from robench.doctor.examples import nano
from robench.runtime.devices import Runtime
from robench.training.batches import TrainingBatches
from robench.training.loop import Trainer
from robench.training.methods import METHODS, projected_ascent
from robench.training.objective import TrainingModel
from robench.training.recipe import load_recipe, with_choices
from tests.helpers import error_of, json_of, robench_cli

LOGITS, LABELS = np.random.default_rng(0).normal(0, 2, (5, 3, 4)), np.array([0, 1, 2, 3, 1])
LINEAR = "from torch import nn\ndef linear(num_classes): return nn.Sequential(nn.Flatten(), nn.Linear(64, num_classes))"


def loss_of(method, versions):
    recipe = load_recipe(Workspace.at(None), "mnist", "deit-nano", "set")
    logits = torch.tensor(LOGITS[:, :versions]).squeeze(1)
    loss = METHODS[method].loss(recipe)
    return len(LABELS) * float(loss(lambda _: logits, torch.empty(5), torch.tensor(LABELS), lambda images, *_: images))


def test_the_losses_are_the_papers_formulas():
    p, task = softmax(LOGITS, axis=2), -log_softmax(LOGITS[:, 0], axis=1)[range(5), LABELS].sum()
    assert loss_of("pgd", 1) == pytest.approx(task)
    assert loss_of("trades", 2) == pytest.approx(task + 6 * rel_entr(p[:, 0], p[:, 1]).sum())
    assert loss_of("augmix", 3) == pytest.approx(task + 12 * rel_entr(p, p.mean(axis=1, keepdims=True)).sum() / 3)


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_the_attack_reaches_a_linear_models_worst_case(norm):
    network, pixels = nn.Sequential(nn.Flatten(), nn.Linear(48, 2)), torch.full((1, 3, 4, 4), 0.5)
    found = projected_ascent(network, pixels, torch.tensor([0]), torch.zeros_like(pixels), Threat(norm, 0.1), 10)
    slope = network[1].weight.diff(dim=0).detach().view_as(pixels)
    torch.testing.assert_close(found - pixels, 0.1 * (slope.sign() if norm == "linf" else slope / slope.norm()))


def test_fdt_is_attacked_through_its_gates():
    network, pixels = nano(), torch.rand(1, 3, 64, 64, requires_grad=True)
    ours = TrainingModel(network, Preprocessing(), Runtime.choose(), compiled=False).eval()(pixels)
    found, through, hidden = (
        torch.autograd.grad(logits[0, 0], pixels)[0]
        for logits in (ours, network.gated_forward(pixels, "straight_through")[0], network(pixels))
    )
    assert torch.equal(found, through) and not torch.allclose(found, hidden)


@pytest.fixture
def digits():
    """One pixel tells the class by a wide margin, and all others by less than epsilon."""
    random, labels = np.random.default_rng(0), np.arange(600) % 2
    images = 128 + (2 * labels - 1)[:, None, None] * 6 + random.integers(-4, 5, (600, 8, 8))
    images[:, 0, 0] = 255 * labels
    images = images.astype(np.uint8)
    np.savez("digits.npz", x_train=images[:500], y_train=labels[:500], x_test=images[500:], y_test=labels[500:])
    Path("net.py").write_text(LINEAR)
    Path("quick.toml").write_text("lr = 0.03\nepochs = 6\nbatch_size = 32\nattack_steps = 2")
    return "--data", "digits.npz", "--recipe", "quick.toml"


def test_a_users_network_learns_the_robust_feature_only_when_attacked(digits):
    for method in ((), ("--adversarial", "pgd", "--eps", "0.2"), ("--adversarial", "trades", "--eps", "0.2")):
        robench_cli("train", "net.py:linear", *digits, *method)
    names = ["net-linear", "net-linear-pgd", "net-linear-trades"]
    rows = robench.attack(names, "digits.npz", "fgsm", eps=0.2, root=".")
    plain, *hardened = rows.query("condition == 'fgsm'")["accuracy"]
    assert plain < 20 and min(hardened) > 95 and (rows.query("condition == 'clean'")["accuracy"] == 100).all()
    assert "eps (was 0.2)" in error_of("train", "net-linear-pgd", *digits, "--eps", "0.1")
    robench_cli("train", "net-linear", *digits, "--seed", 1, "--epochs", 1)
    Path("net.py").write_text(LINEAR.replace("nn.Flatten()", "nn.Flatten(), nn.Tanh()"))
    assert "other settings: code" in error_of("train", "net.py:linear", *digits)
    Path("model_zoo/runs/digits/net-linear-seed0/model.safetensors").rename("alone.safetensors")
    assert "network of your own" in error_of("evaluate", "--model", "alone.safetensors", "--data", "digits.npz")


def test_the_most_robust_epoch_is_kept_also_after_an_interruption(digits, monkeypatch):
    scores, states, bounds = iter([10, 30, 20]), [], []

    def scripted(self):
        states.append(copy.deepcopy(self.network.state_dict()))
        if len(states) == 3:
            raise KeyboardInterrupt
        assert len(self.held_out[1]) == 50 and len(self.loader.images) == 450
        return {"held_out_robust_accuracy": next(scores)}

    monkeypatch.setattr(Trainer, "held_out_accuracy", scripted)
    monkeypatch.setattr(
        "robench.training.objective.projected_ascent", lambda *given: bounds.append(given[4].eps) or given[1]
    )
    command = ("train", "net.py:linear", *digits, "--epochs", 3, "--adversarial", "pgd", "--eps", "0.21")
    robench_cli(*command, fails=True)
    assert "Keeping epoch 2" in robench_cli(*command).stderr
    torch.testing.assert_close(states[2], states[3], rtol=0, atol=0)
    torch.testing.assert_close(load_file("model_zoo/runs/digits/net-linear-pgd-seed0/model.safetensors"), states[1])
    assert bounds[:12] == pytest.approx([*np.arange(1, 11) * 0.02, 0.21, 0.21])  # a quarter of 42 steps


@pytest.mark.parametrize("method", [{"augmix": True}, {"adversarial": "trades", "attack_steps": 1}], ids=str)
def test_fdt_trains_alike_however_the_batch_is_split(photos, recipe, method):
    paths = [
        robench.train("fdt-nano", photos, recipe=recipe, epochs=1, batch_size=size, root=str(size), **method)
        for size in (16, 8)
    ]
    whole, split = (pd.read_csv(path.with_name("metrics.csv"))["loss"][0] for path in paths)
    assert whole == pytest.approx(split, rel=1e-3)
    (row,) = json_of("evaluate", "--model", "fdt-nano", "--data", photos, "--root", "8")
    assert row["model"] == f"fdt-nano-{method.get('adversarial', 'augmix')}-b0.5-seed0"


@pytest.mark.parametrize("grey_network", [True, False])
def test_noise_has_its_sigma_on_the_pixels_that_certify_perturbs(digits, grey_network):
    images = open_data("digits.npz", Workspace.at(None)).split("train")
    preprocessing = Preprocessing((8, 8), std=(0.2,) * 3, grey=grey_network)
    plain = load_recipe(Workspace.at(None), "mnist", "deit-nano", "set").model_copy(update={"mixup": 1})

    def pixels(recipe):
        loader = TrainingBatches(images, recipe, preprocessing, 0, False)
        return 0.2 * next(loader.iterate(0, Runtime.choose(workers=0)))[0]

    noise = pixels(with_choices(plain, "noise0.5")) - pixels(plain)
    assert float(noise.std()) == pytest.approx(0.5, rel=0.03) and noise.max() > 1.5  # so it is not clipped
    torch.testing.assert_close(noise, noise[:, :1].expand_as(noise))


def test_each_sigma_is_a_run_of_its_own_that_its_name_trains_again(digits):
    for sigma in (0.25, 1):
        robench_cli("train", "net.py:linear", *digits, "--epochs", 1, "--noise", sigma)
    runs = sorted(path.name for path in Path("model_zoo/runs/digits").iterdir())
    assert runs == ["net-linear-noise0.25-seed0", "net-linear-noise1-seed0"]
    assert "already trained" in robench_cli("train", "net-linear-noise0.25", *digits, "--epochs", 1).stderr


def test_the_tint_scales():
    black = Image.new("RGB", (1, 1))
    assert [tint(black, 0, 10, *strength).getpixel((0, 0)) for strength in ((), (0.25,))] == [(57, 28, 0), (14, 7, 0)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("deit-nano", "--eps", "0.1"), "Add --adversarial pgd"),
        (("deit-nano", "--adversarial", "pgd", "--eps", "8"), "8/255"),
        (("deit-nano", "--adversarial", "pgd", "--augmix"), "one method"),
        (("deit-nano", "--noise", "0.25", "--augmix"), "one method"),
        (("deit-nano", "--noise", "0"), "above 0"),
        (("deit-nano", "--noise", "25"), "divide by 255"),
        (("deit-nano", "--tint-strength", "0.5"), "needs --tinted"),
        (("deit-nano", "--name", "mine"), "is for a file.py:factory"),
        (("net.py:linear", "--tinted"), "one input channel"),
        (("net.py",), "Name the function"),
    ],
)
def test_mistakes_are_refused(digits, arguments, message):
    assert message in error_of("train", *arguments, *digits)
