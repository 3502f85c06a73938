import hashlib
import shutil
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.datasets import ImageFolder
from torchvision.transforms import PILToTensor, ToTensor

import robench
from robench import RobenchError
from robench.core.data_names import DOWNLOADABLE
from robench.data import named_sets
from robench.data.decoding import decode
from robench.data.tint import palette, tint
from tests.helpers import error_of, labelled_by, robench_cli, small_cnn, unwrapped

ORANGE = Image.new("RGB", (8, 8), (204, 102, 0))


@pytest.mark.parametrize(
    ("image", "kind", "shown"),
    [
        (Image.new("L", (8, 8), 77), "JPEG", (77, 77, 77)),
        (ORANGE.convert("CMYK"), "JPEG", (204, 102, 0)),
        (ORANGE.convert("P"), "PNG", (204, 102, 0)),
        (ORANGE.convert("RGBA"), "PNG", (204, 102, 0)),
        (Image.new("RGBA", (8, 8), (9, 9, 9, 0)), "PNG", (255, 255, 255)),
        (Image.fromarray(np.full((8, 8), 100 * 257, np.uint16)), "PNG", (100, 100, 100)),
        (ORANGE, "WEBP", (204, 102, 0)),
    ],
)
def test_any_mode_under_any_suffix_reads_as_the_picture_it_shows(image, kind, shown):
    image.save("image.JPEG", kind)
    assert decode("image.JPEG").getpixel((4, 4)) == pytest.approx(shown, abs=3)


def test_a_phone_photo_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (20, 10)).save("phone.jpg", exif=exif)
    assert decode("phone.jpg").size == (10, 20)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_files_past_the_limits_are_refused_by_name():
    Image.new("1", (9500, 9500)).save("wide.png")
    with pytest.raises(RobenchError, match=r"wide\.png.*80 megapixels"):
        decode("wide.png")
    with Path("heavy.png").open("wb") as file:
        file.truncate(300 * 2**20)
    with pytest.raises(RobenchError, match=r"heavy\.png.*256 MB"):
        decode("heavy.png")


@pytest.fixture
def damaged(photos):
    shutil.copytree(photos, "damaged")
    cut = Path("damaged/val/dog/val007.png")
    cut.write_bytes(cut.read_bytes()[:500])
    return cut


@pytest.mark.parametrize("workers", [0, 1])
def test_a_truncated_file_is_an_error_that_names_it(damaged, workers):
    with pytest.raises(RobenchError, match=r"^Cannot read .*val007\.png") as error:
        robench.evaluate(small_cnn(), "damaged", workers=workers)
    assert "Traceback" not in str(error.value)


def test_skipping_is_opt_in_and_counted(damaged):
    Path("damaged/val/ant/empty.jpg").touch()
    row = robench.evaluate(small_cnn(), "damaged", skip_unreadable=True).iloc[0]
    assert (row["n"], row["unreadable"]) == (10, 2)


def test_check_lists_counts_unreadable_files_and_leaks(damaged):
    Path("damaged/train/ant/empty.jpg").touch()
    shutil.copy("damaged/train/bee/train001.png", "damaged/val/bee/leak.png")
    printed = robench_cli("data", "check", "damaged", fails=True).stdout
    lines = [" ".join(line.split()) for line in printed.splitlines()]
    assert {"ant 17 3", "bee 16 4", "total 65 12", "Unreadable files: 2", "Files in both splits: 1"} <= set(lines)
    assert all(name in unwrapped(printed) for name in ("val007.png", "empty.jpg: the file is empty", "leak.png"))


def test_tensors_and_datasets_give_the_same_result(photos):
    images, labels = map(list, zip(*ImageFolder(photos / "val", ToTensor()), strict=True))
    with torch.no_grad():
        expected = int((small_cnn()(torch.stack(images)).argmax(dim=1) == torch.tensor(labels)).sum())
    forms = [
        (torch.stack(images), labels),
        (torch.stack(images).numpy(), np.array(labels)),
        list(zip(images, labels, strict=True)),
    ]
    for data in (*forms, ImageFolder(photos / "val", ToTensor()), ImageFolder(photos / "val", PILToTensor())):
        assert robench.evaluate(small_cnn(), data)["correct"][0] == expected
    assert not Path("reports").exists()


def test_normalised_tensors_are_refused_but_rounding_is_not():
    images, labels = labelled_by(small_cnn())
    images[0, 0, 0, 0] = -3e-8
    assert robench.evaluate(small_cnn(), (images, labels))["n"][0] == 12
    images[-1] = (images[-1] - 0.45) / 0.22
    with pytest.raises(RobenchError, match="normalised"):
        robench.evaluate(small_cnn(), (images, labels))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: (x.permute(0, 2, 1, 3), y), "shape"),
        (lambda x, y: (x, y[:-1]), "12 images but 11 labels"),
        (lambda x, y: (x, torch.ones(12, 4)), "one label"),
        (lambda x, y: (x, y + 4), "has outputs 0 to 3"),
    ],
)
def test_bad_tensors_get_a_clear_error(change, message):
    with pytest.raises(RobenchError, match=message):
        robench.evaluate(small_cnn(), change(*labelled_by(small_cnn())))


def test_the_tint_is_tinted_stl10s():
    assert tint(Image.new("RGB", (1, 1), (10, 250, 30)), 0, 10).getpixel((0, 0)) == (10 + 57, 255, 30)
    assert palette(10)[9] == pytest.approx([1 / 9] * 3)


@pytest.mark.parametrize("classes", [2, 10, 11, 100, 1000])
def test_every_class_has_its_own_tint_of_the_same_strength(classes):
    assert palette(classes).sum(axis=1) == pytest.approx(1 / 3)
    assert len(np.unique(np.round(255 * palette(classes)), axis=0)) == classes


@pytest.fixture
def served(photos, tmp_path, monkeypatch):
    (site := tmp_path / "site").mkdir()
    with tarfile.open(site / "set.tgz", "w:gz") as archive:
        archive.add(photos, "imagenette2-160")
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=site))
    server.handle_error = lambda *_: None  # a client that only looks for a redirect hangs up early
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    md5 = hashlib.md5((site / "set.tgz").read_bytes()).hexdigest()
    monkeypatch.setitem(
        named_sets.SOURCES, "imagenette", (f"http://127.0.0.1:{server.server_port}/set.tgz", md5, "imagenette2-160")
    )
    yield site / "set.tgz"
    server.shutdown()
    server.server_close()


def test_get_verifies_downloads_and_registers(served):
    whole = served.read_bytes()
    served.write_bytes(whole[:1000])
    assert "Cannot fetch" in error_of("data", "get", "imagenette")
    served.write_bytes(whole)
    assert "4 classes, 11 images" in robench_cli("data", "get", "imagenette").stdout
    served.unlink()
    robench_cli("data", "get", "imagenette")
    assert robench.evaluate(small_cnn(), "imagenette")["n"][0] == 11


def test_the_report_knows_every_set_that_can_be_downloaded():
    assert set(DOWNLOADABLE) == set(named_sets.DOWNLOADS)
