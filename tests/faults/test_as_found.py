"""Models, files and plug-ins in the shapes that other tools leave them in."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import torch
from PIL import Image

import robench
from robench.core.errors import RobenchError
from robench.data.decoding import decode
from robench.results.summary import label_flags
from tests.faults.colours import Function, channel_logits, swatch_tensors, swatches
from tests.faults.test_identity import RIGHT, WRONG, linear, write_factory
from tests.helpers import json_of, robench_cli


def under_fgsm(model, classes=3):
    """Of six images that it gets right, 8/255 overturns the three with the small lead."""
    near, far = (swatch_tensors(3, lead, 8) for lead in (6, 60))
    images, labels = (torch.cat(pair) for pair in zip(near, far, strict=True))
    kept = labels < classes
    return robench.attack(model, (images[kept], labels[kept]), "fgsm", eps="8/255")["accuracy"].tolist()


def green_lead(images):
    return channel_logits(images) @ torch.tensor([-1.0, 1, 0])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x[:, 0, 0], channel_logits(x)),
        lambda x: [channel_logits(x)[..., None, None], x.flatten(1)],
        lambda x: {"embedding": x[:, 0, 0], "out": channel_logits(x), "maps": x},
    ],
)
def test_logits_are_told_from_features_by_their_width(function):
    assert under_fgsm(Function(function)) == [100, 50]


def test_two_outputs_that_could_be_the_logits_are_asked_about():
    with pytest.raises(RobenchError, match="cannot single out logits"):
        under_fgsm(Function(lambda x: (channel_logits(x), -channel_logits(x))))


@pytest.mark.parametrize(
    "function", [green_lead, lambda x: green_lead(x)[:, None], lambda x: green_lead(x)[:, None].sigmoid()]
)
def test_one_logit_or_probability_speaks_for_the_second_class(function):
    assert under_fgsm(Function(function), classes=2) == [100, 50]


@pytest.mark.parametrize(("size", "dynamic"), [(2, ({0: torch.export.Dim("batch")},)), (1, None), (4, None)])
def test_a_module_from_torch_export_runs(size, dynamic):
    exported = torch.export.export(linear(RIGHT).eval(), (torch.rand(size, 3, 8, 8),), dynamic_shapes=dynamic)
    assert under_fgsm(exported.module()) == [100, 50]


@pytest.mark.parametrize("prefix", ["module.0.", "module._orig_mod.", "model."])
def test_wrappers_around_the_saved_network_are_seen_through(prefix):
    torch.save({prefix + key: value for key, value in linear(RIGHT).state_dict().items()}, "best.pt")
    assert under_fgsm(f"{write_factory('code', WRONG)}@best.pt") == [100, 50]


def test_svhn_is_read_upright_with_its_tenth_label_as_zero():
    pixels = np.zeros((32, 32, 3, 20), np.uint8)
    pixels[np.arange(20) % 10, 31, 1, np.arange(20)] = 255
    Path("svhn").mkdir()
    scipy.io.savemat("svhn/test_32x32.mat", {"X": pixels, "y": (np.arange(20)[:, None] - 1) % 10 + 1})
    assert robench.evaluate(Function(lambda x: 9 * x[:, 1, :10, 31] - 2), "svhn")["correct"][0] == 20


def test_the_input_size_may_have_two_sides():
    Path("net.py").write_text(
        "import torch\nclass Net(torch.nn.Module):\n"
        "    def forward(self, x): return 9 * x.view(len(x), 3, 12, 20)[:, :, 11, 19]"
    )
    (row,) = json_of("evaluate", "--model", "net.py:Net", "--data", swatches(), "--input-size", "12x20")
    assert row["accuracy"] == 100


@pytest.mark.parametrize("size", [(1, 1), (3, 7)])
@pytest.mark.usefixtures("short_autoattack")
def test_the_l2_audit_takes_tiny_images(size):
    images, labels = swatch_tensors(3, side=7)
    row = robench.audit(Function(channel_logits), (images[..., : size[0], : size[1]], labels), norm="l2", eps=0.01)
    assert row["correct"].iloc[-1] == 3


def test_labels_of_many_classes_are_checked_in_little_memory():
    labels = np.tile(np.arange(21_000), 2)
    tracemalloc.start()
    doubts = label_flags(labels, np.random.default_rng(0).permutation(21_000)[labels], 21_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "near chance" in " ".join(doubts) and peak < 100e6


@pytest.mark.parametrize("setting", ["source", "targeted", "code"])
def test_a_plugins_setting_may_have_any_name(setting):
    def push(model, images, labels, eps, **settings):
        assert settings == {setting: True}
        return (images + eps * (1 - 2 * torch.eye(3)[labels])[..., None, None]).clamp(0, 1)

    robench.register_attack(f"push_{setting}", push, eps="8/255", **{setting: True})
    robench.attack(Function(channel_logits), swatch_tensors(lead=6), f"push_{setting}", root=".")
    assert robench.table()["mean"].tolist() == [100, 0]


def grey_files(levels, dtype):
    for name, level in zip(("dark", "light"), levels, strict=True):
        Path("set", name).mkdir(parents=True)
        Image.fromarray(np.full((8, 8), level, dtype)).save(f"set/{name}/0.png")
    return Function(lambda x: (x.mean(dim=(1, 2, 3)) - 0.5)[:, None] * torch.tensor([-9, 9]))


@pytest.mark.parametrize(("levels", "bits"), [((300, 900), 10), ((1500, 4000), 12), ((5000, 15_000), 14)])
def test_16_bit_files_that_use_fewer_are_asked_about(levels, bits):
    model = grey_files(levels, np.uint16)
    with pytest.raises(RobenchError, match=f"bits={bits}"):
        robench.evaluate(model, "set")
    robench_cli("data", "add", "scans", "set", "--bits", bits)
    assert robench.evaluate(model, "scans")["correct"][0] == 2


@pytest.mark.parametrize("mode", ["L", "RGB", "P"])
@pytest.mark.parametrize("orientation", [3, 6, 8])
def test_a_tiff_is_turned_as_its_tag_says(mode, orientation):
    upright = np.zeros((6, 10), np.uint8)
    upright[0, 0] = 255
    stored = np.rot90(upright, {3: 2, 6: 1, 8: -1}[orientation])
    Image.fromarray(stored).convert(mode).save("turned.tif", tiffinfo={274: orientation})
    assert np.array_equal(np.asarray(decode("turned.tif").convert("L")), upright)
