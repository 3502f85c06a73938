"""The committed weights, as a clone has them."""

import shlex

import pytest
import torch

import robench
from robench.results.trainings import describe_weights, kept_epoch
from tests.helpers import REPOSITORY, error_of, published_zoo

WEIGHTS = sorted((REPOSITORY / "model_zoo" / "weights").glob("*.safetensors"))


def test_the_docs_list_all_weights_and_they_fit_in_15_megabytes():
    assert sorted(published_zoo()) == sorted(path.stem for path in WEIGHTS) != []
    assert sum(path.stat().st_size for path in WEIGHTS) <= 15e6


@pytest.mark.parametrize("path", WEIGHTS, ids=lambda path: path.stem)
def test_weights_load_by_name_and_are_the_run_that_the_docs_quote(path):
    model, description = robench.load_model(path.stem, root=REPOSITORY), describe_weights(path)
    assert model(torch.rand(2, 3, 64, 64)).shape == (2, 10)
    kept = description.metrics[kept_epoch(description.metrics) - 1]
    assert published_zoo()[path.stem] == (str(description.run), round(kept["val_accuracy"] * 3925 / 100))


@pytest.mark.parametrize("path", WEIGHTS, ids=lambda path: path.stem)
def test_outside_a_clone_the_name_says_why_it_is_unknown_and_where_the_weights_are(path, monkeypatch, tmp_path):
    message = error_of("evaluate", "--model", path.stem)
    assert "for research use only" in message and f"--model {shlex.quote(str(path))}" in message
    monkeypatch.setattr("robench.models.sources.workspace.shipped_zoo", lambda: tmp_path)  # as in a wheel
    assert f"Clone the repository, and use --model CLONE/model_zoo/weights/{path.name}" in error_of(
        "evaluate", "--model", path.stem
    )
