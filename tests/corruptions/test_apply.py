import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image
from skimage import data

import robench
from robench import RobenchError, register_corruption
from robench.core.condition import CORRUPTION_SUITE
from robench.corruptions import apply, jpeg
from robench.corruptions.definition import FLAVORS
from tests.helpers import Around, as_array, as_batch, labelled_by, records, small_cnn, within_one_level

IMAGES = torch.cat([as_batch(data.astronaut()[top : top + 224, 100:324]) for top in (0, 100, 200)])
IDS = ["a/1.png", "a/2.png", "b/1.png"]


@pytest.mark.parametrize("name", CORRUPTION_SUITE)
def test_an_image_gets_the_same_bytes_in_any_batch_and_on_any_thread_count(name):
    together = apply(IMAGES, name, 4, seed=3, ids=IDS, jpeg=True)
    torch.set_num_threads(3)
    try:
        reordered = apply(IMAGES[[2, 0]], name, 4, seed=3, ids=[IDS[2], IDS[0]], jpeg=True)
        with ThreadPoolExecutor(1) as later:
            assert torch.get_num_threads() == later.submit(torch.get_num_threads).result() == 3
    finally:
        torch.set_num_threads(1)
    assert together.dtype == torch.uint8 and together.shape == IMAGES.shape
    assert torch.equal(together[[2, 0]], reordered)


@pytest.mark.parametrize("name", CORRUPTION_SUITE)
def test_an_odd_sized_image_gets_the_same_bytes_alone(name):
    """Its last pixels miss the vector instructions when it ends a group."""
    images = torch.randint(256, (9, 3, 33, 37), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    for severity in range(1, 6):
        alone = [apply(image[None], name, severity, ids=[str(index)]) for index, image in enumerate(images)]
        assert torch.equal(apply(images, name, severity), torch.cat(alone))


@pytest.mark.parametrize("name", CORRUPTION_SUITE)
def test_the_padded_groups_of_an_accelerator_match_single_images(name, monkeypatch):
    single = apply(IMAGES, name, 3, ids=IDS)
    monkeypatch.setitem(FLAVORS, "imagenet-c", replace(FLAVORS["imagenet-c"], cpu_chunk=4))
    assert within_one_level(apply(IMAGES, name, 3, ids=IDS).numpy(), single.numpy()) > 0.999


@pytest.mark.parametrize("name", CORRUPTION_SUITE)
def test_flat_black_and_white_images_are_left_intact_as_input(name):
    images = torch.stack([torch.full((3, 32, 40), level, dtype=torch.uint8) for level in (0, 255)])
    corrupted = apply(images, name, 5)
    assert corrupted[0].float().mean() <= corrupted[1].float().mean()
    assert images[0].max() == 0 and images[1].min() == 255


def test_draws_differ_by_seed_and_by_image():
    twins = IMAGES[[0, 0]]
    first, other = (apply(twins, "fog", 3, seed=seed) for seed in (0, 1))
    assert not torch.equal(first[0], first[1])
    assert not torch.equal(first[0], other[0])


@example(85, 32, 48, 256, 0)
@given(st.integers(1, 100), st.integers(5, 64), st.integers(5, 64), st.sampled_from([2, 16, 256]), st.integers(0, 99))
def test_jpeg_in_torch_equals_libjpeg_bit_for_bit(quality, rows, columns, levels, seed):
    noise = np.random.default_rng(seed).integers(0, levels, (rows, columns, 3)) * (255 // (levels - 1))
    for picture in (noise.astype(np.uint8), data.astronaut()[seed : seed + rows, 200 : 200 + columns]):
        file = io.BytesIO()
        Image.fromarray(picture).save(file, "JPEG", quality=quality)
        assert (as_array(jpeg.round_trip_in_torch(as_batch(picture), quality)) == np.asarray(Image.open(file))).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((IMAGES.float(), "fog", 1), "uint8"),
        ((IMAGES.permute(0, 2, 3, 1), "fog", 1), r"\[N, 3, H, W\]"),
        ((IMAGES[..., :20], "fog", 1), "32 px"),
        ((IMAGES, "fog", 6), "1 to 5"),
        ((IMAGES, "gausian_noise", 1), "Did you mean 'gaussian_noise'"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(RobenchError, match=message):
        apply(*arguments)


def test_a_users_corruption_must_return_bytes():
    register_corruption("halved", lambda image, severity, generator: image / 2)
    with pytest.raises(RobenchError, match="uint8"):
        apply(IMAGES, "halved", 1)


def test_the_default_flavor_needs_no_opencv():
    script = (
        "import sys, torch; sys.modules['cv2'] = None; from robench.corruptions import apply;"
        "print(apply(torch.zeros(1, 3, 64, 64, dtype=torch.uint8), 'frost', 1).max() > 0)"
    )
    assert "True" in subprocess.check_output([sys.executable, "-c", script], text=True)


@pytest.mark.parametrize(
    "before",
    [
        lambda x: x.view(len(x), -1).view(x.shape),
        lambda x: x.as_strided(x.shape, (x[0].numel(), x[0, 0].numel(), x.shape[3], 1)),
    ],
    ids=["fails", "misreads"],
)
def test_a_model_that_needs_contiguous_images_gets_them(before):
    network, layouts = small_cnn(), []
    data = labelled_by(network)
    watched = Around(network, before=lambda x: layouts.append((len(x), x.is_contiguous())) or x)
    for root, model in (("any", watched), ("contiguous", Around(network, before=before))):
        robench.corrupt(model, data, "contrast", severities=1, root=root)
    assert (12, False) in layouts
    for first, second in zip(records("any").values(), records("contiguous").values(), strict=True):
        pd.testing.assert_frame_equal(first, second, atol=1e-5)
