"""Linear probes on tiny random backbones, against scikit-learn and the libraries on their own."""

import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file
from sklearn.linear_model import LogisticRegression

import robench
from robench import RobenchError
from robench.models import weights
from robench.models.probe import Backbone
from robench.results.trainings import describe_weights
from robench.training import probe
from tests.at_a_tiny_size import run_line
from tests.helpers import error_of, json_of, robench_cli, write_photos
from tests.test_manual import blocks

transformers = pytest.importorskip("transformers")

BACKBONE = "hf/./dino"
SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 16, "patch_size": 4}


def write_backbone(folder="dino", seed=0, kind="Dinov2Model", config="Dinov2Config", sizes=SIZES):
    torch.manual_seed(seed)
    network = getattr(transformers, kind)(getattr(transformers, config)(initializer_range=0.3, **sizes)).eval()
    processor = transformers.BitImageProcessor(size={"shortest_edge": 20}, crop_size={"height": 16, "width": 16})
    network.save_pretrained(folder), processor.save_pretrained(folder)
    return network, processor


@pytest.fixture
def dino():
    write_photos(Path("set"), train=40, val=12)
    return write_backbone()


def split(name):
    files = sorted(Path("set", name).rglob("*.png"))
    return [Image.open(file) for file in files], [file.parent.name for file in files]


def assert_like_scikit_learn(path, features_of):
    """At the strength that the run chose, which is on features of unit variance on average."""
    (pictures, labels), (others, _) = split("train"), split("val")
    with torch.no_grad():
        training, validation = (features_of(each).double().numpy() for each in (pictures, others))
        model = robench.load_model(path)
        ours = model(torch.stack([model.transform(picture) for picture in others])).softmax(dim=1)
    strength = describe_weights(path).metrics[-1]["strength"] * training.var(axis=0).mean()
    theirs = LogisticRegression(C=1 / (strength * len(labels)), tol=1e-9, max_iter=10_000).fit(training, labels)
    assert model.classes == tuple(theirs.classes_)
    np.testing.assert_allclose(ours, theirs.predict_proba(validation), atol=0.01)


def recipe(text="strengths = [0.01]"):
    Path("probe.toml").write_text(text)
    return "probe.toml"


RESNET = {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]}
VIT = SIZES | {"intermediate_size": 8}


@pytest.mark.parametrize(
    ("kind", "config", "sizes", "features"),
    [
        ("Dinov2Model", "Dinov2Config", SIZES, lambda network, x: network(x).pooler_output),
        ("ViTForImageClassification", "ViTConfig", VIT, lambda network, x: network.vit(x).last_hidden_state[:, 0]),
        ("IJepaModel", "IJepaConfig", VIT, lambda network, x: network(x).last_hidden_state.mean(dim=1)),
        ("ResNetModel", "ResNetConfig", RESNET, lambda network, x: network(x).pooler_output.flatten(1)),
    ],
)
def test_a_probe_is_logistic_regression_on_the_backbones_features(dino, kind, config, sizes, features):
    network, processor = write_backbone("other", 0, kind, config, sizes)
    path = robench.train("hf/./other", "set", probe=True, recipe=recipe("strengths = [0.1, 0.01]"))
    assert_like_scikit_learn(path, lambda each: features(network, processor(each, return_tensors="pt").pixel_values))
    assert path == Path("model_zoo/runs/set/other-probe-seed0/model.safetensors") and len(load_file(path)) == 3


@pytest.mark.parametrize("classes", [0, 7])
def test_on_a_timm_checkpoint_with_or_without_its_head(dino, classes):
    network = timm.create_model("test_resnet", num_classes=classes).eval()
    torch.save(network.state_dict(), "robust.pt")
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=network))
    path = robench.train("timm/test_resnet@robust.pt", "set", probe=True, recipe=recipe())
    network.reset_classifier(0)
    assert_like_scikit_learn(path, lambda each: network(torch.stack(list(map(transform, each)))))
    assert robench.train("test_resnet", "set", probe=True, init="robust.pt", recipe=recipe()) == path


def test_on_the_embeddings_of_a_clip(dino):
    from tests.models.test_zero_shot import write_clip

    clip, transform = write_clip()
    path = robench.train("open_clip/./clip", "set", probe=True, recipe=recipe())
    assert_like_scikit_learn(path, lambda each: clip.encode_image(torch.stack(list(map(transform, each))), True))


def test_the_strength_is_chosen_on_held_out_rows():
    generator = torch.Generator().manual_seed(0)
    labels, held = torch.arange(120) % 3, torch.arange(120) >= 60
    features = torch.randn(120, 50, generator=generator) + 0.5 * torch.eye(3, 50)[labels]
    strengths = [10, 1, 0.1, 0.001]
    _, metrics, tried = probe.fit_head(features.clone(), labels, held, probe.ProbeRecipe(strengths=strengths))
    scale = features.var(dim=0, correction=0).mean().item()
    expected = [
        100
        * LogisticRegression(C=1 / (60 * each * scale), tol=1e-8)
        .fit(features[~held], labels[~held])
        .score(features[held], labels[held])
        for each in strengths
    ]
    assert [row["held_out_accuracy"] for row in tried] == pytest.approx(expected) and len(set(expected)) > 1
    assert expected[strengths.index(metrics["strength"])] == max(expected)


def test_features_are_computed_once_and_no_validation_image_is_among_them(dino, monkeypatch):
    seen, forward = [], Backbone.forward
    monkeypatch.setattr(Backbone, "forward", lambda self, images: seen.append(len(images)) or forward(self, images))
    monkeypatch.setattr(probe, "CACHED_TOGETHER", 16)
    first = robench.train(BACKBONE, "set", probe=True)
    assert seen == [1, 16, 16, 8]  # the first is the picture by which the backbone is known again
    second = robench.train(BACKBONE, "set", probe=True, seed=1)
    assert seen[4:] == [1]
    tried = [pd.read_csv(path.with_name("metrics.csv")) for path in (first, second)]
    assert len(tried[0]) == 15 and not tried[0].equals(tried[1])
    Image.new("RGB", (56, 48)).save(next(Path("set/train").rglob("*.png")))
    with pytest.raises(RobenchError, match="content of the images"):
        robench.train(BACKBONE, "set", probe=True)
    robench.train(BACKBONE, "set", probe=True, overwrite=True)
    assert sum(seen[7:]) == 40


@pytest.mark.usefixtures("no_figures", "short_autoattack")
def test_a_backbone_is_refused_with_the_command_that_makes_a_model_which_attacks_reach_through(dino):
    assert "--probe" in error_of("train", BACKBONE, "--data", "set")
    run_line(error_of("evaluate", "--model", BACKBONE, "--data", "set").rpartition("with: ")[2], "--data", "set")
    clean, attacked = json_of("attack", "pgd", "--eps", "0.3", "--model", "dino-probe", "--data", "set")
    assert clean["correct"] > 0 and attacked["correct"] == 0
    assert not {"zero gradients", "NaN gradients"} & set(attacked["flags"])
    assert "dino-probe-seed0" in robench_cli("models").stdout
    robench.report()


def test_the_model_card_repeats_the_run_elsewhere(dino):
    path = robench.train(BACKBONE, "set", probe=True, name="Mine", seed=2, tinted=True, epochs=50).absolute()
    robench_cli("models", "--cards")
    command, *lines = re.findall(r"^    (.*)", Path("model_zoo/cards/set/mine-tinted.md").read_text(), re.MULTILINE)
    recipe_file = re.search(r"--recipe (\S+)", command)[1]
    Path(recipe_file).write_text("\n".join(lines))
    run_line(command, "--root", "again")
    again = load_file("again/model_zoo/runs/set/mine-tinted-seed2/model.safetensors")
    assert torch.equal(again["weight"], load_file(path)["weight"])
    plain = robench.train("mine", "set", seed=2, recipe="mine-tinted-seed2")  # as a report suggests it
    accuracies = [describe_weights(each).metrics[-1]["train_accuracy"] for each in (plain, path)]
    assert accuracies[0] < accuracies[1]


def test_a_run_follows_its_workspace_and_refuses_another_backbone(dino, tmp_path_factory):
    path = robench.train(f"hf/{Path('dino').absolute()}", "set", probe=True, recipe=recipe())
    assert str(Path.cwd()).encode() not in path.read_bytes()
    moved = shutil.copytree(".", tmp_path_factory.mktemp("elsewhere") / "moved")
    write_backbone(seed=1)
    assert robench.evaluate(moved / path, "set")["n"].item() == 12
    assert "no longer gives the features" in error_of("evaluate", "--model", "dino-probe", "--data", "set")
    assert "other settings" in error_of("train", BACKBONE, "--probe", "--data", "set", "--recipe", recipe())


def test_a_weights_file_cannot_name_code_as_its_backbone(dino):
    path = robench.train(BACKBONE, "set", probe=True, recipe=recipe())
    Path("net.py").write_text("open('ran', 'w')")
    changed = replace(describe_weights(path), arguments={"backbone": "net.py:build", "checkpoint": None})
    weights.save(path, load_file(path), changed)
    assert "names no backbone" in error_of("evaluate", "--model", path, "--data", "set") and not Path("ran").exists()


def test_small_grey_arrays_are_enlarged_within_the_model(dino):
    labels = np.arange(24) % 2
    images = np.random.default_rng(0).integers(0, 60, (24, 8, 8), np.uint8) + (150 * labels[:, None, None]).astype(
        np.uint8
    )
    np.savez("toy.npz", x_train=images[:16], y_train=labels[:16], x_test=images[16:], y_test=labels[16:])
    (row,) = json_of("train", BACKBONE, "--probe", "--data", "toy.npz")
    assert row["accuracy"] == 100 and row["preprocessing"]["size"] == [8, 8]


def test_pictures_of_the_backbones_size_are_not_cropped_in_training_either(dino):
    for file in Path("set").rglob("*.png"):
        Image.open(file).resize((16, 16)).save(file)
    network, processor = dino
    path = robench.train(BACKBONE, "set", probe=True, recipe=recipe())
    as_they_are = {"do_resize": False, "return_tensors": "pt"}
    assert_like_scikit_learn(path, lambda each: network(**processor(each, **as_they_are)).pooler_output)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (f"{BACKBONE} --adversarial pgd", "--adversarial cannot apply"),
        (f"{BACKBONE} --recipe nano", "recipe of a probe"),
        (f"{BACKBONE} --name resnet18", "another --name"),
        ("fdt-s", "no backbone"),
        ("net.py:build", "no backbone"),
    ],
)
def test_what_cannot_be_meant_is_refused(dino, arguments, cause):
    assert cause in error_of("train", *arguments.split(), "--probe", "--data", "set")


def test_one_image_of_each_class_needs_a_fixed_strength(dino):
    write_photos(Path("few"), train=4, val=4)
    assert "strengths = [" in error_of("train", BACKBONE, "--probe", "--data", "few")
    with torch.inference_mode(), torch.autocast("cpu"):
        path = robench.train(BACKBONE, "few", probe=True, recipe=recipe("strengths = [0.001]"))
    assert describe_weights(path).metrics[-1]["train_accuracy"] == 100


def test_two_ranks_give_the_head_of_one(dino):
    Path("go.py").write_text(
        "import robench, robench.training.probe as probe\nprobe.CACHED_TOGETHER = 32\n"
        f"robench.train({BACKBONE!r}, 'set', probe=True, recipe={recipe()!r}, root='two')"
    )
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2", "go.py"]
    subprocess.run(command, check=True)
    path = robench.train(BACKBONE, "set", probe=True, recipe=recipe())
    assert torch.equal(load_file("two" / path)["weight"], load_file(path)["weight"])


@pytest.mark.usefixtures("short_autoattack")
def test_the_manuals_page_runs(dino):
    from tests.models.test_zero_shot import write_clip

    torch.save(write_clip()[0].visual.state_dict(), "visual.pt")
    lines = [line for block in blocks("docs/foundation-models.md", "sh") for line in block.splitlines()]
    tiny = {r"open_clip/timm/\S+": "open_clip/./clip", "facebook/": "./", "imagenette|mine": "set", "t 200": "t 2"}
    shutil.copytree("dino", "dinov2-small")
    for line in filter(lambda line: line.startswith("robench "), lines):
        for real, stand_in in tiny.items():
            line = re.sub(real, stand_in, line)
        run_line(line)
    assert set(robench.records()["model"]) == {"open_clip/./clip", "robust-clip", "dinov2-small-probe-seed0"}
