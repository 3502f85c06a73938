import argparse
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from timm.data import create_transform, resolve_data_config
from torch import nn
from torchvision.datasets import ImageFolder

import robench
from robench import RobenchError
from robench.core.class_names import imagenet_classes
from robench.models.class_mapping import map_classes
from tests.helpers import Around, error_of, json_of, labelled_by, records, small_cnn, write_photos

FACTORY = "from tests.helpers import small_cnn\n\ndef build():\n    return small_cnn(seed=5)\n"


def predictions(model, data, **options):
    key = robench.evaluate(model, data, root=".", **options)["key"][0]
    (rows,) = records(".", f"clean-{key}").values()
    return rows


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {f"module.{key}": value for key, value in state.items()},
        lambda state: {"state_dict": {f"_orig_mod.module.{key}": value for key, value in state.items()}, "epoch": 3},
        lambda state: {"model": state, "args": argparse.Namespace(lr=0.1), "optimizer": {"state": {}}},
        lambda state: {"state_dict": {f"model.{key}": value for key, value in state.items()}},
    ],
)
def test_checkpoints_load_however_they_were_wrapped(photos, wrap):
    Path("net.py").write_text(FACTORY)
    torch.save(wrap(small_cnn().state_dict()), "best.pt")
    assert predictions("net.py:build", photos, checkpoint="best.pt").equals(predictions(small_cnn(), photos))
    assert not predictions("net.py:build", photos).equals(predictions(small_cnn(), photos))


class Hostile:
    def __reduce__(self):
        return Path("unpickled").touch, ()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: small_cnn(classes=7).state_dict(), "of another shape: 6.weight [7, 72]"),
        (lambda: {k: v for k, v in small_cnn().state_dict().items() if k != "0.bias"}, "missing: 0.bias"),
        (lambda: small_cnn().state_dict() | {"extra": torch.ones(1)}, "unexpected: extra"),
        (lambda: {"model": Hostile()}, "does not unpickle"),
        (lambda: {"epoch": 3}, "holds no weights"),
    ],
)
def test_a_real_mismatch_is_an_error(photos, content, message):
    Path("net.py").write_text(FACTORY)
    torch.save(content(), "best.pt")
    assert message in error_of("evaluate", "--model", "net.py:build@best.pt", "--data", photos)
    assert not Path("unpickled").exists()


def test_a_timm_model_gets_its_own_preprocessing_once(photos):
    torch.manual_seed(0)
    network = timm.create_model("test_vit", num_classes=4).eval()
    save_file(network.state_dict(), "vit.safetensors")
    config = resolve_data_config(model=network)
    assert config["mean"] == (0.5, 0.5, 0.5) and config["input_size"] != (3, 224, 224)
    with torch.no_grad():
        plain = network(torch.stack([x for x, _ in ImageFolder(photos / "val", create_transform(**config))])).softmax(1)
    for model in ("timm/test_vit@vit.safetensors", network):
        rows = predictions(model, photos)
        assert rows["prediction"].tolist() == plain.argmax(dim=1).tolist()
        np.testing.assert_allclose(rows["confidence"], plain.amax(dim=1), rtol=1e-5)


def test_mean_and_std_normalise_inside_the_model():
    inside = Around(small_cnn(), before=lambda x: (x - 0.4) / 0.5)
    data = labelled_by(inside)
    assert robench.evaluate(small_cnn(), data, mean=[0.4] * 3, std=[0.5] * 3)["accuracy"][0] == 100
    assert robench.evaluate(small_cnn(), data)["accuracy"][0] < 100


@pytest.mark.parametrize(
    "after",
    [
        lambda z: (z, None),
        lambda z: (z, z[:, :, None].expand(-1, -1, 2)),
        lambda z: {"logits": z, "features": z},
        lambda z: SimpleNamespace(logits=z),
    ],
)
def test_logits_are_taken_from_containers(after):
    row = robench.evaluate(Around(small_cnn(), after=after), labelled_by(small_cnn())).iloc[0]
    assert (row["accuracy"], row["flags"]) == (100, [])


@pytest.mark.parametrize(
    ("after", "message"), [(lambda z: (z, -z), "cannot single out"), (lambda z: z[:, :1], "outputs 0 to 1")]
)
def test_ambiguous_outputs_are_refused(after, message):
    with pytest.raises(RobenchError, match=message):
        robench.evaluate(Around(small_cnn(), after=after), labelled_by(small_cnn()))


def test_probabilities_and_nan_logits_are_flagged():
    images, _ = labelled_by(small_cnn())
    assert robench.evaluate(Around(small_cnn(), after=lambda z: z.softmax(1)), labelled_by(small_cnn()))["flags"][
        0
    ] == ["probabilities"]
    row = robench.evaluate(Around(small_cnn(), after=lambda z: z * torch.nan), (images, torch.zeros(12))).iloc[0]
    assert (row["correct"], row["flags"]) == (0, ["non-finite logits"])


class Thousand(nn.Module):
    """Says ImageNet class 500 first, and then the class whose index is the image's grey level."""

    def forward(self, images):
        logits = -(torch.arange(1000) - 255 * images.mean(dim=(1, 2, 3))[:, None]).abs()
        return logits.index_fill(1, torch.tensor([500]), 1) if images.shape[-1] == 8 else logits


def test_a_subset_of_imagenet_is_mapped_by_wordnet_id(tmp_path):
    for index in (0, 17, 217):
        (folder := tmp_path / "subset" / imagenet_classes()[index]).mkdir(parents=True)
        Image.new("L", (20, 20), index).save(folder / "a.png")
    assert predictions(Thousand(), "subset")["label"].tolist() == [0, 17, 217]
    assert robench.evaluate(Thousand(), "subset")["correct"][0] == 3
    assert robench.evaluate(Thousand(), "subset", input_size=8)["correct"][0] == 0
    assert predictions(Thousand(), "subset", input_size=8, restrict_classes=True)["prediction"].tolist() == [0, 17, 217]


def test_classes_that_cannot_be_mapped_are_an_error(photos, trained):
    with pytest.raises(RobenchError, match="1000 outputs and the data has 4 classes"):
        robench.evaluate(Thousand(), photos)
    with pytest.raises(RobenchError, match="1000 outputs and the data has 4 classes"):
        robench.evaluate(Thousand(), ImageFolder(photos / "val"))
    with pytest.raises(RobenchError, match="own numbering"):
        map_classes(["0", "1", "2"], True, imagenet_classes(), 1000, "m")
    other = write_photos(trained / "other", {"ant": 0, "bee": 1, "cow": 2, "dog": 3}, train=0)
    run = trained / "model_zoo/runs/photos/deit-nano-seed0"
    assert "no output for the class cow" in error_of("evaluate", "--model", run, "--data", other)


def test_a_class_list_gives_the_models_order(photos):
    Path("classes.txt").write_text("\ufeffdog\r\ncat\r\n\r\nbee\r\nant\r\n")
    reversed_outputs = Around(small_cnn(), after=lambda z: z.flip(1))
    expected = predictions(small_cnn(), photos)["correct"]
    assert predictions(reversed_outputs, photos, class_list="classes.txt")["correct"].equals(expected)


def test_numbered_folders_are_indices_only_where_that_is_certain():
    folders = sorted(map(str, range(1000)))
    assert map_classes(folders, False, imagenet_classes(), 1000, "m") == [int(name) for name in folders]
    with pytest.raises(RobenchError, match="numeric or in alphabetical order"):
        map_classes(sorted(map(str, range(12))), False, None, 12, "m")


def test_a_zoo_name_matches_every_run_unless_narrowed(trained, recipe):
    robench.train("fdt-nano", budget=0.3, seed=1, tinted=True, recipe=recipe, epochs=1)
    both = ["fdt-nano-b0.3-tinted-seed1", "fdt-nano-b0.5-seed0"]

    def matched(*arguments):
        return [row["model"] for row in json_of("evaluate", "--model", *arguments)]

    assert matched("fdt-nano") == both
    assert matched("FDT-nano", "--budget", "0.3") == matched("fdt-nano", "--tinted") == matched(both[0]) == both[:1]
    assert matched("fdt-nano", "--seed", "0") == matched("fdt-nano", "--plain") == matched("fdt-nano-b0.5") == both[1:]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("fdt-s", "robench train fdt-s --data photos"),
        ("fdt-nano-b0.2-seed2", "robench train fdt-nano --budget 0.2 --seed 2 --data photos"),
        ("fdt-nanno", "Did you mean 'fdt-nano'"),
        ("timm/resnet18x", "Did you mean 'resnet18"),
        ("resnet18", "timm/resnet18"),
        ("absent.py:build", "no Python file"),
        ("absent.pt", "no checkpoint"),
    ],
)
def test_a_model_that_is_not_there_gets_a_hint(trained, model, message):
    assert message in error_of("evaluate", "--model", model)
