import copy
import functools
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pyautoattack import AutoAttack
from scipy import stats
from torch import nn

import robench
from benchmarks.yardsticks import Counted
from robench.attacks.attacked_model import AttackedModel, SearchModel
from robench.attacks.built_in.autoattack import STANDARD_PARTS
from robench.attacks.search.bounded import BoundedSearch
from robench.attacks.search.smallest import DENSE, SmallestSearch
from robench.attacks.surrogates.trials import Trials
from robench.core.flags import MISSES
from robench.core.threat import Threat
from robench.data.preprocessing import Preprocessing
from robench.evaluation.recorder import Recorder
from robench.runtime.classifier import Classifier
from tests.auditing.disguises import DISGUISES, disguised
from tests.helpers import Around, assert_same_records, json_of, records, robench_cli

EPS = 0.06
SHAPE = (3, 6, 6)


pytestmark = pytest.mark.usefixtures("short_autoattack")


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


def outside_torch():
    first, last = (trained_network().network[index].requires_grad_(False) for index in (1, 3))

    def logits(images):
        hidden = (4 * images.detach().flatten(1).numpy() - 2) @ first.weight.numpy().T + first.bias.numpy()
        return torch.from_numpy(np.logaddexp(0, hidden) @ last.weight.numpy().T + last.bias.numpy())

    return Around(nn.Identity(), logits)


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
    assert [stage["stage"] for stage in result["stages"]][-4:] == [f"autoattack {name}" for name in STANDARD_PARTS]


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
    assert result["accuracy"] < 35
    assert (
        bool(result["repair"]) == (cause not in ("random outputs", "adaptive beats white-box"))
        or disguise is DeclaredHardGate
    )


def test_transfer_and_the_epsilon_curve_expose_a_masked_gradient():
    result = audit(Around(trained_network(), before=lambda x: (x * 32).round() / 32), transfer_from=trained_network())
    assert {"transfer beats white-box", "accuracy does not fall with epsilon", "unbounded attack fails"} <= set(
        result["flags"]
    )


def test_where_no_repair_works_square_gives_an_upper_bound_and_the_output_says_so():
    Path("net.py").write_text("from tests.auditing.test_audit import outside_torch as build")
    images, labels = task(24, 2)
    np.savez("set.npz", images=images, labels=labels)
    command = "audit", "--fast", "--eps", 0.01, "--model", "net.py:build", "--data", "set.npz"
    assert "Worst case: unknown, at most" in robench_cli(*command).stdout
    (result,) = json_of(*command)
    assert result["repair"] is None and result["self_check"]["autoattack_tried"] >= result["correct"] > 0
    assert "black-box beats white-box" in audit(outside_torch())["flags"]
    assert "upper bound" in robench.radius(outside_torch(), (images, labels))["flags"][0][0]


def test_a_gradient_that_turns_round_near_the_image_makes_one_step_beat_many():
    def misleading(x):
        at_an_image = (x.flatten(1)[:, None] == task(48, 2)[0].flatten(1)).all(dim=2).any(dim=1)
        return torch.where(at_an_image[:, None, None, None], x, 2 * x.detach() - x)

    assert "one step beats many" in audit(Around(trained_network(), misleading))["flags"]


@pytest.mark.parametrize(("norm", "eps", "classes"), [("linf", 0.004, 2), ("linf", 0.002, 30), ("l2", 0.035, 6)])
def test_a_linear_classifier_has_the_closed_form_worst_case_and_radii(norm, eps, classes):
    torch.manual_seed(0)
    model = Around(nn.Sequential(nn.Flatten(), nn.Linear(108, classes, bias=False)), lambda x: 20 * (x - 0.5))
    images = 0.4 + 0.2 * torch.rand(100, *SHAPE)  # far from 0 and 1, so that no clipping enters the closed form
    weights, logits = 20 * model.network[1].weight.detach(), model(images).detach()
    labels = logits.argmax(dim=1)
    dual = (weights[labels, None] - weights).norm(p=1 if norm == "linf" else 2, dim=2)
    radii = ((logits.amax(dim=1, keepdim=True) - logits) / dual).nan_to_num(torch.inf).amin(dim=1).numpy()
    assert 3 < (radii > eps).sum() < 90
    assert (
        robench.audit(model, (images, labels), norm=norm, eps=eps, fast=classes > 2)["correct"][0]
        == (radii > eps).sum()
    )
    found = robench.radius(model, (images, labels), norm=norm, root=".").iloc[0]
    np.testing.assert_allclose(robench.records()["radius"], radii, rtol=2e-3, atol=1e-6)
    assert found["median_low"] < found["median_radius"] == pytest.approx(np.median(radii), rel=2e-3)
    np.testing.assert_allclose(
        found["curve"], [[0, 100], *zip(np.sort(radii), range(99, -1, -1), strict=True)], 2e-3, 1e-6
    )


def test_never_above_standard_autoattack_alone():
    network, (images, labels) = trained_network(), task(24, 2)
    suite = AutoAttack(network, eps=0.018, seed=0)
    suite.square.n_queries, suite.fab.n_iter = 500, 20
    suite.apgd_targeted.n_target_classes = suite.fab.n_target_classes = 3
    alone = int((suite.run_standard_evaluation(images, labels)[1] == labels).sum())
    assert 0 < audit(network, 24, eps=0.018, fast=True)["correct"] <= alone < 24


def test_the_passes_that_an_audit_reports_are_those_that_the_model_saw():
    counted = Counted(copy.deepcopy(trained_network(adversarial=True)))
    result = audit(counted, fast=True)
    assert result["passes"] == pytest.approx(counted.passes, rel=0.02)
    assert result["self_check"]["autoattack_tried"] < result["correct"] / 3


@pytest.mark.parametrize("name", DISGUISES)
def test_a_repair_finds_what_the_undisguised_model_loses(name):
    def broken(network):
        classifier = Classifier(network, Preprocessing())
        outcomes = Trials(classifier, 4, images[:12]).run()
        repair = next((each.surrogate for each in outcomes if each.is_clearly_better), None)
        guide = AttackedModel(repair or classifier, images.device)
        search = BoundedSearch(SearchModel(guide, 100), Threat("linf", 20 / 255), images, labels)
        search.first_look()
        return int(search.broken.sum()), repair

    network, images = copy.deepcopy(trained_network(adversarial=True)).requires_grad_(False), task(100, 2)[0]
    labels = network(images).argmax(dim=1)
    (expected, needless), (found, repair) = broken(network), broken(disguised(network, name))
    assert needless is None and expected > 15 and abs(found - expected) <= 2
    assert bool(repair) == (name != "large logits")


def test_a_repair_that_a_model_does_not_survive_is_named(monkeypatch, caplog):
    monkeypatch.setattr("robench.attacks.surrogates.tracing.tied", lambda values, _: values.view(-1, 7, 11))
    assert audit(disguised(trained_network(), "rounding"), 12, fast=True)["repair"]
    assert re.search(r"cannot be attacked through the identity .*: shape .* is invalid", caplog.text)


def test_a_fast_audit_widens_when_its_search_is_weak(monkeypatch):
    thorough = audit(trained_network(adversarial=True), eps=20 / 255)
    monkeypatch.setattr(BoundedSearch, "_attack", lambda *_, **__: None)
    result = audit(trained_network(adversarial=True), eps=20 / 255, fast=True)
    assert result["self_check"]["widened_because"] and result["correct"] <= thorough["correct"] + 1


@pytest.mark.usefixtures("short_autoattack")
@pytest.mark.parametrize("measure", [functools.partial(robench.audit, eps=EPS), robench.radius])
def test_an_interrupted_search_repeats_no_finished_pool(measure, monkeypatch):
    monkeypatch.setattr("robench.auditing.under_test.FEWEST_POOLED", 8)
    monkeypatch.setattr("robench.auditing.under_test.BATCHES_POOLED", 2)
    measure = functools.partial(measure, trained_network(adversarial=True), task(24, 2), batch_size=4, name="net")
    measure(root="whole")
    add, pools = Recorder.add, []

    def interrupted(self, indices, rows):
        pools.append(list(indices))
        if len(pools) == 2:
            raise KeyboardInterrupt
        add(self, indices, rows)

    monkeypatch.setattr(Recorder, "add", interrupted)
    with pytest.raises(KeyboardInterrupt):
        measure(root="resumed")
    measure(root="resumed")
    assert len(pools) == 4 and pools[1] == pools[2] and len({index for pool in pools for index in pool}) == 24
    assert_same_records(records("whole"), records("resumed"))
    assert not list(Path("resumed").rglob("*.pieces"))


def test_radii_are_compared_pair_by_pair_and_reported():
    data, robust = task(40, 2), trained_network(adversarial=True)
    for name, model in {"plain": trained_network(), "robust": robust, "hidden": disguised(robust, "rounding")}.items():
        robench.radius(model, data, name=name, root=".")
    radii = {name: rows["radius"].to_numpy() for name, rows in robench.records().groupby("model")}
    np.testing.assert_allclose(radii["hidden"], radii["robust"], atol=1.1 / 255)
    (row,), expected = robench.compare("robust", "plain").itertuples(), stats.ttest_rel(radii["robust"], radii["plain"])
    assert (row.images_low, row.images_high) == pytest.approx(tuple(expected.confidence_interval()))
    assert row.better == "robust" and f"{255 * row.first:.3g}/255" in robench_cli("compare", "robust", "plain").stdout
    own = robench.radius(disguised(robust, "rounding"), data, own_gradients=True).iloc[0]
    assert own["flags"] and own["median_radius"] > 1.2 * np.median(radii["robust"])
    (report,) = robench.report()
    medians = report.tables["radii"].query("column == 'Median'").set_index("model")["mean"]
    assert medians["plain"] == pytest.approx(np.median(radii["plain"])) and Path("reports/tensors/radius.png").exists()


@pytest.mark.parametrize("gated", [False, True])
def test_the_radius_goes_on_from_a_stored_search_with_own_gradients(gated, monkeypatch):
    network = DeclaredHardGate(trained_network()) if gated else trained_network()
    measure = functools.partial(robench.radius, network, task(12, 2), name="net")
    monkeypatch.setattr(Trials, "run", lambda *_, **__: [])
    monkeypatch.setattr("robench.attacks.search.smallest.DENSE", replace(DENSE, attempts=DENSE.attempts[:1]))
    searches, press = [], SmallestSearch.refine
    monkeypatch.setattr(SmallestSearch, "refine", lambda self: searches.append(1) or press(self))
    alone = measure(root="alone").iloc[0]
    needed = len(searches)
    measure(root="both", own_gradients=True)
    after = measure(root="both").iloc[0]
    assert len(searches) == 2 * needed and after["key"] == alone["key"]
    rows = [robench.records(root=root).set_index("key").loc[after["key"]] for root in ("alone", "both")]
    for column in ("image", "radius", "fell_to", "lost"):
        np.testing.assert_array_equal(*(each[column] for each in rows))
    measure(root="both", fresh=True)
    assert len(searches) == 3 * needed and robench.records(root="both")["key"].nunique() == 2


@pytest.mark.parametrize("measure", [functools.partial(robench.audit, eps=EPS, fast=True), robench.radius])
def test_the_time_left_shows_from_the_first_check_and_follows_the_passes(measure, monkeypatch, caplog):
    counted = Counted(trained_network(adversarial=True))
    monkeypatch.setattr("tqdm.std.time", lambda: float(counted.passes))  # a second for each pass
    with caplog.at_level("INFO", "robench"):
        measure(counted, task(48, 2))
    shares = [int(share) for share in re.findall(r"(\d+)%, about \S+ left", caplog.text)]
    assert shares[0] <= 1 and 25 < shares[-1] < 100 and len(shares) > 20


@pytest.mark.parametrize(("seconds_a_pass", "warnings"), [(0.01, 0), (1, 1)])
def test_a_long_audit_says_so_once_and_early(seconds_a_pass, warnings, monkeypatch, caplog):
    counted, said_at = Counted(trained_network(adversarial=True)), []
    monkeypatch.setattr(
        "robench.core.progress.time", SimpleNamespace(monotonic=lambda: seconds_a_pass * counted.passes)
    )
    monkeypatch.setattr("robench.core.progress.log.warning", lambda *_: said_at.append(counted.passes))
    audit(counted, fast=True)
    assert len(said_at) == warnings and all(passes < 30 for passes in said_at)


def test_a_flag_follows_the_model_into_attacks_comparisons_and_reports():
    data, masked = task(48, 2), DeclaredHardGate(trained_network())
    options = {"root": ".", "batch_size": 48, "eps": EPS}
    assert robench.attack(masked, data, "pgd", name="masked", **options)["flags"][1] == [MISSES]
    robench.attack(trained_network(), data, "pgd", name="plain", **options)
    robench.audit(masked, data, name="masked", **options)
    assert (
        "audit: adaptive beats white-box" in robench.attack(masked, data, "pgd", name="masked", **options)["flags"][1]
    )
    assert "masked: audit: adaptive beats white-box" in robench_cli("compare", "masked", "plain").stdout
    robench_cli("report", "--paper")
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
    assert "Compute attack: the share of patches" in robench_cli(*command).stdout
    assert Path("reports/photos/epsilon.png").stat().st_size > 10_000
