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


def test_one_file_adds_any_kind_of_definition(monkeypatch):
    shutil.copytree(REPOSITORY / "robench", "robench")
    page = (REPOSITORY / "docs/architecture.md").read_text()
    documented = dict(re.findall(r"```python\n# robench/(\S+)\n(.*?)```", page, re.DOTALL))
    for name, text in (FILES | documented).items():
        Path("robench", name).write_text(text)
    for name, text in re.findall(r"```python\n# at the end of robench/(\S+)\n(.*?)```", page, re.DOTALL):
        Path("robench", name).write_text(Path("robench", name).read_text() + text)
    images, labels = labelled_by(small_cnn())
    torch.save((images, labels), "mine.tensors")
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY))
    (clean, attacked), (_, black) = json.loads(subprocess.check_output([sys.executable, "-c", USE]))
    assert clean == 12 and black == (small_cnn()(images * 0).argmax(dim=1) == labels).sum()
    assert pd.read_csv("reports/tensors/noise.csv")["mean"].tolist() == [pytest.approx(100 * attacked / 12, abs=1e-3)]
    assert "Noise (tensors)" in Path("reports/tensors/index.html").read_text()
