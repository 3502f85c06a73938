"""Rotations and translations, against a plain loop that moves the images with SciPy."""

from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import ndimage

import robench
from robench import RobenchError
from tests.helpers import in_this_process, json_of, robench_cli, small_cnn, write_photos

WEIGHTS = torch.randn(3, 12, generator=torch.Generator().manual_seed(0)).numpy()


def scores(images):
    """Outside torch, so it has no gradient. It looks at the four quarters."""
    images = np.asarray(images)
    count, _, height, width = images.shape
    return images.reshape(count, 3, 2, height // 2, 2, width // 2).mean(axis=(3, 5)).reshape(count, 12) @ WEIGHTS.T


def moved(images, degrees, right, down):
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    back = np.array([[cos, -sin], [sin, cos]])  # from a row and a column to where they were
    centre = (np.array(images.shape[2:]) - 1) / 2
    offset = centre - back @ (centre + np.array([down, right]))
    planes = images.reshape(-1, *images.shape[2:])
    planes = [ndimage.affine_transform(each, back, offset, order=1, mode="grid-constant") for each in planes]
    return np.reshape(planes, images.shape)


@pytest.fixture
def data():
    coarse = torch.rand(24, 3, 3, 4, generator=torch.Generator().manual_seed(1)) ** 2
    images = torch.nn.functional.interpolate(coarse, (20, 26), mode="bilinear").numpy()
    labels = scores(images).argmax(axis=1)
    labels[:2] = (labels[:2] + 1) % 3
    return images, labels


@pytest.mark.parametrize(
    ("settings", "angles", "shifts"),
    [
        ({}, range(-30, 31, 2), [-2, -1, 0, 1, 2]),
        ({"rotation": 45, "translation": 3, "angles": 4, "shifts": 5}, [-45, -15, 15, 45], [-3, -1.5, 0, 1.5, 3]),
        ({"rotation": 0, "translation": 4, "shifts": 2}, [0], [-4, 4]),
        ({"rotation": 50, "translation": 0}, np.linspace(-50, 50, 31), [0]),
    ],
)
def test_it_equals_a_plain_loop_in_fewer_passes(data, settings, angles, shifts):
    images, labels = data
    grid = {(0, 0, 0), *product(angles, shifts, shifts)}
    survives = np.all([scores(moved(images, *each)).argmax(axis=1) == labels for each in grid], axis=0)
    robench.spatial(scores, data, **settings, root=".")
    rows = robench.records()
    assert rows["correct"].tolist() == survives.tolist() and 0 < survives.sum() < 22
    assert set(rows["passes"][survives]) == {len(grid)} and rows["passes"][:2].tolist() == [1, 1]
    assert rows["passes"][~survives].mean() < len(grid) / 1.5

    transforms = rows[["rotation", "shift_x", "shift_y"]].to_numpy()
    assert np.isnan(transforms[survives]).all() and not transforms[:2].any()
    for index in np.flatnonzero(~survives):
        assert np.isclose(list(grid), transforms[index]).all(axis=1).any()
        logits = torch.tensor(scores(moved(images[[index]], *transforms[index])))[0]
        assert logits.argmax() == rows["prediction"][index] != labels[index]
        assert rows["confidence"][index] == pytest.approx(logits.softmax(dim=0).max().item(), abs=1e-4)


def test_the_batch_size_changes_no_transform_and_bounds_every_call(data):
    found = []
    for size in (1, 7):
        sizes = []

        def counting(images, sizes=sizes):
            sizes.append(len(images))
            return scores(images)

        robench.spatial(counting, data, angles=5, shifts=3, batch_size=size, root=f"size{size}")
        found.append(robench.records(root=f"size{size}")[["correct", "prediction", "rotation", "shift_x", "shift_y"]])
    assert found[0].equals(found[1]) and max(sizes) <= 8  # a check of the model takes 8


@pytest.mark.parametrize(
    "settings",
    [
        *({"rotation": value} for value in (-1, 181, float("nan"), "30")),
        *({"translation": value} for value in (-1, 0.1, 20)),
        {"rotation": 0, "translation": 0},
        {"angles": 1},
        {"shifts": 10**6},
    ],
)
def test_settings_that_cannot_be_meant_are_refused(data, settings):
    with pytest.raises(RobenchError, match=f"`{next(iter(settings))}="):
        robench.spatial(scores, data, **settings)


@pytest.mark.usefixtures("no_figures")
def test_it_reaches_tables_compare_the_page_and_studies(monkeypatch):
    write_photos(Path("set"), train=0, val=8)
    Path("net.py").write_text("from tests.helpers import small_cnn as build")
    for seed, name in enumerate(("one", "two")):
        torch.save(small_cnn(seed=seed).state_dict(), f"{name}.pt")
        robench_cli("models", "add", name, f"net.py:build@{name}.pt")
    rows = json_of("spatial", "--model", "one", "--model", "two", "--data", "set", "--rotation", 5, "--angles", 3)
    label = "5 degrees, a tenth of the side, grid 3x5x5"
    assert robench.table(["one", "two"], "spatial:5")["mean"].tolist() == [row["accuracy"] for row in rows]
    assert label in robench_cli("compare", "one", "two").stdout
    assert f"Rotated and shifted, {label}" in robench.report()[0].page.read_text()

    monkeypatch.setattr("robench.studies.jobs.Task.run", in_this_process)
    Path("study.toml").write_text('data = "set"\nmodels = ["one"]\n[spatial]\nrotation = 0\ntranslation = 1')
    assert robench.study("study.toml").done and "0 degrees, 1 px" in robench_cli("table", "--format", "md").stdout


def test_it_has_no_top_5_since_the_search_ends_before_the_worst_rank(data):
    robench.spatial(scores, data, angles=2, shifts=2, root=".")
    with pytest.raises(RobenchError, match="does not apply to spatial"):
        robench.table(condition="spatial", metric="top5")
