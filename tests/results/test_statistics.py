from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import robench
from robench import RobenchError
from robench.core.condition import CLEAN, CORRUPTION_SUITE, SEVERITIES
from robench.results.metrics.built_in import mce
from robench.results.statistics import holm, interval, paired_difference, seed_difference
from tests.helpers import (
    attack_condition,
    corruption_condition,
    first_right,
    robench_cli,
    run_info,
    store_result,
)

TRIALS = 1500


@given(st.integers(1, 300), st.floats(0, 1))
def test_the_interval_is_wilsons(count, share):
    right = round(count * share)
    expected = stats.binomtest(right, count).proportion_ci(method="wilson")
    assert interval(first_right(right, count)) == pytest.approx((100 * expected.low, 100 * expected.high), abs=1e-6)


@pytest.mark.parametrize(
    ("count", "accuracy", "conditions"), [(50, 0.5, 1), (300, 0.05, 1), (500, 0.87, 1), (100, 0.3, 13), (60, 0.6, 75)]
)
def test_intervals_cover_the_truth_95_percent_of_the_time(count, accuracy, conditions):
    random, covered = np.random.default_rng(0), 0
    for _ in range(TRIALS):
        ease = random.beta(2 * accuracy, 2 * (1 - accuracy), count)  # one image's conditions are far from independent
        low, high = interval((random.random((conditions, count)) < ease).mean(axis=0))
        covered += low <= 100 * accuracy <= high
    assert 0.93 <= covered / TRIALS <= 0.975


@pytest.mark.parametrize(("count", "conditions"), [(100, 1), (1000, 1), (100, 15)])
def test_paired_intervals_cover_the_truth(count, conditions):
    random, covered = np.random.default_rng(0), 0
    for _ in range(TRIALS):
        ease = random.beta(1, 1, count)
        first, second = ((random.random((conditions, count)) < share * ease).mean(axis=0) for share in (1, 0.9))
        found = paired_difference(first, second)
        covered += found.low <= 5 <= found.high
    assert 0.93 <= covered / TRIALS <= 0.975


def test_tests_agree_with_scipy():
    first, second = np.array([61.0, 63.5, 62.2]), np.array([59.0, 60.1, 58.2, 62.0])
    welch, found = stats.ttest_ind(first, second, equal_var=False), seed_difference(first, second)
    assert (found.p, found.low, found.high) == pytest.approx((welch.pvalue, *welch.confidence_interval()))
    assert paired_difference(first_right(60), np.roll(first_right(50), -3)).p == pytest.approx(
        stats.binomtest(13, 16).pvalue
    )
    np.testing.assert_allclose(holm(np.array([0.01, 0.04, np.nan, 0.03, 0.005])), [0.03, 0.06, np.nan, 0.06, 0.02])


# torchvision's ResNet-50 on ImageNet-C, as publicly reported: accuracy, and error in percent of AlexNet's.
RESNET50 = {
    "brightness": (68.02, 56.64),
    "contrast": (39.06, 71.43),
    "defocus_blur": (38.75, 74.71),
    "elastic_transform": (45.25, 84.75),
    "fog": (45.83, 66.11),
    "frost": (38.14, 74.84),
    "gaussian_noise": (29.29, 79.77),
    "glass_blur": (26.79, 88.61),
    "impulse_noise": (23.81, 82.58),
}


@pytest.mark.parametrize("name", RESNET50)
def test_corruption_errors_are_the_published_ones(name):
    accuracy, error = RESNET50[name]
    cells = {
        (other, level): accuracy + 3 - level if other == name else 100
        for other in CORRUPTION_SUITE
        for level in SEVERITIES
    }
    assert 15 * mce(cells) == pytest.approx(error, abs=0.011)


def test_relative_mce_on_a_case_worked_by_hand():
    cells = {(name, level): 45.83 if name == "fog" else 76.13 for name in CORRUPTION_SUITE for level in SEVERITIES}
    assert 15 * mce(cells, 76.13) == pytest.approx(100 * (54.17 - 23.87) / (81.93 - 43.5), abs=0.01)


def test_compare_keeps_seeds_apart_from_images():
    for seed, (steady, erratic) in enumerate([(70, 95), (71, 45), (72, 75)]):
        store_result(".", run_info("fdt-s", 0.5, seed), CLEAN, first_right(steady))
        store_result(".", run_info("fdt-s", 0.5, seed), attack_condition("pgd"), first_right(erratic))
        for condition in (CLEAN, attack_condition("pgd")):
            store_result(".", run_info("deit-s", None, seed), condition, first_right(50 + seed))
    store_result(".", run_info("fdt-s", 0.5, tinted=True), CLEAN, first_right(3))
    clean, pgd = robench.compare("fdt-s", "deit-s").to_dict("records")
    assert (clean["difference"], clean["first_seeds"], clean["better"]) == (pytest.approx(20), 3, "fdt-s")
    assert pgd["images_low"] > 0 > pgd["seeds_low"] and pgd["better"] != "fdt-s"
    assert np.isnan(robench.compare("fdt-s-b0.5-seed1", "deit-s")["seeds_p"]).all()
    store_result(".", run_info("fdt-s", 0.2), CLEAN, first_right(3))
    with pytest.raises(RobenchError, match=r"could be fdt-s-b0\.2, fdt-s-b0\.5"):
        robench.compare("fdt-s", "deit-s")


def test_compare_averages_families_and_allows_for_many_comparisons():
    for name in CORRUPTION_SUITE:
        for level in SEVERITIES:
            store_result(".", "a", corruption_condition(name, level), first_right(56 if "noise" in name else 50))
            store_result(".", "b", corruption_condition(name, level), first_right(50))
    table = robench.compare("a", "b").set_index("condition")
    assert table["difference"].tolist() == pytest.approx([0, 0, 6, 0, 1.2])
    assert (
        table["images_p"]["mean of 75 corruption cells"] < 0.05 < table["images_p_holm"]["mean of 75 corruption cells"]
    )
    assert "noise corruptions" in robench_cli("compare", "a", "b").stdout
    assert not Path("reports/set").exists()


@pytest.mark.parametrize(
    ("condition", "options", "message"),
    [
        (attack_condition("pgd"), {"images": "others"}, "images or labels have changed"),
        (attack_condition("pgd", "standard"), {}, "preset or flavor"),
        (attack_condition("pgd", eps=0.1), {}, "different settings"),
        (attack_condition("pgd"), {"classes": 1000}, "classes competing"),
        (attack_condition("pgd"), {"data": "other"}, "different data sets"),
    ],
)
def test_compare_refuses_what_cannot_be_paired(condition, options, message):
    store_result(".", "a", attack_condition("pgd"), first_right(5))
    store_result(".", "b", condition, first_right(9), **options)
    with pytest.raises(RobenchError, match=message):
        robench.compare("a", "b")
