"""Every registered kind of threat, against torch's own norms and against sampled perturbations."""

import itertools
import subprocess
import sys

import pytest
import torch
from pyautoattack.autopgd_base import L1_projection
from scipy.optimize import linprog

from robench import RobenchError
from robench.core.threat import THREATS, Threat

SHAPE = (3, 4, 5)
ORDERS = {"linf": torch.inf, "l2": 2, "l1": 1}


@pytest.fixture
def images():
    """With many values at 0 and 1, where the box matters."""
    torch.manual_seed(0)
    return (2 * torch.rand(64, *SHAPE) - 0.5).clamp(0, 1)


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.1), ("l2", 0.7), ("l1", 3)])
def test_projection_gives_valid_images_within_the_bound_and_leaves_those_alone(norm, eps, images):
    threat, far = Threat(norm, eps), images + torch.randn_like(images)
    far[0, 0, 0, 0] = torch.nan
    projected = threat.project(far, images)
    lengths = (projected - images).flatten(1).norm(p=ORDERS[norm], dim=1)
    assert 0.5 * eps < lengths.min() <= lengths.max() <= eps * (1 + 1e-5)
    assert projected.min() == 0 and projected.max() == 1
    torch.testing.assert_close(threat.distance(projected, images), lengths)
    torch.testing.assert_close(threat.project(projected, images), projected)


@pytest.mark.parametrize(("norm", "dual"), [("linf", 1), ("l2", 2), ("l1", torch.inf)])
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


@pytest.mark.parametrize("eps", [0.3, 4, 25])
def test_the_l1_projection_is_that_of_croce_and_hein(eps, images):
    change = torch.randn_like(images)
    expected = images + change + L1_projection(images, change, eps)
    torch.testing.assert_close(Threat("l1", eps).project(images + change, images), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("eps", [0.3, 4.5, 59])
def test_a_full_step_in_l1_solves_the_linear_program(eps, images):
    images = images[:6]
    gradient = torch.randn_like(images)
    stepped = Threat("l1", eps).step(images, gradient, images, eps)
    for image, slope, point in zip(images.flatten(1), gradient.flatten(1), stepped.flatten(1), strict=True):
        # The variables are each value's rise and its fall.
        limits = [(0, float(room)) for room in torch.cat([1 - image, image])]
        best = linprog(torch.cat([-slope, slope]).numpy(), A_ub=[[1] * len(limits)], b_ub=[eps], bounds=limits)
        assert float(slope @ (point - image)) == pytest.approx(-best.fun, rel=1e-4)


def allowed_masks(norm, eps):
    """Every largest set of pixels that the threat allows."""
    _, height, width = SHAPE
    if norm == "l0":
        sets = torch.tensor(list(itertools.combinations(range(height * width), eps)))
        return torch.zeros(len(sets), height * width).scatter(1, sets, 1).view(-1, 1, height, width).bool()
    masks = torch.zeros(height - eps + 1, width - eps + 1, 1, height, width, dtype=torch.bool)
    for top, left in itertools.product(range(height - eps + 1), range(width - eps + 1)):
        masks[top, left, :, top : top + eps, left : left + eps] = True
    return masks.flatten(0, 1)


@pytest.mark.parametrize(("norm", "eps"), [("l0", 1), ("l0", 3), ("patch", 1), ("patch", 2), ("patch", 4)])
def test_projection_and_step_choose_the_best_of_all_sets_of_pixels(norm, eps, images):
    threat, masks = Threat(norm, eps), allowed_masks(norm, eps)[:, None]
    far = images + torch.randn_like(images)
    nearest = (far.clamp(0, 1).where(masks, images) - far).square().sum(dim=(2, 3, 4)).amin(dim=0)
    projected = threat.project(far, images)
    torch.testing.assert_close((projected - far).square().sum(dim=(1, 2, 3)), nearest)
    assert torch.equal(threat.project(projected, images), projected)

    gradient = torch.randn_like(images)
    highest = ((gradient > 0).float().where(masks, images) * gradient).sum(dim=(2, 3, 4)).amax(dim=0)
    stepped = threat.step(images, gradient, images, eps)
    torch.testing.assert_close((stepped * gradient).sum(dim=(1, 2, 3)), highest)
    for points in (projected, stepped):
        assert ((points == images) | masks).flatten(2).all(dim=2).any(dim=0).all()
        assert points.min() >= 0 and points.max() <= 1


def test_l0_counts_a_pixel_once_and_a_patch_is_the_square_around_the_changes():
    images = torch.zeros(3, *SHAPE)
    points = images.clone()
    points[1, :, 2, 2] = 1
    points[2, 0, 0, 1] = points[2, 1, 1, 4] = 1e-7
    assert Threat("l0", 1).distance(points, images).tolist() == [0, 1, 2]
    assert Threat("patch", 1).distance(points, images).tolist() == [0, 1, 4]


@pytest.mark.parametrize("kind", list(THREATS), ids=lambda kind: kind.name)
def test_every_move_stays_within_each_images_own_bound(kind, images):
    eps = torch.linspace(0, 0.6 * kind.diameter(SHAPE), len(images)).view(-1, 1, 1, 1)
    start = kind.random_point(images, eps)
    further = kind.random_point(images, 2 * eps)
    moves = [start, kind.project(further, images, eps)]
    moves += [kind.step(points, torch.randn_like(images), images, eps, 0.3 * eps) for points in (start, further)]
    for points in moves:
        assert (kind.distance(points, images) <= eps.flatten() * (1 + 1e-5) + 1e-6).all()
        assert points.min() >= 0 and points.max() <= 1 and not torch.equal(points, images)


@pytest.mark.parametrize(
    ("inner", "smallest_outer"),
    [
        (("patch", 2), {"l0": 4, "l1": 12, "l2": 12**0.5, "linf": 1}),
        (("l0", 1), {"patch": 1, "l1": 3}),
        (("l0", 2), {"patch": 5, "l1": 6}),
        (("l1", 2.5), {"l0": 20, "l2": 1.5, "linf": 1}),
    ],
)
def test_which_threats_contain_a_sparse_one(inner, smallest_outer):
    for norm, eps in smallest_outer.items():
        assert Threat(norm, eps).contains(Threat(*inner), SHAPE)
        assert not Threat(norm, 0.99 * eps).contains(Threat(*inner), SHAPE)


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
