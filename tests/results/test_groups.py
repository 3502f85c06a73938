"""Tables and comparisons by group, against plain pandas, and how often they raise a false alarm."""

import io
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import robench
from robench.core.condition import CLEAN, CORRUPTION_SUITE, SEVERITIES
from robench.results.grid import Average, Entry
from robench.results.metric import METRICS, Score
from robench.results.paired_tests import PairedTest, with_holm
from tests.faults.colours import NAMES, swatch
from tests.helpers import (
    corruption_condition,
    error_of,
    json_of,
    robench_cli,
    run_info,
    store_result,
)
from tests.test_manual import blocks

NET = """
from torch import nn
def build(): return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3))
"""


@pytest.fixture
def two_versions():
    """The new one leans towards red, which only overturns the faint colours of the camera `night`."""
    rows = []
    for index in range(66):
        camera = ["night", "phone", "night", "dslr", ""][index % 5]
        swatch(f"shots/IMG_{index}.png", index % 3, (3 if camera == "night" else 90) + index // 3)
        rows.append((f"IMG_{index}.png", NAMES[index % 3], camera))
    (labels := pd.DataFrame(rows, columns=["file", "label", "camera"])).to_csv("shots/labels.csv", index=False)
    Path("net.py").write_text(NET)
    for name, lean in {"old": 0.0, "new": 2.5}.items():
        torch.save({"2.weight": 20 * torch.eye(3), "2.bias": torch.tensor([lean, 0, 0])}, f"{name}.pt")
    return labels


@pytest.mark.usefixtures("no_figures")
def test_the_manual_leads_to_the_group_that_fell_its_pictures_and_a_failed_gate(two_versions):
    page = "docs/regressions.md"
    said = {}
    for line in "".join(
        [*blocks(page, "sh", "What a new version broke"), *blocks(page, "sh", "The gate")]
    ).splitlines():
        result = robench_cli(*shlex.split(line)[1:], fails="--fail-if-worse" in line or "--tolerance" in line)
        assert result.exit_code in (0, 3), line
        said[line.split()[1]] = said.get(line.split()[1], "") + result.output
    assert "clean, night" in said["compare"] and "clean, phone:" not in said["compare"].partition("open")[0]
    assert "old is better: clean" in said["compare"]
    broken = two_versions.query("camera == 'night' and label != 'a-red'")
    shown = pd.read_csv(Path(re.search(r"reports/\S+png", said["visualize"])[0]).with_suffix(".csv"))
    assert len(shown) == 6 and set(shown["file"]) <= set(broken["file"]) and set(shown["after"]) == {"a-red"}
    whole = robench.compare("new", "old").iloc[0]
    assert (whole["broken"], whole["mended"]) == (len(broken), 0)

    rows = robench.records(condition=["clean", "fog"]).drop(columns="camera").merge(two_versions, on="file")
    expected = rows.groupby(["model", "condition", "camera"]).agg(mean=("correct", "mean"), images=("file", "nunique"))
    cells = pd.DataFrame(json_of("table", "--by", "camera", "--condition", "clean", "--condition", "fog"))
    cells = cells.assign(column=cells["column"].str.lower()).set_index(["model", "column", "group"]).sort_index()
    assert cells.index.tolist() == expected.index.tolist() and "" in cells.index.levels[2]
    assert cells["mean"].tolist() == pytest.approx((100 * expected["mean"]).tolist())
    assert cells["images"].tolist() == expected["images"].tolist()
    night = cells.loc["new", "clean", "night"]
    wilson = stats.binomtest(night["images"] - len(broken), night["images"]).proportion_ci(method="wilson")
    assert (night["ci_low"], night["ci_high"]) == pytest.approx((100 * wilson.low, 100 * wilson.high))

    assert "class, camera" in error_of("table", "--by", "lens")
    narrowed = "visualize", "failures", "--model", "new", "--against", "old", "--data", "shots"
    picture = Path(robench_cli(*narrowed, "--class", "C-Blue").stdout.strip())
    assert set(pd.read_csv(picture.with_suffix(".csv"))["class"]) == {"c-blue"}
    assert "There is no image" in robench_cli(*narrowed, "--class", "a-red").stderr
    assert "stored results of both" in error_of(*narrowed, "--condition", "snow")


def test_seeds_and_cells_are_averaged_within_each_class_and_changes_add_up():
    random, classes = np.random.default_rng(0), np.array([f"kind {index % 4}" for index in range(80)])
    rows = []
    for model, seed, name, level in np.ndindex(2, 2, 3, 5):
        correct = random.random(80) < 0.7 - 0.6 * model * (classes == "kind 2")
        condition = corruption_condition(["gaussian_noise", "impulse_noise", "shot_noise"][name], level + 1)
        store_result(".", run_info(["old", "new"][model], seed=seed), condition, correct, **{"class": classes})
        rows.append(pd.DataFrame({"model": ["old", "new"][model], "seed": seed, "group": classes, "right": correct}))
    by_seed = 100 * pd.concat(rows).groupby(["model", "group", "seed"])["right"].mean()
    expected = by_seed.groupby(["model", "group"]).agg(["mean", "std"])
    cells = robench.table(condition="noise", by="class").set_index(["model", "group"]).sort_index()
    pd.testing.assert_frame_equal(cells[["mean", "std"]], expected, check_index_type=False)
    compared = robench.compare("new", "old", by="class").set_index("group")
    assert compared.query("images_p_holm < 0.05").index.tolist() == ["kind 2"]
    assert (100 * (compared["mended"] - compared["broken"]) / 20).tolist() == pytest.approx([*compared["difference"]])


def test_of_many_classes_the_text_has_the_worst_and_the_csv_all():
    classes = np.repeat([f"class{number}" for number in range(300)], 4)
    store_result(".", "net", CLEAN, (classes != "class77") & (np.arange(1200) != 20), **{"class": classes})
    shown = re.findall(r"class\d+", text := robench_cli("table", "--by", "class").stdout)
    assert shown[:2] == ["class77", "class5"] and len(shown) == 10 and "of 300 groups" in text
    assert len(pd.read_csv(io.StringIO(robench.table(by="class", format="csv")))) == 300


def test_all_corruptions_per_class_fit_a_terminal():
    for name in CORRUPTION_SUITE:
        for level in SEVERITIES:
            store_result(".", "net", corruption_condition(name, level), [True, False], **{"class": ["a", "b"]})
    assert re.search(r"Corruptions +\| b +\| +1 \| +0.0", robench.table(by="class", format="md"))
    Path("net.py").write_text(NET)
    for index in range(3):
        swatch(f"shots/{NAMES[index]}/0.png", index)
    printed = robench_cli("corrupt", "noise", "--per-class", "--model", "net.py:build", "--data", "shots").stdout
    assert max(map(len, printed.splitlines())) <= 100 and printed.count("c-blue") == 4


@pytest.mark.parametrize(("size", "cells"), [(60, 1), (4, 5), (12, 75)])
def test_equal_models_with_50_groups_seldom_raise_an_alarm(size, cells):
    random, accuracy, runs, alarms = np.random.default_rng(0), METRICS["accuracy"], 200, 0
    groups = dict(enumerate(np.arange(50 * size).reshape(50, size)))
    for _ in range(runs):
        ease = random.beta(1, 0.5, 50 * size)
        shares = random.binomial(cells, ease, (2, 50 * size)) / cells
        first, second = (
            Average.of([[Entry(0, Score(accuracy, 0, {"value": own}))]]).by_group(groups) for own in shares
        )
        tests = with_holm([PairedTest.between(first[name], second[name]) for name in groups])
        alarms += any(test.is_significant for test in tests)
    assert alarms <= 0.05 * runs
