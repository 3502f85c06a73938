import copy
from pathlib import Path

import pandas as pd
import pytest
import torch
import torchattacks
from safetensors.torch import load_file

import robench
from robench import RobenchError
from robench.attacks.attacked_model import AttackedModel, CleanPass
from robench.attacks.conditions import attack_conditions
from robench.attacks.definition import ATTACKS, Problem
from robench.attacks.torchattacks_variants import EarlyCW
from robench.core.condition import ATTACK_SUITE, PRESETS
from tests.helpers import Around, error_of, json_of, labelled_by, records, robench_cli, small_cnn


def saved(folder, name="*"):
    return torch.cat([load_file(path)["images"] for path in sorted(Path(folder).glob(f"*/{name}-*/*.safetensors"))])


@pytest.fixture
def positive():
    """Logits that are all positive, where torchattacks' CW is right."""
    network = small_cnn(10)
    network[-1].bias.data += 50
    return network


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("name", ATTACK_SUITE)
def test_each_attack_gives_the_images_of_plain_torchattacks(positive, name, preset):
    images, labels = labelled_by(positive, 8)
    labels[0] = (labels[0] + 1) % 10
    # The standard preset must be torchattacks' own defaults.
    settings = ATTACKS[name].settings_in("paper") if preset == "paper" else {}
    plain = getattr(torchattacks, name.upper())(positive, **settings, **({"seed": 5} if "apgd" in name else {}))
    torch.manual_seed(5)
    expected = plain(images, labels)
    row = robench.attack(positive, (images, labels), name, preset=preset, eval_seed=5, save="saved").iloc[1]
    assert torch.equal(saved("saved"), expected)
    assert row["correct"] == (positive(expected).argmax(dim=1) == labels).sum()


@pytest.mark.parametrize("name", ["apgd", "apgdt"])
def test_stopping_early_breaks_the_same_images_as_torchattacks_in_fewer_passes(positive, name):
    images, labels = labelled_by(positive, 40)
    labels[0] = (labels[0] + 1) % 10
    passes = []
    counted = Around(positive, before=lambda x: passes.append(len(x)) or x).eval()
    plain = getattr(torchattacks, name.upper())(counted, eps=2 / 255, steps=20, seed=0)(images, labels)
    expected, plain_passes = positive(plain).argmax(dim=1) == labels, sum(passes)
    assert 3 < expected.sum() < 30
    passes.clear()
    robench.attack(counted, (images, labels), "fgsm", eps="2/255", batch_size=40, root="other")
    scoring_and_checks = sum(passes) - len(images)
    passes.clear()
    robench.attack(counted, (images, labels), name, eps="2/255", steps=20, stop_early=True, batch_size=40, root=".")
    (rows,) = records(".", f"{name}-*").values()
    assert rows["correct"].tolist() == expected.tolist()
    assert sum(passes) - scoring_and_checks < plain_passes - 10 * (39 - expected.sum())


def test_cw_stops_once_every_image_is_broken(positive):
    passes = []
    counted, (images, labels) = Around(positive, lambda x: passes.append(1) or x).eval(), labelled_by(positive, 4)
    plain = torchattacks.CW(counted, c=10, steps=400)(images, labels)
    plain_passes = len(passes)
    passes.clear()
    found = EarlyCW(counted, c=10, steps=400)(images, labels)
    assert len(passes) < plain_passes / 2
    assert (positive(found).argmax(dim=1) != labels).all() and (positive(plain).argmax(dim=1) != labels).all()


def test_attacks_share_the_pass_over_the_clean_images(positive):
    images, labels = labelled_by(positive)
    clean = []
    counted = Around(positive, before=lambda x: clean.append(torch.equal(x, images)) or x).eval()
    robench.attack(counted, (images, labels), ["apgd", "apgdt", "bim", "fgsm", "mifgsm", "tpgd"], preset="standard")
    assert sum(clean) == 3  # for the clean accuracy, for all six attacks, and for APGDT to choose its target


@pytest.mark.parametrize("attack", [each for each in ATTACKS if each.starts_clean], ids=lambda attack: attack.name)
def test_an_attack_that_says_it_starts_clean_gives_the_same_images_from_the_shared_pass(positive, attack):
    images, labels = labelled_by(positive)
    shared, alone = (
        attack.propose(Problem(AttackedModel(positive, images.device, clean), images, labels, 10, 0), attack.settings)
        for clean in (CleanPass(positive, images, labels), None)
    )
    assert torch.equal(shared, alone) and not torch.equal(shared, images)


def test_a_random_model_is_attacked_in_full_even_when_asked_to_stop_early(positive):
    noisy, data = Around(positive, after=lambda z: z + torch.randn_like(z)), labelled_by(positive)
    for stop_early in (False, True):
        robench.attack(noisy, data, "apgd", preset="standard", stop_early=stop_early, save=str(stop_early))
    assert torch.equal(saved("False"), saved("True"))


@pytest.mark.usefixtures("no_figures")
def test_results_with_and_without_stopping_early_share_a_table(trained):
    robench_cli("attack", "apgd", "--preset", "standard", "--model", "deit-nano")
    robench_cli("attack", "apgd", "--preset", "standard", "--model", "fdt-nano", "--stop-early")
    robench_cli("report")
    table = pd.read_csv("reports/photos/table5.csv")
    assert table[table["attack"] == "apgd"]["mean"].notna().sum() == 2
    assert "apgd" in robench_cli("compare", "deit-nano", "fdt-nano").stdout


def test_fgsm_on_a_linear_model_is_the_closed_form():
    torch.manual_seed(0)
    linear = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 2))
    images, labels = labelled_by(linear, 20, 8)
    towards_one = (linear[1].weight[1] - linear[1].weight[0]).sign().view(3, 8, 8)
    robench.attack(linear, (images, labels), "fgsm", eps="2/255", save="saved")
    expected = images + 2 / 255 * (1 - 2 * labels)[:, None, None, None] * towards_one
    torch.testing.assert_close(saved("saved"), expected.clamp(0, 1))


def test_cw_finds_the_same_examples_when_logits_are_shifted(positive):
    data = labelled_by(positive)
    shifted = Around(positive, after=lambda z: z - 60)
    for folder, model in (("high", positive), ("low", shifted)):
        assert robench.attack(model, data, "cw", preset="standard", save=folder)["correct"][1] < 3
    torch.testing.assert_close(saved("high"), saved("low"), atol=1e-5, rtol=0)
    assert not torch.allclose(torchattacks.CW(shifted.eval())(*data), saved("low"), atol=1e-3)


def test_eps_zero_gives_exactly_the_clean_predictions():
    images, labels = labelled_by(small_cnn())
    robench.attack(small_cnn(), (images, labels.roll(1)), eps=0, root=".")
    stored = records(".")
    assert len(stored) == 14
    assert all(rows["prediction"].tolist() == labels.tolist() for rows in stored.values())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("fgsm", "--eps", "8"), "Did you mean 8/255"),
        (("fgsm", "--eps", "-1/255"), "0 or more"),
        (("fgsm", "--eps", "a"), "fraction such as 8/255"),
        (("cw", "--eps", "2/255"), "does not apply to cw"),
        (("pdg",), "Did you mean 'pgd'"),
        ((), "--all"),
    ],
)
def test_mistakes_are_refused(arguments, message):
    assert message in error_of("attack", *arguments, "--model", "fdt-s")


def test_eps_scales_the_step_and_marks_the_change():
    bim, pgdl2 = (attack_conditions(name, "paper", eps, None)[0] for name, eps in (("bim", "2/255"), ("pgdl2", 3)))
    assert (bim.settings["alpha"], bim.label) == (pytest.approx(0.5 / 255), "bim (eps=2/255)")
    assert (pgdl2.settings["alpha"], pgdl2.label) == (pytest.approx(0.6), "pgdl2 (eps=3)")
    assert attack_conditions("bim", "paper", "4/255", None) == attack_conditions("bim", "paper", None, None)


@pytest.mark.parametrize("classes", [2, 3, 4, 8])
def test_apgdt_with_few_classes(classes):
    network = small_cnn(classes)
    row = robench.attack(network, labelled_by(network), "apgdt", preset="standard", eps=1e-4).iloc[1]
    if classes < 4:
        assert row["n"] == 0 and "at least 4 classes" in row["skipped_because"]
    else:
        assert row["n"] == 12 and row["correct"] > 0  # survivors mean that every target was tried


@pytest.mark.parametrize(
    ("before", "flag"),
    [
        (lambda x: (x * 255).round() / 255, "zero gradients"),
        (lambda x: x.detach(), "zero gradients"),
        (lambda x: x + 0 * (x - x.detach()).abs().sqrt(), "NaN gradients"),
    ],
)
def test_broken_gradients_are_flagged_and_not_reported_as_robustness(before, flag):
    network = Around(small_cnn(), before).eval()
    table = robench.attack(network, labelled_by(network), ["fgsm", "mifgsm", "pgdl2", "cw", "gn"], preset="standard")
    assert table["flags"].tolist() == [[], [flag], [flag], [flag], [flag], []]


def test_the_model_and_the_generators_are_left_as_they_were():
    network = small_cnn()
    data = labelled_by(network)
    network.train()
    network[5].eval()
    network[0].bias.requires_grad_(False)
    state, generator = copy.deepcopy(network.state_dict()), torch.get_rng_state()
    assert robench.attack(network, data, preset="standard")["accuracy"][0] == 100
    assert [layer.training for layer in network] == [True] * 5 + [False, True]
    assert [parameter.requires_grad for parameter in network.parameters()] == [True, False] + [True] * 4
    assert all(parameter.grad is None for parameter in network.parameters())
    torch.testing.assert_close(network.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)


def test_bf16_channels_last_and_no_grad_callers_work():
    images, labels = labelled_by(small_cnn())
    data = images.contiguous(memory_format=torch.channels_last), labels
    network = small_cnn().to(memory_format=torch.channels_last)
    with torch.no_grad():
        table = robench.attack(network, data, ["apgd", "pgdl2"], preset="standard", precision="bf16")
    assert (table["correct"][1:] < table["correct"][0]).all()


def test_a_random_model_gets_every_eot_sample():
    passes = []
    noisy = Around(
        small_cnn(), lambda x: passes.append(x.requires_grad and len(x) == 12) or x + 0.01 * torch.randn_like(x)
    )
    table = robench.attack(noisy, labelled_by(small_cnn()), "eotpgd", steps=3)
    assert sum(passes) == 1 + 3 * 10
    assert table["flags"][1] == ["random outputs"]


def test_scoring_saved_images_gives_the_reported_accuracy(trained):
    attack = ("attack", "pgd", "--eps", "0.4/255", "--model", "fdt-nano", "--batch-size", "4")
    reported = json_of(*attack)[1]
    assert json_of(*attack, "--save", "kept")[1] == reported  # although the result was stored already
    files = [load_file(path) for path in sorted(Path("kept").rglob("*.safetensors"))]
    data = tuple(torch.cat([file[key] for file in files]) for key in ("images", "labels"))
    robench.evaluate("model_zoo/runs/photos/fdt-nano-b0.5-seed0", data, batch_size=4, root="again")
    (rescored,), (attacked,) = records("again").values(), records(".", "pgd*").values()
    assert rescored["confidence"].equals(attacked["confidence"])
    assert rescored["correct"].sum() == reported["correct"]
    assert attacked["linf"].max() == pytest.approx(0.4 / 255, rel=1e-3)


PLUGIN = """
import robench

def darken(model, images, labels, eps):
    return (images - eps * {factor}).clamp(0, 1)

robench.register_attack("darken", darken, eps=0.1)
robench.register_corruption("dim", lambda image, severity, generator: image // (severity + 1))
"""


def test_plugins_are_measured_checked_and_identified_by_their_code(trained):
    keys = set()
    for factor in (1, 0.5):
        Path(f"mine{factor}.py").write_text(PLUGIN.format(factor=factor))
        keys.add(json_of("attack", "darken", "--plugin", f"mine{factor}.py", "--model", "deit-nano")[1]["key"])
    assert len(keys) == 2
    rows = json_of("corrupt", "dim", "--plugin", "mine1.py", "--model", "deit-nano")
    assert [row["severity"] for row in rows] == [0, 1, 2, 3, 4, 5]
    Path("cheat.py").write_text(PLUGIN.format(factor=2))
    assert "past its eps" in error_of("attack", "darken", "--plugin", "cheat.py", "--model", "deit-nano")
    with pytest.raises(RobenchError, match="taken"):
        robench.register_attack("pgd", print, eps=1)
