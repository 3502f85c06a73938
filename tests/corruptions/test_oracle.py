"""Each corruption against the imagecorruptions package, on the same draws."""

import numpy as np
import pytest
import torch
from scipy import ndimage, stats
from skimage import data

from robench.core.condition import CORRUPTION_SUITE, SEVERITIES
from robench.corruptions import apply
from robench.corruptions.definition import CORRUPTIONS, truncate
from tests.helpers import GivenDraws, as_array, as_batch, within_one_level

package = pytest.importorskip("imagecorruptions", exc_type=ImportError)

PHOTOS = {"square": data.astronaut()[30:254, 110:334].copy(), "wide": data.astronaut()[100:197, 100:250].copy()}


def ours(photo, name, severity, *draws):
    return as_array(truncate(CORRUPTIONS[name].run_kernel(as_batch(photo), severity, GivenDraws(*draws))))


def same_draws(name, severity, height, width):
    """What the package draws after numpy.random.seed(7), in the order and layout that robench asks for."""
    legacy = np.random.RandomState(7)
    if name == "gaussian_noise":
        return [legacy.normal(size=(height, width, 3)).transpose(2, 0, 1)]
    if name == "impulse_noise":
        amount, random = (0.03, 0.06, 0.09, 0.17, 0.27)[severity - 1], np.random.default_rng(7)
        flipped, salted = random.random((height, width, 3)) <= amount, random.random((height, width, 3)) <= 0.5
        return [np.where(flipped, np.where(salted, 0, 0.75 * amount), 0.99).transpose(2, 0, 1)]
    if name == "glass_blur":
        reach, rounds = ((1, 2), (2, 1), (2, 3), (3, 2), (4, 2))[severity - 1]
        steps = legacy.randint(0, 2 * reach, (rounds, height - 2 * reach, width - 2 * reach, 2))
        return list((steps[:, ::-1, ::-1].transpose(0, 3, 1, 2) + 0.5) / (2 * reach))
    if name == "motion_blur":
        return [legacy.uniform()]
    if name == "snow":
        return [legacy.normal(size=(1, height, width)), legacy.uniform()]
    return [legacy.uniform(size=256 * 256 - 1)] if name == "fog" else []


@pytest.mark.parametrize("shape", PHOTOS)
@pytest.mark.parametrize("severity", SEVERITIES)
@pytest.mark.parametrize("name", sorted(set(CORRUPTION_SUITE) - {"shot_noise", "frost", "elastic_transform"}))
def test_matches_the_package(name, severity, shape):
    photo = PHOTOS[shape]
    np.random.seed(7)
    expected = package.corrupt(
        photo, severity, name, **({"seed": 7} if name in ("glass_blur", "impulse_noise") else {})
    )
    actual = ours(photo, name, severity, *same_draws(name, severity, *photo.shape[:2]))
    assert within_one_level(actual, expected) >= 0.99
    assert abs(actual.mean() - expected.mean()) < 0.3
    if name in ("pixelate", "jpeg_compression"):
        assert (actual == expected).all()


@pytest.mark.parametrize("severity", SEVERITIES)
@pytest.mark.parametrize("level", [0, 3, 90, 255])
def test_shot_noise_has_the_packages_distribution(severity, level):
    flat = np.full((224, 224, 3), level, np.uint8)
    np.random.seed(0)
    expected = package.corrupt(flat, severity, "shot_noise")
    actual = as_array(apply(as_batch(flat), "shot_noise", severity))
    assert stats.ks_2samp(actual.ravel(), expected.ravel(), method="asymp").statistic < 0.006


@pytest.mark.parametrize("severity", SEVERITIES)
def test_frost_blends_an_unscaled_crop_of_one_of_five_textures(severity):
    import cv2

    file = ["frost1.png", "frost2.png", "frost3.png", "frost4.jpg", "frost5.jpg"][severity - 1]
    texture = cv2.imread(f"{package.__path__[0]}/frost/{file}")[..., ::-1]
    kept, added = [(1, 0.4), (0.8, 0.6), (0.7, 0.7), (0.65, 0.7), (0.6, 0.75)][severity - 1]
    expected = np.clip(kept * PHOTOS["square"].astype(float) + added * texture[17:241, 40:264], 0, 255).astype(np.uint8)
    draws = [(severity - 0.5) / 5, 17.5 / (texture.shape[0] - 224), 40.5 / (texture.shape[1] - 224)]
    assert within_one_level(ours(PHOTOS["square"], "frost", severity, draws), expected) == 1


@pytest.mark.parametrize("severity", SEVERITIES)
def test_elastic_matches_opencv_and_scipy(severity):
    import cv2

    settings = [(2, 0.7, 0.1), (2, 0.08, 0.2), (0.05, 0.01, 0.02), (0.07, 0.01, 0.02), (0.12, 0.01, 0.02)]
    alpha, sigma, jitter = 244 * np.array(settings[severity - 1])
    random = np.random.default_rng(severity)
    moves, fields = random.random((3, 2)), random.random((2, 224, 224))
    corners = np.float32([[186, 186], [186, 38], [38, 38]])
    affine = cv2.getAffineTransform(corners, corners + np.float32((2 * moves - 1) * jitter))
    warped = cv2.warpAffine(np.float32(PHOTOS["square"]), affine, (224, 224), borderMode=cv2.BORDER_REFLECT_101)
    dx, dy = (alpha * ndimage.gaussian_filter(2 * field - 1, sigma, mode="reflect", truncate=3) for field in fields)
    y, x = np.mgrid[:224, :224]
    planes = [ndimage.map_coordinates(warped[..., c], (y + dy, x + dx), order=1, mode="reflect") for c in range(3)]
    actual = ours(PHOTOS["square"], "elastic_transform", severity, moves, fields)
    assert within_one_level(actual, np.dstack(planes).astype(np.uint8)) >= 0.99


@pytest.mark.parametrize("name", ["elastic_transform", "glass_blur", "impulse_noise"])
def test_the_package_flavor_is_seeded_and_leaves_numpy_alone(name):
    batch = as_batch(PHOTOS["wide"])
    before = np.random.get_state()[1].copy()
    first, again, other = (apply(batch, name, 3, seed, flavor="imagecorruptions") for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert not torch.equal(first, apply(batch, name, 3, 0))
    assert (np.random.get_state()[1] == before).all()


def test_the_package_flavor_is_the_package():
    actual = as_array(apply(as_batch(PHOTOS["wide"]), "zoom_blur", 2, flavor="imagecorruptions"))
    assert (actual == package.corrupt(PHOTOS["wide"], 2, "zoom_blur")).all()
