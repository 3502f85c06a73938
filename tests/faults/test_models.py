"""A model whose numbers cannot be trusted is flagged, by its real cause."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn

import robench
from robench.core.errors import RobenchError
from tests.faults.colours import Function, channel_logits, swatch_tensors, swatches


def by_the_call(offset):
    calls = itertools.count()
    return Function(lambda images: channel_logits(images) + offset(next(calls)))


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        (Function(lambda x: channel_logits(x.flip(1) if random.random() < 0.03 else x)), ["random outputs"]),
        (Function(lambda x: channel_logits(x * 0.9 if np.random.rand() < 0.1 else x)), ["random outputs"]),
        *[(by_the_call(lambda n, period=period: n % period == 1), ["random outputs"]) for period in (2, 5, 8)],
        (by_the_call(lambda n: n % 5 == 4), ["random outputs"]),
        (by_the_call(lambda n: n > 8), ["random outputs"]),
        (Function(lambda x: channel_logits(x + 0 * torch.randn_like(x))), []),
        (Function(lambda x: channel_logits(x / x.amax())), ["outputs depend on the batch"]),
        (
            Function(lambda x: channel_logits(x - x.mean() + 0.01 * torch.randn_like(x))),
            ["random outputs", "outputs depend on the batch"],
        ),
        (Function(lambda x: channel_logits(x).sigmoid()), ["sigmoid outputs"]),
        (Function(lambda x: channel_logits(x).softmax(1)), ["probabilities"]),
        (Function(lambda x: channel_logits(x).log_softmax(1)), []),
        (Function(lambda x: x.mean(dim=(2, 3))), []),
    ],
)
def test_flags_name_what_the_model_does(model, flags):
    assert robench.evaluate(model, swatch_tensors())["flags"][0] == flags


def test_a_model_that_depends_on_the_batch_gets_no_result_of_another_batch_size():
    model = Function(lambda x: channel_logits(x - x.mean(dim=0) + 0.5))
    accuracies = [robench.evaluate(model, swatches(), batch_size=size, root=".")["accuracy"][0] for size in (6, 2)]
    assert accuracies[0] == 100 > accuracies[1]


class NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, images):
        return images.clone()


@pytest.mark.parametrize(
    "step", [lambda x: torch.from_numpy(x.numpy()), NoBackward.apply, torch.inference_mode()(torch.clone)]
)
def test_a_model_without_a_gradient_gets_every_measurement_that_needs_none(step):
    model, data = Function(lambda x: channel_logits(step(x))), swatch_tensors()
    table = robench.attack(model, data, ["gn", "pgd"], preset="standard", root=".")
    assert table["flags"].tolist() == [[], [], ["zero gradients"]] and table["correct"][1] == 12
    assert robench.corrupt(model, data, "contrast", severities=1)["correct"].tolist() == [12, 12]


def test_the_audit_breaks_a_model_without_a_gradient_by_square():
    result = robench.audit(
        Function(lambda x: channel_logits(torch.from_numpy(x.numpy()))), swatch_tensors(3, 12, 4), eps="8/255"
    ).iloc[0]
    assert result["correct"] == 0 and "zero gradients" in result["flags"]


@pytest.mark.parametrize(
    ("model", "hint", "no_hint"),
    [
        (nn.Sequential(nn.Flatten(), nn.Linear(10, 3)), "input_size", "channels"),
        (nn.Conv2d(5, 3, 32), "number of channels", "input_size"),
        (Function(lambda x: {}["weights"]), r"line \d+ of .*test_models", "input_size"),
        (Function(lambda x: channel_logits(x)[:, :1]), "outputs 0 to 1", "input_size"),
    ],
)
def test_a_hint_follows_the_real_cause(model, hint, no_hint):
    with pytest.raises(RobenchError, match=hint) as error:
        robench.evaluate(model, swatch_tensors())
    assert no_hint not in str(error.value)
