"""Only images that were held out from training are scored."""

import io
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import robench
from robench.core.errors import RobenchError
from robench.data.dataset import STANDARD_SETS
from robench.results.current import read_set
from tests.faults.colours import NAMES, Function, channel_logits, shade, swatch, swatches

MODEL = Function(channel_logits)
# The model is right on the six training images, and on one of the three that are held out.
CHANNELS, LABELS = [0, 1, 2, 0, 1, 2, 0, 0, 0], [0, 1, 2] * 3
PIXELS = np.array([np.full((8, 8, 3), shade(c, 60 + index), np.uint8) for index, c in enumerate(CHANNELS)])


def scored(data):
    row = robench.evaluate(MODEL, data).iloc[0]
    return row["correct"], row["n"]


def leaky_folders():
    for index, label in enumerate(LABELS):
        swatch(f"set/{'train' if index < 6 else 'val'}/{NAMES[label]}/{index}.png", CHANNELS[index], 60 + index)
    for index in range(3):
        shutil.copy(f"set/train/{NAMES[index]}/{index}.png", f"set/val/{NAMES[index]}/again.png")
    return "set"


def test_copies_are_left_out_of_folders_and_of_arrays():
    assert scored(leaky_folders()) == (1, 3)
    np.savez("set.npz", x_train=PIXELS[:6], y_train=LABELS[:6], x_test=PIXELS[3:], y_test=LABELS[3:])
    assert scored("set.npz") == (1, 3)


def test_a_standard_set_keeps_its_copies(monkeypatch):
    monkeypatch.setitem(STANDARD_SETS, (3, 6), "a set that everyone quotes")
    assert scored(leaky_folders()) == (4, 6)


def test_a_split_that_is_all_copies_is_refused():
    shutil.copytree(swatches("set/train"), "set/val")
    with pytest.raises(RobenchError, match="copy of a training image"):
        scored("set")
    assert scored("set/val") == (6, 6)


def test_arrays_beside_a_named_split_are_not_taken_for_it():
    np.savez("set.npz", images=PIXELS[:6], labels=LABELS[:6], val_images=PIXELS[6:], val_labels=LABELS[6:])
    assert scored("set.npz") == (1, 3)


def label_file(header, marks):
    for index, pixels in enumerate(PIXELS):
        Path("set").mkdir(exist_ok=True)
        Image.fromarray(pixels).save(f"set/{index}.png")
    columns = {"file": [f"{index}.png" for index in range(9)], "label": [NAMES[each] for each in LABELS]}
    pd.DataFrame(columns | {header: marks}).to_csv("set/labels.csv", index=False, sep=";")
    return "set"


def parquet_file(header, marks):
    files = [io.BytesIO() for _ in PIXELS]
    for pixels, file in zip(PIXELS, files, strict=True):
        Image.fromarray(pixels).save(file, "PNG")
    images = [{"bytes": file.getvalue(), "path": None} for file in files]
    pd.DataFrame({"image": images, "label": LABELS, header: marks}).to_parquet("set.parquet")
    return "set.parquet"


@pytest.mark.parametrize("write", [label_file, parquet_file])
@pytest.mark.parametrize(
    ("header", "training", "held_out"),
    [("Split", "Train", "Validation"), ("is_valid", False, True), ("set", "train", "test")],
)
def test_a_column_that_tells_the_split_is_followed(write, header, training, held_out):
    assert scored(write(header, [training] * 6 + [held_out] * 3)) == (1, 3)


@pytest.mark.parametrize("write", [label_file, parquet_file])
def test_a_split_column_of_numbers_is_asked_about(write):
    with pytest.raises(RobenchError, match="which rows are for training"):
        scored(write("split", [0] * 6 + [2] * 3))


def test_classes_may_have_the_names_of_splits():
    assert scored(swatches(names=("test", "train", "tram"))) == (6, 6)


@pytest.mark.parametrize(
    ("neighbour", "is_left_out"), [("invalid", True), ("Training", False), ("test", False), ("__MACOSX", False)]
)
def test_a_result_that_took_the_class_valid_for_the_split_is_left_out(neighbour, is_left_out, monkeypatch):
    for name in (neighbour, "valid"):
        swatches(f"set/{name}", size=(32, 32 + len(name)))
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("robench.data.layouts.folders._are_classes", lambda *_: False)
        earlier_release.setattr("robench.results.inputs._rival_classes", lambda _: [])
        assert robench.evaluate(MODEL, "set", root=".")["n"].item() == 6
    assert bool(read_set(Path("reports/results/set")).outdated) == is_left_out
