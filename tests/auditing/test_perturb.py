"""`perturb` takes tensors as they are, and needs nothing of the benchmark around it."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import robench
from robench import RobenchError
from tests.faults.colours import Function, channel_logits, swatch_tensors


def test_it_loads_few_modules_and_none_for_tables_or_architectures():
    script = """
import sys, torch, robench
robench.perturb(torch.nn.Flatten(), torch.eye(3).view(3, 3, 1, 1), torch.arange(3), eps=0.1)
print(sum(name.startswith("robench") for name in sys.modules), *{"pandas", "pyarrow", "timm"} & sys.modules.keys())
"""
    count, *heavy = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert int(count) <= 50 and not heavy


@pytest.mark.parametrize(("outputs", "classes"), [(1001, [0, 400, 999]), (10, [0, 1, 2]), (1000, [1, 2, 3])])
def test_labels_index_the_outputs_as_they_are(outputs, classes):
    def model(images):
        return images.new_full((len(images), outputs), -9).index_copy(1, torch.tensor(classes), channel_logits(images))

    images, labels = swatch_tensors(side=4)
    labels = torch.tensor(classes)[labels]
    assert (model(images).argmax(dim=1) == labels).all()
    assert not (model(robench.perturb(model, images, labels, eps=0.3)).argmax(dim=1) == labels).any()


def test_any_number_of_channels_and_labels_that_cannot_be_meant():
    images, model = torch.eye(5).view(5, 5, 1, 1), nn.Flatten()
    assert (model(robench.perturb(model, images, range(5), eps=0.6)).argmax(dim=1) != torch.arange(5)).all()
    for labels, cause in (([0, 1, 2, 3, 5], "label 5"), ([0, 1], "each of the 5"), ([0.5] * 5, "class index")):
        with pytest.raises(RobenchError, match=cause):
            robench.perturb(model, images, labels, eps=0.1)


@pytest.mark.parametrize("measure", ["attack", "audit", "perturb"])
def test_a_model_to_transfer_from_must_state_its_own_normalisation(measure):
    def cubic(images):
        return (images**3 - 6 * images).mean((2, 3))

    images, labels = (0.24 + 0.52 * torch.eye(3)).view(3, 3, 1, 1).repeat(2, 1, 4, 4), torch.arange(6) % 3
    target, given = (lambda x: cubic(x).detach()), {"mean": 0.5, "std": 0.1}

    def left(source):
        if measure == "perturb":
            worst = robench.perturb(target, images, labels, eps=0.1, transfer_from=source, **given)
            return int((cubic((worst - 0.5) / 0.1).argmax(dim=1) == labels).sum())
        own = {"attacks": "fgsm"} if measure == "attack" else {"fast": True}
        rows = getattr(robench, measure)(target, (images, labels), eps=0.1, transfer_from=source, **own, **given)
        return rows["correct"].iloc[-1]

    with pytest.raises(RobenchError, match="load_model"):
        left(Function(cubic))
    assert left(robench.load_model(Function(cubic), **given)) == 0
