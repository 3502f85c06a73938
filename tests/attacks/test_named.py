"""AutoAttack, Square, targeted attacks and transfer, against their libraries on their own."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torchattacks
from pyautoattack import AutoAttack

import robench
from robench.attacks.attacked_model import AttackedModel
from robench.attacks.conditions import attack_conditions
from robench.attacks.definition import ATTACKS, Problem
from tests.helpers import Around, error_of, labelled_by, robench_cli, small_cnn


def predictions(condition):
    return robench.records(condition=condition)["prediction"].tolist()


@pytest.mark.parametrize(("name", "eps", "steps"), [("autoattack", 0.2, None), ("square", 0.02, 100)])
def test_autoattack_and_square_are_those_of_the_library(name, eps, steps):
    images, labels = labelled_by(network := small_cnn(10))
    suite = AutoAttack(network, eps=eps, seed=0)
    if name == "square":
        suite.attacks_to_run, suite.square.n_queries = ["square"], steps
    expected = network(suite.run_standard_evaluation(images, labels)[0]).argmax(dim=1)
    robench.attack(network, (images, labels), name, eps=eps, steps=steps, root=".")
    assert predictions(name) == expected.tolist() != labels.tolist()


@pytest.mark.parametrize("name", ["pgd", "fgsm", "cw"])
def test_a_targeted_attack_is_that_of_torchattacks(name):
    images, labels = labelled_by(network := Around(small_cnn(), after=lambda logits: logits + 100).eval())
    found = robench.attack(network, (images, labels), name, preset="standard", targeted=True, root=".")
    targets = torch.tensor(robench.records(condition=name)["target"].tolist())
    plain = getattr(torchattacks, name.upper())(network)
    plain.set_mode_targeted_by_label(quiet=True)
    torch.manual_seed(0)
    expected = network(plain(images, targets)).argmax(dim=1)
    assert predictions(name) == expected.tolist() and (targets != labels).all()
    assert 0 < found["target_success"][1] == pytest.approx(100 * (expected == targets).float().mean())


def test_transfer_gives_a_table_of_source_by_target():
    networks = [small_cnn(seed=seed) for seed in (0, 1)]
    images, labels = labelled_by(networks[0], 30)
    np.savez("set.npz", images=images, labels=labels)
    Path("nets.py").write_text("from tests.helpers import small_cnn as a\ndef b(): return a(seed=1)")
    options = [part for flag in ("--model", "--transfer-from") for name in "ab" for part in (flag, f"nets.py:{name}")]
    lines = robench_cli("attack", "fgsm", "--preset", "standard", "--data", "set.npz", *options).stdout.splitlines()
    matrix = lines[lines.index("fgsm: accuracy (%) of each target") + 2 :]
    for line, source in zip(matrix[:2], networks, strict=True):
        moved = torchattacks.FGSM(source)(images, labels)
        expected = [100 * (target(moved).argmax(dim=1) == labels).float().mean().item() for target in networks]
        assert [float(value.rstrip("†")) for value in line.split()[1:]] == pytest.approx(expected, abs=0.06)
    assert len(robench.table(condition="fgsm:transfer")) == 4
    assert "not to apgd" in error_of("attack", "apgd", "--targeted", "--model", "nets.py:a")


def test_a_changed_source_is_attacked_again():
    images, labels = labelled_by(target := small_cnn(), 30)
    sign = {"of the logits": 1}
    source, options = Around(small_cnn(), after=lambda z: sign["of the logits"] * z), {"eps": 0.05, "root": "."}
    first = robench.attack(target, (images, labels), "fgsm", transfer_from=source, **options)["correct"][1]
    sign["of the logits"] = -1
    assert robench.attack(target, (images, labels), "fgsm", transfer_from=source, **options)["correct"][1] > first


@pytest.mark.parametrize(("name", "eps", "steps"), [("autoattack", 3, None), ("square", 0.5, 100)])
def test_autoattack_and_square_in_l2_are_those_of_the_library(name, eps, steps):
    images, labels = labelled_by(network := small_cnn(10))
    suite = AutoAttack(network, norm="L2", eps=eps, seed=0)
    if name == "square":
        suite.attacks_to_run, suite.square.n_queries = ["square"], steps
    expected = suite.run_standard_evaluation(images, labels)[0]
    (condition,) = attack_conditions(name, "paper", eps, steps, norm="L2")
    assert condition.label.startswith(f"{name} (norm=l2 eps={eps}")
    assert torch.equal(propose(condition, network, images, labels), expected)
    assert not torch.equal(expected, images)


def propose(condition, network, images, labels):
    problem = Problem(AttackedModel(network, images.device), images, labels, network(images).shape[1], seed=0)
    return ATTACKS[condition.name].propose(problem, condition.settings)


def test_restarts_keep_what_the_first_start_broke_and_break_more():
    images, labels = labelled_by(network := small_cnn(10), 100)
    once, often = (
        network(
            propose(*attack_conditions("pgd", "standard", 0.1, 1, alpha=1e-4, restarts=count), network, images, labels)
        ).argmax(dim=1)
        == labels
        for count in (1, 8)
    )
    assert not (often & ~once).any() and 0 < often.sum() < once.sum() - 3
    assert attack_conditions("pgd", "paper", None, None, restarts=1, eot=1) == attack_conditions(
        "pgd", "paper", None, None
    )


@pytest.mark.parametrize(
    ("name", "plain"), [("pgd", torchattacks.EOTPGD), ("apgd", torchattacks.APGD), ("autoattack", None)]
)
def test_eot_is_that_of_the_library(name, plain):
    images, labels = labelled_by(network := small_cnn(10))
    noisy = Around(network, lambda x: x + 0.01 * torch.randn_like(x) * x.requires_grad).eval()
    found = propose(
        *attack_conditions(name, "standard", 0.2 if plain is None else None, None, eot=20), noisy, images, labels
    )
    torch.manual_seed(0)
    if plain:
        expected = plain(noisy, eot_iter=20)(images, labels)
    else:
        expected = AutoAttack(noisy, eps=0.2, seed=0, version="rand").run_standard_evaluation(images, labels)[0]
    assert torch.equal(found, expected) and not torch.equal(found, images)


@pytest.mark.parametrize(
    ("name", "setting", "message"),
    [
        ("fgsm", {"restarts": 3}, "applies to .*pgd.* and not to fgsm"),
        ("cw", {"eot": 3}, "applies to .*apgd.* and not to cw"),
        ("pgd", {"norm": "l2"}, "applies to .*pgdl2.* and not to pgd"),
        ("pgd", {"restarts": 0}, "must be from 1"),
        ("square", {"norm": "l9"}, "norm"),
    ],
)
def test_a_setting_that_the_attack_cannot_use_is_refused(name, setting, message):
    with pytest.raises(robench.RobenchError, match=message):
        attack_conditions(name, "paper", None, None, **setting)
