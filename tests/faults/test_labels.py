"""Each image is scored against the output that stands for its class, or the mismatch is named."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import ConcatDataset, Subset
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

import robench
from robench.core.class_names import imagenet_classes
from robench.core.errors import RobenchError
from robench.results.summary import label_flags
from tests.faults.colours import NAMES, Function, channel_logits, swatch, swatches
from tests.helpers import error_of, robench_cli


def by_grey_level(outputs):
    return Function(lambda images: -(255 * images.mean(dim=(1, 2, 3))[:, None] - torch.arange(outputs)).abs())


def greys(folder, numbers):
    for number in numbers:
        Path(folder, str(number)).mkdir(parents=True)
        Image.new("L", (8, 8), number).save(f"{folder}/{number}/0.png")
    return folder


@pytest.mark.parametrize(
    "form", [str, lambda path: ImageFolder(path, ToTensor()), lambda path: Subset(ImageFolder(path), range(11))]
)
def test_every_source_of_numbered_classes_gets_the_same_check(form):
    with pytest.raises(RobenchError, match="numeric or in alphabetical"):
        robench.evaluate(by_grey_level(11), form(greys("few", range(11))))
    order = [str(number) for number in range(11)]
    assert robench.evaluate(by_grey_level(11), form("few"), class_list=order)["accuracy"][0] == 100
    assert robench.evaluate(by_grey_level(1000), form(greys("many", range(0, 240, 2))))["accuracy"][0] == 100


def test_joined_data_sets_must_share_their_classes():
    parts = [ImageFolder(swatches("one")), ImageFolder(swatches("two", NAMES[1:]))]
    with pytest.raises(RobenchError, match="different classes"):
        robench.evaluate(Function(channel_logits), ConcatDataset(parts))


@pytest.mark.parametrize("spelling", ["A-RED", "a-\u200bred", "a-red ", "\uff41-red"])
def test_another_spelling_is_the_same_class(spelling):
    swatches("set/train")
    swatches("set/val", (spelling, *NAMES[1:]), size=(24, 24))
    assert robench.evaluate(Function(channel_logits), "set")["accuracy"][0] == 100
    assert (
        robench.evaluate(Function(channel_logits), "set/train", class_list=[spelling, *NAMES[1:]])["accuracy"][0] == 100
    )
    swatch("set/val/a-red/0.png", 0)
    with pytest.raises(RobenchError, match="Spell each one way"):
        robench.evaluate(Function(channel_logits), "set")


def test_capital_and_small_letters_stay_apart():
    assert robench.evaluate(Function(channel_logits), swatches(names=("A", "B", "a")))["accuracy"][0] == 100


@pytest.mark.parametrize("file", ["set/truth.tsv", "set/metadata.csv"])
def test_a_label_file_beside_folders_that_are_no_classes(file):
    for index in range(6):
        swatch(f"set/images/{index}.png", index % 3)
    swatch("set/previews/all.png", 0)
    Path("set/sizes.csv").write_text("width,height\n32,32\n")
    Path(file).write_text("file_name\tlabel\n" + "".join(f"{index}.png\t{NAMES[index % 3]}\n" for index in range(6)))
    assert robench.evaluate(Function(channel_logits), "set").loc[0, ["correct", "n"]].tolist() == [6, 6]


def test_wordnet_ids_at_the_end_of_file_names_with_a_background_output():
    for index in (3, 40, 200):
        Path("set").mkdir(exist_ok=True)
        Image.new("L", (8, 8), index + 1).save(f"set/ILSVRC2012_val_{index:08}_{imagenet_classes()[index]}.png")
    assert robench.evaluate(by_grey_level(1001), "set")["correct"][0] == 3


def test_the_devkits_own_ids_are_refused():
    for number in (1, 2):
        swatch(f"set/ILSVRC2012_val_{number:08}.JPEG", 0)
    Path("set/val.txt").write_text("ILSVRC2012_val_00000001.JPEG 490\nILSVRC2012_val_00000002.JPEG 361\n")
    assert "devkit" in error_of("data", "add", "mine", "set", "--first-label", "1")


@pytest.mark.parametrize(
    ("labels", "is_refused"), [({7: 490, 9: 12}, True), ({1: 66, 9: 12}, False), ({7: 1, 9: 2}, False)]
)
def test_imagenets_files_with_labels_from_1_must_show_that_they_are_not_the_devkits(labels, is_refused):
    files = {f"ILSVRC2012_val_{number:08}.JPEG": label for number, label in labels.items()}
    for file in files:
        swatch(f"set/{file}", 0)
    Path("set/val.txt").write_text("".join(f"{file} {label}\n" for file, label in files.items()))
    words = "data", "add", "mine", "set", "--first-label", "1"
    assert "devkit" in error_of(*words) if is_refused else "devkit" not in robench_cli(*words).output


def test_it_asks_whether_a_few_labels_count_a_background_output():
    labels = torch.tensor([3, 40, 200])
    data = (labels + 1).view(3, 1, 1, 1).expand(3, 3, 8, 8) / 255, labels
    with pytest.raises(RobenchError, match="background"):
        robench.evaluate(by_grey_level(1001), data)
    for names, right in ((["background", *range(1000)], 3), (range(1001), 0)):
        assert robench.evaluate(by_grey_level(1001), data, class_list=list(map(str, names)))["correct"][0] == right


@pytest.mark.parametrize(
    ("wrong", "repair"),
    [
        (lambda labels: (labels + 1) % 12, "shift of each label by -1"),
        (lambda labels: 11 - labels, "reverse order"),
        (
            lambda labels: torch.tensor([sorted(map(str, range(12))).index(str(n)) for n in labels.tolist()]),
            "numeric order",
        ),
        (lambda labels: torch.tensor([5, 1, 2, 3, 4, 0, *range(6, 12)])[labels], "label 0 as output 5"),
    ],
)
def test_the_repair_of_mismatched_labels_is_named(wrong, repair):
    labels = torch.arange(240) % 12
    images = labels.to(torch.uint8).view(-1, 1, 1, 1).expand(-1, 3, 4, 4)
    flag = robench.evaluate(by_grey_level(12), (images, wrong(labels)))["flags"][0][-1]
    assert repair in flag and flag.endswith("100.0%")


@pytest.mark.parametrize(
    ("measure", "settings"),
    [(robench.spatial, {"rotation": 5, "translation": 1}), (robench.certify, {"sigma": 0.001, "samples": 50})],
)
def test_mismatched_labels_are_named_without_a_clean_result(measure, settings):
    labels = torch.arange(48) % 12
    images = labels.to(torch.uint8).view(-1, 1, 1, 1).expand(-1, 3, 4, 4)
    flag = measure(by_grey_level(12), (images, 11 - labels), **settings)["flags"][0][-1]
    assert "reverse order" in flag
    assert measure(by_grey_level(12), (images, labels), **settings)["flags"][0] == []


@given(st.sampled_from([2, 10, 100, 1000]), st.sampled_from([30, 500, 3000]), st.floats(0.55, 1), st.integers(0, 99))
def test_a_model_that_is_merely_imperfect_raises_no_doubt(classes, count, skill, seed):
    random = np.random.default_rng(seed)
    labels = random.integers(classes, size=count)
    predictions = np.where(random.random(count) < skill, labels, random.integers(classes, size=count))
    assert label_flags(labels, predictions, classes) == []
    assert label_flags(labels, np.zeros_like(labels), classes) == ["accuracy near chance"]
