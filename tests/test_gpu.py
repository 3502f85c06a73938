"""The CUDA paths: against the CPU where there is a GPU, and on fake CUDA tensors everywhere."""

import copy
import gc
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import robench
from robench.attacks.norms import direction, project
from robench.core.suites import CORRUPTION_SUITE
from robench.core.threat import Threat
from robench.corruptions import jpeg
from robench.corruptions.definition import CORRUPTIONS, truncate
from robench.data.preprocessing import Preprocessing, resize, to_unit
from robench.diagnosis.check import CHECKS
from robench.diagnosis.specimens import nano, pictures
from robench.models.classifier import Classifier
from robench.models.fdt.key_gradient import WithKeyGradient
from robench.runtime.devices import Runtime
from tests.helpers import Around, labelled_by, records, small_cnn

IMAGES = pictures(3, 224)


class HostDraws:
    """The same numbers on any device."""

    def __init__(self, count, device):
        self.count, self.device, self.random = count, device, np.random.default_rng(0)

    def uniform(self, *shape):
        return torch.tensor(self.random.random((self.count, *shape), np.float32), device=self.device)

    def normal(self, *shape):
        return torch.tensor(self.random.standard_normal((self.count, *shape), np.float32), device=self.device)


@pytest.fixture
def fake_cuda():
    with FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True):
        yield torch.device("cuda", 0)
    for cached in gc.get_objects():  # tables of fake tensors must not reach a real GPU
        if type(cached).__name__ == "_lru_cache_wrapper" and cached.__module__.startswith("robench.corruptions"):
            cached.cache_clear()


def test_corruptions_never_mix_devices(fake_cuda):
    images = torch.empty(2, 3, 64, 64, dtype=torch.uint8, device=fake_cuda)
    with pytest.raises(RuntimeError, match="device"):
        images + torch.ones(64)
    for name in CORRUPTION_SUITE:
        corrupted = jpeg.round_trip(truncate(CORRUPTIONS[name].values(images, 3, HostDraws(2, fake_cuda))), 85)
        assert (corrupted.device, corrupted.shape, corrupted.dtype) == (fake_cuda, images.shape, torch.uint8)
    assert to_unit(resize(corrupted, (32, 32))).device == fake_cuda


def test_the_key_gradient_never_mixes_devices_or_precisions(fake_cuda):
    q = torch.empty(2, 2, 5, 4, device=fake_cuda, dtype=torch.bfloat16)
    gates = torch.empty(2, 5, device=fake_cuda)
    gradient = WithKeyGradient.backward(SimpleNamespace(saved_tensors=(q, q, q, q, gates)), q)[-1]
    assert (gradient.device, gradient.dtype, gradient.shape) == (fake_cuda, gates.dtype, gates.shape)


def test_fdt_and_projection_never_mix_devices(fake_cuda, monkeypatch):
    monkeypatch.setattr("timm.models.vision_transformer.calculate_drop_path_rates", lambda _, depth: [0.1] * depth)
    with fake_cuda, torch.no_grad():
        classifier = Classifier(timm.create_model("fdt_nano_patch8_64", weight_init="skip").eval(), Preprocessing())
    images = torch.empty(3, 3, 64, 64, device=fake_cuda)
    syncs = []
    monkeypatch.setattr(type(images), "tolist", lambda _: syncs.append(1) or [40, 25, 35])
    with torch.no_grad():
        for mode in ("hard", "straight_through", "open"):
            logits, gates = classifier.gated_forward(images, mode)
            assert logits.device == classifier.network.gated_macs(gates).device == fake_cuda
        assert classifier.network.train()(images).device == fake_cuda
    assert len(syncs) == 4  # one a block, and only when packing
    for threat in (Threat("linf", 0.1), Threat("l2", 1)):
        assert project(threat, images + direction(threat, images), images).device == fake_cuda


@pytest.mark.gpu
@pytest.mark.parametrize("check", list(CHECKS), ids=lambda check: check.name)
def test_the_doctors_checks(check):
    finding = check.run(torch.device("cuda", 0))
    assert finding.passed, finding.evidence


@pytest.mark.gpu
def test_the_callers_gpu_and_generators_are_left_alone():
    last, network = torch.cuda.device_count() - 1, small_cnn()
    data, states = [each.cuda() for each in labelled_by(network)], torch.cuda.get_rng_state_all()
    with torch.cuda.device(last):
        assert Runtime.choose("cuda").device.index == last
        robench.attack(network, tuple(data), "apgd", steps=2, device="cuda:0", workers=2)
        assert torch.cuda.current_device() == last
    torch.testing.assert_close(torch.cuda.get_rng_state_all(), states)


@pytest.mark.gpu
def test_measurements_match_the_cpu_and_leave_the_model_there():
    network = small_cnn()
    labelled, before = labelled_by(network, 64), copy.deepcopy(network.state_dict())
    cpu, cuda = (robench.attack(network, labelled, preset="standard", eps="1/255", device=d) for d in ("cpu", "cuda"))
    assert ((cpu["correct"] - cuda["correct"]).abs()[cpu["condition"] != "gn"] <= 4).all()
    cpu, cuda = (robench.corrupt(network, labelled, ["contrast", "zoom_blur"], device=d) for d in ("cpu", "cuda"))
    assert (cpu["correct"] - cuda["correct"]).abs().max() <= 1
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"precision": "fp16"}, {"compile": True}], ids=str)
def test_training_tracks_the_cpu(photos, recipe, options):
    paths = [
        robench.train("fdt-nano", photos, recipe=recipe, device="cpu", root="cpu"),
        robench.train("fdt-nano", photos, recipe=recipe, device="cuda", workers=2, root="cuda", **options),
    ]
    cpu, cuda = (pd.read_csv(path.with_name("metrics.csv"))["loss"].iloc[-1] for path in paths)
    assert cuda == pytest.approx(cpu, rel=0.2)


@pytest.mark.gpu
def test_the_audit_runs_on_fdt(trained):
    cpu, cuda = (
        robench.audit("fdt-nano", eps="24/255", limit=6, device=d, root=r) for d, r in (("cpu", None), ("cuda", "."))
    )
    assert abs(cpu["correct"][0] - cuda["correct"][0]) <= 1
    assert next(iter(records(".", "worst_case*").values())).attrs["provenance"]["device"] != "cpu"


@pytest.fixture
def one_gigabyte():
    """Limits this process alone."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**30) / torch.cuda.mem_get_info()[1])
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.gpu
def test_an_attack_that_runs_out_of_memory_goes_on_with_a_smaller_batch(one_gigabyte):
    network = timm.create_model("fdt_small_patch16_224", num_classes=10).eval()
    data = torch.rand(64, 3, 224, 224), torch.arange(64) % 10
    assert robench.attack(network, data, "fgsm", device="cuda", root=".")["n"].tolist() == [64, 64]
    (rows,) = records(".", "fgsm*").values()
    assert rows.attrs["provenance"]["batch_size"] < 64


@pytest.mark.gpu
def test_training_that_runs_out_of_memory_accumulates(photos, one_gigabyte):
    path = robench.train("fdt-s", photos, epochs=1, device="cuda", workers=2, root=".")
    metrics = pd.read_csv(path.with_name("metrics.csv"))
    assert metrics["images_per_pass"][0] < 64 and np.isfinite(metrics["loss"][0])


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@torch.no_grad()
def test_packed_fdt_in_low_precision_stays_near_float32(precision):
    images, network = to_unit(resize(IMAGES, (64, 64))).cuda(), nano().cuda()
    (exact, gates), (low, low_gates) = (
        Classifier(network, Preprocessing(), p).cuda().gated_forward(images, "hard") for p in ("fp32", precision)
    )
    assert (gates == low_gates).float().mean() > 0.95
    assert 0 < (exact - low).abs().max() < 0.2 * exact.abs().max()


@pytest.mark.gpu
def test_the_radius_and_a_repair_agree_with_the_cpu():
    network = Around(small_cnn(), lambda images: (images * 255).round() / 255).eval()
    cpu, cuda = (robench.radius(network, labelled_by(network), device=each).iloc[0] for each in ("cpu", "cuda"))
    assert cuda["repair"] and cuda["median_radius"] == pytest.approx(cpu["median_radius"], abs=1.1 / 255)
