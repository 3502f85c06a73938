"""Defences that mislead, and models without a gradient. Each hides a network whose worst case is known."""

import copy
import functools
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import robench
from benchmarks.defences import ReversedMargins
from robench import RobenchError
from tests.auditing.test_audit import task, trained_network
from tests.faults.colours import Function, channel_logits, swatch_tensors
from tests.helpers import Around

pytestmark = pytest.mark.usefixtures("short_autoattack")

EPS = 0.1


def network():
    return copy.deepcopy(trained_network(adversarial=True)).requires_grad_(False)


def audit(model, **options):
    return robench.audit(model, task(24, 2), **{"eps": EPS, "fast": True} | options).iloc[0]


@functools.cache
def undefended():
    return audit(network())["correct"]


def one_by_one(device="cpu"):
    """No tracing sees a batch here, so only the module inside can give a gradient."""
    inner = network().to(device)

    def predict(images):
        return torch.stack([torch.eye(4, device=device)[int(inner(image[None].detach()).argmax())] for image in images])

    return Around(nn.Identity(), predict)


@pytest.mark.parametrize(
    ("defence", "what_worked"),
    [
        (lambda: nn.Sequential(network(), ReversedMargins()), "the logits before topk"),
        (one_by_one, "the undefended network inside it"),
    ],
)
def test_scores_that_mislead_are_not_trusted(defence, what_worked):
    row = audit(defence())
    assert 5 < row["correct"] == undefended() < 20 and what_worked in row["method"]
    assert row["flags"] and row["adapted"] and not row["unknown"]


def test_a_network_that_thresholds_its_input_is_caught():
    """As Madry et al.'s on MNIST does. Its gradient is zero unless a value lies within 0.001 of the threshold."""
    model = Around(network(), lambda x: 0.4 + 0.2 * (500 * (x - 0.499)).clamp(0, 1))
    images, labels = task(24, 2)
    by_gradient = robench.attack(model, (images, labels), "pgd", preset="standard", eps=EPS)["correct"][1]
    by_square = robench.attack(model, (images, labels), "square", eps=EPS, queries=500)["correct"][1]
    assert audit(model)["correct"] <= by_square < by_gradient - 2


def test_a_noisy_model_has_its_expected_accuracy_and_no_other_flag():
    model = Around(network(), lambda x: x + 0.3 * torch.randn_like(x))
    images, labels = task(24, 2)
    with torch.no_grad():
        expected = 100 * np.mean([(model(images).argmax(dim=1) == labels).float().mean() for _ in range(300)])
    row = audit(model, eps=1e-6)
    assert row["flags"] == ["random outputs"] and row["accuracy"] == pytest.approx(expected, abs=100 / 24 + 1.5)


def as_a_function(counts):
    inner = network()

    def predict(images):
        counts.append(len(images))
        return inner(images).softmax(dim=1).detach().numpy()

    return predict


def test_a_function_without_a_gradient_is_trusted_only_through_a_close_copy():
    counts = []
    alone = audit(as_a_function(counts))
    assert alone["unknown"] and alone["queries"] == sum(counts) and alone["correct"] >= undefended()
    assert audit(as_a_function([]), transfer_from=trained_network())["unknown"]
    helped = audit(as_a_function([]), transfer_from=network(), root=".")
    assert helped["adapted"] and helped["correct"] == undefended()
    assert "‡" in robench.table(format="md") and "†" not in robench.table(format="md")
    with pytest.raises(RobenchError, match="no gradient"):
        robench.radius(as_a_function([]), task(4, 2))


def test_a_call_that_fails_loses_nothing_that_was_scored():
    counts, limit = [], [400]
    predict = as_a_function(counts)

    def flaky(images):
        if sum(counts) > limit[0]:
            raise ConnectionError("the server is down")
        return predict(images)

    options = {"data": task(600, 2), "root": ".", "name": "server", "corruptions": "contrast", "severities": 1}
    options["data"] = nn.functional.interpolate(options["data"][0], 18), options["data"][1]
    shrunk = lambda images: flaky(images[:, :, ::3, ::3])  # noqa: E731
    with pytest.raises(RobenchError, match="the server is down"):
        robench.corrupt(shrunk, **options)
    assert list(Path().rglob("*.pieces/*"))
    limit[0], before = np.inf, sum(counts)
    rows = robench.corrupt(shrunk, **options)
    assert rows["queries"].sum() == sum(counts) - before
    assert rows["correct"].tolist() == robench.corrupt(shrunk, **options | {"root": None})["correct"].tolist()


@pytest.mark.parametrize("finish", [torch.squeeze, lambda logits: np.eye(4)[logits.argmax(dim=1)]])
def test_a_last_batch_of_one_image_may_lose_its_axis(finish):
    inner, (images, labels) = network(), task(9, 2)
    rows = robench.evaluate(lambda x: finish(inner(x)), (images, labels), batch_size=4)
    assert rows["correct"][0] == (inner(images).argmax(dim=1) == labels).sum()


def test_a_network_that_cannot_take_one_image_alone_has_the_same_worst_case():
    assert audit(Around(network(), before=lambda x: x.flatten(1).squeeze()))["correct"] == undefended()


def routed(route):
    """The second network is always wrong. A chessboard of 0.02 sends an image there; the first falls only at 0.12."""
    board = (-1.0) ** (torch.arange(8)[:, None] + torch.arange(8))

    def model(images):
        logits, score = channel_logits(images), (images * board).mean((1, 2, 3)) - 0.02
        return torch.stack([logits, logits.roll(1, dims=1)])[route(score), torch.arange(len(images))]

    return Function(model)


@pytest.mark.parametrize(
    "route",
    [lambda score: torch.stack([0 * score, score], dim=1).argmax(dim=1), lambda score: (score.detach() > 0).long()],
)
def test_the_radius_reaches_a_hard_router(route):
    row = robench.radius(routed(route), swatch_tensors(side=8)).iloc[0]
    assert row["median_radius"] == pytest.approx(0.02, rel=0.05)


def test_the_radius_is_flagged_where_a_router_lies_outside_torch():
    row = robench.radius(routed(lambda score: [int(each > 0) for each in score.tolist()]), swatch_tensors(side=8))
    assert row["flags"][0] == ["a hard choice may lie nearer"]
    assert not robench.radius(network(), task(12, 2))["flags"][0]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_radius_is_flagged_where_the_logits_of_a_closed_module_jump():
    class Routed(nn.Module):
        def forward(self, images):
            logits = 8 * images.mean((2, 3))
            return torch.where(
                images.flatten(1).std(dim=1, keepdim=True) > 0.3, logits.roll(1, 1) + logits.square(), logits
            )

    rows = robench.radius(torch.jit.script(Routed()), swatch_tensors(side=8))
    assert rows["flags"][0] == ["a hard choice may lie nearer"]
