import io
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

import robench
from robench.corruptions import apply
from robench.corruptions.definition import Corruption
from robench.evaluation import recorder
from robench.evaluation.fitting import FittedModel
from tests.helpers import Around, as_array, as_batch, assert_same_records, labelled_by, records, small_cnn


@pytest.fixture
def scored(monkeypatch):
    """The size of each batch that gets scored."""
    sizes, score = [], FittedModel.score
    monkeypatch.setattr(
        FittedModel,
        "score",
        lambda self, pixels, *rest, **named: sizes.append(len(pixels)) or score(self, pixels, *rest, **named),
    )
    return sizes


def test_the_corruption_protocol_is_imagenet_cs(photos):
    seen = []
    robench.corrupt(
        Around(small_cnn(), lambda x: seen.append(x) or x),
        photos,
        "pixelate",
        severities=2,
        flavor="imagenet-c",
        input_size=224,
    )
    crop = transforms.CenterCrop(224)(transforms.Resize(256)(Image.open(photos / "val/ant/val000.png")))
    file = io.BytesIO()
    crop.resize((112, 112), Image.BOX).resize((224, 224), Image.NEAREST).save(file, "JPEG", quality=85)
    untouched, corrupted = (as_array((255 * batch).round()) for batch in seen if len(batch) == 11)
    assert (untouched == np.asarray(crop)).all()
    assert (corrupted == np.asarray(Image.open(file))).all()


def test_a_smaller_model_gets_the_corrupted_image_resized_and_not_cropped(photos):
    seen = []
    model = Around(small_cnn(), lambda x: seen.append(x) or x)
    robench.corrupt(model, photos, "fog", severities=5, input_size=56, crop_pct=0.5, flavor="imagenet-c")
    crop = transforms.CenterCrop(224)(transforms.Resize(256)(Image.open(photos / "val/ant/val000.png")))
    foggy = Image.fromarray(as_array(apply(as_batch(crop), "fog", 5, ids=["ant/val000.png"], jpeg=True)))
    assert (
        np.abs(
            as_array(255 * [batch for batch in seen if len(batch) == 11][-1])
            - np.asarray(foggy.resize((56, 56), Image.BILINEAR))
        ).max()
        < 1.01
    )


def test_each_batch_is_corrupted_once_for_all_models(trained, monkeypatch):
    calls, real = [], Corruption.apply
    monkeypatch.setattr(Corruption, "apply", lambda *args, **options: calls.append(1) or real(*args, **options))
    table = robench.corrupt(["deit-nano", "fdt-nano", small_cnn()], None, "noise", severities=1)
    assert (len(table), len(calls)) == (3 * 4, 3)


def test_corrupted_rows_do_not_depend_on_batch_size_workers_or_subset(photos):
    for root, options in {"a": {}, "b": {"batch_size": 3, "workers": 1}, "c": {"limit": 5}}.items():
        robench.corrupt(small_cnn(), photos, "snow", severities=3, root=root, **options)
    whole, rebatched, subset = (next(iter(records(root, "snow*").values())).set_index("image") for root in "abc")
    np.testing.assert_allclose(rebatched["confidence"], whole["confidence"], rtol=1e-5)
    np.testing.assert_allclose(subset["confidence"], whole["confidence"][subset.index], rtol=1e-5)


def test_repeating_a_finished_command_computes_nothing(trained, scored):
    first = robench.attack("fdt-nano", None, ["fgsm", "pgd"], root=".")
    scored.clear()
    assert robench.attack("fdt-nano", None, ["fgsm", "pgd"], root=".").equals(first)
    assert not scored


def test_any_change_of_content_is_another_result(photos, tmp_path):
    data = labelled_by(small_cnn())
    warm, cold = Around(small_cnn()), Around(small_cnn())
    warm.temperature, cold.temperature = 2, 1
    variants = [
        *((model, data, {}) for model in (small_cnn(), small_cnn(seed=1), warm, cold)),
        (Around(small_cnn(), after=lambda z: -z), data, {}),
        (Around(small_cnn(), after=lambda z: 2 * z), data, {}),
        (small_cnn(), (data[0].flip(3), data[1]), {}),
        (small_cnn(), (data[0], data[1].roll(1)), {}),
        *((small_cnn(), data, o) for o in ({"eps": 0.02}, {"eval_seed": 1}, {"batch_size": 5}, {"precision": "bf16"})),
        (small_cnn(), data, {"mean": [0.1] * 3}),
    ]
    keys = {robench.attack(model, images, "fgsm", **options)["key"][1] for model, images, options in variants}
    assert len(keys) == len(variants)
    assert robench.attack(small_cnn(), data, "fgsm")["key"][1] in keys


def test_an_interrupted_run_resumes_where_it_stopped(trained, scored, monkeypatch):
    arguments = {"model": "fdt-nano", "attacks": ["pgd", "gn"], "batch_size": 3, "root": "."}
    robench.attack(**arguments)
    unbroken = records(".", "[pg]*")
    for name in unbroken:
        Path("reports/results", name).unlink()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        add = recorder.Recorder.add

        def add_until_stopped(self, indices, rows):
            if indices.start == 6:
                raise KeyboardInterrupt
            add(self, indices, rows)

        patch.setattr(recorder.Recorder, "add", add_until_stopped)
        robench.attack(**arguments)
    scored.clear()
    robench.attack(**arguments)
    assert scored == [3, 3, 2, 2]
    assert_same_records(unbroken, records(".", "[pg]*"))
    assert not list(Path("reports").rglob("*.pieces"))


def with_room_for(count, error):
    def small_device(images):
        if len(images) > count:
            raise error
        return images

    return Around(small_cnn(), small_device)


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError(),
        RuntimeError("CUDA error: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        RuntimeError("cuFFT error: CUFFT_ALLOC_FAILED"),
        RuntimeError("GET was unable to find an engine to execute this computation"),
    ],
    ids=str,
)
def test_out_of_memory_halves_the_batch_and_records_it(error):
    table = robench.attack(with_room_for(4, error), labelled_by(small_cnn()), "pgd", root=".")
    assert table["n"].tolist() == [12, 12]
    (rows,) = records(".", "pgd*").values()
    assert rows.attrs["identity"]["batch_size"] == rows.attrs["provenance"]["batch_size"] == 4


@pytest.mark.usefixtures("short_autoattack")
@pytest.mark.parametrize("measure", [partial(robench.audit, eps="1/255", fast=True), robench.radius])
def test_a_search_that_runs_out_of_memory_goes_on_with_a_smaller_batch(measure):
    data = labelled_by(small_cnn())
    starved, fitting = with_room_for(4, torch.OutOfMemoryError()), with_room_for(99, None)
    found, expected = measure(starved, data, batch_size=16, root="."), measure(fitting, data, batch_size=4)
    assert found["correct"][0] == expected["correct"][0] > 0
    assert [rows.attrs["identity"]["batch_size"] for rows in records(".").values()] == [4]


def test_another_failure_of_the_device_is_not_taken_for_a_lack_of_memory(caplog):
    network = with_room_for(8, RuntimeError("CUDA error: device-side assert triggered"))
    with pytest.raises(robench.RobenchError, match="device-side assert"):
        robench.evaluate(network, labelled_by(small_cnn()))
    assert "Out of memory" not in caplog.text


def test_dependence_on_the_batch_is_found_where_few_images_fit():
    network = Around(with_room_for(4, torch.OutOfMemoryError()), after=lambda z: z * len(z))
    assert "outputs depend on the batch" in robench.evaluate(network, labelled_by(small_cnn()))["flags"][0]


def test_a_gradient_that_only_the_device_lacks_is_no_robustness():
    def failing(_):
        raise RuntimeError("cudnn RNN backward can only be called in training mode")

    network = Around(small_cnn(), after=lambda z: (z.requires_grad and z.register_hook(failing), z)[1])
    with pytest.raises(robench.RobenchError, match=r"gives no gradient on .*RNN.*\n.*device=cpu"):
        robench.attack(network, labelled_by(small_cnn()), "fgsm")
