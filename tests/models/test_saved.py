import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import robench
from tests.helpers import error_of, json_of, labelled_by, robench_cli, small_cnn

ADD = "models", "add", "Mine", "net.py:build", "--mean", "0.1", "--std", "0.9"
SEEDS = "--checkpoint", "0.pt", "--checkpoint", "1.pt", "--checkpoint", "2.pt"
MEASURE = "evaluate", "--model", "mine", "--data", "set.npz"


@pytest.fixture(autouse=True)
def right():
    """How many images each checkpoint gets right."""
    Path("net.py").write_text("from tests.helpers import small_cnn as build")
    images, labels = labelled_by(small_cnn(), 40)
    np.savez("set.npz", images=images, labels=labels)
    networks = [small_cnn(seed=seed) for seed in range(3)]
    for seed, network in enumerate(networks):
        torch.save(network.state_dict(), f"{seed}.pt")
    return [int((network((images - 0.1) / 0.9).argmax(dim=1) == labels).sum()) for network in networks]


def test_checkpoints_are_seeds_with_the_saved_preprocessing(right):
    robench_cli(*ADD, *SEEDS)
    assert {row["model"]: row["correct"] for row in json_of(*MEASURE)} == {f"Mine-seed{k}": right[k] for k in range(3)}
    assert [row["correct"] for row in json_of(*MEASURE, "--seed", 2)] == right[2:]
    assert "no Mine-seed3" in error_of(*MEASURE, "--seed", 3)
    (cell,) = robench.table("mine").itertuples()
    assert (cell.mean, cell.std, cell.seeds) == pytest.approx((2.5 * np.mean(right), 2.5 * np.std(right, ddof=1), 3))
    assert "Mine-seed2" in robench_cli("models").stdout


def test_a_saved_model_moves_with_its_workspace(right, monkeypatch):
    robench_cli(*ADD, "--checkpoint", "1.pt")
    Path("moved").mkdir()
    for name in ("model_zoo", "net.py", "1.pt"):
        shutil.move(name, "moved")
    assert robench.evaluate("mine", "set.npz", root="moved").loc[0, ["model", "correct"]].tolist() == ["Mine", right[1]]


def test_a_dropped_or_changed_seed_leaves_the_tables(right):
    robench_cli(*ADD, *SEEDS)
    robench_cli(*MEASURE)
    fewer = "--checkpoint", "0.pt", "--checkpoint", "2.pt"
    assert "--replace" in error_of(*ADD, *fewer)
    robench_cli(*ADD, *fewer, "--replace")
    assert robench.table().loc[0, ["mean", "seeds"]].tolist() == [2.5 * right[0], 1]
    robench_cli("models", "rm", "mine")
    assert "results of other weights" in error_of(*ADD, "--checkpoint", "1.pt")


def test_a_seed_with_other_flags_is_not_averaged_with_the_rest():
    robench_cli(*ADD, *SEEDS)
    robench_cli(*MEASURE)
    robench_cli(*MEASURE, "--seed", 1, "--mean", 0.5)
    assert "different ways" in error_of("table")


def test_mistakes_show_when_the_model_is_added():
    shutil.copy("0.pt", "copy.pt")
    assert "same weights" in error_of(*ADD, "--checkpoint", "0.pt", "--checkpoint", "copy.pt")
    assert "no checkpoint" in error_of(*ADD, *SEEDS, "--checkpoint", "3.pt")
    assert "no source" in error_of("models", "add", "mine", "fdt-s")
    for name in ("fdt-s", "mine-seed1", "../mine", "best.pt"):
        assert name in error_of("models", "add", name, "net.py:build")
    assert not Path("model_zoo").exists()


def test_a_study_measures_each_seed_and_trains_none():
    robench_cli(*ADD, *SEEDS)
    Path("study.toml").write_text('data = "set.npz"\nmodels = ["mine"]\n[attack]\nattacks = "fgsm"')
    jobs = robench.study("study.toml", dry_run=True).jobs
    assert set(jobs) == {f"{kind}-Mine-seed{seed}" for kind in ("evaluate", "attack") for seed in range(3)}


def test_version_1_of_the_file_opens(right):
    spec = {"model": "./net.py:build", "mean": [0.1], "std": [0.9], "class_list": ["0", "1", "2", "3"]}
    Path("model_zoo/models").mkdir(parents=True)
    content = {"format": 1, "name": "mine", "spec": spec, "checkpoints": ["./2.pt", "./0.pt"]}
    Path("model_zoo/models/mine.json").write_text(json.dumps(content))
    assert [row["correct"] for row in json_of(*MEASURE)] == [right[2], right[0]]
