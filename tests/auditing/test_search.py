"""Each step of the audit's search and self-check finds what the steps before it miss."""

import functools

import pytest
import torch
from torch import nn

import robench
from benchmarks.yardsticks import Counted
from robench.attacks.attacked_model import AttackedModel
from robench.attacks.built_in import autoattack
from robench.attacks.definition import ATTACKS, Problem
from robench.attacks.search.bounded import BoundedSearch
from robench.core.threat import Threat
from tests.auditing.test_audit import task, trained_network

pytestmark = pytest.mark.usefixtures("short_autoattack")


class Rugged(nn.Module):
    """A margin of random waves, which has many local minima within the bound."""

    def __init__(self):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.register_buffer("frequencies", 10 * torch.randn(12, 40, generator=generator))

    def forward(self, images):
        margin = 19 + torch.sin(images.flatten(1) @ self.frequencies).sum(dim=1)
        return torch.stack([margin, torch.zeros_like(margin)], dim=1)


@functools.cache
def broken_by_search(patience, final_restarts):
    images = torch.rand(200, 3, 2, 2, generator=torch.Generator().manual_seed(0))
    labels = torch.zeros(200, dtype=torch.long)
    problem = Problem(AttackedModel(Rugged(), images.device), images, labels, 2, seed=0)
    found = ATTACKS["search"].propose(problem, {"eps": 0.06, "patience": patience, "final_restarts": final_restarts})
    return int((Rugged()(found).argmax(dim=1) == 1).sum())


def test_the_rounds_break_what_the_first_look_leaves():
    assert broken_by_search(1, 0) >= broken_by_search(0, 0) + 10


def test_the_restarts_break_what_the_rounds_leave():
    assert broken_by_search(1, 48) > broken_by_search(1, 0)


def test_the_self_check_goes_on_to_more_images_while_it_breaks_any_and_then_calls_autoattack(monkeypatch):
    data = task(60, 2)
    thorough = robench.audit(trained_network(adversarial=True), data, eps=0.11).iloc[0]
    monkeypatch.setattr(BoundedSearch, "_attack", lambda *_, **__: None)
    row = robench.audit(trained_network(adversarial=True), data, eps=0.11, fast=True).iloc[0]
    check = row["self_check"]
    assert check["apgd_tried"] > check["apgd_broke"] > 10 and check["autoattack_tried"]
    assert check["widened_because"] == ["apgd got further than the search"] and row["correct"] == thorough["correct"]


def test_a_sound_model_needs_no_autoattack_and_few_calls():
    counted = Counted(trained_network(adversarial=True))
    row = robench.audit(counted, task(200, 2), eps=0.08, fast=True).iloc[0]
    assert row["self_check"]["autoattack_tried"] == 0 < row["correct"] and counted.calls < 500


def test_square_gives_up_only_on_images_that_its_whole_budget_would_not_break(monkeypatch):
    monkeypatch.setattr(autoattack, "REVIEWED_EVERY", 25)
    monkeypatch.setattr(autoattack, "FIRST_REVIEW", 100)
    network, (images, labels) = trained_network(adversarial=True), task(60, 2)
    outcomes = []
    for gives_up in (False, True):
        problem = Problem(AttackedModel(network, images.device), images, labels, 4, seed=0)
        found = autoattack.run_square(problem, Threat("linf", 0.1), 500, gives_up=gives_up)
        outcomes.append(((network(found).argmax(dim=1) == labels).tolist(), problem.counts["queries"].sum()))
    (whole, all_queries), (shortened, fewer_queries) = outcomes
    assert all(survived for survived, survives in zip(whole, shortened, strict=True) if survives)
    assert 5 < sum(whole) < 55 and fewer_queries < 0.6 * all_queries
