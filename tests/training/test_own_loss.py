"""A loss that a user registers trains, resumes and is described as a built-in one is."""

import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import robench
from robench import RobenchError
from robench.training.loop import Trainer
from tests.helpers import REPOSITORY, error_of, json_of, robench_cli
from tests.training.test_methods import digits  # noqa: F401

pytestmark = pytest.mark.usefixtures("own_registries", "digits")
ON_DIGITS = ("--data", "digits.npz", "--recipe", "quick.toml")
PLUGIN = """
import robench, torch
from torch.nn.functional import cross_entropy, kl_div

BETA = 6

def divergence(clean, attacked):
    return kl_div(attacked.log_softmax(1), clean.log_softmax(1), reduction="batchmean", log_target=True)

def my_trades(model, images, labels, attack):
    clean, attacked = model(torch.stack([images, attack(images)], dim=1)).unbind(1)
    return cross_entropy(clean, labels) + BETA * divergence(clean, attacked)

robench.register_training_method("my_trades", my_trades)
robench.register_training_method("my_pgd", lambda model, x, y, attack: cross_entropy(model(attack(x, y)), y))
robench.register_training_method("my_plain", lambda model, x, y, attack: cross_entropy(model(x), y))
"""
MINE = ("train", "net.py:linear", *ON_DIGITS, "--epochs", 2, "--plugin", "mine.py", "--method", "my_trades")
RUN = Path("model_zoo/runs/digits/net-linear-my_trades-seed0")


@pytest.fixture(autouse=True)
def plugin():
    Path("mine.py").write_text(PLUGIN)


def train(loss, **options):
    robench.register_training_method("mine", loss)
    return robench.train("net.py:linear", "digits.npz", recipe="quick.toml", method="mine", **options)


@pytest.mark.parametrize("method", ["trades", "pgd", "plain"])
def test_a_built_in_method_as_a_plug_in_gives_its_weights(photos, recipe, method):
    changes = "mixup = 0.8\nrandom_erasing = 0.5\ndrop_path = 0.1\nattack_steps = 2\n"
    Path("more.toml").write_text(f'extends = "{recipe}"\n{changes}')
    command = ("train", "fdt-nano", "--data", photos, "--recipe", "more.toml", "--epochs", 1, "--batch-size", 8)
    built_in = robench_cli(*command, *(("--method", method) if method != "plain" else ()))
    own = robench_cli(*command, "--plugin", "mine.py", "--method", f"my_{method}")
    paths = [each.stdout.rpartition("Weights: ")[2].strip() for each in (built_in, own)]
    assert f"fdt-nano-my_{method}-b0.5-seed0" in paths[1]
    torch.testing.assert_close(*map(load_file, paths), rtol=0, atol=0)


def test_the_loss_decides_what_is_learnt_and_only_an_attack_holds_images_out():
    path = train(lambda model, images, labels, attack: F.cross_entropy(model(images), 1 - labels))
    assert robench.evaluate(path, "digits.npz")["accuracy"][0] == 0
    assert "held_out_accuracy" not in pd.read_csv(path.with_name("metrics.csv"))


def test_a_loss_with_an_attack_of_its_own_takes_the_recipes_eps():
    def fgsm(model, images, labels, attack, recipe):
        model.eval()
        (slope,) = torch.autograd.grad(F.cross_entropy(model(images.requires_grad_()), labels), images)
        model.train()
        return F.cross_entropy(model((images.detach() + recipe.eps * slope.sign()).clamp(0, 1)), labels)

    path = train(fgsm, eps=0.2)
    assert robench.attack(path, "digits.npz", "fgsm", eps=0.2)["accuracy"].min() > 95
    assert "held_out_robust_accuracy" in pd.read_csv(path.with_name("metrics.csv"))


def test_the_manuals_loss_makes_a_model_robust():
    page = (REPOSITORY / "docs/training.md").read_text().partition("## A loss of your own")[2]
    code, command = (re.search(rf"```{kind}\n(.*?)```", page, re.DOTALL)[1] for kind in ("python", "sh"))
    Path("alp.py").write_text(code)
    Path("net.py").write_text(Path("net.py").read_text() + "\nbuild = linear")
    words = shlex.split(command.replace("mnist", "digits.npz").replace("--epochs 2", "--recipe quick.toml"))
    robench_cli(*("0.2" if word == "0.1" else word for word in words[1:]))
    robench_cli("train", "net.py:build", *ON_DIGITS)
    rows = robench.attack(["net-build", "net-build-alp"], "digits.npz", "fgsm", eps=0.2, root=".")
    plain, paired = rows.query("condition == 'fgsm'")["accuracy"]
    assert plain < 50 and paired > 95


def test_it_resumes_exactly_and_not_after_an_edit(monkeypatch):
    robench_cli(*MINE, "--root", "unbroken")
    step = Trainer.step
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "step", lambda self, x, y, n: 1 / 0 if n == 20 else step(self, x, y, n))
        robench_cli(*MINE)
    for old, new in (("BETA = 6", "BETA = 5"), ('"batchmean"', '"sum"')):
        Path("mine.py").write_text(PLUGIN.replace(old, new))
        assert "other settings: the code of its loss" in error_of(*MINE)
    Path("mine.py").write_text(PLUGIN + "# A comment changes nothing.\n")
    assert "epochs 2 to 2" in robench_cli(*MINE).stderr
    resumed, unbroken = (load_file(root / RUN / "model.safetensors") for root in (Path(), Path("unbroken")))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


def test_an_edit_of_an_imported_module_or_of_a_helper_in_a_notebook_is_noticed():
    Path("weights.py").write_text("BETA = 6")
    Path("mine.py").write_text(PLUGIN.replace("BETA = 6", "from weights import BETA"))
    robench_cli(*MINE)
    Path("weights.py").write_text("BETA = 1")
    assert "the code of its loss" in error_of(*MINE)
    notebook = {"F": F}
    exec("def scale(): return 2\ndef loss(m, x, y, attack): return scale() * F.cross_entropy(m(x), y)", notebook)
    train(notebook["loss"], epochs=1)
    exec("def scale(): return 3", notebook)
    with pytest.raises(RobenchError, match="the code of its loss"):
        train(notebook["loss"], epochs=1)


def test_the_runs_name_stands_for_its_method_and_its_card_trains_it_again():
    robench_cli(*MINE, "--eps", "0.2")
    expected = load_file(RUN / "model.safetensors")
    again = ("train", "net-linear-my_trades", "--data", "digits.npz", "--recipe", RUN.name, "--seed", 1)
    assert json_of(*again, "--plugin", "mine.py")[0]["model"] == "net-linear-my_trades-seed1"
    robench_cli("models", "--cards")
    card = Path("model_zoo/cards/digits/net-linear-my_trades.md").read_text()
    assert "the loss 'my_trades'" in card and "Held-out images chose epoch" in card and "0.2" in card
    Path("recipe.toml").write_text(textwrap.dedent(card.partition("`recipe.toml` is:")[2]))
    robench_cli(*shlex.split(re.search(r"    robench (train .*)", card)[1]), "--root", "again")
    torch.testing.assert_close(load_file("again" / RUN / "model.safetensors"), expected, rtol=0, atol=0)


def test_a_study_trains_it():
    entry = '[[models]]\nmodel = "net.py:linear"\nmethod = "my_pgd"\neps = 0.2'
    keys = 'data = "./digits.npz"\nrecipe = "quick.toml"\nplugins = "mine.py"'
    Path("study.toml").write_text(f'{keys}\n[attack]\nattacks = "fgsm"\neps = 0.2\n{entry}')
    assert robench.study("study.toml", jobs=1).done
    assert robench.table("net-linear-my_pgd", "fgsm")["mean"][0] > 95


def test_two_processes_train_the_weights_of_one():
    Path("mine.py").write_text(
        PLUGIN.replace(
            "model(torch.stack([images, attack(images)], dim=1)).unbind(1)", "model(images), model(attack(images))"
        )
    )
    robench_cli(*MINE, "--root", "alone")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "-m", "robench"]
    subprocess.run([*torchrun, *map(str, MINE), "--batch-size", "8"], check=True, capture_output=True)
    shared, alone = (load_file(root / RUN / "model.safetensors") for root in (Path(), Path("alone")))
    torch.testing.assert_close(shared, alone, rtol=0, atol=1e-4)


def with_backward(model, images, labels, attack):
    F.cross_entropy(model(images), labels).backward()
    return F.cross_entropy(model(images), labels)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda model, x, y, attack: F.cross_entropy(model(x), y, reduction="none"), "must return one number"),
        (lambda model, x, y, attack: F.cross_entropy(model(x), y).detach(), "with a gradient"),
        (lambda model, x, y: 0, "The loss 'mine' failed with TypeError"),
        (lambda model, x, y, attack: F.cross_entropy(model.eval()(x), y), "in training mode"),
        (with_backward, "calls backward"),
        (lambda model, x, y, attack: F.cross_entropy(model(attack(x, y) if len(x) > 8 else x), y), "Give an `eps=`"),
    ],
)
def test_a_loss_that_cannot_be_meant_is_refused(loss, message):
    with pytest.raises(RobenchError, match=message):
        train(loss)


def test_a_loss_that_needs_class_indices_is_told_how_to_get_them():
    def picked(model, images, labels, attack):
        return -model(images).log_softmax(1).gather(1, labels[:, None]).mean()

    assert np.isfinite(pd.read_csv(train(picked, epochs=1).with_name("metrics.csv"))["loss"]).all()
    Path("quick.toml").write_text("label_smoothing = 0.1")
    with pytest.raises(RobenchError, match="label_smoothing, mixup and cutmix to 0"):
        train(picked)


@pytest.mark.parametrize("name", ["pgd", "noise2", "tinted", "seed3", "My-Loss", ""])
def test_a_name_that_runs_could_not_tell_apart_is_refused(name):
    with pytest.raises(RobenchError, match=r"has a meaning|cannot name"):
        robench.register_training_method(name, F.cross_entropy)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--method", "absent"), "register_training_method"),
        (("--method", "noise"), "--noise 0.25"),
        (("--plugin", "mine.py", "--method", "my_pgd", "--augmix"), "one method"),
        (("--plugin", "mine.py", "--method", "my_plain", "--attack-steps", 3), "does not call `attack`"),
    ],
)
def test_mistakes_on_the_command_line_are_refused(flags, message):
    assert message in error_of("train", "net.py:linear", *ON_DIGITS, *flags)
