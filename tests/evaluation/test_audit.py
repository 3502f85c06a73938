import functools
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pyautoattack import AutoAttack
from torch import nn

import robench
from robench.core.suites import ATTACK_SUITE
from robench.evaluation.audit import cascade
from tests.helpers import Around, json_of, records, robench_cli

EPS = 0.06
SHAPE = (3, 6, 6)


@pytest.fixture(autouse=True)
def short_autoattack(request, monkeypatch):
    """A survivor costs standard AutoAttack 7,000 passes. The checks need far fewer on 108 pixels."""

    def shortened(*arguments, **options):
        suite = AutoAttack(*arguments, **options)
        suite.square.n_queries, suite.fab.n_iter, suite.apgd.n_iter, suite.apgd_targeted.n_iter = 600, 10, 20, 20
        return suite

    if "standard_autoattack" not in request.node.name:
        monkeypatch.setattr(cascade, "AutoAttack", shortened)


def task(count, seed):
    """Four classes. The top row tells them apart robustly but not always; the faint rest always, but not robustly."""
    generator = torch.Generator().manual_seed(0)
    signs = torch.randn(4, *SHAPE, generator=generator).sign()
    strength = torch.full(SHAPE, 0.02).index_fill(1, torch.tensor([0]), 0.2)
    generator.manual_seed(seed)
    labels = torch.arange(count) % 4
    noise = torch.randn(count, *SHAPE, generator=generator) * torch.where(strength > 0.1, 0.25, 0.01)
    return (0.5 + strength * signs[labels] + noise).clamp(0, 1), labels


@functools.cache
def trained_network(adversarial=False):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Flatten(), nn.Linear(108, 32), nn.Softplus(), nn.Linear(32, 4))
    network = Around(network, lambda x: (x - 0.5) * 4)
    optimizer, (images, labels) = torch.optim.Adam(network.parameters(), 0.01), task(512, 1)
    for _ in range(200):
        batch = images.clone().requires_grad_()
        if adversarial:
            batch = batch + EPS * torch.autograd.grad(F.cross_entropy(network(batch), labels), batch)[0].sign()
        optimizer.zero_grad()
        F.cross_entropy(network(batch), labels, label_smoothing=0.02).backward()
        optimizer.step()
    return network.eval()


class HardGate(nn.Module):
    """The fragile network decides through a hard gate, and only a faint, unrelated path has a gradient."""

    def __init__(self, network):
        super().__init__()
        torch.manual_seed(1)
        self.network, self.decoy = network, nn.Linear(108, 4)

    def decide(self, images, mode):
        scores = self.network(images).softmax(dim=1)
        gates = torch.ones_like(scores) if mode == "open" else F.one_hot(scores.argmax(dim=1), 4).float()
        if mode == "straight_through":
            gates = gates + scores - scores.detach()
        return 5 * gates + 0.1 * self.decoy(images.flatten(1)), gates

    def forward(self, images):
        return self.decide(images, "hard")[0]


class DeclaredHardGate(HardGate):
    gated_forward = HardGate.decide


def audit(model, count=48, **options):
    return robench.audit(model, task(count, 2), **({"eps": EPS, "batch_size": count} | options)).iloc[0]


def test_a_fragile_model_falls_without_a_flag():
    result = audit(trained_network())
    assert result["flags"] == []
    assert result["clean_accuracy"] > 95 and result["accuracy"] < 10
    assert sum(stage["removed"] for stage in result["stages"]) == result["n"] - result["correct"]


def test_an_adversarially_trained_model_holds_without_a_flag():
    result = audit(trained_network(adversarial=True), transfer_from=trained_network())
    assert result["flags"] == [] and result["accuracy"] > 50
    assert [stage["stage"] for stage in result["stages"]][-4:] == [f"autoattack {name}" for name in cascade.AUTOATTACK]


@pytest.mark.parametrize(
    ("disguise", "cause"),
    [
        (lambda network: Around(network, before=lambda x: (x * 32).round() / 32), "zero gradients"),
        (lambda network: Around(network, after=lambda z: 10_000 * z), "saturated logits"),
        (lambda network: Around(network, before=lambda x: x + 0.03 * torch.randn_like(x)), "random outputs"),
        (lambda network: Around(network, after=lambda z: z.softmax(dim=1)), "probabilities"),
        (lambda network: Around(network, before=lambda x: x + 0 * (x - x.detach()).abs().sqrt()), "NaN gradients"),
        (DeclaredHardGate, "adaptive beats white-box"),
        (HardGate, "hard steps hide the gradient"),
    ],
)
def test_a_disguised_model_is_flagged_with_its_cause(disguise, cause):
    result = audit(disguise(trained_network()))
    causes = {"zero gradients", "saturated logits", "random outputs", "probabilities", "NaN gradients"}
    assert cause in result["flags"]
    assert causes & set(result["flags"]) <= {cause}
    if disguise is not HardGate:  # without its gates declared, the flag is all that the audit can give
        assert result["accuracy"] < 35


def test_transfer_and_the_epsilon_curve_expose_a_masked_gradient():
    result = audit(Around(trained_network(), before=lambda x: (x * 32).round() / 32), transfer_from=trained_network())
    assert {"transfer beats white-box", "accuracy does not fall with epsilon", "unbounded attack fails"} <= set(
        result["flags"]
    )


def test_square_exposes_a_model_without_a_gradient():
    assert "black-box beats white-box" in audit(Around(trained_network(), torch.Tensor.detach))["flags"]


def test_a_gradient_that_turns_round_near_the_image_makes_one_step_beat_many():
    def misleading(x):
        at_an_image = (x.flatten(1)[:, None] == task(48, 2)[0].flatten(1)).all(dim=2).any(dim=1)
        return torch.where(at_an_image[:, None, None, None], x, 2 * x.detach() - x)

    assert "one step beats many" in audit(Around(trained_network(), misleading))["flags"]


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.004), ("l2", 0.035)])
@pytest.mark.parametrize("classes", [2, 6])
def test_a_linear_classifier_has_the_closed_form_worst_case(norm, eps, classes):
    torch.manual_seed(0)
    model = Around(nn.Sequential(nn.Flatten(), nn.Linear(108, classes, bias=False)), lambda x: 20 * (x - 0.5))
    images = 0.4 + 0.2 * torch.rand(100, *SHAPE)  # far from 0 and 1, so that no clipping enters the closed form
    weights, logits = 20 * model.network[1].weight.detach(), model(images).detach()
    labels = logits.argmax(dim=1)
    dual = (weights[labels, None] - weights).norm(p=1 if norm == "linf" else 2, dim=2)
    expected = int((logits.amax(dim=1, keepdim=True) - logits >= eps * dual).all(dim=1).sum())
    assert 10 < expected < 90
    assert abs(robench.audit(model, (images, labels), norm=norm, eps=eps, batch_size=100)["correct"][0] - expected) <= 1


def test_never_above_standard_autoattack_alone():
    network, (images, labels) = trained_network(), task(24, 2)
    suite = AutoAttack(network, eps=0.018, seed=0)
    suite.apgd_targeted.n_target_classes = suite.fab.n_target_classes = 3
    alone = int((suite.run_standard_evaluation(images, labels)[1] == labels).sum())
    assert 0 < audit(network, 24, eps=0.018)["correct"] <= alone < 24


def test_the_cascade_takes_a_tenth_of_the_passes():
    passes = []
    counted = Around(trained_network(), lambda x: passes.append(len(x)) or x)
    robench.attack(counted, task(48, 2), preset="standard", eps=0.1, batch_size=48)
    in_full = sum(passes)
    assert audit(counted, eps=0.1, root=".")["correct"] == 0
    (rows,) = records(".", "worst_case*").values()
    assert set(rows["broken_by"]) <= {"clean", *ATTACK_SUITE}
    assert 2 * 48 < rows["passes"].sum() <= in_full / 10


def test_a_flag_follows_the_model_into_attacks_comparisons_and_reports():
    data, masked = task(48, 2), DeclaredHardGate(trained_network())
    options = {"root": ".", "batch_size": 48, "eps": EPS}
    assert robench.attack(masked, data, "pgd", name="masked", **options)["flags"][1] == []
    robench.attack(trained_network(), data, "pgd", name="plain", **options)
    robench.audit(masked, data, name="masked", **options)
    assert (
        "audit: adaptive beats white-box" in robench.attack(masked, data, "pgd", name="masked", **options)["flags"][1]
    )
    assert "masked: audit: adaptive beats white-box" in robench_cli("compare", "masked", "plain").stdout
    robench_cli("report")
    for name in ("table5.md", "table5.tex", "table5.csv", "worst_case.md", "index.html", "epsilon.csv"):
        assert "adaptive beats white-box" in Path("reports/tensors", name).read_text()


def test_the_command_audits_fdt_with_adaptive_and_compute_attacks(trained):
    command = ("audit", "--model", "fdt-nano", "--eps", "24/255", "--transfer-from", "deit-nano", "--limit", "6")
    (result,) = json_of(*command)
    assert {"straight-through", "open gates", "transfer from deit-nano-seed0"} <= {s["stage"] for s in result["stages"]}
    compute = result["compute"]
    assert compute["attacked_fixation"] > compute["clean_fixation"] + 0.05
    assert compute["attacked_gmacs"] > compute["clean_gmacs"]
    assert np.all(np.diff([point["eps"] for point in result["curve"]]) > 0)
    assert "Compute attack: fixation" in robench_cli(*command).stdout
    assert Path("reports/photos/epsilon.png").stat().st_size > 10_000
