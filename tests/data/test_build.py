import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

import robench
from tests.helpers import error_of, records, robench_cli, small_cnn

CELLS = ("--corruption", "fog", "--corruption", "glass_blur", "--severity", "2", "--severity", "5")


@pytest.mark.parametrize("flavor", ["imagenet-c", "imagecorruptions"])
def test_a_built_set_gives_the_predictions_of_corrupting_on_the_fly(photos, flavor):
    if flavor == "imagecorruptions":
        pytest.importorskip("imagecorruptions", exc_type=ImportError)
    workers = "2" if flavor == "imagenet-c" else "0"
    robench_cli(
        "data", "build", "corrupted", "--data", photos, *CELLS, "--flavor", flavor, "--limit", 3, "--workers", workers
    )
    options = {
        "corruptions": ["fog", "glass_blur"],
        "severities": [2, 5],
        "flavor": flavor,
        "limit": 3,
        "input_size": 224,
    }
    robench.corrupt(small_cnn(), photos, root="fly", **options)
    robench.corrupt(small_cnn(), Path("datasets/photos-c").absolute(), root="disk", **options)
    fly, disk = records("fly", "[fg]*"), records("disk")
    assert len(disk) == 4 and all(name.startswith("photos/") for name in disk)
    for one, other in zip(fly.values(), disk.values(), strict=True):
        own = ["image", "clean_sketch", "clean_length"]  # a built set has no clean images
        assert one.drop(columns=own, errors="ignore").equals(other.drop(columns=own, errors="ignore"))
    assert ImageFolder("datasets/photos-c/fog/5")[0][0].size == (224, 224)
    assert json.loads(Path("datasets/photos-c/manifest.json").read_text())["flavor"] == flavor
    assert Image.open("datasets/photos-c/contact-sheet.png").height > 256


def test_the_released_tree_is_not_cropped_again(photos):
    for source in (photos / "val").glob("*/*.png"):
        (target := Path("ImageNet-C/weather/snow/3", source.parent.name)).mkdir(parents=True, exist_ok=True)
        Image.open(source).resize((224, 224)).save(target / f"{source.stem}.JPEG")
    with torch.no_grad():
        plain = small_cnn()(torch.stack([x for x, _ in ImageFolder("ImageNet-C/weather/snow/3", ToTensor())]))
    assert robench.corrupt(small_cnn(), "ImageNet-C", root=".")["data"].tolist() == ["ImageNet"]
    (rows,) = records(".").values()
    np.testing.assert_allclose(rows["confidence"], plain.softmax(dim=1).amax(dim=1), rtol=1e-5)
    with pytest.raises(robench.RobenchError, match="lacks fog/1"):
        robench.corrupt(small_cnn(), "ImageNet-C", "fog")
    with pytest.raises(robench.RobenchError, match="corrupted images only"):
        robench.evaluate(small_cnn(), "ImageNet-C")


def test_training_on_a_built_tinted_set_equals_the_tinted_flag(photos, recipe):
    robench_cli("data", "build", "tinted", "--data", photos, "--workers", "0")
    built = robench.train("deit-nano", "tinted-photos", recipe=recipe, epochs=1)
    flagged = robench.train("deit-nano", photos, tinted=True, recipe=recipe, epochs=1, root="other")
    plain = robench.train("deit-nano", photos, recipe=recipe, epochs=1)
    assert built.parts[-3:] == flagged.parts[-3:]
    torch.testing.assert_close(load_file(built), load_file(flagged), rtol=0, atol=0)
    assert not torch.equal(load_file(built)["head.weight"], load_file(plain)["head.weight"])
    name = "val/ant/val000.png"
    assert Path("datasets/tinted-photos", name).read_bytes() == (photos / name).read_bytes()


def test_imagenet100_o_and_c_are_one_set(photos):
    assert "Unknown data set 'imagenet100'" in error_of("data", "build", "imagenet100-o")
    Path("four.txt").write_text("ant\nbee\ncat\ndog\n")
    robench_cli("data", "add", "imagenet100", photos, "--classes", "four.txt")
    robench_cli("data", "build", "imagenet100-o", *CELLS, "--limit", "2", "--workers", "0")
    assert set(robench.corrupt(small_cnn(), "imagenet100-c")["data"]) == {"imagenet100"}


def test_a_build_checks_space_and_never_mixes_or_overwrites(photos, monkeypatch):
    build = ("data", "build", "corrupted", "--data", photos, *CELLS, "--workers", "0", "--out")
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
        assert "GB are free" in error_of(*build, "out")
    assert not list(Path("out").rglob("*.JPEG"))
    with pytest.raises(robench.RobenchError, match="only partly built"):
        robench.corrupt(small_cnn(), "out")
    robench_cli(*build, "out")
    assert "other settings (seed)" in error_of(*build, "out", "--eval-seed", "1")
    assert "is not empty" in error_of(*build, photos)


@pytest.mark.parametrize("channels", [1, 3])
def test_sets_built_from_arrays_keep_their_labels(channels):
    """With more than ten classes, whose folders sort in another order than their numbers."""
    network = nn.Sequential(nn.Flatten(), nn.Linear(channels * 32 * 32, 12))
    images = torch.randint(256, (24, channels, 32, 32), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    labels = torch.arange(24) % 12
    with torch.no_grad():  # each class's weights are the mean of its images
        network[1].weight.copy_((images[:12] / 255 + images[12:] / 255 - 1).flatten(1))
        network[1].bias.copy_(-0.5 * network[1].weight.sum(dim=1))
    np.savez("digits.npz", train_images=255 - images, train_labels=labels, test_images=images, test_labels=labels)
    cell = {"corruptions": "gaussian_noise", "severities": 1}
    robench_cli("data", "build", "corrupted", "--data", "digits.npz", "--corruption", "gaussian_noise", "--severity", 1)
    robench_cli("data", "build", "tinted", "--data", "digits.npz", "--workers", 0)
    assert robench.corrupt(network, "digits.npz", **cell)["correct"].iloc[-1] == 24
    assert robench.corrupt(network, "digits-c", input_size=32, **cell)["correct"].iloc[-1] == 24
    assert robench.evaluate(network, "tinted-digits", input_size=32, crop_pct=1)["correct"][0] == 24
