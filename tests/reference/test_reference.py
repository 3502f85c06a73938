"""Against real photos, pretrained weights and ImageNet-C. docs/architecture.md says what ../shared holds."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import torch
import torchattacks
from PIL import Image
from timm.data import create_transform, resolve_data_config
from torchvision.datasets import ImageFolder
from torchvision.transforms import Normalize

import robench
from benchmarks.yardsticks import read_yardsticks
from robench.attacks.definition import ATTACKS
from robench.core.class_names import imagenet_classes
from robench.core.condition import ATTACK_SUITE, SEVERITIES, SMALL_FLAVORS
from robench.corruptions import apply
from robench.corruptions.definition import CORRUPTIONS, truncate
from robench.data.corruptible import imagenet_c_crop
from tests.helpers import REPOSITORY, GivenDraws, as_array, as_batch, json_of, published_zoo, records, within_one_level

SHARED = REPOSITORY.parent / "shared"
PHOTOS = SHARED / "data/photos500"
YARDSTICKS = SHARED / "yardsticks"
MODEL = "timm/resnet18.a1_in1k"
pytestmark = [pytest.mark.reference, pytest.mark.skipif(not SHARED.is_dir(), reason="needs the photos in ../shared")]


@pytest.fixture(scope="module")
def resnet():
    """The plain timm model behind its normalisation, and its transform to pixels in [0, 1]."""
    network = timm.create_model(MODEL.removeprefix("timm/"), pretrained=True)
    config = resolve_data_config(model=network)
    transform = create_transform(**config | {"mean": (0, 0, 0), "std": (1, 1, 1)})
    return torch.nn.Sequential(Normalize(config["mean"], config["std"]), network).eval(), transform


def first_photos(count):
    rows = pd.read_csv(PHOTOS / "labels.csv")[:count]
    return [Image.open(PHOTOS / name) for name in rows["file"]], torch.tensor(
        [*map(imagenet_classes().index, rows["label"])]
    )


def test_resnet18_on_photos500():
    assert robench.evaluate(MODEL, PHOTOS).loc[0, ["correct", "n"]].tolist() == [435, 500]
    assert robench.evaluate(MODEL, PHOTOS, restrict_classes=True)["correct"][0] == 460


@pytest.mark.parametrize("name", published_zoo())
def test_the_zoo_gives_its_published_accuracy(name):
    model = robench.load_model(name, root=REPOSITORY)
    assert robench.evaluate(model, SHARED / "data/imagenette2-160")["correct"][0] == published_zoo()[name][1]


@torch.no_grad()
def test_resnet18_on_imagenette_agrees_with_a_plain_loop(resnet):
    folder = ImageFolder(SHARED / "data/imagenette2-160/val", resnet[1])
    logits = torch.cat([resnet[0](images) for images, _ in torch.utils.data.DataLoader(folder, 32)])
    outputs = torch.tensor([*map(imagenet_classes().index, folder.classes)])
    names = ["/".join(Path(path).parts[-2:]) for path, _ in folder.samples]
    for limit, plain in ((None, logits.argmax(dim=1)), (500, outputs[logits[:, outputs].argmax(dim=1)])):
        options = {"limit": limit, "restrict_classes": bool(limit), "root": str(limit)}
        robench.evaluate(MODEL, SHARED / "data/imagenette2-160", **options)
        (rows,) = records(str(limit)).values()
        assert rows["prediction"].tolist() == pd.Series(plain.numpy(), names)[rows["image"]].tolist()
        print(f"{options}: {rows['correct'].sum()} of {len(rows)}")


@pytest.mark.parametrize("name", ATTACK_SUITE)
def test_attacks_give_the_predictions_of_plain_torchattacks(resnet, name):
    pictures, labels = first_photos(3)
    images = torch.stack([resnet[1](picture) for picture in pictures])
    # Its runner-up logits are often negative, so plain CW is right only once they are shifted.
    model = torch.nn.Sequential(*resnet[0], *[Shift()] * (name == "cw")).eval()
    plain = getattr(torchattacks, name.upper())(model, **ATTACKS[name].settings_in("standard"))
    torch.manual_seed(0)
    expected = resnet[0](plain(images, labels)).argmax(dim=1)
    robench.attack(MODEL, (images, labels), name, preset="standard", root=".")
    (rows,) = records(".", f"{name}-*").values()
    assert rows["prediction"].tolist() == expected.tolist()


class Shift(torch.nn.Module):
    def forward(self, logits):
        return logits + 100


def test_known_attack_results_on_the_first_50_photos(resnet):
    pictures, labels = first_photos(50)
    data = torch.stack([resnet[1](picture) for picture in pictures]), labels
    assert robench.attack(MODEL, data, ["fgsm", "bim"])["correct"].tolist() == [44, 3, 0]
    assert robench.attack(MODEL, data, "fgsm", eps="0.25/255")["correct"][1] == 16


@pytest.mark.parametrize("severity", SEVERITIES)
def test_elastic_matches_imagenet_c(severity):
    source, expected = (
        Image.open(SHARED / f"reference/elastic/{name}.png") for name in ("input", f"severity{severity}")
    )
    legacy = np.random.RandomState(severity)
    draws = GivenDraws(legacy.uniform(size=(3, 2)), legacy.uniform(size=(2, 224, 224)))
    actual = as_array(truncate(CORRUPTIONS["elastic_transform"].run_kernel(as_batch(source), severity, draws)))
    assert within_one_level(actual, np.asarray(expected)) >= 0.99


@torch.no_grad()
def test_the_whole_protocol_matches_imagenet_c_within_sampling_error(resnet):
    pictures, labels = first_photos(100)
    clean, gaps = torch.stack([imagenet_c_crop(picture) for picture in pictures]), []
    for row in pd.read_csv(SHARED / "reference/imagenet-c.csv").itertuples():
        corrupted = (apply(clean, row.corruption, row.severity, jpeg=True) if row.severity else clean).float()
        rmse, brightness = (corrupted - clean).square().mean(dim=(1, 2, 3)).sqrt(), corrupted.mean(dim=(1, 2, 3))
        right = sum(
            int((resnet[0](x / 255).argmax(dim=1) == y).sum())
            for x, y in zip(corrupted.split(20), labels.split(20), strict=True)
        )
        # Only the draws differ, so a second draw shows how much they matter.
        other = (apply(clean, row.corruption, row.severity, 1, jpeg=True) if row.severity else clean).float()
        rmse_error = (rmse - (other - clean).square().mean(dim=(1, 2, 3)).sqrt()).std() / 10
        brightness_error = (brightness - other.mean(dim=(1, 2, 3))).std() / 10
        assert abs(rmse.mean() - row.rmse_mean) < 3.5 * rmse_error + 0.1, row
        assert abs(brightness.mean() - row.pixel_mean) < 3.5 * brightness_error + 0.15, row
        gaps.append(right - row.resnet18_accuracy)
    print(f"gap: mean {np.mean(gaps):.2f}, rms {np.sqrt(np.mean(np.square(gaps))):.2f}, worst {np.abs(gaps).max()}")
    assert abs(np.mean(gaps)) < 1 and np.abs(gaps).max() <= 14


@torch.no_grad()
@pytest.mark.parametrize("flavor", SMALL_FLAVORS)
def test_the_small_flavors_match_their_generators_within_sampling_error(flavor):
    cifar, gaps = next(stick for stick in read_yardsticks(YARDSTICKS) if stick.name == "cifar_resnet2b"), []
    clean, jpeg = (cifar.images * 255).round().byte(), flavor == "tiny-imagenet-c"
    if jpeg:
        clean = torch.cat(
            [as_batch(each.convert("RGB").resize((64, 64), Image.BILINEAR)) for each in first_photos(300)[0]]
        )
    for row in pd.read_csv(SHARED / f"reference/{flavor}.csv").query("severity > 0").itertuples():
        draws = [apply(clean, row.corruption, row.severity, seed, flavor=flavor, jpeg=jpeg).float() for seed in (0, 1)]
        errors = [(each - clean).square().mean(dim=(1, 2, 3)).sqrt() for each in draws]
        for (one, other), expected in (
            (errors, row.rmse_mean),
            ([d.mean(dim=(1, 2, 3)) for d in draws], row.pixel_mean),
        ):
            assert abs(one.mean() - expected) < 3.5 * (one - other).std() / len(one) ** 0.5 + 0.15, row
        if not jpeg:
            right = cifar.network(draws[0] / 255).argmax(dim=1) == cifar.labels
            gaps.append(100 * right.float().mean() - row.cifar_resnet2b_accuracy)
    assert jpeg or np.sqrt(np.mean(np.square(gaps))) < 1.3


def test_published_models_get_their_clean_accuracy_with_no_flag():
    for row in pd.read_csv(YARDSTICKS / "models.csv").itertuples():
        (found,) = json_of("evaluate", "--model", f"{YARDSTICKS}/nets.py:{row.name}", "--data", YARDSTICKS / row.data)
        assert found["accuracy"] == pytest.approx(row.clean), row.name


@torch.no_grad()
@pytest.mark.parametrize("name", ["microsoft/resnet-50", "google/vit-base-patch16-224"])
def test_hugging_face_models_give_the_predictions_of_plain_transformers(name):
    import transformers

    network = transformers.AutoModelForImageClassification.from_pretrained(name).eval()
    processor, files = transformers.AutoImageProcessor.from_pretrained(name), pd.read_csv(PHOTOS / "labels.csv")["file"]
    pictures = (Image.open(PHOTOS / file).convert("RGB") for file in files)
    plain = [int(network(**processor(picture, return_tensors="pt")).logits.argmax()) for picture in pictures]
    print(robench.evaluate(f"hf/{name}", PHOTOS, root=".").loc[0, ["correct", "n"]])
    found = {Path(row.image).name: row.prediction for row in robench.records().itertuples()}
    assert [found[Path(file).name] for file in files] == plain


def exported(network, example, suffix):
    if suffix == ".onnx":
        torch.onnx.export(network, (example,), "net.onnx", verbose=False)
    else:
        torch.export.save(torch.export.export(network, (example,)), "net.pt2")
    return f"net{suffix}"


@pytest.mark.parametrize("suffix", [".onnx", ".pt2"])
def test_an_exported_resnet_gives_the_modules_predictions(suffix):
    network = timm.create_model(MODEL.removeprefix("timm/"), pretrained=True).eval()
    config = resolve_data_config(model=network)
    flags = {key: config[key] for key in ("mean", "std", "crop_pct", "interpolation")}
    robench.evaluate(exported(network, torch.rand(1, 3, 224, 224), suffix), PHOTOS, root="file", **flags)
    robench.evaluate(MODEL, PHOTOS, root="module")
    assert robench.records(root="file")["prediction"].equals(robench.records(root="module")["prediction"])


@pytest.mark.parametrize("suffix", [".onnx", ".pt2"])
def test_an_exported_defended_model_has_the_modules_worst_case(suffix):
    (stick,) = (each for each in read_yardsticks(YARDSTICKS) if each.name == "cifar_cnn_a_adv")
    file, data = exported(stick.network, stick.images[:1], suffix), (stick.images, stick.labels)
    row = robench.audit(file, data, eps=stick.eps, fast=True, input_range="0-1").iloc[0]
    assert (
        row["flags"] == []
        and abs(row["correct"] - robench.audit(stick.network, data, eps=stick.eps, fast=True)["correct"][0]) <= 1
    )
