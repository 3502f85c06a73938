"""Bad input ends in the right number or in two clear lines, and no file is dropped unseen."""

import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

import robench
from robench.core.errors import RobenchError
from robench.core.workspace import Workspace
from robench.data.batches import presized
from robench.data.decoding import decode
from robench.data.named_sets import open_data
from tests.faults.colours import Function, channel_logits, shade, swatch, swatches
from tests.helpers import error_of, robench_cli


@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_is_turned_as_pillow_turns_it(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(np.arange(18, dtype=np.uint8).reshape(2, 3, 3)).save("a.png", exif=exif)
    assert np.array_equal(decode("a.png"), ImageOps.exif_transpose(Image.open("a.png")))


@given(
    st.sampled_from(["JPEG", "PNG", "TIFF", "GIF", "WEBP", "BMP"]),
    st.integers(0, 200),
    st.binary(min_size=1, max_size=6),
)
@pytest.mark.filterwarnings("ignore")
def test_a_damaged_image_decodes_or_is_named(kind, place, noise):
    swatch("a.img", 0, format=kind)
    content = Path("a.img").read_bytes()
    Path("a.img").write_bytes(content[:place] + noise + content[place + len(noise) :])
    try:
        assert decode("a.img").mode == "RGB"
    except RobenchError as error:
        assert "a.img" in str(error)


@pytest.mark.parametrize(
    "links", [{"set/a-red/self": "self"}, {"set/all": "."}, {"set/a-red/x": "../b-green", "set/b-green/y": "../a-red"}]
)
def test_a_loop_of_links_is_refused(links):
    swatches()
    for link, target in links.items():
        Path(link).symlink_to(target)
    with pytest.raises(RobenchError, match="link"):
        robench.evaluate(Function(channel_logits), "set")


def test_every_file_that_is_left_out_is_counted(caplog):
    swatches()
    for name in ("a-red/.hidden.png", "a-red/scan.tga", "__background__/0.png", "loose.png", "b-green/._0.png"):
        swatch(f"set/{name}", 0, format="PNG")
    Path("set/moved").symlink_to("nowhere")
    Path("set/a-red/0.xml").write_text("<box/>")
    assert robench.evaluate(Function(channel_logits), "set")["n"][0] == 6
    assert "Leaving out 5 files" in caplog.text


def test_a_file_name_that_is_not_utf8():
    swatch(os.fsdecode(swatches().encode() + b"/a-red/caf\xe9.png"), 0)
    assert robench.evaluate(Function(channel_logits), "set", root=".")["correct"][0] == 7


def test_a_cache_with_one_wrong_byte_is_made_again(caplog):
    images = open_data(swatches(), Workspace.at()).split("val")
    path = presized(images, 16, Path("cache"), 0).reader.path
    content = path.read_bytes()
    path.unlink()
    path.write_bytes(content.replace(bytes(shade(0, 60)), bytes(3), 1))
    assert presized(images, 16, Path("cache"), 0).read(0).getpixel((0, 0)) == shade(0, 60)
    assert "is damaged" in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        "[" * 10**5,
        '{"format": 1, "current": 3, "sets": {}}',
        '{"format": 1, "current": null, "sets": {"a": {}}}',
    ],
    ids=len,
)
def test_a_damaged_registry_is_named_and_kept(text):
    Path("datasets").mkdir()
    Path("datasets/registry.json").write_text(text)
    assert "registry.json" in error_of("data", "add", "mine", swatches())
    assert Path("datasets/registry.json").read_text() == text


def test_an_emptied_manifest_does_not_make_a_tinted_set_a_plain_one(photos):
    robench_cli("data", "build", "tinted", "--data", photos, "--workers", "0")
    Path("datasets/tinted-photos/manifest.json").write_text("")
    assert "manifest.json is damaged" in error_of("train", "deit-nano", "--data", "tinted-photos")


def test_fresh_replaces_a_damaged_result():
    robench.evaluate(Function(channel_logits), swatches(), root=".")
    next(Path().rglob("*.parquet")).write_bytes(b"PAR1")
    assert robench.evaluate(Function(channel_logits), "set", root=".", fresh=True)["accuracy"][0] == 100


@pytest.mark.parametrize(
    ("keyword", "value"), [("crop_pct", 1e-4), ("input_size", 10**6), ("workers", 10**5), ("steps", 10**7)]
)
def test_absurd_sizes_are_refused(keyword, value):
    with pytest.raises(RobenchError, match=f"`{keyword}="):
        robench.attack(Function(channel_logits), swatches(), "pgd", **{keyword: value})


@pytest.mark.parametrize(
    "text",
    [
        "raise SystemExit(2)",
        "import robench\nrobench.register_attack('mine', lambda *_, eps: 1 / 0, eps=0.1)",
        "raise ValueError('no ' * 9999)",
    ],
)
def test_a_failing_plugin_gets_two_lines_with_its_place(text):
    Path("mine.py").write_text(text)
    Path("net.py").write_text("from tests.faults.colours import *\ndef build(): return Function(channel_logits)")
    message = error_of("attack", "mine", "--plugin", "mine.py", "--model", "net.py:build", "--data", swatches())
    assert len(message) < 600 and message.endswith("of mine.py.")
