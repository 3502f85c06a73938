from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image

import robench
from robench.data.preprocessing import Preprocessing
from robench.runtime.classifier import Classifier
from robench.visualization.attention import attention_maps, rollout
from tests.helpers import error_of, labelled_by, robench_cli, small_cnn


def test_rollout_on_a_case_worked_by_hand():
    # Block 1: token 1 reads token 2. Block 2: the class token reads token 1.
    first, second = torch.eye(3)[None, [0, 2, 2]], torch.eye(3)[None, [1, 1, 2]]
    everyone = torch.ones(1, 3, dtype=torch.bool)
    assert rollout([first, second], [everyone, everyone])[0, 0].tolist() == [0.5, 0.25, 0.25]
    assert rollout([second, first], [everyone, everyone])[0, 0].tolist() == [0.5, 0.5, 0]
    assert rollout([first, second], [torch.tensor([[True, False, True]]), everyone])[0, 0].tolist() == [0.5, 0.5, 0]


def test_deits_attention_is_the_one_that_timm_computes():
    network, maps = timm.create_model("deit_nano_patch8_64", depth=1).eval(), []
    images, attention = torch.rand(2, 3, 64, 64), network.blocks[0].attn
    attention.qkv.weight.data *= 10
    attention.fused_attn = False
    attention.attn_drop.register_forward_hook(lambda _, __, weights: maps.append(weights))
    seen = attention_maps(Classifier(network, Preprocessing()), images, "deit")
    torch.testing.assert_close(seen.attention.flatten(1), maps[0].mean(dim=1)[:, 0, 1:] / 2)


def test_fdts_maps_follow_its_real_gates():
    network, images = timm.create_model("fdt_nano_patch8_64", depth=2).eval(), torch.randn(2, 3, 64, 64)
    seen = attention_maps(Classifier(network, Preprocessing()), images, "fdt")
    assert torch.equal(seen.fixation.flatten(1), network.gated_forward(images, "hard")[1].mean(dim=1))
    assert torch.equal(seen.attention > 0, seen.fixation > 0) and (seen.fixation == 0).any()


def draw(*arguments):
    path = Path(robench_cli("visualize", *arguments).stdout.strip())
    assert Image.open(path).width > 1000 and path.with_suffix(".pdf").exists()
    return pd.read_csv(path.with_suffix(".csv"))


def test_inversion_lowers_the_feature_distance_fivefold(trained):
    found = draw("inversion", "--model", "deit-nano", "--model", "fdt-nano", "--count", "1", "--steps", "200")
    assert len(found) == 2 and (found["first_distance"] > 5 * found["distance"]).all()


def test_each_figure_comes_from_one_command(trained, photos):
    assert draw("fixations", "--model", "fdt-nano", "--count", "3")["image"].nunique() == 3
    assert len(draw("fixations", photos / "val/ant/val000.png", "--model", "fdt-nano")) == 16
    assert draw("attention", "--model", "fdt-nano", "--model", "deit-nano", "--count", "2")["model"].nunique() == 2
    assert draw("difficulty", "--model", "fdt-nano", "--count", "4")["gmacs"].is_monotonic_increasing
    shown = draw("perturbations", "--model", "fdt-nano", "--count", "1", "--corruption", "frost")
    assert shown["condition"].tolist() == ["clean", "fgsm", "pgd", "frost 3"]


@pytest.mark.parametrize("kind", ["fixations", "difficulty"])
def test_deit_has_no_fixations(trained, kind):
    assert "has no fixations" in error_of("visualize", kind, "--model", "deit-nano")


@pytest.mark.parametrize("condition", ["gaussian_noise:5", "fgsm:0.1"])
def test_failures_are_images_that_the_stored_result_lost(condition):
    Path("net.py").write_text("from tests.helpers import small_cnn as build")
    images, labels = labelled_by(small_cnn(), 30)
    np.savez("set.npz", images=(images * 255).round().byte(), labels=labels)
    options = "--model", "net.py:build", "--data", "set.npz"
    robench_cli(*(("attack", "fgsm", "--eps", 0.1) if "fgsm" in condition else ("corrupt", "gaussian_noise")), *options)
    picture = robench_cli("visualize", "failures", "--condition", condition, "--count", 3, *options).stdout.strip()
    shown = pd.read_csv(Path(picture).with_suffix(".csv"), dtype=str).set_index("image")
    stored = robench.records(condition=condition).set_index("image").loc[shown.index]
    assert len(shown) == 3 and not stored["correct"].any() and (shown["before"] == stored["class"]).all()
    assert (shown["after"] == stored["prediction"].astype(str)).all()
