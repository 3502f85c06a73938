import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import robench
from robench.core.condition import CLEAN, CORRUPTION_SUITE, FAMILIES, SEVERITIES, Condition
from robench.results.metadata import ModelInfo
from tests.helpers import (
    Around,
    attack_condition,
    corruption_condition,
    first_right,
    labelled_by,
    robench_cli,
    run_info,
    small_cnn,
    store_result,
)

OPTIONS = ("--model", "net.py:small_cnn", "--data", "set.npz")


@pytest.fixture(autouse=True)
def three_quarters_right():
    images, labels = labelled_by(small_cnn(), 40)
    labels[:10] = (labels[:10] + 1) % 4
    np.savez("set.npz", images=images, labels=labels)
    Path("net.py").write_text("from tests.helpers import small_cnn")


def test_a_failed_gate_prints_the_rows_names_the_one_that_failed_and_exits_with_3():
    robench_cli("evaluate", *OPTIONS, "--fail-under", 75, "--fail-on-flag")
    failed = robench_cli("attack", "fgsm", "--eps", 0.2, *OPTIONS, "--fail-under", 75, fails=True)
    assert failed.exit_code == 3 and "30/40" in failed.stdout
    assert "fgsm" in (line := failed.stderr.splitlines()[-1]) and "clean" not in line
    for mistake in ("0.75", "101", "high"):
        assert robench_cli("evaluate", *OPTIONS, "--fail-under", mistake, fails=True).exit_code == 1


@pytest.mark.usefixtures("short_autoattack")
def test_a_flag_and_an_unknown_worst_case_do_not_pass():
    network = small_cnn()
    with pytest.raises(robench.GateFailed, match="flagged") as failure:
        robench.evaluate(lambda x: network(x).softmax(dim=1), "set.npz", fail_on_flag=True)
    assert failure.value.rows["correct"][0] == 30
    with pytest.raises(robench.GateFailed, match="unknown"):
        robench.audit(lambda x: network(x).detach().numpy(), "set.npz", eps=1e-4, limit=4, fail_under=0)


@pytest.mark.parametrize(("attacked", "status"), [(30, 3), (48, 0), (70, 0)])
def test_only_a_significant_drop_fails_a_comparison(attacked, status):
    for name, count in {"old": 50, "new": attacked}.items():
        store_result(".", name, CLEAN, first_right(90))
        store_result(".", name, attack_condition("pgd"), first_right(count))
    result = robench_cli("compare", "new", "old", "--fail-if-worse", fails=bool(status))
    assert result.exit_code == status and "pgd" in result.stdout


def store_pair(conditions=(CLEAN,), right=90):
    for name in ("old", "new"):
        for condition in conditions:
            store_result(".", name, condition, first_right(right))


def why_it_fails(**options):
    with pytest.raises(robench.GateFailed) as failure:
        robench.compare("new", "old", fail_if_worse=True, **options)
    return str(failure.value)


@pytest.mark.parametrize(("has_it", "lacks_it"), [("old", "new"), ("new", "old")])
def test_a_cell_that_only_one_side_has_fails_a_comparison(has_it, lacks_it):
    store_pair([CLEAN, corruption_condition("fog", 1)])
    robench.compare("new", "old", fail_if_worse=True)
    store_result(".", has_it, corruption_condition("fog", 5), first_right(80))
    assert f"fog 5 of {lacks_it} is not measured" in why_it_fails()
    assert len(robench.compare("new", "old")) == 2  # without the gate, it shows what there is


def test_every_seed_must_have_every_cell():
    for name in ("old", "new"):
        for seed in (0, 1):
            store_result(".", run_info(name, seed=seed), CLEAN, first_right(90))
            if (name, seed) != ("new", 1):
                store_result(".", run_info(name, seed=seed), attack_condition("pgd"), first_right(50))
    assert "pgd of new-seed1 is not measured" in why_it_fails()


def test_results_of_earlier_weights_and_damaged_ones_do_not_count():
    store_pair([CLEAN, attack_condition("pgd")])
    (path,) = Path("reports/results/set/new").glob("pgd-*")
    intact = path.read_bytes()
    path.write_bytes(intact[:50])
    assert "pgd of new is not measured" in why_it_fails() and "damaged" in why_it_fails()
    path.write_bytes(intact)
    store_result(".", ModelInfo("new", digest="retrained"), CLEAN, first_right(90))
    assert "pgd of new is outdated" in why_it_fails()


def test_the_gate_tests_the_cells_on_every_sample():
    """A plain comparison takes the sample with most conditions, on which the two are level."""
    store_pair([CLEAN, attack_condition("fgsm"), attack_condition("bim")])
    for name, right in {"old": 40, "new": 5}.items():
        store_result(".", name, attack_condition("pgd"), first_right(right, 50), images="fewer")
    assert "pgd" not in set(robench.compare("new", "old")["condition"])
    assert re.search(r"pgd \(50 images.*: -70", why_it_fails())


@pytest.mark.parametrize("flagged", ["new", "old"])
def test_a_number_that_cannot_be_trusted_fails_a_comparison(flagged):
    store_pair([CLEAN, attack_condition("pgd")])
    store_result(".", flagged, CLEAN, first_right(90), flags=["probabilities"])  # which leaves a clean accuracy right
    robench.compare("new", "old", fail_if_worse=True)
    store_result(".", flagged, attack_condition("pgd"), first_right(90), flags=["zero gradients"])
    assert f"pgd of {flagged}: it is flagged" in why_it_fails()


def test_a_model_that_names_one_class_does_not_pass_on_unbalanced_data():
    images, labels = torch.rand(40, 3, 4, 4), (torch.arange(40) < 2).long()
    with pytest.raises(robench.GateFailed, match="one class") as failure:
        robench.evaluate(
            lambda x: torch.tensor([2.0, -1]) + x.mean((1, 2, 3))[:, None], (images, labels), fail_under=90
        )
    assert failure.value.rows["accuracy"].tolist() == [95]


def test_an_attack_that_stood_still_does_not_pass():
    network = small_cnn()
    stepped = Around(network, before=lambda x: (1e4 * x).round() / 1e4)
    with pytest.raises(robench.GateFailed, match=r"fgsm.*cannot be trusted") as failure:
        robench.attack(stepped, labelled_by(network), "fgsm", eps=0.3, fail_under=50)
    assert failure.value.rows["accuracy"].tolist() == [100, 100]


def test_all_corruptions_of_a_set_that_has_only_some_do_not_pass(trained):
    robench_cli("data", "build", "corrupted", "--corruption", "brightness", "--severity", 1, "--workers", 0)
    robench.corrupt("deit-nano", "photos-c", "brightness", severities=1, fail_under=0)
    with pytest.raises(robench.GateFailed, match=r"lacks .* and 71 more"):
        robench.corrupt("deit-nano", "photos-c", fail_under=0)


def test_models_that_share_no_cell_fail_and_an_unasked_clean_result_does_not():
    store_result(".", "old", corruption_condition("fog", 1), first_right(80))
    store_result(".", "new", CLEAN, first_right(90))
    failed = robench_cli("compare", "new", "old", "--fail-if-worse", fails=True)
    assert failed.exit_code == 3 and "fog 1 of new is not measured" in failed.stderr
    store_result(".", "new", corruption_condition("fog", 1), first_right(80))
    robench.compare("new", "old", fail_if_worse=True)


def test_a_plug_ins_results_count_even_if_it_is_not_loaded():
    store_pair([CLEAN, Condition("shift", "shift")])
    assert "--plugin" in robench_cli("compare", "new", "old", "--fail-if-worse", fails=True).stderr.splitlines()[-2]


def store_change(condition, broken, mended, count):
    places = np.arange(count)
    store_result(".", "old", condition, places >= mended)
    store_result(".", "new", condition, (places < mended) | (places >= mended + broken))


def test_measuring_more_does_not_let_a_fall_through():
    store_change(CLEAN, 20, 7, 120)
    alone = why_it_fails()
    for name in CORRUPTION_SUITE[::2]:
        store_change(corruption_condition(name, 1), 5, 5, 120)
    assert "clean: -10.8 (-19.1 to -2.2" in alone and why_it_fails() == alone


def test_a_mean_does_not_hide_a_cell_that_collapsed():
    for name in FAMILIES["noise"]:
        for level in SEVERITIES:
            store_change(
                corruption_condition(name, level), *((40, 0) if (name, level) == ("shot_noise", 5) else (0, 3)), 100
            )
    assert robench.compare("new", "old")["difference"].item() > 0 and "shot_noise 5: -40" in why_it_fails()


@pytest.mark.parametrize(("broken", "mended"), [(0, 0), (6, 4), (1, 2)])
def test_a_tolerance_passes_only_what_is_ruled_out_and_says_how_many_images_that_takes(broken, mended):
    store_change(CLEAN, broken, mended, 100)
    robench.compare("new", "old", fail_if_worse=True)
    with pytest.raises(robench.GateFailed, match="would settle it") as failure:
        robench.compare("new", "old", tolerance=2.5)
    hundreds = -(-failure.value.rows["images_needed"].item() // 100)
    for factor, outcome in ((hundreds, "passed"), (max(1, hundreds * 3 // 4), "open")):
        shutil.rmtree("reports")
        store_change(CLEAN, factor * broken, factor * mended, factor * 100)
        printed = robench_cli("compare", "new", "old", "--tolerance", 2.5, "--json", fails=outcome != "passed").stdout
        assert json.loads(printed)[0]["gate"] == outcome


def test_a_tolerance_allows_a_small_sure_loss_and_follows_the_metrics_direction():
    store_change(CLEAN, 30, 0, 3000)
    assert "clean" in why_it_fails()
    robench.compare("new", "old", fail_if_worse=True, tolerance=2)
    assert "open" not in why_it_fails(tolerance=0.5)
    store_result(".", "new", CLEAN, first_right(3000, 3000), macs=np.linspace(1.2e9, 1.4e9, 3000))
    robench.compare("new", "old", metric="gmacs", tolerance=0.4)
    assert "+0.3" in why_it_fails(metric="gmacs", tolerance=0.2)
    for mistake in (-1, float("nan"), "2"):
        with pytest.raises(robench.RobenchError, match="tolerance"):
            robench.compare("new", "old", tolerance=mistake)


def test_a_result_that_is_too_old_for_top5_does_not_pass():
    store_pair([attack_condition("pgd")])
    for name in ("old", "new"):
        store_result(".", name, CLEAN, first_right(90), label_rank=np.ones(100))
    assert "pgd of new lacks top5" in why_it_fails(metric="top5")


def test_corruptions_can_be_gated_on_their_mean():
    rows = robench.corrupt("net.py:small_cnn", "set.npz", "contrast", root=".")
    mean, least = rows["accuracy"][1:].agg(["mean", "min"])
    assert least < mean - 0.1 and mean < rows["accuracy"].mean()
    robench_cli("corrupt", "contrast", *OPTIONS, "--fail-under-mean", mean)
    with pytest.raises(robench.GateFailed, match="mean of 5 cells"):
        robench.corrupt("net.py:small_cnn", "set.npz", "contrast", fail_under_mean=mean + 0.1, root=".")
