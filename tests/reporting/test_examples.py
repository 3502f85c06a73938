"""The manual's own measurements, metrics, table and figure give the numbers that plain torch gives."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import robench
from tests.helpers import REPOSITORY, Around, json_of, labelled_by, small_cnn

USE = """
import json, robench
robench.evaluate("net.py:build", "set.npz", root=".")
mirrored = robench.mirror("net.py:build", "set.npz", root=".")
confidence = robench.table(condition="mirror", metric="confidence")
robench.report()
print(json.dumps([mirrored["accuracy"].item(), *confidence.iloc[0][["ci_low", "mean", "ci_high"]]]))
"""


def sure_cnn():
    return Around(small_cnn(), after=lambda logits: 10 * logits).eval()


@pytest.fixture
def data():
    """Of which the network gets 30 in 40 right."""
    images, labels = labelled_by(small_cnn(), 40)
    labels[:10] = (labels[:10] + 1) % 4
    np.savez("set.npz", images=images, labels=labels)
    Path("net.py").write_text("from tests.reporting.test_examples import sure_cnn as build")
    return images, labels


def scored(images, labels):
    """Whether each prediction is right, and its confidence."""
    with torch.no_grad():
        confidence, predictions = sure_cnn()(images).softmax(1).max(1)
    return (predictions == labels).numpy(), confidence.numpy()


def test_the_files_of_the_architecture_page(data, monkeypatch):
    shutil.copytree(REPOSITORY / "robench", "robench")
    page = (REPOSITORY / "docs/architecture.md").read_text()
    files = re.findall(r"```python\n# (robench/(?:measurements|results|reporting)/\S+)\n(.*?)```", page, re.DOTALL)
    assert len(files) == 4
    for name, text in files:
        Path(name).write_text(text)
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY))
    accuracy, low, confidence, high = json.loads(subprocess.check_output([sys.executable, "-c", USE]))

    right, sure = scored(data[0].flip(3), data[1])
    assert accuracy == pytest.approx(100 * right.mean()) and accuracy != 75
    assert confidence == pytest.approx(sure.mean(), rel=1e-5)
    assert high - low == pytest.approx(2 * 1.96 * sure.std() / 40**0.5, rel=0.2)
    assert pd.read_csv("reports/set/mirrored.csv")["mean"].tolist() == [pytest.approx(accuracy)]
    assert pd.read_csv("reports/set/clean_bars.csv")["mean"].tolist() == [75]
    shown = Path("reports/set/index.html").read_text()
    assert "Mirrored images (set)" in shown and '<figure id="clean_bars">' in shown


@pytest.mark.usefixtures("own_registries")
def test_the_plug_ins_of_the_manual(data):
    blocks = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/extending.md").read_text(), re.DOTALL)
    Path("mine.py").write_text("\n".join(blocks))
    (row,) = json_of("shift", "--pixels", 2, "--plugin", "mine.py", "--model", "net.py:build", "--data", "set.npz")
    right, sure = scored(data[0].roll(2, 3), data[1])
    assert row["correct"] == right.sum() != 30
    expected = 100 * ((sure > 0.9) & ~right).mean()
    assert expected > 0
    assert robench.table(condition="shift", metric="sure_and_wrong")["mean"].tolist() == [pytest.approx(expected)]


@pytest.mark.usefixtures("own_registries")
def test_the_manuals_attack_and_corruption_change_the_images_as_written():
    blocks = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/extending.md").read_text(), re.DOTALL)
    exec(next(block for block in blocks if "register_attack" in block), {})
    seen = set()

    def model(images):
        if len(levels := (255 * images).round().unique()) <= 2:  # unlike the patterns that probe a model
            seen.add(tuple(levels.tolist()))
        return images.mean(dim=(2, 3))

    data = torch.full((4, 3, 32, 32), 120 / 255), torch.zeros(4, dtype=torch.long)
    robench.attack(model, data, "signs")
    robench.corrupt(model, data, "dim", severities=2)
    assert {(112, 128), (40,)} <= seen
