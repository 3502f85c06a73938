"""Every registered kind of threat, against torch's own norms and against sampled perturbations."""

import itertools
import subprocess
import sys

import pytest
import torch

from robench import RobenchError
from robench.core.threat import THREATS, Threat

SHAPE = (3, 4, 5)
ORDERS = {"linf": torch.inf, "l2": 2}


@pytest.fixture
def images():
    """With many values at 0 and 1, where the box matters."""
    torch.manual_seed(0)
    return (2 * torch.rand(64, *SHAPE) - 0.5).clamp(0, 1)


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.1), ("l2", 0.7)])
def test_projection_gives_valid_images_within_the_bound_and_leaves_those_alone(norm, eps, images):
    threat, far = Threat(norm, eps), images + torch.randn_like(images)
    far[0, 0, 0, 0] = torch.nan
    projected = threat.project(far, images)
    lengths = (projected - images).flatten(1).norm(p=ORDERS[norm], dim=1)
    assert 0.5 * eps < lengths.min() <= lengths.max() <= eps * (1 + 1e-5)
    assert projected.min() == 0 and projected.max() == 1
    torch.testing.assert_close(threat.distance(projected, images), lengths)
    torch.testing.assert_close(threat.project(projected, images), projected)


@pytest.mark.parametrize(("norm", "dual"), [("linf", 1), ("l2", 2)])
def test_a_full_step_gains_the_dual_norm_of_the_gradient(norm, dual):
    torch.manual_seed(0)
    images, gradient = torch.full((8, *SHAPE), 0.5), torch.randn(8, *SHAPE)
    gain = ((Threat(norm, 0.1).step(images, gradient, images, 0.1) - images) * gradient).sum(dim=(1, 2, 3))
    torch.testing.assert_close(gain, 0.1 * gradient.flatten(1).norm(p=dual, dim=1))


@pytest.mark.parametrize(("outer", "inner"), list(itertools.product(ORDERS, repeat=2)))
def test_a_threat_contains_another_exactly_where_the_extreme_perturbations_fit(outer, inner):
    black = torch.zeros(2, *SHAPE)
    extremes = torch.ones_like(black)  # all values alike, and one value alone
    extremes[1].view(-1)[1:] = 0
    points = Threat(inner, 0.2).project(extremes, black)
    needed = float(points.flatten(1).norm(p=ORDERS[outer], dim=1).max())
    assert Threat(outer, 1.001 * needed).contains(Threat(inner, 0.2), SHAPE)
    assert not Threat(outer, 0.999 * needed).contains(Threat(inner, 0.2), SHAPE)


@pytest.mark.parametrize("kind", list(THREATS), ids=lambda kind: kind.name)
def test_the_diameter_allows_everything_and_a_bound_of_0_nothing(kind):
    everything = Threat(kind.name, kind.diameter(SHAPE))
    assert kind.distance(torch.ones(1, *SHAPE), torch.zeros(1, *SHAPE)) == pytest.approx(everything.eps)
    assert all(everything.contains(Threat(other.name, 1000), SHAPE) for other in THREATS)
    assert everything.contains(Threat("l2", 0), SHAPE) and not Threat(kind.name, 0).contains(everything, SHAPE)


def test_stored_spellings_and_refusals():
    spelled = [Threat.parse(*given).keyed for given in (("Linf", None), ("linf", 0.1), ("linf", 0.03), ("l2", "2"))]
    assert spelled == ["linf 4/255", "linf 25.5/255", "linf 7.65/255", "l2 2"]
    with pytest.raises(RobenchError, match="Did you mean 8/255"):
        Threat.parse("linf", 8)
    with pytest.raises(RobenchError, match="norm"):
        Threat.parse("l7", 1)


def test_wording_and_containment_need_no_torch():
    code = (
        "import sys; from robench.core.threat import Threat; threat = Threat.parse('l2', None);"
        "print(threat.in_words, threat.contains(Threat('linf', 0.001), (3, 32, 32)), 'torch' in sys.modules)"
    )
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert output == "L2 perturbations of at most 0.5 True False\n"
