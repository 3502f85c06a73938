"""Every threat, the audit's images and certificates on a GPU."""

from pathlib import Path

import numpy as np
import pytest

import robench
from tests.auditing.test_audit import task
from tests.auditing.test_certify import SIGMA, halves, sample
from tests.auditing.test_defences import EPS, network, one_by_one, undefended
from tests.auditing.test_sparse_threats import exact_radii, linear
from tests.evaluation.test_worst_case import saved

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("short_autoattack")]


@pytest.mark.parametrize(("norm", "eps"), [("l1", 4.0), pytest.param("l0", 3, marks=pytest.mark.quick), ("patch", 2)])
def test_perturb_reaches_the_closed_form_and_stays_on_the_device(norm, eps):
    model, images, labels = (each.cuda() for each in linear())
    worst = robench.perturb(model, images, labels, eps=eps, norm=norm, fast=norm == "l0")
    assert worst.is_cuda
    np.testing.assert_array_equal((model(worst).argmax(dim=1) == labels).cpu(), exact_radii(norm) > eps)


def test_the_radius_in_l0_is_the_closed_form():
    model, images, labels = linear()
    robench.radius(model, (images, labels), norm="l0", device="cuda", root=".")
    np.testing.assert_array_equal(robench.records()["radius"], exact_radii("l0"))


def test_saved_images_give_the_figure():
    row = robench.audit(network(), task(24, 2), eps=EPS, fast=True, device="cuda", save="out").iloc[0]
    images, labels = saved(*Path("out").glob("*/*"))
    assert (network()(images).argmax(dim=1) == labels).sum() == row["correct"] == undefended()


def test_the_network_inside_a_defence_and_a_close_copy_lead_as_on_the_cpu():
    inner = network()
    options = {"data": task(24, 2), "eps": EPS, "fast": True, "device": "cuda"}
    black_box = robench.audit(lambda x: inner(x.cpu()).detach().numpy(), transfer_from=network(), **options).iloc[0]
    defended = robench.audit(one_by_one("cuda"), **options).iloc[0]
    for row in (black_box, defended):
        assert row["adapted"] and row["correct"] == undefended()


@pytest.mark.quick
def test_certified_radii_lie_just_below_the_true_distances():
    data, distances = sample(20)
    robench.certify(halves(), data, sigma=SIGMA, samples=2000, device="cuda", root=".")
    shortfall = distances - robench.records()["radius"]
    assert shortfall.min() >= 0 and shortfall.median() < 0.05
