"""A number is shown only while its files hold what they held, and a name never merges two things."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import robench
from robench.core.errors import RobenchError
from tests.faults.colours import NAMES, Function, channel_logits, swatch, swatch_tensors, swatches
from tests.helpers import robench_cli

FACTORY = """
import torch
from torch import nn

def build():
    from parts import ORDER
    network = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3, bias=False))
    network[2].weight.data = 10 * torch.eye(3)[ORDER]
    return network
"""
RIGHT, SWAPPED, WRONG = [0, 1, 2], [2, 1, 0], [1, 2, 0]


def write_factory(folder, order):
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "net.py").write_text(FACTORY)
    Path(folder, "parts.py").write_text(f"ORDER = {order}")
    return f"{folder}/net.py:build"


def linear(order):
    network = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3, bias=False))
    network[2].weight.data = 10 * torch.eye(3)[order]
    return network


def shown():
    rows = robench.records()
    return (100 * rows.groupby(["data", "model"])["correct"].mean()).round().to_dict()


def overwrite_keeping_the_time(path, write):
    before = os.stat(path)  # noqa: PTH116
    write(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = {
    "checkpoint": lambda: overwrite_keeping_the_time("best.pt", lambda to: torch.save(linear(WRONG).state_dict(), to)),
    "factory": lambda: Path("code/net.py").write_text(FACTORY.replace("nn.Flatten()", "nn.Flatten(1)")),
    "helper": lambda: Path("code/parts.py").write_text(f"ORDER = {WRONG}"),
    "class list": lambda: Path("classes.txt").write_text("\n".join(reversed(NAMES))),
    "moved image": lambda: Path("set/a-red/0.png").rename("set/b-green/moved.png"),
    "repainted image": lambda: overwrite_keeping_the_time("set/a-red/0.png", lambda to: swatch(to, 1)),
    "new image": lambda: swatch("set/a-red/new.png", 2),
}


def measure_from_files():
    options = {"checkpoint": "best.pt", "class_list": "classes.txt", "name": "mine", "root": "."}
    return robench.evaluate("code/net.py:build", "set", **options)["accuracy"][0]


@pytest.fixture
def measured(monkeypatch):
    monkeypatch.setattr("robench.results.inputs.CLOCK_TICK", 0)  # so that sizes and times are relied on
    write_factory("code", RIGHT), swatches()
    torch.save(linear(RIGHT).state_dict(), "best.pt")
    Path("classes.txt").write_text("\n".join(NAMES))
    assert measure_from_files() == 100 and shown() == {("set", "mine"): 100}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.usefixtures("measured")
def test_a_changed_file_hides_the_number_until_it_is_measured_again(change):
    CHANGES[change]()
    with pytest.raises(RobenchError, match="changed since"):
        shown()
    assert "changed since" in robench_cli("table", fails=True).stderr
    accuracy = measure_from_files()
    assert shown() == {("set", "mine"): round(accuracy)}


@pytest.mark.usefixtures("measured")
def test_a_file_that_is_touched_put_back_or_absent_is_no_change():
    good = Path("best.pt").read_bytes()
    CHANGES["checkpoint"]()
    Path("best.pt").write_bytes(good)
    Path("set/a-red/0.png").touch()
    assert shown() == {("set", "mine"): 100}
    shutil.copytree("reports", "co-author/reports")
    assert robench.records(root="co-author")["correct"].all()


@pytest.mark.parametrize(
    ("file", "save", "load"),
    [
        ("w.pt", torch.save, "torch.load"),
        ("w.safetensors", save_file, "__import__('safetensors.torch').torch.load_file"),
    ],
)
def test_weights_that_a_factory_loads_itself_are_watched_and_its_log_is_not(file, save, load):
    factory = write_factory("code", RIGHT)
    loading = f"    open('log', 'a').write(open('log').read() + '.')\n    network.load_state_dict({load}('{file}'))\n"
    Path("code/net.py").write_text(FACTORY.replace("    return", f"{loading}    return"))
    save(linear(RIGHT).state_dict(), file)
    robench.evaluate(factory, swatches(), root=".")
    Path("log").write_text("more")
    assert list(shown().values()) == [100]
    save(linear(WRONG).state_dict(), file)
    with pytest.raises(RobenchError, match=f"{file} has changed since"):
        shown()


def test_an_overwritten_array_file_hides_the_number():
    images, labels = swatch_tensors()
    np.savez("set.npz", images=images.numpy(), labels=labels.numpy())
    robench.evaluate(Function(channel_logits), "set.npz", root=".")
    np.savez("set.npz", images=images.numpy(), labels=labels.flip(0).numpy())
    with pytest.raises(RobenchError, match="changed since"):
        shown()


def test_factories_get_their_own_modules_and_the_caller_keeps_its_own(monkeypatch):
    models = [write_factory("a", RIGHT), write_factory("b", WRONG)]
    write_factory("script", SWAPPED)
    monkeypatch.syspath_prepend("script")
    monkeypatch.delitem(sys.modules, "parts", raising=False)
    callers = __import__("parts")
    assert robench.evaluate(models, swatch_tensors())["accuracy"].tolist() == [100, 0]
    assert sys.modules.pop("parts") is callers


def test_a_module_that_is_imported_in_the_forward_pass_is_the_factorys_own():
    late = "import torch\nclass Net(torch.nn.Module):\n    def forward(self, x):\n        import parts\n"
    for folder, order in (("a", RIGHT), ("b", WRONG)):
        write_factory(folder, order)
        Path(folder, "net.py").write_text(f"{late}        return 9 * x.mean((2, 3))[:, parts.ORDER]\nbuild = Net")
    rows = robench.evaluate(["a/net.py:build", "b/net.py:build"], swatches(), root=".")
    assert rows["accuracy"].tolist() == [100, 0]
    Path("b/parts.py").write_text(f"ORDER = {SWAPPED}")
    assert list(shown().values()) == [100]


def test_a_default_name_that_is_taken_is_refused():
    robench.evaluate(linear(RIGHT), swatches("north/val"), root=".")
    with pytest.raises(RobenchError, match="different Sequential"):
        robench.evaluate(linear(WRONG), "north/val", root=".")
    robench.evaluate(linear(RIGHT), swatches("north/photos"), root=".")
    with pytest.raises(RobenchError, match="a name of their own"):
        robench.evaluate(linear(RIGHT), swatches("south/photos", NAMES[::-1]), root=".")
    assert set(shown().values()) == {100}


def test_a_copy_of_the_data_and_a_module_that_was_trained_further_keep_their_names():
    network = linear(RIGHT)
    robench.evaluate(network, swatches("north/photos"), root=".")
    shutil.copytree("north", "south")
    network.load_state_dict(linear(WRONG).state_dict())
    robench.evaluate(network, "south/photos", root=".")
    assert shown() == {("photos", "Sequential"): 0}


def test_modules_of_one_class_in_one_call_get_a_row_each():
    robench.evaluate([linear(RIGHT), linear(WRONG)], swatches(), root=".")
    assert sorted(shown().values()) == [0, 100]


@pytest.mark.filterwarnings("ignore")
def test_quantised_weights_are_part_of_the_digest():
    for order, expected in ((RIGHT, 100), (WRONG, 0)):
        network = torch.ao.quantization.quantize_dynamic(linear(order).eval(), {nn.Linear})
        assert robench.evaluate(network, swatch_tensors(), name="int8", root=".")["accuracy"][0] == expected
    assert len(list(Path().rglob("clean-*.parquet"))) == 2


def test_a_change_on_one_image_of_many_is_found():
    images, labels = swatch_tensors(300, side=4)
    images[171] += 0.2

    def model(batch):
        bright = batch.amax(dim=(1, 2, 3))[:, None] > float(Path("limit").read_text())
        return torch.where(bright, -channel_logits(batch), channel_logits(batch))

    for limit, expected in (("1", 300), ("0.8", 299)):
        Path("limit").write_text(limit)
        rows = robench.attack(Function(model), (images, labels), "fgsm", name="mine", root=".")
        assert rows["correct"].tolist() == [expected, expected]
