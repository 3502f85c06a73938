"""Each kind of extension is one new file in a copy of the package, and nothing else is edited."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

from tests.helpers import REPOSITORY, labelled_by, small_cnn

FILES = {
    "models/sources/seeded.py": """
from robench.models.model import wrap
from robench.models.source import SOURCES, Source
from tests.helpers import small_cnn

def load(request):
    return [wrap(small_cnn(seed=int(request.model[4:])), request.name, request.name)]

SOURCES.add(Source("cnn/SEED", lambda text, _: text.startswith("cnn/"), load))
""",
    "reporting/tables/noise.py": """
from robench.reporting.table import TABLES, Table, TableKind

def noise(grid):
    table = Table.about(grid, "Noise", "Accuracy (%).", ("Model",), "attack")
    for config in grid.configs():
        table.set((config.label,), ("", "signs"), grid.cell(config, ("attack", "signs")))
    return table

TABLES.add(TableKind("noise", noise))
""",
}
USE = """
import robench, torch
options = {"model": "cnn/0", "data": "mine.tensors", "root": "."}
rows = robench.attack(attacks="signs", **options), robench.corrupt(corruptions="blackout", severities=5, **options)
robench.mirror(**options)
assert robench.table(condition="mirror", metric="confidence")["mean"].between(0.25, 1).all()
images, labels = torch.load("mine.tensors")
change = robench.perturb("cnn/0", images, labels, norm="brighter", eps=0.1) - images
assert change.min() == 0 and 0.09 < change.max() < 0.1001
robench.report()
print([each["correct"].tolist() for each in rows])
"""


@pytest.fixture
def extended(monkeypatch):
    shutil.copytree(REPOSITORY / "robench", "robench")
    shutil.copytree(REPOSITORY / "model_zoo/recipes", "model_zoo/recipes")
    page = (REPOSITORY / "docs/architecture.md").read_text()
    documented = dict(re.findall(r"```python\n# robench/(\S+)\n(.*?)```", page, re.DOTALL))
    for name, text in (FILES | documented).items():
        Path("robench", name).write_text(text)
    for name, text in re.findall(r"```python\n# at the end of robench/(\S+)\n(.*?)```", page, re.DOTALL):
        Path("robench", name).write_text(Path("robench", name).read_text() + text)
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY))


def test_one_file_adds_any_kind_of_definition(extended):
    images, labels = labelled_by(small_cnn())
    torch.save((images, labels), "mine.tensors")
    (clean, attacked), (_, black) = json.loads(subprocess.check_output([sys.executable, "-c", USE]))
    assert clean == 12 and black == (small_cnn()(images * 0).argmax(dim=1) == labels).sum()
    assert pd.read_csv("reports/tensors/noise.csv")["mean"].tolist() == [pytest.approx(100 * attacked / 12, abs=1e-3)]
    assert "Noise (tensors)" in Path("reports/tensors/index.html").read_text()


EFFECTS = r"""
import numpy as np, re, robench, torch
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy
from robench.core.workspace import Workspace
from robench.corruptions import apply
from robench.data.named_sets import open_data
from robench.doctor import checks

white = torch.full((2, 3, 64, 64), 255, dtype=torch.uint8)
for severity in (1, 3):
    assert abs((apply(white, "blackout", severity) == 0).float().mean() - severity / 5) < 0.03

torch.save((white, torch.tensor([4, 1])), "two.tensors")
images = open_data("two.tensors", Workspace.at()).split("val")
assert [images.classes[label] for label in images.labels] == ["4", "1"] and torch.equal(images.read(1), white[1])

# Class 0 holds while the mean is under a half. Darkening would break class 1, and brightening never does.
levels = torch.tensor([0.3, 0.45, 0.55])
by_mean = lambda images: 20 * (images.mean((1, 2, 3))[:, None] - 0.5) * torch.tensor([-1.0, 1.0])
data = levels.view(3, 1, 1, 1).expand(3, 3, 4, 4), (levels > 0.5).long()
(row,) = robench.audit(by_mean, data, norm="brighter", eps=0.1).itertuples()
assert row.correct == 2 and [stage["stage"] for stage in row.stages][2:] == ["minimum norm", "long random search"]
assert re.search(r"gradient, then \w.*random search.* on every image that was left", row.method), row.method

# Of a random step of 0.1 in each value, the mean of one pixel's three moves by 0.1 or a third of that.
data = torch.full((400, 3, 1, 1), 0.45), torch.zeros(400, dtype=torch.long)
assert abs(robench.attack(by_mean, data, "signs", eps=0.1)["accuracy"].iloc[-1] - 87.5) < 5

assert checks.run_check("sums", torch.device("cpu")).passed
add, torch.Tensor.sum = torch.Tensor.sum, lambda values: add(values) * (1.01 if values.dtype == torch.float32 else 1)
assert "sum: 0.01" in checks.run_check("sums", torch.device("cpu")).evidence
torch.Tensor.sum = add

np.savez("toy.npz", x_train=np.random.default_rng(0).integers(0, 256, (20, 8, 8), np.uint8), y_train=np.arange(20) % 2)
robench.register_training_method(
    "same", lambda model, x, y, attack: (cross_entropy(model(x), y) + cross_entropy(model(attack(x, y)), y)) / 2
)
half, same, pgd, plain = (
    load_file(robench.train("deit-nano", "toy.npz", method=method, epochs=2))["head.weight"]
    for method in ("half", "same", "pgd", None)
)
assert torch.equal(half, same) and not torch.equal(half, pgd) and not torch.equal(half, plain)
"""


def test_the_examples_that_measure_or_train_have_their_effect(extended):
    subprocess.run([sys.executable, "-c", EFFECTS], check=True)
