"""The committed weights, as a clone has them."""

import pytest
import torch

import robench
from robench.results.trainings import describe_weights, kept_epoch
from tests.helpers import REPOSITORY, published_zoo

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
