import numpy as np
import pytest
import torch
from scipy import stats
from torchmetrics.functional.classification import multiclass_accuracy, multiclass_calibration_error

import robench
from robench import RobenchError
from robench.core.condition import CLEAN
from robench.results.statistics import holm
from tests.helpers import first_right, small_cnn, store_result


def test_ece_and_the_worst_class_agree_with_torchmetrics_and_by_hand():
    network, generator = small_cnn(), torch.Generator().manual_seed(0)
    images = torch.rand(300, 3, 16, 16, generator=generator)
    probabilities = network(images).softmax(dim=1).detach()
    labels = torch.multinomial(probabilities**0.3, 1, generator=generator)[:, 0]
    robench.evaluate(network, (images, labels), root=".")
    (cell,) = robench.table(metric="ece").itertuples()
    assert cell.mean == pytest.approx(100 * multiclass_calibration_error(probabilities, labels, 4).item(), abs=1e-3)
    assert cell.ci_low < cell.mean < cell.ci_high
    by_class = [(probabilities.argmax(dim=1) == each)[labels == each].float().mean() for each in range(4)]
    assert robench.table(metric="worst_class_accuracy")["mean"][0] == pytest.approx(100 * min(by_class))


@pytest.mark.usefixtures("own_registries")
def test_the_bootstrap_of_a_users_mean_gives_students_interval_and_paired_test():
    random = np.random.default_rng(0)
    first = random.random(400)
    second = first - 0.01 + 0.1 * random.standard_normal(400)
    for name, confidence in {"a": first, "b": second}.items():
        store_result(".", name, CLEAN, first_right(50, 400), confidence=confidence, **{"class": ["x"] * 400})
    robench.register_metric("sureness", lambda records: records["confidence"].mean(), higher_is_better=True)
    cell = robench.table("a", metric="sureness").iloc[0]
    assert (cell["ci_low"], cell["ci_high"]) == pytest.approx(
        stats.ttest_1samp(first, 0).confidence_interval(), abs=0.003
    )
    row, paired = robench.compare("a", "b", metric="sureness").iloc[0], stats.ttest_rel(first, second)
    assert (row["low"], row["high"]) == pytest.approx(paired.confidence_interval(), abs=0.001)
    assert row["p"] == pytest.approx(paired.pvalue, abs=0.02)
    assert robench.compare("a", "b", metric="sureness")["low"][0] == row["low"]


def test_a_metric_that_has_no_meaning_for_a_condition_is_refused():
    store_result(".", "a", CLEAN, first_right(50))
    with pytest.raises(RobenchError, match="median_radius"):
        robench.table(condition="clean", metric="median_radius")


def test_holms_correction_on_a_case_worked_by_hand():
    assert holm(np.array([0.01, 0.04, 0.03, 0.005])) == pytest.approx([0.03, 0.06, 0.06, 0.02])


def as_logits(images):
    return 10 * images.flatten(1)


def test_top5_is_that_of_torchmetrics_also_among_restricted_classes():
    generator = torch.Generator().manual_seed(0)
    images, labels = torch.rand(300, 3, 2, 2, generator=generator), torch.randint(8, (300,), generator=generator)
    for name, classes in {"all": 12, "restricted": 8}.items():
        options = {"class_list": list(map(str, range(12))), "restrict_classes": classes < 12}
        robench.evaluate(as_logits, (images, labels), name=name, root=".", **options)
        expected = multiclass_accuracy(as_logits(images)[:, :classes], labels, classes, "micro", top_k=5)
        assert robench.table(name, metric="top5")["mean"][0] == pytest.approx(100 * expected.item())


def test_rank_one_is_correct_under_ties_and_logits_that_are_not_finite_have_no_rank():
    def coarse(images):
        logits = (3 * images.flatten(1)).round()
        return logits.where(images[:, 0, 0] < 0.9, torch.nan)

    generator = torch.Generator().manual_seed(0)
    images, labels = torch.rand(200, 3, 1, 1, generator=generator), torch.randint(3, (200,), generator=generator)
    images[:2] = 0.5
    robench.evaluate(coarse, (images, labels), root=".")
    rows, is_finite = robench.records(), (images[:, 0, 0, 0] < 0.9).numpy()
    assert ((rows["label_rank"] == 1) == rows["correct"]).all()
    assert (rows["predicted_class"].notna() == is_finite).all() and not is_finite.all()
    assert robench.table(metric="top5")["mean"][0] == pytest.approx(100 * is_finite.mean())


def test_a_result_without_ranks_says_how_to_get_top5():
    store_result(".", "old", CLEAN, first_right(50))
    with pytest.raises(RobenchError, match="fresh"):
        robench.table(metric="top5")
