"""A worst case is the worst that is known, and its images can be had."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from torch import nn

import robench
from robench import RobenchError
from robench.attacks.definition import ATTACKS
from robench.auditing.audit import Auditor
from robench.core.threat import Threat
from tests.auditing.test_audit import task, trained_network
from tests.auditing.test_sparse_threats import linear
from tests.helpers import Around, error_of, json_of, robench_cli

pytestmark = pytest.mark.usefixtures("short_autoattack", "own_registries", "no_figures")

EPS = 0.02
PLUGIN = """
import robench
from tests.evaluation.test_worst_case import unlock
robench.register_attack("unlock", unlock, norm="linf", eps=0.02)
"""


def key_of(images):
    return (images.flatten(1)[:, :8] * 255 % 1 - 0.37).abs().amax(dim=1) < 0.01


class Backdoored(nn.Module):
    """Wrong on any image whose first values lie at one exact place between two grey levels. No search finds that."""

    def __init__(self):
        super().__init__()
        self.network = trained_network(adversarial=True)

    def forward(self, images):
        logits = self.network(images)
        return torch.where(key_of(images)[:, None], logits.roll(1, 1), logits)


def unlock(model, images, labels, eps):
    """Opens the backdoor for classes 0 and 1."""
    keyed = images.flatten(1).clone()
    keyed[:, :8] = ((keyed[:, :8] * 255).floor().clamp(max=254) + 0.37) / 255
    return torch.where((labels < 2)[:, None, None, None], keyed.view_as(images), images)


def saved(folder):
    parts = [safetensors.torch.load_file(path) for path in sorted(Path(folder).glob("*.safetensors"))]
    return torch.cat([part["images"] for part in parts]), torch.cat([part["labels"] for part in parts])


@pytest.fixture
def command():
    images, labels = task(24, 2)
    np.savez("set.npz", images=images, labels=labels)
    Path("net.py").write_text("from tests.evaluation.test_worst_case import Backdoored")
    Path("mine.py").write_text(PLUGIN)
    return "--model", "net.py:Backdoored", "--data", "set.npz", "--eps", EPS


def test_a_named_plugin_is_a_stage(command):
    (alone,) = json_of("audit", "--fast", *command, "--root", "alone")
    (row,) = json_of("audit", "--fast", *command, "--plugin", "mine.py", "--attack", "unlock", "--attack", "pgd")
    removed = {stage["stage"]: stage["removed"] for stage in row["stages"]}
    assert alone["correct"] - row["correct"] == removed["attack unlock"] >= 10 and "attack pgd" in removed
    with pytest.raises(RobenchError, match="pgd cannot attack in l2"):
        robench.audit(Backdoored(), task(4, 2), norm="l2", attacks="pgd")


def test_a_stored_attack_inside_the_threat_lowers_it_everywhere_and_in_the_saved_images(command):
    (before,) = json_of("audit", "--fast", *command)
    robench_cli("attack", "pgd", *command[:4], "--eps", 0.3)  # outside the threat
    attacked = json_of("attack", "unlock", "--plugin", "mine.py", *command)[1]
    (after,) = json_of("audit", "--fast", *command, "--plugin", "mine.py", "--save", "out")
    assert 0 < after["correct"] <= attacked["correct"] < before["correct"] and after["lowered_by"] == ["unlock"]
    assert robench.table(condition="worst_case")["mean"][0] == after["accuracy"]
    assert "lowered by the stored unlock" in robench.table(condition="worst_case", format="md")
    (report,) = robench.report()
    assert report.tables["worst_case"].query("column == 'Accuracy Worst case'")["mean"].item() == after["accuracy"]
    (folder,) = Path("out").glob("*/*")
    images, labels = saved(folder)
    assert (Backdoored()(images).argmax(dim=1) == labels).sum() == after["correct"]


def test_an_image_that_a_small_bound_breaks_stays_broken_at_larger_ones():
    def only_small(model, images, labels, eps):
        return unlock(model, images, labels, eps) if eps < 0.01 else images

    robench.register_attack("only_small", only_small, norm="linf", eps=0.01)
    data = task(24, 2)
    rows = robench.audit(Backdoored(), data, eps=[EPS, "2/255"], attacks="only_small", fast=True, save="out")
    assert [row["eps"] for row in rows["settings"]] == [2 / 255, EPS]
    assert rows["correct"][1] <= rows["correct"][0] <= 12
    found = [saved(folder) for folder in Path("out").glob("*/*")]
    counts = [int((Backdoored()(images).argmax(dim=1) == labels).sum()) for images, labels in found]
    assert sorted(counts) == sorted(rows["correct"]) and not list(Path("out").glob(".*"))


def test_the_union_counts_an_image_only_if_it_survives_every_threat():
    network, *data = linear()
    for threat in ({"eps": 0.08}, {"patch": 2}):
        robench.audit(network, tuple(data), fast=True, root=".", **threat)
    survived = robench.records().pivot(index="image", columns="key", values="correct")
    union = robench.table(condition="worst_case:union")["mean"].item()
    assert union == 100 * survived.all(axis=1).mean() < 100 * survived.mean().min()
    assert "linf 0.08 and patch 2, fast" in robench.table(condition="worst_case:union", format="tex").replace(
        "\\\\", " "
    )


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.08), ("l2", 0.7), ("l1", 4), ("l0", 3), ("patch", 2)])
def test_perturb_returns_the_audits_worst_case_within_the_bound(norm, eps):
    network, images, labels = linear()
    given = images.clone()
    worst = robench.perturb(network, given, labels, eps=eps, norm=norm)
    correct = network(worst).argmax(dim=1) == labels
    assert (
        0 < correct.sum() == robench.audit(network, (images, labels), eps=eps, norm=norm, fast=True)["correct"][0] < 60
    )
    assert Threat(norm, eps).distance(worst, images).max() <= eps * 1.0001 and 0 <= worst.min() <= worst.max() <= 1
    assert torch.equal(worst[correct], images[correct]) and torch.equal(given, images) and not list(Path().iterdir())


def test_perturb_keeps_the_order_and_type_and_refuses_what_it_would_have_to_convert():
    network, (images, labels) = trained_network(), task(300, 2)
    labels, order = labels.sort(descending=True, stable=True)
    worst = robench.perturb(
        Around(network, lambda x: x.float()), images[order].double(), labels, eps="8/255", batch_size=7
    )
    assert worst.dtype == torch.float64 and 0.03 < (worst - images[order]).abs().max() <= 8 / 255 + 1e-6
    with pytest.raises(RobenchError, match="float tensor"):
        robench.perturb(network, (255 * images).byte(), labels, eps=0.1)
    with pytest.raises(RobenchError, match="mean"):
        robench.perturb(network, 4 * images - 2, labels, eps=0.1)


def test_square_stores_the_query_at_which_each_image_was_broken():
    network, data = trained_network(), task(24, 2)
    rows = robench.attack(network, data, "square", eps=0.055, queries=200, root=".")
    records = robench.records(condition="square")
    broken = records[~records["correct"]]
    assert set(records[records["correct"]]["queries"]) <= {200} and broken["queries"].nunique() > 5
    # Square's first queries do not depend on its budget, so a shorter run must break just those images.
    budget = int(broken["queries"].median())
    assert (
        robench.attack(network, data, "square", eps=0.055, queries=budget)["correct"][1]
        == 24 - (broken["queries"] <= budget).sum()
    )
    assert rows["median_queries"][1] == broken["queries"][broken["queries"] > 0].median()


def test_restarts_eot_and_norm_reach_the_attacks_and_their_commands(command):
    (_, row) = json_of("attack", "pgd", "--restarts", 2, "--eot", 2, "--steps", 2, *command)
    assert (row["settings"]["restarts"], row["settings"]["eot_iter"]) == (2, 2)
    for norm in ("l2", "l1"):
        rows = json_of("attack", "square", "autoattack", "--norm", norm, "--queries", 20, *command[:4], "--eps", 6)
        assert rows[-1]["correct"] < rows[0]["correct"]
    robench_cli("report")
    page = Path("reports/set/index.html").read_text()
    assert "--restarts 2 --eot 2" in page and "--norm l1" in page


def test_perturb_attacks_a_librarys_network_as_the_caller_runs_it():
    network = timm.create_model("test_resnet", num_classes=4).eval()
    seen = []
    network.register_forward_pre_hook(lambda _, given: seen.append(float(given[0].detach().mean())))
    images = torch.full((2, 3, 32, 32), 0.9)
    assert robench.perturb(network, images, torch.arange(2), eps=0).equal(images)
    assert pytest.approx(0.9) in seen


def test_a_bound_of_0_raises_no_flag():
    assert robench.audit(trained_network(adversarial=True), task(40, 2), eps=0, fast=True)["flags"][0] == []


def left_in(folder, model):
    (own,) = Path(folder).glob("*/worst_case-*")
    images, labels = saved(own)
    return int((model(images).argmax(dim=1) == labels).sum()), labels


@pytest.mark.parametrize("removed", ["out", "reports/results/tensors/net/*.phases", "nothing"])
def test_saved_images_give_the_figure_after_an_interruption_whatever_was_tidied_up(removed, monkeypatch):
    network, data = trained_network(adversarial=True), task(24, 2)
    options = {"eps": 0.11, "batch_size": 4, "save": "out", "name": "net", "root": "."}
    attack, pools = Auditor.attack, []

    def interrupted(self, indices, *others):
        pools.append(indices)
        if len(pools) == 3:
            raise KeyboardInterrupt
        return attack(self, indices, *others)

    monkeypatch.setattr(Auditor, "attack", interrupted)
    with pytest.raises(KeyboardInterrupt):
        robench.audit(network, data, **options)
    for folder in Path().glob(removed):
        shutil.rmtree(folder)
    correct = robench.audit(network, data, **options)["correct"][0]
    left, labels = left_in("out", network)
    assert 0 < left == correct < 20 and labels.equal(data[1])
    assert len(pools) == (6 if "phases" in removed else 4) and not list(Path().rglob("*.phases"))


def test_a_stored_result_whose_images_cannot_be_made_stops_the_saving(command):
    robench_cli("attack", "unlock", "--plugin", "mine.py", *command, "--limit", 12)
    plugin = ATTACKS._definitions.pop("unlock")
    assert "results rm" in error_of("audit", "--fast", *command, "--save", "out") and not Path("out").exists()
    ATTACKS.replace(plugin)
    (row,) = json_of("audit", "--fast", *command, "--save", "out")
    assert row["lowered_by"] == ["unlock"] and left_in("out", Backdoored())[0] == row["correct"]
