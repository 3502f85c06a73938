"""Records join to the user's own files and label file."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

import robench
from robench import RobenchError
from tests.faults.colours import NAMES, channel_logits, swatch, swatches

MODEL = "from tests.faults.colours import Function, channel_logits\ndef build(): return Function(channel_logits)"


def measure(data="set", **options):
    Path("net.py").write_text(MODEL)
    return robench.evaluate("net.py:build", data, root=".", **options)


def label_file(spelling="{camera}/{index}.png", labels=NAMES, path="set/labels.csv"):
    """Both cameras number their files alike. Every image of the camera `old` has the next class's colour."""
    rows = []
    for camera in ("new", "old"):
        for index in range(6):
            label = (index + (camera == "old")) % 3
            swatch(f"set/{camera}/{index}.png", (label + (camera == "old")) % 3, 60 + len(rows))
            name = spelling.format(camera=camera, index=index)
            rows.append({"camera": camera, "file": name, "label": labels[label], "age": 10 * index})
    pd.DataFrame(rows).to_csv(path, index=False)
    return pd.DataFrame(rows)


@pytest.mark.parametrize("limit", [None, 5])
@pytest.mark.parametrize("spelling", ["{camera}/{index}.png", r"D:\shots\{camera}\{index}.PNG"])
def test_records_join_to_the_label_file_as_it_spells_its_files(spelling, limit):
    listed = label_file(spelling)
    measure(limit=limit)
    for _ in ("here", "on a machine that has only the results and the data"):
        rows = robench.records().merge(listed, on="file", suffixes=("", "_listed"), validate="1:1")
        assert len(rows) == (limit or 12) and (rows["class"] == rows["label_listed"]).all()
        assert (rows["camera"] == rows["camera_listed"]).all() and (rows["age"] == rows["age_listed"]).all()
        seen = [NAMES[(NAMES.index(row["class"]) + (row["camera"] == "old")) % 3] for _, row in rows.iterrows()]
        assert rows["predicted_class"].tolist() == seen
        shutil.rmtree(".robench", ignore_errors=True)


def test_editing_other_columns_shows_at_once_and_editing_a_label_does_not():
    listed = label_file()
    measure()
    (stored,) = Path("reports/results").rglob("*.parquet")
    before = stored.read_bytes()
    edited = listed.assign(camera="a longer name", model=["x", ""] * 6).drop(columns="age")[::-1]
    edited.to_csv("set/labels.csv", index=False)
    rows = robench.records()
    assert set(rows["camera"]) == {"a longer name"} and set(rows["model_in_labels"]) == {"x", ""} and "age" not in rows
    measure()
    assert [path.read_bytes() for path in Path("reports/results").rglob("*.parquet")] == [before]
    edited.assign(label=edited["label"].to_numpy()[::-1]).to_csv("set/labels.csv", index=False)
    with pytest.raises(RobenchError, match="labels have changed"):
        robench.records()


def test_moving_a_row_to_another_split_outdates_the_results():
    listed = label_file().assign(split=["val"] * 9 + ["train"] * 3)
    listed.to_csv("set/labels.csv", index=False)
    measure()
    listed.assign(split=["train"] * 3 + ["val"] * 9).to_csv("set/labels.csv", index=False)
    with pytest.raises(RobenchError, match="labels have changed"):
        robench.records()


def test_a_folder_gives_its_own_spelling_and_arrays_have_no_file():
    swatches("set/train", [name.upper() for name in NAMES], size=(33, 33))
    swatches("set/val")
    measure()
    assert all((Path("set/val") / file).exists() for file in robench.records()["file"])
    robench.evaluate(channel_logits, (torch.eye(3).view(3, 3, 1, 1), torch.tensor([0, 1, 1])), root="arrays")
    rows = robench.records(root="arrays")
    assert rows["file"].isna().all() and rows["predicted_class"].tolist() == ["0", "1", "2"]


def test_a_class_that_the_data_lacks_is_named_as_the_model_names_it():
    swatches(names=NAMES[:2])
    swatch("set/a-red/blue.png", 2)
    measure(class_list=NAMES)
    assert robench.records().set_index("file")["predicted_class"]["a-red/blue.png"] == "c-blue"
