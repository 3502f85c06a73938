"""Data sets in a few large files, and natural shifts."""

import os
import pickle
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torch import nn

import robench
from robench.core.class_names import imagenet_classes
from tests.data.packed import WRITERS, write_cifar, write_cifar_c, write_idx, write_npz, write_parquet
from tests.helpers import error_of, json_of, robench_cli

RANDOM = np.random.default_rng(0)
IMAGES, LABELS = RANDOM.integers(0, 256, (12, 32, 32, 3), np.uint8), np.arange(12) % 4


def linear(*shape, classes=4):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Flatten(), nn.Linear(int(np.prod(shape)), classes))
    network[1].bias.data = -network[1].weight.detach().sum(dim=1) / 2
    return network


def predictions(network, images):
    return network(torch.tensor(images).permute(0, 3, 1, 2) / 255).argmax(dim=1).numpy()


def measure(name, network, data):
    if name == "cifar-c":
        return robench.corrupt(network, data, "fog", severities=1, root=".")
    return robench.evaluate(network, data, root=".")


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_the_predictions_on_its_arrays(name):
    images = IMAGES[..., :1] if name == "idx" else IMAGES
    network = linear(*images.shape[1:])
    measure(name, network, WRITERS[name](Path(name), IMAGES, LABELS))
    rows = robench.records()
    assert rows["prediction"].tolist() == predictions(network, images).tolist()
    assert rows["label"].tolist() == LABELS.tolist()


def test_idx_files_read_as_torchvision_reads_them():
    (folder := Path("MNIST/raw")).mkdir(parents=True)
    for prefix in ("train", "t10k"):
        write_idx(folder, IMAGES[:, :28, :20], LABELS, prefix)
    for packed in folder.glob("*.gz"):
        torchvision.datasets.utils.extract_archive(packed)
    theirs = torchvision.datasets.MNIST(".", train=False, transform=torchvision.transforms.ToTensor())
    network = linear(28, 20)
    robench.evaluate(network, "MNIST", root=".")
    assert robench.records()["prediction"].tolist() == [network(image).argmax() for image, _ in theirs]


def test_each_severity_of_cifar_c_is_its_own_block():
    network = linear(3, 32, 32)
    labels = predictions(network, IMAGES)
    rows = robench.corrupt(network, write_cifar_c(Path("CIFAR-10-C"), IMAGES, labels), "fog")
    assert rows["correct"].tolist() == [(np.roll(labels, shift) == labels).sum() for shift in range(5)]


def largest_file(path):
    return path if path.is_file() else max(path.iterdir(), key=lambda file: file.stat().st_size)


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize(
    "damage", [lambda content: content[:-1500], lambda content: b"", lambda content: b"<html>Not found</html>" * 999]
)
def test_a_damaged_file_is_named(name, damage):
    file = largest_file(data := WRITERS[name](Path(name), IMAGES, LABELS))
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(robench.RobenchError, match=file.name):
        measure(name, linear(1 if name == "idx" else 3, 32, 32), data)


@pytest.mark.parametrize("name", ["npz", "idx", "cifar", "cifar-c"])
def test_too_few_labels_are_refused(name):
    with pytest.raises(robench.RobenchError, match="labels"):
        measure(name, linear(3, 32, 32), WRITERS[name](Path(name), IMAGES, LABELS[:-1]))


@pytest.mark.parametrize(
    ("images", "labels", "cause"),
    [
        (IMAGES.reshape(12, -1), LABELS, "shape"),
        (IMAGES[..., :2], LABELS, "channels"),
        (IMAGES.astype(float), LABELS, r"\[0, 1\]"),
        (IMAGES, np.eye(4)[LABELS] * 0.9 + 0.025, "one class"),
        (IMAGES, LABELS - 1, "no label"),
    ],
)
def test_wrongly_shaped_arrays_are_refused(images, labels, cause):
    with pytest.raises(robench.RobenchError, match=cause):
        robench.evaluate(linear(3, 32, 32), write_npz(Path("odd"), images, labels))


def test_a_batch_that_would_run_code_is_not_unpickled():
    class Makes:
        def __reduce__(self):
            return os.mkdir, ("made",)

    (write_cifar(Path("cifar"), IMAGES, LABELS) / "test_batch").write_bytes(pickle.dumps({"data": Makes()}))
    with pytest.raises(robench.RobenchError, match="does not unpickle"):
        robench.evaluate(linear(3, 32, 32), "cifar")
    assert not Path("made").exists()


def test_classes_of_a_parquet_file_meet_the_model_by_name():
    network, names = linear(3, 32, 32), ["d", "c", "b", "a"]
    data = write_parquet(Path("named"), IMAGES, 3 - predictions(network, IMAGES), names)
    assert robench.evaluate(network, data, class_list=sorted(names))["correct"][0] == 12


def test_grey_oblong_arrays_go_through_training_and_every_measurement():
    grey = IMAGES[:, :16, :24, 0]
    np.savez("grey.npz", images=grey, labels=LABELS, train_images=255 - grey, train_labels=LABELS)
    robench_cli("train", "deit-nano", "--data", "grey.npz", "--epochs", 1)
    Path("net.py").write_text("from tests.data.test_packed import linear\ndef build(): return linear(16, 24)")
    options = "--model", "deit-nano", "--model", "net.py:build", "--data", "grey.npz"
    rows = json_of("corrupt", "--all", "--severity", 5, *options) + json_of("attack", "fgsm", *options)
    assert {tuple(row["preprocessing"]["size"]) for row in rows} == {(16, 24)}
    assert {row["variant"] for row in rows if row["severity"]} == {"cifar-10-c"}
    for drawing in (("perturbations",), ("failures", "--condition", "pgd")):
        assert Path(robench_cli("visualize", *drawing, *options[2:]).stdout.strip()).exists()
    assert "cifar-10-c" in robench_cli("corrupt", "fog", *options).stdout
    assert "cannot change" in error_of("evaluate", *options, "--input-size", 32)


class Prefers(nn.Module):
    """ImageNet's classes in one order of preference, whatever the image."""

    def __init__(self, *outputs):
        super().__init__()
        self.register_buffer("logits", torch.zeros(1000).index_copy(0, torch.tensor(outputs), torch.tensor([9.0, 5.0])))

    def forward(self, images):
        return self.logits.expand(len(images), -1)


def write_tree(folder, names):
    for name in names:
        (folder / name).mkdir(parents=True)
        Image.new("RGB", (8, 6)).save(folder / name / "0.jpg")


@pytest.mark.parametrize("letter", ["a", "r"])
def test_on_imagenet_a_and_r_only_their_classes_compete(letter):
    listed = (files("timm.data") / f"_info/imagenet_{letter}_synsets.txt").read_text().split()
    write_tree(Path("unpacked", f"imagenet-{letter}"), listed)
    Path("unpacked", f"imagenet-{letter}", "README.txt").write_text("About")
    outside = next(index for index, name in enumerate(imagenet_classes()) if name not in listed)
    network = Prefers(outside, imagenet_classes().index(listed[7]))
    assert robench.evaluate(network, "unpacked", input_size=8).loc[0, ["correct", "outputs"]].tolist() == [1, 200]


@pytest.mark.parametrize(
    ("folder", "names"),
    [("imagenetv2-matched-frequency-format-val", ["0", "10", "2"]), ("sketch", imagenet_classes()[:11:5])],
)
def test_on_imagenet_v2_and_sketch_all_classes_compete(folder, names):
    write_tree(Path("unpacked", folder), names)
    robench.evaluate(Prefers(10, 0), "unpacked", input_size=8, root=".")
    assert robench.records().query("correct")["class"].tolist() == [names[1 if folder != "sketch" else 2]]
    assert robench.evaluate(Prefers(999, 10), "unpacked", input_size=8)["correct"][0] == 0
