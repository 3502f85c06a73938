"""What docs/audit.md promises about which images each attack gets, and how the figure is read."""

import pytest
import torch
from torch import nn

import robench
from robench.attacks.built_in import autoattack
from robench.auditing.pool import Pool
from tests.helpers import labelled_by, small_cnn

pytestmark = pytest.mark.usefixtures("short_autoattack")


def leading_by(leads):
    """Images of one pixel whose first channel is ahead by `leads`. A change of half of that overturns it."""
    images = torch.stack([0.5 + leads / 2, 0.5 - leads / 2, 0.1 + 0 * leads], dim=1)
    return images.view(-1, 3, 1, 1).repeat(1, 1, 4, 4), torch.zeros(len(leads), dtype=torch.long)


def brightest(*after):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), *after)


def shuffled_leads(count):
    return torch.linspace(0.05, 0.6, count)[torch.randperm(count, generator=torch.Generator().manual_seed(0))]


@pytest.fixture
def given_to_autoattack(monkeypatch):
    """The leads of the images that its first part gets."""
    leads, run_part = [], autoattack._run_part

    def watched(part, problem, *others):
        if part == "apgd-ce":
            leads.extend((problem.images[:, 0, 0, 0] - problem.images[:, 1, 0, 0]).tolist())
        return run_part(part, problem, *others)

    monkeypatch.setattr(autoattack, "_run_part", watched)
    return leads


def test_the_default_audit_gives_autoattack_every_survivor(given_to_autoattack):
    leads = shuffled_leads(300)  # more than one pool
    row = robench.audit(brightest(), leading_by(leads), eps=0.1, batch_size=64).iloc[0]
    survivors = sorted(leads[leads > 0.2].tolist())
    assert row["correct"] == len(survivors) and sorted(given_to_autoattack) == pytest.approx(survivors, abs=1e-6)


def test_a_fast_audit_widens_to_the_nearest_survivors_first(monkeypatch):
    leads, given = shuffled_leads(80), []
    propose = Pool.propose

    def watched(pool, stage, places, starts):
        if stage.name == "further random search":
            given.extend((pool.images[places, 0, 0, 0] - pool.images[places, 1, 0, 0]).tolist())
        return propose(pool, stage, places, starts)

    monkeypatch.setattr(Pool, "propose", watched)
    row = robench.audit(brightest(nn.Softmax(dim=1)), leading_by(leads), eps=0.1, fast=True).iloc[0]
    assert 0 < len(given) == row["self_check"]["autoattack_tried"] < row["correct"] / 2
    assert sorted(given) == pytest.approx(sorted(leads[leads > 0.2].tolist())[: len(given)], abs=1e-6)


def test_a_random_model_is_scored_on_draws_that_did_not_choose_its_images():
    """Every version of every image is right on half of all draws. The unluckiest of four only looks worse."""

    class Coin(nn.Module):
        def forward(self, images):
            salt = 1000 * images.detach().flatten(1).square().sum(dim=1)
            toss = (torch.rand(len(images)) + salt) % 1 - 0.5 + 1e-4 * images.flatten(1).sin().mean(dim=1)
            return torch.stack([toss, -toss], dim=1)

    images = torch.rand(300, 3, 2, 2, generator=torch.Generator().manual_seed(0))
    robench.audit(Coin(), (images, torch.arange(300) % 2), eps=0.1, fast=True, root=".")
    assert robench.records()["share_correct"].mean() == pytest.approx(0.5, abs=0.009)


def test_a_worst_case_is_unknown_where_queries_beat_a_gradient_that_works_without_a_bound():
    class Decoyed(nn.Module):
        """The first two channels decide nearby, unseen. Only the third has a gradient, and it decides far away."""

        def forward(self, images):
            means = images.mean((2, 3))
            margin = (means[:, 0] - means[:, 1]).detach() + (0.1 - means[:, 2]) * (0.02 + 9 * means[:, 2] ** 4)
            return torch.stack([margin, -margin], dim=1)

    row = robench.audit(torch.jit.script(Decoyed()), leading_by(shuffled_leads(40)), eps=0.1).iloc[0]
    verdicts = {check["name"]: check["verdict"] for check in row["checks"]}
    assert verdicts["unbounded attack fails"] == "pass" and verdicts["black-box beats white-box"] == "flag"
    assert row["unknown"]


def test_the_method_names_no_attack_that_got_no_image():
    network = small_cnn()
    all_fall, some_stay = (
        robench.audit(network, labelled_by(network, 8), eps=eps, fast=True).iloc[0] for eps in (0.5, 1e-4)
    )
    assert all_fall["correct"] == 0 and "APGD" not in all_fall["method"]
    assert some_stay["correct"] > 0 and "APGD and random search" in some_stay["method"]
