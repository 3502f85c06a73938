"""Each check that stands between a changed model and a stored result, on a change that only that check can see."""

import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import robench
from tests.faults.colours import NAMES, Function, channel_logits, swatch_tensors, swatches
from tests.faults.test_identity import RIGHT, WRONG, linear, write_factory

ODD_ONE, MARK = 17, 0.4321


def marked_images():
    """One image has a pixel that no fingerprint's input has."""
    images, labels = swatch_tensors(60, side=4)
    images[ODD_ONE, 0, 0, 0] = MARK
    return images, labels


def acting_on_the_mark(state, noise=0.0):
    def model(images):
        logits = channel_logits(images)
        logits = torch.where(images[:, 0, 0, :1] == MARK, state.factor * logits, logits)
        return logits + noise * torch.randn_like(logits) if noise else logits

    return Function(model)


def set_aside():
    return sorted(path.name.partition("-")[0] for path in Path().rglob("*.outdated"))


@pytest.mark.parametrize(("noise", "second_batch_size"), [(0, 32), (0, 7), (0.01, 32)])
def test_a_change_on_an_image_that_no_fingerprint_has_is_found(noise, second_batch_size):
    model = acting_on_the_mark(state := SimpleNamespace(factor=1), noise)
    assert robench.evaluate(model, marked_images(), root=".", batch_size=32)["correct"][0] == 60
    state.factor = -1
    assert robench.evaluate(model, marked_images(), root=".", batch_size=second_batch_size)["correct"][0] == 59


def test_a_change_of_one_percent_in_one_images_logits_is_found():
    model = acting_on_the_mark(state := SimpleNamespace(factor=1))
    for state.factor in (1, 1.01):
        robench.evaluate(model, marked_images(), root=".")
    assert set_aside() == ["clean"]


def test_a_change_that_shows_on_the_pattern_alone_is_found():
    state = SimpleNamespace(on_stripes=0)
    model = Function(lambda x: channel_logits(x) * (1 + state.on_stripes * (x.flatten(1).std(1, keepdim=True) > 0.3)))
    for state.on_stripes in (0, 1):
        robench.attack(model, swatch_tensors(), "fgsm", root=".")
    assert set_aside() == ["clean", "fgsm"]


def test_finished_work_outlasts_a_lack_of_memory_while_it_is_read(monkeypatch):
    def stops(model, images, labels, eps):
        if len(images) == 12:
            raise KeyboardInterrupt
        return images

    def starved(*_, **__):
        raise pa.ArrowMemoryError("malloc of size 64 failed")

    robench.register_attack("stops", stops, eps=0.1)
    run = partial(robench.attack, Function(channel_logits), marked_images(), "stops", batch_size=48, root=".")
    with pytest.raises(KeyboardInterrupt):
        run()
    pieces = list(Path().rglob("*.piece"))
    monkeypatch.setattr(pq.ParquetFile, "read", starved)
    with pytest.raises(robench.RobenchError, match="Out of memory"):
        run()
    assert pieces and all(map(Path.exists, pieces))


def test_a_change_drops_the_unfinished_work_of_other_conditions():
    def stops(model, images, labels, eps):
        if len(images) == 12 and state.interrupt:
            raise KeyboardInterrupt
        return images

    robench.register_attack("stops", stops, eps=0.1)
    model = acting_on_the_mark(state := SimpleNamespace(factor=1, interrupt=True))
    with pytest.raises(KeyboardInterrupt):
        robench.attack(model, marked_images(), "stops", batch_size=48, root=".")
    assert list(Path().rglob("*.piece"))
    state.factor = -1
    robench.evaluate(model, marked_images(), batch_size=48, root=".")
    assert not list(Path().rglob("*.piece"))


def test_an_edited_source_file_is_measured_again_and_a_moved_one_is_not():
    factory, options = write_factory("code", RIGHT), {"data": swatches(), "name": "mine", "root": "."}
    robench.evaluate(factory, **options)
    moved = write_factory("moved", RIGHT)
    Path("code/parts.py").write_text(f"ORDER = {WRONG}")
    robench.evaluate(moved, **options)
    assert not set_aside()
    # It changes no output that robench has looked at, but might change another.
    Path("moved/parts.py").write_text(f"ORDER = {RIGHT}\nDEFENCE = True")
    robench.evaluate(moved, **options)
    assert set_aside() == ["clean"]


def test_labels_that_now_map_to_other_outputs_are_found(monkeypatch):
    model, data = linear(RIGHT), swatches()
    assert robench.evaluate(model, data, root=".")["accuracy"][0] == 100
    monkeypatch.setattr("robench.evaluation.fitting.map_classes", lambda *_, **__: WRONG)
    assert robench.evaluate(model, data, root=".")["accuracy"][0] == 0


def test_the_key_of_a_result_covers_attributes_and_the_class_list():
    model, options = linear(RIGHT), {"data": swatches(), "name": "mine"}
    keys = [robench.evaluate(model, class_list=names, **options)["key"][0] for names in (NAMES, NAMES[::-1])]
    model[2].temperature = 2.0
    keys.append(robench.evaluate(model, class_list=NAMES, **options)["key"][0])
    assert len(set(keys)) == 3


def test_a_loaded_model_that_was_edited_loses_its_name():
    model = robench.load_model(write_factory("code", RIGHT), name="mine")
    model.network.load_state_dict(linear(WRONG).state_dict())
    assert robench.evaluate(model, swatches())[["model", "accuracy"]].values.tolist() == [["mine (changed)", 0]]


class Client:
    def __init__(self, change):
        self.change = change

    def predict(self, images):
        return channel_logits(self.change(images)).numpy()


@pytest.mark.parametrize("second", [robench.evaluate, partial(robench.corrupt, corruptions="fog", limit=6)])
def test_another_object_under_a_default_name_is_refused_and_replaces_nothing(second):
    robench.evaluate(Client(lambda x: x).predict, swatch_tensors(), root=".")
    other = Client(lambda x: x.flip(1))
    for _ in range(2):
        with pytest.raises(robench.RobenchError, match="name="):
            second(other.predict, swatch_tensors(), root=".")
    assert robench.table()["mean"].tolist() == [100] and not set_aside()


@pytest.mark.parametrize(
    ("measure", "change"),
    [
        (partial(robench.certify, sigma=0.5, samples=500), lambda x: x.clamp(0, 1)),
        (partial(robench.corrupt, corruptions="contrast", severities=5), lambda x: x + (x.std() < 0.01) * x.flip(1)),
        (partial(robench.corrupt, corruptions="impulse_noise", severities=5), lambda x: x.where(x != 1, 0)),
    ],
)
def test_a_change_that_only_the_measurements_own_images_show_is_found(measure, change):
    def run(change, **options):
        model = Function(lambda x: channel_logits(change(x)))
        return measure(model, swatch_tensors(), name="mine", **options).drop(columns="key")

    run(lambda x: x, root=".")
    assert run(change, root=".").equals(run(change))


@pytest.mark.parametrize("call", ["helper.scores(x)", "x.mean((2, 3))[:, helper.ORDER]"])
def test_a_file_that_a_function_of_the_calling_script_uses_is_watched(call, monkeypatch):
    Path("helper.py").write_text("ORDER = [0, 1, 2]\ndef scores(x): return x.mean((2, 3))[:, ORDER]")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "helper", raising=False)
    script = {"__name__": "__main__", "helper": __import__("helper")}
    robench.evaluate(eval(compile(f"lambda x: {call}", "script.py", "eval"), script), swatch_tensors(), root=".")
    del sys.modules["helper"]
    assert robench.table()["mean"].tolist() == [100]
    Path("helper.py").write_text("ORDER = [2, 1, 0]")
    with pytest.raises(robench.RobenchError, match="changed since"):
        robench.table()
