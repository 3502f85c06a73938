"""Labels are found wherever and however they lie beside the images."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import robench
from robench import RobenchError
from robench.core.workspace import Workspace
from robench.data.named_sets import open_data
from tests.faults.colours import NAMES, Function, channel_logits, swatch, swatch_tensors, swatches
from tests.helpers import robench_cli

MODEL = Function(channel_logits)
IMAGES, LABELS = swatch_tensors()
FILES = {f"p{index}.png": index % 3 for index in range(6)}


def opened(data, split="val"):
    return open_data(data, Workspace.at()).split(split)


def class_of_each_file(data, split="val"):
    images = opened(data, split)
    return {Path(file).name: images.classes[label] for file, label in zip(images.sources, images.labels, strict=True)}


def correct(data, **options):
    return robench.evaluate(MODEL, data, input_size=32, **options)[["correct", "n"]].values.tolist()[0]


def flat(name, lines, folder="flat", inner="."):
    for file, channel in FILES.items():
        swatch(f"{folder}/{inner}/{file}", channel, lead=10 * len(folder) + int(file[1]))
    Path(folder, name).write_text("\n".join(lines))
    return folder


def one_hot(header="file", yes="1", no="0", names=NAMES, order=(0, 1, 2)):
    rows = [[file, *(yes if each == label else no for each in order)] for file, label in FILES.items()]
    return [", ".join(row) for row in ([header, *(names[each] for each in order)], *rows)]


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("_classes.csv", one_hot("filename")),
        ("GroundTruth.csv", [line.replace(".png", "") for line in one_hot("image", "1.0", "0.0")]),
        (
            "dummies.csv",
            [f"{number - 1 if number else ''},{line}" for number, line in enumerate(one_hot("path", "True", "False"))],
        ),
        ("ticked.csv", one_hot("Photo", no="")),
        ("labels.csv", [line + (", 0" if number else ", Unlabeled") for number, line in enumerate(one_hot())]),
        ("metadata.jsonl", [json.dumps({"file_name": file, "label": NAMES[label]}) for file, label in FILES.items()]),
        ("truth.json", [json.dumps({file: NAMES[label] for file, label in FILES.items()})]),
        ("list.json", [json.dumps([{"image": file, "class": NAMES[label]} for file, label in FILES.items()])]),
    ],
)
@pytest.mark.parametrize("inner", [".", "images"])
def test_each_form_of_label_file_gives_each_image_its_class(name, lines, inner):
    assert class_of_each_file(flat(name, lines, inner=inner)) == {file: NAMES[label] for file, label in FILES.items()}


def test_a_one_hot_column_without_images_keeps_its_output():
    for split in ("training", "valid"):
        flat("_classes.csv", one_hot(), f"export/{split}")
    for file in ("p1.png", "p4.png"):
        Path("export/valid", file).unlink()
    Path("export/valid/_classes.csv").write_text("\n".join(row for row in one_hot() if row[:2] not in ("p1", "p4")))
    assert correct("export") == correct("export/valid") == [4, 4]


def test_one_hot_classes_may_have_the_names_of_other_columns():
    names = ("id", "target", "valid")
    assert class_of_each_file(flat("x.csv", one_hot("filename", names=names)))["p1.png"] == "target"


def test_unsorted_one_hot_columns_need_the_models_order():
    flat("x.csv", one_hot(names=("red", "green", "blue")))
    with pytest.raises(RobenchError, match="not in alphabetical order"):
        opened("flat")
    Path("order.txt").write_text("red\ngreen\nblue")
    robench_cli("data", "add", "mine", "flat", "--classes", "order.txt")
    assert correct("mine") == [6, 6]


@pytest.mark.parametrize("inner", [".", "images"])
@pytest.mark.parametrize(
    ("name", "lines", "cause"),
    [
        ("x.csv", [*one_hot()[:-1], "p5.png, 1, 0, 1"], "line 7: 'p5.png' is marked in 2 of the one-hot"),
        ("x.csv", ["file,label", "p0.png,0", "p1.png,1", "p2.png,NaN"], "line 4: 'p2.png' has no label"),
        ("x.csv", ["name,width,breed", "p0.png,32,pug"], "more than two columns"),
        ("x.csv", ["id,image", "0,p0.png", "1,p1.png"], "no column called 'label'"),
        ("x.jsonl", ['{"file_name": "p0.png", "label": [1, 2]}'], "'p0.png' has no label"),
        ("labels.xlsx", ["PK"], "labels.xlsx. Save them"),
    ],
)
def test_a_label_file_that_cannot_be_used_is_named(name, lines, cause, inner):
    with pytest.raises(RobenchError, match=cause):
        opened(flat(name, lines, inner=inner))


def test_an_odd_spelling_in_the_first_row_does_not_move_its_class():
    lines = [f"{file},{NAMES[label]}" for file, label in FILES.items()]
    lines[0] = "p0.png,\uff41-red"
    assert correct(flat("labels.csv", lines)) == [6, 6]


@pytest.mark.parametrize("names", [("expired", "forged", "valid"), ("invalid", "train", "valid")])
@pytest.mark.parametrize("place", ["", "val"])
def test_a_class_may_be_called_valid(names, place):
    swatches(f"passes/{place}", names)
    assert correct("passes") == [6, 6]


def test_valid_with_folders_of_its_own_is_a_class_beside_invalid_and_else_a_question():
    for channel, name in enumerate(["forged", "valid"]):
        for day in ("monday", "tuesday"):
            swatch(f"passes/{name}/{day}/0.png", channel)
    with pytest.raises(RobenchError, match="could be the validation split, or a class beside forged"):
        opened("passes")
    for listed in (("forged", "valid"), ("monday", "tuesday")):
        Path("classes.txt").write_text("\n".join(listed))
        robench_cli("data", "add", "mine", "passes", "--classes", "classes.txt", "--replace")
        assert opened("mine").classes == listed
    Path("passes/forged").rename("passes/invalid")
    assert opened("passes").classes == ("invalid", "valid")


def test_a_label_file_may_list_the_images_of_a_class_called_valid():
    swatches("passes", ("expired", "forged", "valid"), each=1)
    Path("passes/labels.csv").write_text("expired/0.png,0\nforged/0.png,1\nvalid/0.png,2")
    assert correct("passes") == [3, 3]


def test_a_split_called_valid_stays_one_beside_other_images():
    flat("_classes.csv", one_hot(), "export/valid")
    swatch("export/samples/0.png", 0)
    assert correct("export") == [6, 6]


@pytest.mark.parametrize(("images", "labels"), [("X", "y"), ("test_images", "test_labels"), ("x_val", "Y_val")])
@pytest.mark.parametrize("encode", [lambda labels: labels, lambda labels: np.eye(3)[labels]])
def test_two_npy_files_are_a_data_set(images, labels, encode):
    Path("pair").mkdir()
    np.save(f"pair/{images}.npy", IMAGES.permute(0, 2, 3, 1).contiguous().numpy())
    np.save(f"pair/{labels}.npy", encode(LABELS.numpy()))
    assert correct("pair") == correct(f"pair/{images}.npy") == [12, 12]
    Path(f"pair/{labels}.npy").unlink()
    for path in ("pair", f"pair/{images}.npy"):
        with pytest.raises(RobenchError, match=r"\.npy"):
            opened(path)


def test_npy_files_keep_their_splits_apart_and_leave_a_folder_of_images_alone():
    Path("pair").mkdir()
    for split, part in {"train": slice(0, 9), "test": slice(9, 12)}.items():
        np.save(f"pair/X_{split}.npy", IMAGES[part].numpy() * (1 if split == "test" else 0.5))
        np.save(f"pair/y_{split}.npy", LABELS[part].numpy())
    assert (len(opened("pair", "train")), len(opened("pair"))) == (9, 3)
    assert len(opened(swatches("pair"))) == 6


@pytest.mark.parametrize(
    "make",
    [
        lambda: (IMAGES.permute(0, 2, 3, 1), LABELS),
        lambda: (IMAGES.permute(0, 2, 3, 1).flip(3).numpy()[..., ::-1], np.eye(3, dtype=bool)[LABELS]),
        lambda: list(zip(IMAGES.permute(0, 2, 3, 1).numpy(), torch.eye(3)[LABELS], strict=True)),
        lambda: DataLoader(list(zip(IMAGES.permute(0, 2, 3, 1), torch.eye(3)[LABELS], strict=True)), 5, shuffle=True),
    ],
)
def test_channels_last_and_one_hot_are_the_same_data_in_python(make):
    assert opened(make()).digest == opened((IMAGES, LABELS)).digest


def test_greyscale_arrays_need_no_axis_for_their_channel():
    assert opened((IMAGES[:, 0], LABELS)).digest == opened((IMAGES[:, :1], LABELS)).digest
