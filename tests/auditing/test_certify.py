from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import robench
from benchmarks.yardsticks import Counted
from robench import RobenchError
from robench.auditing import certificates
from tests.helpers import assert_same_records, json_of, records, robench_cli

SIGMA = 0.25


def halves():
    """Two classes, by whether the top row is brighter than the bottom one."""
    network = nn.Sequential(nn.Flatten(), nn.Linear(4, 2, bias=False))
    network[1].weight.data = torch.tensor([[1.0, 1, 0, 0], [0, 0, 1, 1]])
    return network


def sample(count):
    """With each image's true distance from the boundary."""
    images = torch.rand(count, 1, 2, 2, generator=torch.Generator().manual_seed(0))
    logits = halves()(images).detach()
    return (images, logits.argmax(dim=1)), ((logits[:, 0] - logits[:, 1]).abs() / 2).numpy()


def test_radii_exceed_the_true_distance_no_more_often_than_alpha_and_are_clopper_pearsons():
    data, distances = sample(1000)
    row = robench.certify(halves(), data, sigma=SIGMA, samples=1000, alpha=0.05, root=".").iloc[0]
    rows = robench.records()
    assert 15 <= (rows["radius"] > distances).sum() <= stats.binom.ppf(0.999, 1000, 0.05)
    assert np.median(distances - rows["radius"]) < 0.03
    for image in rows[:25].itertuples():
        lower = stats.binomtest(image.count, 1000, alternative="greater").proportion_ci(0.95).low
        assert image.abstained == (lower <= 0.5)
        assert image.radius == pytest.approx(SIGMA * stats.norm.ppf(lower) * image.correct, abs=1e-6)
    assert 0 < row["abstained"] == 100 * rows["abstained"].mean() and row["median_radius"] == rows["radius"].median()
    assert row["curve"][0] == [0, row["accuracy"]] and row["curve"][-1] == [rows["radius"].max(), 0]


def test_selection_and_estimation_have_draws_of_their_own():
    robench.certify(halves(), sample(100)[0], sigma=1, samples=100, root=".")
    assert (robench.records()["count"] != robench.records()["selection_count"]).mean() > 0.8


def test_batches_are_full_and_neither_their_size_nor_an_interruption_changes_a_count(monkeypatch):
    options = {"data": sample(40)[0], "sigma": SIGMA, "samples": 150, "name": "net"}
    counted = Counted(halves())
    robench.certify(counted, batch_size=256, **options)
    assert counted.calls < 40 * 250 / 256 + 30

    robench.certify(halves(), batch_size=256, root="whole", **options)
    scored = []

    def interrupted(under_test, indices, *others, samples, **settings):
        scored.extend([len(indices)] * (samples == 150))  # and not the replay
        if len(scored) == 3 and samples == 150:
            raise KeyboardInterrupt
        return certificates.certify(under_test, indices, *others, samples=samples, **settings)

    monkeypatch.setattr("robench.evaluation.worst_cases.certify", interrupted)
    with pytest.raises(KeyboardInterrupt):
        robench.certify(halves(), batch_size=37, root="resumed", **options)
    robench.certify(halves(), batch_size=37, root="resumed", **options)
    assert sum(scored) == 40 + scored[2]
    assert_same_records(records("whole"), records("resumed"))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, "Give the noise"),
        ({"sigma": 0}, "certifies nothing"),
        ({"sigma": 64}, "64/255"),
        ({"sigma": 1, "alpha": 0.95}, "chance of a wrong certificate"),
        ({"sigma": 1, "samples": 9}, "every image abstains"),
    ],
)
def test_settings_that_cannot_be_meant_are_refused(settings, cause):
    with pytest.raises(RobenchError, match=cause):
        robench.certify(halves(), sample(4)[0], **settings)


def test_it_reaches_table_compare_and_the_page_and_says_what_is_guaranteed():
    (images, labels), _ = sample(60)
    np.savez("set.npz", images=images, labels=labels)
    Path("net.py").write_text(
        "from tests.auditing.test_certify import halves\n"
        "def tilted():\n    net = halves()\n    net[1].weight.data[0, 0] = 3\n    return net"
    )
    models = "--model", "net.py:halves", "--model", "net.py:tilted"
    printed = robench_cli("certify", "--sigma", SIGMA, "--samples", 1000, *models, "--data", "set.npz").stdout
    radii = robench.records("net.py:halves")["radius"]
    cells = robench.table("net.py:halves", "certified")
    assert cells["mean"].tolist() == pytest.approx([100 * (radii > radius).mean() for radius in (0, 0.25, 0.5)])
    assert robench.table("net.py:halves", "certified", metric="median_radius")["mean"].tolist() == [radii.median()]
    (row,) = json_of("compare", "net.py:halves", "net.py:tilted")
    assert row["first"] == pytest.approx(radii.mean()) and "smoothed" in row["condition"]
    (report,) = robench.report()
    for text in (printed, robench.table(format="tex"), report.page.read_text()):
        assert "of the smoothed classifier (sigma 0.25), and not of the model itself" in text and "99.9" in text
    assert Path("reports/set/certified.png").exists()
