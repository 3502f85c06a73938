"""A measurement and a metric from outside the package reach everything that robench's own do."""

from pathlib import Path

import numpy as np
import pytest
import torch

import robench
from tests.helpers import error_of, json_of, labelled_by, robench_cli, small_cnn

PLUGIN = """
import dataclasses, robench

@dataclasses.dataclass(frozen=True)
class ShiftSettings:
    pixels: int = robench.setting(1, "How far to shift.", int, least=1)

@robench.register_measurement
class Shift(robench.Measurement):
    "Measure the accuracy on shifted images."
    name = kind = "shift"
    title = "Shifted"
    settings = ShiftSettings

    def score(self, settings, under_test, images, batch):
        return under_test.score(images.roll(settings.pixels, 3), batch.ids, batch.labels, batch.seed)

robench.register_metric("errors", lambda records: (~records["correct"]).sum(), higher_is_better=False)
"""
PLUG = ("--plugin", "shift.py")
pytestmark = pytest.mark.usefixtures("own_registries", "no_figures")


@pytest.fixture
def expected():
    """How many of 40 images each of two models gets right after a shift of 3."""
    images, labels = labelled_by(small_cnn(), 40)
    np.savez("set.npz", images=images, labels=labels)
    Path("shift.py").write_text(PLUGIN)
    Path("nets.py").write_text("from tests.helpers import small_cnn as a\ndef b(): return a(seed=1)")
    with torch.no_grad():
        return [int((small_cnn(seed=seed)(images.roll(3, 3)).argmax(dim=1) == labels).sum()) for seed in (0, 1)]


def measure(*more):
    return json_of("shift", *PLUG, "--model", "nets.py:a", "--model", "nets.py:b", "--data", "set.npz", *more)


def test_it_is_in_the_store_the_table_compare_and_the_page(expected):
    assert [row["correct"] for row in measure("--pixels", 3)] == expected
    assert robench.records().groupby("model")["correct"].sum().tolist() == expected
    assert robench.table(condition="shift")["mean"].tolist() == [2.5 * count for count in expected]
    assert robench.table(metric="errors")["mean"].tolist() == [40 - count for count in expected]
    (row,) = json_of("compare", "nets.py:a", "nets.py:b", *PLUG)
    assert row["difference"] == pytest.approx(2.5 * (expected[0] - expected[1]))
    robench_cli("report", *PLUG)
    page = Path("reports/set/index.html").read_text()
    assert "Shifted" in page and f"{2.5 * expected[1]:.1f}" in page and "--pixels 3" in page
    assert "--pixels" in error_of("shift", *PLUG, "--pixels", 0, "--model", "nets.py:a")


def test_an_edit_of_it_gives_no_old_number(expected):
    measure("--pixels", 3)
    Path("shift.py").write_text(PLUGIN.replace("settings.pixels, 3", "0, 3"))
    assert measure("--pixels", 3)[0]["correct"] == 40 != expected[0]
    assert robench.table("nets.py:a", "shift")["mean"].tolist() == [100]


def test_it_is_a_section_of_a_study(expected):
    models = '[[models]]\nmodel = "nets.py:a"\npretrained = true'
    Path("study.toml").write_text(f'data = "set.npz"\nplugins = "shift.py"\n[shift]\npixels = 3\n{models}')
    assert robench.study("study.toml", jobs=1).done
    assert robench.table(condition="shift")["mean"].tolist() == [2.5 * expected[0]]
