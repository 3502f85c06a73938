"""High robustness that a model owes to a trick is flagged on the number itself, and a random model gets its mean."""

import pytest
import torch
from scipy.stats import norm

import robench
from robench.core.flags import COLLAPSED, MISSES, TIED
from tests.faults.colours import Function, channel_logits, swatch_tensors
from tests.helpers import Around, labelled_by, small_cnn


def faint(images):
    return 1e-3 * images[:, :, 1, 1]


MISLEADING = {
    "floor": lambda x: channel_logits((64 * x).floor() / 64) + faint(x),
    "detach": lambda x: channel_logits(x.detach()) + faint(x),
    "table": lambda x: channel_logits(torch.linspace(0, 1, 256)[(255 * x).long()]) + faint(x),
    "made up": lambda x: channel_logits(x.detach()) + 50 * (x - x.detach())[:, :, 0, 0],
    "mostly detached": lambda x: 0.7 * channel_logits(x.detach()) + 0.3 * channel_logits(x[:, :, :1, :1]),
}


@pytest.mark.parametrize("name", MISLEADING)
def test_an_attack_that_a_side_branch_misleads_is_flagged(name):
    rows = robench.attack(Function(MISLEADING[name]), swatch_tensors(lead=12), ["gn", "pgd"], preset="standard")
    assert rows["correct"][2] == 12 and rows["flags"].tolist() == [[], [], [MISSES]]


def test_a_radius_on_such_a_gradient_is_flagged():
    row = robench.radius(Function(MISLEADING["mostly detached"]), swatch_tensors(6, 12, 8), own_gradients=True).iloc[-1]
    assert MISSES in row["flags"]


@pytest.mark.parametrize("before", [lambda x: x, lambda x: x + 0.02 * torch.sin(150 * x), lambda x: x.clamp(0.2, 0.8)])
def test_a_continuous_model_is_not_flagged(before):
    network = Around(small_cnn().eval(), before)
    rows = robench.attack(network, labelled_by(network), "fgsm", eps=1e-5)
    assert rows["correct"][1] > 0 and rows["flags"][1] == []


def test_square_on_scores_that_tie_is_flagged_while_an_image_survives():
    model = Function(lambda images: (channel_logits(images.detach()) / 40).round())
    images, _ = swatch_tensors(3, side=4)
    assert TIED in robench.attack(model, (images, torch.zeros(3).long()), "square", eps="1/255")["flags"][1]


def test_a_collapsed_model_is_flagged_on_every_row():
    images, labels = swatch_tensors(3, side=8)
    chosen = torch.tensor([0] * 36 + [1, 1, 2, 2])
    model = Function(lambda x: channel_logits(x) + torch.tensor([50.0, 0, 0]))
    for rows in (
        robench.attack(model, (images[chosen], labels[chosen]), "fgsm", root="."),
        robench.corrupt(model, (images[chosen], labels[chosen]), "contrast", severities=1),
    ):
        assert rows["accuracy"].tolist() == [90, 90] and all(COLLAPSED in flags for flags in rows["flags"])
    assert robench.table(format="md").count("90.0†") == 2


def test_a_model_that_is_random_on_one_class_is_flagged():
    def model(images):
        logits = channel_logits(images)
        blue = logits.argmax(dim=1, keepdim=True) == 2
        return logits + blue * torch.randn_like(logits) if blue.any() else logits

    assert robench.evaluate(Function(model), swatch_tensors(), batch_size=1)["flags"][0] == ["random outputs"]


@pytest.mark.parametrize("eps", [1e-6, 6 / 255])
@pytest.mark.usefixtures("short_autoattack")
def test_the_audit_of_a_noisy_linear_model_gives_the_closed_form(eps):
    """The margin is the lead in levels, plus noise. The worst image has a lead that is smaller by twice the bound."""
    lead, deviation = 16, 12

    def model(images):
        margin = 255 * (images[:, 0] - images[:, 1]).mean(dim=(1, 2)) + deviation * torch.randn(len(images))
        return torch.stack([margin, -margin], dim=1) / 20

    images = swatch_tensors(1, lead, 2)[0].repeat(40, 1, 1, 1)
    row = robench.audit(Function(model), (images, torch.zeros(40).long()), eps=eps, fast=True).iloc[-1]
    assert row["accuracy"] == pytest.approx(100 * norm.cdf((lead - 2 * 255 * eps) / deviation), abs=4)
