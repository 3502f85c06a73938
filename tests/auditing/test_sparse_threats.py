"""L1, L0 and patches against the closed forms of a linear model."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import robench
from robench import RobenchError
from tests.auditing.disguises import disguised
from tests.helpers import error_of, robench_cli

pytestmark = pytest.mark.usefixtures("short_autoattack")

SIDE = 6


def linear():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Flatten(), nn.Linear(3 * SIDE**2, 5)).requires_grad_(False)
    templates = (network[1].weight > 0).float().view(5, 3, SIDE, SIDE)
    labels = torch.arange(60) % 5
    images = torch.lerp(torch.rand(60, 3, SIDE, SIDE), templates[labels], 0.45 * torch.rand(60, 1, 1, 1))
    return network, images, network(images).argmax(dim=1)


def exact_radii(norm):
    """For each target class, how far each value can lower the margin; then the cheapest way to use up the margin."""
    network, images, labels = linear()
    weights, logits = network[1].weight, network(images)
    gradients = (weights - weights[labels, None]).view(60, 5, 3, SIDE, SIDE)
    room = torch.where(gradients > 0, 1 - images[:, None], images[:, None])
    gains = gradients.abs() * room
    margins = (logits.amax(dim=1, keepdim=True) - logits)[..., None]
    if norm == "l1":
        steepness, order = gradients.abs().flatten(2).sort(descending=True)
        ordered = gains.flatten(2).gather(2, order)
        used = (margins - ordered.cumsum(2) + ordered).clamp(min=0).minimum(ordered)
        radii = (used / steepness).sum(2)
    elif norm == "l0":
        radii = 1 + (gains.sum(2).flatten(2).sort(descending=True).values.cumsum(2) <= margins).sum(2)
    else:
        best = [F.avg_pool2d(gains.sum(2), side, 1, divisor_override=1).amax((2, 3)) for side in range(1, SIDE + 1)]
        radii = 1 + (torch.stack(best, dim=2) <= margins).sum(2)
    return radii.float().scatter(1, labels[:, None], torch.inf).amin(dim=1).numpy()


@pytest.mark.parametrize(("norm", "eps"), [("l1", 4.0), ("l0", 3), ("patch", 2)])
def test_a_linear_model_has_the_closed_form_worst_case_and_radii(norm, eps):
    network, images, labels = linear()
    exact = exact_radii(norm)
    threat = {"patch": eps} if norm == "patch" else {"norm": norm, "eps": eps}
    row = robench.audit(network, (images, labels), fast=True, root="audit", **threat).iloc[0]
    assert 10 < row["correct"] < 50 and row["flags"] == []
    np.testing.assert_array_equal(robench.records(root="audit")["correct"], exact > eps)
    robench.radius(network, (images, labels), norm=norm, root="radius")
    np.testing.assert_allclose(robench.records(root="radius")["radius"], exact, rtol=3e-3)


@pytest.mark.parametrize("threat", [{"norm": "l1", "eps": 4}, {"norm": "l0", "eps": 3}])
def test_they_get_the_surrogates_and_flags(threat):
    network, images, labels = linear()
    row = robench.audit(disguised(network, "NumPy"), (images[:20], labels[:20]), fast=True, **threat).iloc[0]
    assert "zero gradients" in row["flags"] and row["adapted"]
    assert abs(row["correct"] - (exact_radii(threat["norm"])[:20] > threat["eps"]).sum()) <= 1


@pytest.mark.parametrize(
    ("threat", "cause"),
    [
        ({"norm": "l0", "eps": 0.5}, "whole number"),
        ({"norm": "l0", "eps": 37}, "have only 36"),
        ({"norm": "l1"}, "no usual bound"),
        ({"patch": 7}, "does not fit"),
        ({"patch": 1.5}, "whole number"),
        ({"patch": 2, "eps": 0.1}, "threat of its own"),
    ],
)
def test_a_bound_that_cannot_be_meant_is_refused(threat, cause):
    network, images, labels = linear()
    with pytest.raises(RobenchError, match=cause):
        robench.audit(network, (images, labels), **threat)


def test_a_patch_from_the_command_line_to_its_picture():
    _, images, labels = linear()
    np.savez("set.npz", images=images, labels=labels)
    Path("net.py").write_text("from tests.auditing.test_sparse_threats import linear\ndef build(): return linear()[0]")
    options = "--model", "net.py:build", "--data", "set.npz"
    assert f"({(exact_radii('patch') > 2).sum()} of 60" in robench_cli("audit", "--patch", 2, "--fast", *options).stdout
    robench_cli("visualize", "failures", "--condition", "worst_case:patch", *options)
    assert list(Path("reports/visualizations").glob("*.png"))
    assert "--patch 9" in error_of("audit", "--patch", 9, *options)
