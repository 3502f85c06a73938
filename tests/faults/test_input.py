"""A model gets the pixels and the weights that were meant, and the run says which."""

import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from PIL import Image
from torch import nn
from torchvision.transforms import v2

import robench
from robench.core.class_names import imagenet_classes
from robench.core.errors import RobenchError
from tests.faults.colours import NAMES, Function, channel_logits, swatch, swatch_tensors, swatches
from tests.helpers import Around, as_batch, robench_cli, unwrapped


def seen_by_the_model(data, accepts=lambda images: True, outputs=3, **options):
    seen = []

    def watch(images):
        assert accepts(images), "wrong size"
        seen.append(images)
        return F.pad(channel_logits(images), (0, outputs - 3), value=-99)

    robench.evaluate(Function(watch), data, batch_size=5, **options)
    return next(images for images in seen if len(images) == 5)[0]


def textured(size, names=NAMES):
    swatches(names=names, size=size)
    picture = np.random.default_rng(0).integers(0, 256, (size[1], size[0], 3), np.uint8)
    Image.fromarray(picture).save(f"set/{min(names)}/0.png")
    return as_batch(picture)[0] / 255


@pytest.mark.parametrize(("size", "options"), [((40, 28), {}), ((64, 64), {"input_size": 64}), ((224, 224), {})])
def test_images_that_are_the_input_already_stay_as_they_are(size, options):
    expected = textured(size)
    assert torch.equal(seen_by_the_model("set", **options), expected)


def test_other_images_and_a_crop_that_was_asked_for_are_cropped():
    expected = textured((64, 64))
    assert not torch.equal(seen_by_the_model("set", input_size=64, crop_pct=0.875), expected)
    assert seen_by_the_model("set", accepts=lambda images: images.shape[-1] == 224).shape[-1] == 224
    for name in NAMES:
        swatch(f"set/{name}/1.png", 2, size=(70, 64))
    assert not torch.equal(seen_by_the_model("set", input_size=64), expected)


@pytest.mark.parametrize("options", [{}, {"input_size": 32}])
def test_a_stray_image_of_another_size_changes_no_other(options):
    swatches(each=4)
    expected = textured((32, 32))
    swatch("set/c-blue/1.png", 2, size=(70, 64))
    assert torch.equal(seen_by_the_model("set", **options), expected)


def test_a_network_for_imagenet_gets_224_px():
    textured((64, 64), imagenet_classes()[:3])
    assert seen_by_the_model("set", outputs=1000).shape[-1] == 224


def test_a_run_states_its_weights_and_preprocessing(trained):
    said = unwrapped(robench_cli("evaluate", "--model", "deit-nano").stderr)
    assert "deit-nano-seed0/model.safetensors. Images: 16x16 px, center crop of 87.5%" in said and "mean 0.485" in said


@pytest.mark.parametrize("wrapped", [lambda network: network, nn.Sequential, Around])
def test_a_librarys_network_without_normalisation_is_asked_about(wrapped):
    network = wrapped(torchvision.models.squeezenet1_1(num_classes=3))
    with pytest.raises(RobenchError, match=r"(?s)Nothing normalises.*0\.485"):
        robench.evaluate(network, swatch_tensors(2))
    for options in ({"mean": [0.5] * 3}, {"mean": 0, "std": 1}):
        assert robench.evaluate(network, swatch_tensors(2), **options)["n"][0] == 2
    assert robench.evaluate(Around(network, before=lambda x: 2 * x - 1), swatch_tensors(2))["n"][0] == 2


def test_beside_robustbench_a_timm_network_is_asked_about(monkeypatch):
    monkeypatch.setitem(sys.modules, "robustbench", type(sys)("robustbench"))
    network = timm.create_model("test_resnet", num_classes=3)
    with pytest.raises(RobenchError, match=r"RobustBench's models take plain pixels"):
        robench.evaluate(network, swatch_tensors(2))
    assert robench.evaluate(network, swatch_tensors(2), mean=0, std=1)["preprocessing"][0]["std"] == [1] * 3


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "capture", [torch.jit.trace, lambda network, example: torch.export.export(network, (example,)).module()]
)
def test_a_librarys_network_is_known_after_it_was_captured(capture):
    network = capture(torchvision.models.squeezenet1_1(num_classes=3).eval(), swatch_tensors(2)[0])
    with pytest.raises(RobenchError, match="networks of torchvision"):
        robench.evaluate(network, swatch_tensors(2))


@pytest.mark.parametrize("layer", [torchvision.transforms.Normalize, v2.Normalize])
def test_a_model_with_its_own_normalisation_gets_no_second(layer):
    network = torch.nn.Sequential(layer([0.5] * 3, [0.2] * 3), torchvision.models.squeezenet1_1(num_classes=3))
    assert robench.evaluate(network, swatch_tensors(2))["n"][0] == 2
    with pytest.raises(RobenchError, match="would get normalised images too"):
        robench.evaluate(network, swatch_tensors(2), mean=[0.5] * 3)


def linear(order):
    return {"2.weight": 10 * torch.eye(3)[order], "2.bias": torch.zeros(3)}


NET = "from torch import nn\ndef build(): return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3))"
PLAIN, EMA = linear([2, 1, 0]), linear([0, 1, 2])


@pytest.mark.parametrize(
    ("content", "key"),
    [
        ({"state_dict": PLAIN, "state_dict_ema": {f"module.{k}": v for k, v in EMA.items()}}, "state_dict_ema"),
        (
            {
                "state_dict": {
                    f"{part}.{k}": v for part, state in (("model", PLAIN), ("ema", EMA)) for k, v in state.items()
                }
            },
            "ema",
        ),
        (
            {"net": PLAIN, "swa_model": EMA | {"n_averaged": torch.tensor(4)}, "scores": np.ones(3), "out": Path("x")},
            "swa_model",
        ),
    ],
)
def test_averaged_weights_are_asked_about_and_can_be_chosen(content, key):
    Path("net.py").write_text(NET)
    torch.save(content, "best.pt")
    with pytest.raises(RobenchError, match=f"best.pt#{key} or") as error:
        robench.evaluate("net.py:build@best.pt", swatch_tensors())
    plain = str(error.value).split()[-1].rstrip(".")
    assert robench.evaluate(f"net.py:build@{plain}", swatch_tensors())["correct"][0] == 4
    assert robench.evaluate(f"net.py:build@best.pt#{key}", swatch_tensors())["correct"][0] == 12
    with pytest.raises(RobenchError, match="Unknown key"):
        robench.evaluate("net.py:build@best.pt#nothing", swatch_tensors())


def test_averaged_weights_without_names_are_asked_about():
    Path("net.py").write_text(NET)
    torch.save({"model": PLAIN, "ema": {"decay": 0.99, "shadow_params": list(EMA.values())}}, "best.pt")
    with pytest.raises(RobenchError, match="without their names"):
        robench.evaluate("net.py:build@best.pt", swatch_tensors())
    assert robench.evaluate("net.py:build@best.pt#model", swatch_tensors())["correct"][0] == 4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_model_in_another_precision_is_attacked_and_left_so(dtype):
    network = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3))
    network.load_state_dict(EMA)
    assert robench.attack(network.to(dtype), swatch_tensors(lead=8), "fgsm", eps="8/255")["correct"].tolist() == [12, 0]
    assert network[2].weight.dtype == dtype


def test_different_input_sizes_are_pointed_out():
    for size in (16, 32):
        robench.evaluate(Function(channel_logits), swatches(), input_size=size, name=f"at{size}", root=".")
    assert robench.compare("at16", "at32")["flags"][0] == ["the input sizes differ (16x16 px and 32x32 px)"]
