"""Every setting takes effect or is refused, and every suggested command works."""

import re
import shlex
from pathlib import Path

import pandas as pd
import pytest
import torch
import torchattacks
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import robench
from robench.core.condition import ATTACK_SUITE, CLEAN, PRESETS, Condition
from robench.core.errors import RobenchError
from tests.faults.colours import NAMES, Function, channel_logits, swatch_tensors, swatches
from tests.helpers import (
    attack_condition,
    error_of,
    first_right,
    json_of,
    labelled_by,
    robench_cli,
    small_cnn,
    store_result,
)

NET = "from tests.faults.colours import *\ndef build(): return Function(channel_logits)"


@given(
    st.sampled_from(["bim", "eotpgd", "mifgsm", "pgd", "pgdl2", "rfgsm"]), st.sampled_from(PRESETS), st.integers(1, 12)
)
def test_an_attack_reaches_its_bound_in_any_number_of_steps(name, preset, steps):
    # Linf 6/255 closes a lead of 12 levels, and so does L2 0.27 on 64 pixels.
    eps = 0.27 if name == "pgdl2" else "6/255"
    row = robench.attack(
        Function(channel_logits), swatch_tensors(3, 7, 8), name, preset=preset, eps=eps, steps=steps
    ).iloc[1]
    assert row["correct"] == 0 or (name, preset, steps) == ("rfgsm", "paper", 1)


def test_the_best_known_pgd_is_that_of_torchattacks():
    network = small_cnn()
    images, labels = labelled_by(network)
    robench.attack(network, (images, labels), "pgd", eps="8/255", steps=7, save="saved")
    torch.manual_seed(0)
    expected = torchattacks.PGD(network, 8 / 255, 2 / 255, 7)(images, labels)
    torch.testing.assert_close(load_file(next(Path("saved").rglob("*.safetensors")))["images"], expected)


def test_a_step_size_that_falls_short_is_obeyed_and_flagged():
    row = robench.attack(Function(channel_logits), swatch_tensors(lead=7), "bim", alpha="0.5/255").iloc[1]
    assert (row["correct"], row["changes"], row["flags"]) == (12, "alpha=0.5/255", ["its steps cannot reach the bound"])


@pytest.mark.usefixtures("no_figures")
def test_a_weak_result_of_an_earlier_release_opens_but_is_marked():
    weak = Condition(
        "attack", "pgd", None, "paper", {"eps": 8 / 255, "alpha": 0.63 / 255, "steps": 7}, "eps=8/255 steps=7"
    )
    store_result(".", "m", weak, first_right(30))
    (report,) = robench.report(paper=True)
    assert report.tables["table5"].empty and "too small to reach the bound" in report.notes[0]
    assert pd.read_csv("reports/set/results.csv").loc[0, ["correct", "in_tables"]].tolist() == [30, False]


@pytest.mark.parametrize(
    ("keyword", "value"),
    [
        ("limit", 2.5),
        ("limit", "4"),
        ("restrict_classes", "no"),
        ("mean", "0.5"),
        ("std", [float("nan")] * 3),
        ("input_size", 8),
        ("crop_pct", 0.5),
        ("budget", 0.5),
        ("alpha", 0.01),
        ("steps", 1.5),
        ("name", "a\nb"),
    ],
)
def test_a_keyword_that_cannot_apply_is_an_error(keyword, value):
    with pytest.raises(RobenchError, match=f"`{keyword}="):
        robench.attack(Function(channel_logits), swatch_tensors(), "fgsm", **{keyword: value})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("audit", "--norm", "l2", "--norm=l1", "--model", "m"), "--norm takes one value"),
        (("evaluate", "--model", "m", "--checkpoint", "a", "--checkpoint", "b"), "--checkpoint takes one value"),
        (("study", "paper", "--partition", "gpu"), "needs --slurm"),
        (("report", "--published", "--limit", "5"), "no choice of results"),
    ],
)
def test_a_flag_that_would_be_ignored_is_an_error(arguments, message):
    assert message in error_of(*arguments)


def test_each_eps_gets_a_row_with_its_settings():
    Path("net.py").write_text(NET)
    arguments = (
        "attack",
        "bim",
        "cw",
        "--steps",
        "4",
        "--eps",
        "1/255",
        "--eps",
        "40/255",
        "--model",
        "net.py:build",
        "--data",
        swatches(),
    )
    assert [row["correct"] for row in json_of(*arguments)] == [6, 6, 0, 6]
    assert "linf eps=40/255 alpha=10/255 steps=4" in robench_cli(*arguments).stdout


@pytest.mark.usefixtures("no_figures", "short_autoattack")
def test_suggested_commands_keep_the_workspace_the_flags_and_the_sample():
    Path("net.py").write_text(NET)
    Path("order.txt").write_text("\n".join(reversed(NAMES)))
    shared = ("--model", "net.py:build", "--data", swatches(), "--root", "else where")
    robench_cli("attack", "gn", "--preset", "standard", "--limit", "3", "--name", "a b", "--mean", "0,0.5,0", *shared)
    robench_cli("evaluate", "--class-list", "order.txt", "--input-size", "8", *shared)
    robench.evaluate(Function(channel_logits), "set", root="else where")
    for command in robench.report(root="else where")[0].missing:
        robench_cli(*shlex.split(command)[1:])
    (report,) = robench.report(root="else where")
    assert not report.missing and not [note for note in report.notes if "left out" in note]
    assert report.tables["leaderboard"].query("column == 'Attacks'")["mean"].notna().sum() == 2


def test_the_command_for_an_untrained_run_trains_it(photos, recipe):
    evaluate = ("evaluate", "--model", "deit-nano-seed2", "--data", photos, "--root", "mine")
    robench_cli(*shlex.split(error_of(*evaluate).partition("with: robench")[2]), "--recipe", recipe, "--epochs", "1")
    robench_cli(*evaluate)


@pytest.mark.usefixtures("no_figures")
def test_a_table_says_when_its_cells_come_from_other_images():
    store_result(".", "m", CLEAN, first_right(40))
    store_result(".", "n", CLEAN, first_right(40))
    for name in ATTACK_SUITE:
        store_result(".", "m", attack_condition(name), first_right(7, 10), images="few")
    robench.report()
    text = Path("reports/set/leaderboard.md").read_text()
    assert re.search(r"\| m +\| +40.0 \| +70.0 \|", text) and re.search(r"\| Images \| +100 \| +10 \|", text)
    assert "not all measured on the same images" in text
