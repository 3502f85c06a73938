import logging
import os
import shutil
from dataclasses import replace

import pytest
import torch
from hypothesis import settings

from robench.attacks.built_in import autoattack
from robench.attacks.definition import ATTACKS
from robench.attacks.search import smallest
from robench.corruptions.definition import CORRUPTIONS
from robench.results.measurement import MEASUREMENTS
from robench.results.metric import METRICS
from robench.training.methods import METHODS
from tests.at_a_tiny_size import stand_ins  # noqa: F401
from tests.helpers import TINY_RECIPE, robench_cli, write_photos

# Tiny models gain nothing from threads, and child processes must round as this one does.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("quick")


def pytest_xdist_auto_num_workers(config):
    return 0 if config.option.markexpr in ("slurm", "gpu") else 2  # those share one cluster, or one card


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(autouse=True)
def own_folder(request, tmp_path, monkeypatch):
    """Each test has an empty workspace and, unless it is about the GPU, sees none."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ROBENCH_ROOT", raising=False)
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    yield
    logging.getLogger("robench").handlers.clear()
    logging.getLogger("robench").setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Four classes, with 64 training and 11 validation images."""
    return write_photos(tmp_path_factory.mktemp("data") / "photos")


@pytest.fixture(scope="session")
def recipe(tmp_path_factory):
    path = tmp_path_factory.mktemp("recipe") / "tiny.toml"
    path.write_text(TINY_RECIPE)
    return path


@pytest.fixture(scope="session")
def _trained(tmp_path_factory, photos, recipe):
    root = tmp_path_factory.mktemp("trained")
    robench_cli("data", "add", "photos", photos, "--root", root)
    robench_cli("data", "use", "photos", "--root", root)
    for model in ("deit-nano", "fdt-nano"):
        robench_cli("train", model, "--recipe", recipe, "--device", "cpu", "--root", root)
    return root


@pytest.fixture
def trained(_trained, tmp_path):
    """The test's workspace, with `photos` current and deit-nano and fdt-nano trained on it."""
    shutil.copytree(_trained, tmp_path, dirs_exist_ok=True)
    return tmp_path


@pytest.fixture
def short_autoattack(monkeypatch):
    """A survivor costs standard AutoAttack 10,000 passes. Tiny images need far fewer."""
    monkeypatch.setattr(autoattack, "QUERIES", 200)
    monkeypatch.setattr(autoattack, "FAB_STEPS", 3)
    monkeypatch.setattr(autoattack, "APGD_STEPS", 8)
    monkeypatch.setattr(smallest, "DENSE", replace(smallest.DENSE, attempts=smallest.DENSE.attempts[:3]))


@pytest.fixture
def no_figures(monkeypatch):
    """Drawing them is most of a report's time."""
    monkeypatch.setattr("robench.reporting.writer._draw", lambda *_: iter(()))


@pytest.fixture
def own_registries(monkeypatch):
    """What the test registers is forgotten afterwards."""
    for registry in (ATTACKS, CORRUPTIONS, MEASUREMENTS, METRICS):
        monkeypatch.setattr(registry, "_definitions", {each.name: each for each in registry})
    methods = dict(METHODS)
    yield
    METHODS.clear()
    METHODS.update(methods)
