"""A CUDA device gives the CPU's answer, from the public functions and from the commands."""

import copy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import robench
from robench.corruptions import apply, definition
from robench.data.preprocessing import Preprocessing, resize, to_unit
from robench.doctor.checks import CHECKS, run_check
from robench.doctor.examples import nano, pictures
from robench.runtime.classifier import Classifier
from robench.runtime.devices import Runtime
from tests.helpers import Around, json_of, labelled_by, records, robench_cli, small_cnn, write_photos

pytestmark = pytest.mark.gpu

DEVICES = ("cpu", "cuda")
QUICK_CHECKS = ("final JPEG", "packed FDT", "training step", "resumed attack")


@pytest.mark.parametrize(
    "check",
    [pytest.param(each, marks=[pytest.mark.quick] * (each in QUICK_CHECKS)) for each in CHECKS],
)
def test_the_doctors_checks(check):
    finding = run_check(check, torch.device("cuda", 0))
    assert finding.passed, finding.evidence


@pytest.mark.quick
def test_the_callers_gpu_and_generators_are_left_alone():
    last, network = torch.cuda.device_count() - 1, small_cnn()
    data, states = [each.cuda() for each in labelled_by(network)], torch.cuda.get_rng_state_all()
    with torch.cuda.device(last):
        assert Runtime.choose("cuda").device.index == last
        robench.attack(network, tuple(data), "apgd", steps=2, device="cuda:0", workers=2)
        assert torch.cuda.current_device() == last
    torch.testing.assert_close(torch.cuda.get_rng_state_all(), states)


@pytest.mark.quick
def test_attacks_match_the_cpu_and_leave_the_model_there():
    network = small_cnn()
    labelled, before = labelled_by(network, 64), copy.deepcopy(network.state_dict())
    cpu, cuda = (robench.attack(network, labelled, preset="standard", eps="1/255", device=d) for d in DEVICES)
    assert ((cpu["correct"] - cuda["correct"]).abs()[cpu["condition"] != "gn"] <= 4).all()
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"attacks": ["bim", "cw"], "targeted": True},
        {"attacks": ["apgd", "apgdt", "cw"], "stop_early": True, "batch_size": 8},
        {"attacks": "mifgsm", "transfer_from": Around(small_cnn(), torch.sqrt)},
        {"attacks": "fgsm", "save": "saved", "restrict_classes": True},
        {"attacks": ["square", "autoattack"], "steps": 50},
    ],
    ids=lambda options: " ".join(options),
)
@pytest.mark.usefixtures("short_autoattack")
def test_the_options_of_an_attack_match_the_cpu(options):
    network = small_cnn()
    cpu, cuda = (
        robench.attack(network, labelled_by(network, 32), preset="standard", eps="1/255", device=device, **options)
        for device in DEVICES
    )
    assert (cpu["correct"] - cuda["correct"]).abs().max() <= 2 and cpu["correct"].min() < 32


@pytest.mark.parametrize(
    ("flavor", "shape"),
    [pytest.param("cifar-10-c", (3, 27, 22), marks=pytest.mark.quick), ("tiny-imagenet-c", (1, 56, 56))],
)
def test_every_corrupted_cell_matches_the_cpu_in_batches_that_are_drawn_ahead(flavor, shape):
    data = resize(pictures(5, 64), shape[1:])[:, : shape[0]], torch.arange(5) % 4
    for device in DEVICES:
        robench.corrupt(small_cnn(), data, flavor=flavor, batch_size=3, device=device, root=device)
    cpu, cuda = (robench.records(root=root).sort_values(["condition", "severity", "image"]) for root in DEVICES)
    assert len(cuda) == 76 * 5 and cuda["confidence"].nunique() > 200
    assert np.isclose(cpu["confidence"], cuda["confidence"], atol=1e-4).mean() > 0.95


@pytest.mark.quick
def test_a_batch_too_large_for_one_group_is_corrupted_in_several(monkeypatch):
    images = pictures(5, 32).cuda()
    whole = apply(images, "glass_blur", 3, jpeg=True)
    monkeypatch.setattr(definition, "MAX_GPU_CHUNK_VALUES", 2 * images[0].numel())
    assert torch.equal(apply(images, "glass_blur", 3, jpeg=True), whole)


def test_plug_ins_run_on_the_device():
    seen = set()

    def darker(image, severity, generator):
        assert generator.device.type == image.device.type
        seen.add(image.device.type)
        return image // (severity + 1)

    def one_step(model, images, labels, eps):
        seen.add(images.device.type)
        loss = torch.nn.functional.cross_entropy(model(images.requires_grad_()), labels)
        return (images + eps * torch.autograd.grad(loss, images)[0].sign()).clamp(0, 1)

    robench.register_corruption("darker", darker)
    robench.register_attack("one_step", one_step, eps=0.005)
    network = small_cnn()
    for measure, name in ((robench.corrupt, "darker"), (robench.attack, "one_step")):
        cpu, cuda = (measure(network, labelled_by(network), name, device=d, root=d)["correct"] for d in DEVICES)
        assert cpu.tolist() == cuda.tolist() and cpu.min() < 12
    assert seen == set(DEVICES)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, marks=pytest.mark.quick),
        {"precision": "fp16"},
        {"precision": "tf32"},
        {"compile": True},
        {"adversarial": "trades", "attack_steps": 2},
        {"adversarial": "pgd", "attack_steps": 2, "tinted": True},
        {"augmix": True},
    ],
    ids=str,
)
def test_training_tracks_the_cpu(photos, recipe, options):
    on_cpu = {key: value for key, value in options.items() if key not in ("precision", "compile")}
    paths = [
        robench.train("fdt-nano", photos, recipe=recipe, device="cpu", root="cpu", **on_cpu),
        robench.train("fdt-nano", photos, recipe=recipe, device="cuda", workers=2, root="cuda", **options),
    ]
    cpu, cuda = (pd.read_csv(path.with_name("metrics.csv"))["loss"].iloc[-1] for path in paths)
    assert cuda == pytest.approx(cpu, rel=0.2)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@torch.no_grad()
def test_fdt_in_low_precision_stays_near_float32(precision):
    images, network = to_unit(resize(pictures(3, 224), (64, 64))).cuda(), nano().cuda()
    (exact, gates), (low, low_gates) = (
        Classifier(network, Preprocessing(), p).cuda().gated_forward(images, "hard") for p in ("fp32", precision)
    )
    assert (gates == low_gates).float().mean() > 0.95
    assert 0 < (exact - low).abs().max() < 0.2 * exact.abs().max()


@pytest.mark.quick
def test_tf32_reaches_the_model_alone_and_is_a_result_of_its_own(monkeypatch):
    def tf32():
        return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32

    network, before, in_model, in_corruption = small_cnn(), tf32(), set(), set()
    data, truncate = labelled_by(network), definition.truncate
    monkeypatch.setattr(definition, "truncate", lambda values: in_corruption.add(tf32()) or truncate(values))
    for precision in ("fp32", "tf32"):
        with torch.nn.modules.module.register_module_forward_hook(lambda *_: in_model.add(tf32())):
            robench.corrupt(network, data, "elastic_transform", device="cuda", precision=precision, root=".")
        assert in_model == {(precision == "tf32",) * 2} and tf32() == before
        in_model.clear()
    assert in_corruption == {(False, False)}
    assert sorted(rows.attrs["identity"]["precision"] for rows in records(".").values()) == ["fp32"] * 6 + ["tf32"] * 6


@pytest.mark.parametrize(
    "command",
    [
        ("evaluate",),
        ("attack", "fgsm", "bim", "--eps", "16/255"),
        ("corrupt", "noise", "--severity", "5"),
        ("audit", "--fast", "--eps", "24/255", "--transfer-from", "deit-nano", "--limit", "6"),
        ("radius", "--norm", "l2", "--own-gradients", "--limit", "6"),
    ],
    ids=lambda command: command[0],
)
@pytest.mark.usefixtures("short_autoattack", "draws_on_the_cpu")
def test_a_command_on_fdt_matches_the_cpu(trained, command):
    cpu, cuda = (pd.DataFrame(json_of(*command, "--model", "fdt-nano", "--fresh", "--device", d)) for d in DEVICES)
    assert (cpu["correct"] - cuda["correct"]).abs().max() <= 1
    if "median_radius" in cpu:
        assert cuda["median_radius"][0] == pytest.approx(cpu["median_radius"][0], rel=0.1)
    assert {rows.attrs["provenance"]["device"] for rows in records(".").values()} != {"cpu"}


@pytest.mark.parametrize(
    "arguments",
    [
        ("fixations",),
        ("attention",),
        ("difficulty",),
        ("inversion", "--steps", "2", "--count", "1"),
        ("perturbations", "--attack", "fgsm"),
        ("failures", "--condition", "fgsm:0.3"),
        ("failures", "--condition", "clean"),
    ],
    ids=" ".join,
)
def test_a_picture_shows_what_it_does_on_the_cpu(trained, arguments):
    printed = (robench_cli("visualize", *arguments, "--model", "fdt-nano", "--device", d, "--out", d) for d in DEVICES)
    cpu, cuda = (pd.read_csv(Path(each.stdout.strip()).with_suffix(".csv")) for each in printed)
    pd.testing.assert_frame_equal(cpu, cuda, rtol=0.02, atol=1e-3)


def test_a_built_set_has_the_cpus_pixels(trained):
    for device in DEVICES:
        robench_cli("data", "build", "corrupted", "--limit", 3, "--severity", 3, "--device", device, "--out", device)
    cpu, cuda = ([np.array(Image.open(path), int) for path in sorted(Path(d).glob("*/3/*/*"))] for d in DEVICES)
    assert len(cuda) == 45 and (np.abs(np.subtract(cpu, cuda)) > 1).mean() < 0.01


def test_zero_shot_models_probes_and_the_spatial_search_match_the_cpu():
    from tests.models.test_zero_shot import write_clip

    write_clip(), write_photos(Path("set"), train=16, val=8)
    Path("probe.toml").write_text("strengths = [1, 0.1]")
    found = []
    for device in DEVICES:
        probe = robench.train("open_clip/./clip", "set", probe=True, recipe="probe.toml", device=device, root=device)
        robench.spatial(["open_clip/./clip", probe], "set", angles=3, shifts=2, device=device, root=device)
        found.append(robench.records(root=device)[["prediction", "confidence", "rotation", "shift_x"]])
    pd.testing.assert_frame_equal(*found, atol=0.01)
