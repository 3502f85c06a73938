"""Running commands as a reader would type them, on stand-ins that make each take a moment."""

import shlex
import subprocess
from dataclasses import replace

import pytest

from robench.core.zoo import ZOO
from robench.data import demo, named_sets
from tests.helpers import REPOSITORY, assert_fits_a_screen, in_this_process, robench_cli, write_photos

RECIPE = """
extends = {base!r}
img_size = 16
patch_size = 4
presize = 0
epochs = 1
warmup_epochs = 0
batch_size = 16
"""
STUDY = """
data = "{data}"
recipe = "nano"
models = ["deit-nano"]
[attack]
attacks = "fgsm"
limit = 2
"""


@pytest.fixture
def stand_ins(tmp_path_factory, monkeypatch, no_figures, short_autoattack):
    """Every download is a few photos, every zoo model a nano, and every recipe and study of robench's own is tiny."""
    zoo = tmp_path_factory.mktemp("zoo")
    for kind in ("recipes", "studies"):
        (zoo / kind).mkdir()
    real = tmp_path_factory.mktemp("real")
    (real / "base.toml").write_text((REPOSITORY / "model_zoo/recipes/paper.toml").read_text().partition("\n[models")[0])
    for path in REPOSITORY.glob("model_zoo/recipes/*.toml"):
        (zoo / "recipes" / path.name).write_text(RECIPE.format(base=str(real / "base.toml")))
    for path in REPOSITORY.glob("model_zoo/studies/*.toml"):
        data = next((name for name in ("imagenette", "imagenet100") if f'"{name}"' in path.read_text()), "demo")
        (zoo / "studies" / path.name).write_text(STUDY.format(data=data))
    monkeypatch.setattr("robench.core.workspace.shipped_zoo", lambda: zoo)
    monkeypatch.setattr("robench.studies.jobs.Task.run", in_this_process)
    for name in named_sets.DOWNLOADS:
        monkeypatch.setitem(named_sets.DOWNLOADS, name, lambda staging: write_photos(staging / "set", train=24, val=8))
    for split, count in {"train": 20, "val": 10}.items():
        monkeypatch.setitem(demo.IMAGES, split, count)
    for name, model in list(ZOO.items()):
        monkeypatch.setitem(ZOO, name, replace(model, architecture=ZOO[f"{model.family.lower()}-nano"].architecture))


def run_line(line, *more):
    """A command of robench in this process, and any other line in a shell."""
    words = shlex.split(line, comments=True)
    if words[:1] == ["robench"]:
        result = robench_cli(*words[1:], *more)
        printed = result.stderr if {"--json", "--format"} & set(words) else result.output
        assert_fits_a_screen(printed.replace(" --input-size 32", ""))  # which only the tests add
    else:
        subprocess.run(["sh", "-c", line], check=True)
