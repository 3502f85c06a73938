"""Every command that the manual shows runs, page by page, in a folder that holds only what the page tells of."""

import re
import shutil
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import torch
from PIL import Image

import robench
from tests.at_a_tiny_size import run_line
from tests.helpers import REPOSITORY, robench_cli, write_photos
from tests.models.test_exported import export, small_cnn

pytestmark = pytest.mark.usefixtures("stand_ins", "own_registries")

NETS = """
import torch
from torch import nn

def build(num_classes=4):
    torch.manual_seed(0)
    return nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, num_classes))
"""
TRAINED = ["robench train fdt-s", "robench train deit-s"]
# What a page takes for granted, since an earlier one has shown it.
BEFORE = {
    "CHANGELOG.md": ["robench evaluate --model net.py:build --data photos"],
    "data.md": ["robench data add imagenet100 imagenet"],
    "tables.md": TRAINED,
    "training.md": [
        "robench data add imagenet100 imagenet",
        "robench data get mnist",
    ],
}
# By the words that a command starts with. Each replaces the page's value of that flag.
SMALLER = {
    "attack --all": "--stop-early --limit 1",
    "attack square": "--queries 10 --limit 4",
    "audit": "--limit 4",
    "certify": "--samples 50 --limit 4",
    "corrupt": "--limit 1",
    "data build corrupted": "--corruption fog --severity 1 --workers 0",
    "data build imagenet100-o": "--corruption contrast --severity 1 --limit 2 --workers 0",
    "data build tinted": "--workers 0",
    "radius": "--limit 2",
    "spatial": "--limit 2",
    "visualize inversion": "--steps 1 --count 1",
    "visualize failures": "--count 1",
}


def commands_of(page):
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text().replace("\\\n", ""), re.DOTALL)
    lines = (re.sub(r"^torchrun .* -m ", "", line) for block in blocks for line in block.splitlines())
    return [line.partition("  #")[0].removesuffix("&&").strip() for line in lines if line.startswith("robench ")]


# Other tests run these, and check what they print.
CHECKED_ELSEWHERE = ("devices.md", "extending.md", "foundation-models.md", "regressions.md", "tutorial.md")
PAGES = [
    page
    for page in (*REPOSITORY.glob("*.md"), *sorted(REPOSITORY.glob("docs/*.md")))
    if commands_of(page) and page.name not in CHECKED_ELSEWHERE
]


def bring_files(text):
    """Those of the reader's own that `text` names."""
    if "photo" in text:
        write_photos(Path("my-photos"), train=24, val=8)
        shutil.copytree("my-photos/val", "photos")
        Image.open(next(Path("photos").rglob("*.png"))).save("photo.jpg")
    if " imagenet" in text:
        write_photos(Path("imagenet"), {f"class{number:03}": number % 10 for number in range(100)}, 100, 100)
    Path("net.py").write_text(NETS)
    exec(NETS, nets := {})
    weights = nets["build"]().state_dict()
    for name in set(re.findall(r"\w+\.pt\b", text)):
        torch.save({key: value * (1 + ord(name[0]) / 100) for key, value in weights.items()}, name)
    if "net.onnx" in text:
        export(small_cnn(), "net.onnx")
    if "imagenette-fdt" in text:  # the page says: from the clone's folder
        for folder in ("models", "weights"):
            shutil.copytree(REPOSITORY / "model_zoo" / folder, f"model_zoo/{folder}")


def smaller(line):
    more = next((flags for start, flags in SMALLER.items() if line.startswith(f"robench {start}")), "")
    for flag in re.findall(r"(--\S+) \d", more):
        line = re.sub(rf" {flag} \d+", "", line)
    return line.replace("/path/to/", ""), *more.split()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_of_a_page_runs(page):
    lines = [*BEFORE.get(page.name, []), *commands_of(page)]
    bring_files(" ".join(lines).replace("/path/to/", ""))
    for plugin in set(re.findall(r"--plugin (\S+)", " ".join(lines))):
        Path(plugin).write_text("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)))
    for line in lines:
        if "imagenette-fdt" in line:  # it knows Imagenette's classes, which the stand-in lacks
            wordnet_ids = robench.load_model("imagenette-fdt").classes
            write_photos(Path("ten"), {name: kind for kind, name in enumerate(wordnet_ids)}, 10, 10)
            run_line(line.replace("--data imagenette", "--data ten"))
        else:
            run_line(*smaller(line))
    if any(line == "robench report" for line in lines):
        cells = pd.concat(map(pd.read_csv, Path("reports").glob("*/leaderboard.csv"))).dropna(subset="mean")
        assert "Clean" in set(cells["column"])
        for command, column in {"attack --all": "Attacks", "corrupt --all": "Corruptions"}.items():
            assert (column in set(cells["column"])) == any(command in line for line in lines)


def test_the_demo_ends_in_a_page_with_both_models_and_every_kind_of_result(monkeypatch):
    monkeypatch.setattr(robench, "attack", partial(robench.attack, attacks="fgsm", limit=2), raising=False)
    monkeypatch.setattr(robench, "corrupt", partial(robench.corrupt, corruptions="fog", limit=1), raising=False)
    assert "reports/demo/index.html" in robench_cli("demo").stdout
    rows = pd.read_csv("reports/demo/results.csv")
    assert len(rows.groupby(["model", "kind"])) == 4 * 3
