"""Each check that stands between a changed model and a stored result, on a change that only that check can see."""

from pathlib import Path
from types import SimpleNamespace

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
    monkeypatch.setattr("robench.evaluation.model_under_test.map_classes", lambda *_, **__: WRONG)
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
