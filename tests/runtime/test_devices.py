"""What robench promises on other platforms, as far as a CPU can show it."""

import multiprocessing
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import robench
from robench.core.condition import CORRUPTION_SUITE
from robench.corruptions.applying import Cell, DrawsAhead, corruption_conditions
from robench.corruptions.definition import CORRUPTIONS, FLAVORS, Draws, image_seeds
from robench.data import batches
from robench.doctor.examples import pictures
from robench.runtime.cores import can_start_workers
from robench.runtime.devices import tensor_float32, true_float32
from robench.studies.run import slots
from tests.helpers import Around, error_of, labelled_by, robench_cli, small_cnn


@pytest.mark.parametrize(("device", "visible"), [("auto", ["4", "7"]), (None, ["4", "7"]), ("cuda:1", [None])])
def test_a_study_runs_one_job_on_each_gpu(monkeypatch, device, visible):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,7")
    monkeypatch.setenv("ROBENCH_CPUS", "16")
    assert [slot.get("CUDA_VISIBLE_DEVICES") for slot in slots(None, 9, device)] == visible


def test_data_in_memory_gets_no_workers(monkeypatch):
    monkeypatch.setattr(batches, "can_start_workers", lambda _: pytest.fail("a worker was about to start"))
    assert robench.evaluate(small_cnn(), labelled_by(small_cnn()), workers=2, batch_size=4)["correct"][0] == 12


SPAWNING_SCRIPT = """
import multiprocessing, os
from robench.data.batches import in_workers

multiprocessing.set_start_method("spawn", force=True)
print(list(in_workers(os.readlink, ["/proc/self"], 1)) == [str(os.getpid())])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self")
def test_where_workers_are_spawned_a_script_without_a_guard_runs_once_and_gets_none(monkeypatch):
    monkeypatch.delenv("ROBENCH_SPAWN_WORKERS", raising=False)
    Path("script.py").write_text(SPAWNING_SCRIPT)
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["True"] and "ROBENCH_SPAWN_WORKERS=1" in done.stderr


def test_the_command_line_spawns_workers_for_work_that_can_be_pickled(monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: "spawn")
    monkeypatch.delenv("ROBENCH_SPAWN_WORKERS", raising=False)
    assert not can_start_workers(print)
    robench_cli("data", "list")
    assert can_start_workers(print) and not can_start_workers(lambda: None)


@pytest.mark.parametrize(("setting", "fast"), [("allow_tf32", True), ("fp32_precision", "tf32")])
def test_tf32_is_off_under_either_interface_and_then_as_it_was(request, setting, fast):
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    request.addfinalizer(partial(setattr, matmul, setting, getattr(matmul, setting)))
    setattr(matmul, setting, fast)
    on_cpu = torch.backends.mkldnn.matmul.fp32_precision
    with true_float32():
        assert "tf32" not in (matmul.fp32_precision, cudnn.conv.fp32_precision) and cudnn.deterministic
    with tensor_float32():
        assert matmul.fp32_precision == cudnn.conv.fp32_precision == "tf32" and cudnn.deterministic
    assert getattr(matmul, setting) == fast and not cudnn.deterministic
    assert torch.backends.mkldnn.matmul.fp32_precision == on_cpu


def test_tf32_is_refused_where_it_would_be_ignored(trained):
    assert "--precision tf32 needs an NVIDIA GPU" in error_of("evaluate", "--model", "fdt-nano", "--precision", "tf32")


def test_pictures_are_made_in_the_precision_of_measurements(trained):
    seen = set()
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: seen.add(torch.backends.cudnn.deterministic)):
        robench_cli("visualize", "fixations", "--model", "fdt-nano")
    assert seen == {True}


def test_training_in_fp32_ignores_the_callers_lower_precision(trained, request):
    request.addfinalizer(partial(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision()))
    torch.set_float32_matmul_precision("medium")
    seen = set()

    def note(module, *_):
        if module.training and torch.is_grad_enabled():
            seen.add((torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32))

    with torch.nn.modules.module.register_module_forward_hook(note):
        robench.train("deit-nano", seed=7, epochs=1, precision="fp32")
    assert seen == {("highest", False)} and torch.get_float32_matmul_precision() == "medium"


def test_an_images_draws_are_those_of_the_cpus_generator():
    expected = torch.empty(3, 5).normal_(generator=torch.Generator().manual_seed(9))
    assert torch.equal(Draws([4, 9], torch.device("cpu")).normal(3, 5)[1], expected)
    assert Draws([4, 9], torch.device("meta")).normal(3, 5).is_meta


def test_draws_that_are_made_ahead_give_the_same_bytes():
    images, ids = pictures(5, 32), list("abcde")
    conditions, drawn = corruption_conditions(CORRUPTION_SUITE, [3], "cifar-10-c")[1:], 0
    with DrawsAhead(7, images.device) as ahead:
        ahead.expect([Cell.of(condition, ["another batch"]) for condition in conditions], 32, 32)
        ahead.expect([Cell.of(condition, ids) for condition in conditions], 32, 32)
        for condition in conditions:
            draws = ahead.take(Cell.of(condition, ids))
            drawn += draws is not None
            definition, flavor = CORRUPTIONS[condition.name], FLAVORS["cifar-10-c"]
            own = Draws(image_seeds(7, condition.name, 3, ids), images.device)
            assert torch.equal(*(definition.run_kernel(images, 3, each, flavor) for each in (draws or own, own)))
    assert drawn == 9  # the other six are deterministic


def ramp(first):
    return torch.arange(first, first + 6000).view(20, 300).T


@pytest.mark.parametrize(("free", "shared"), [(2**30, True), (2**16, False)])
def test_batches_that_shared_memory_cannot_hold_come_through_a_pipe(monkeypatch, free, shared):
    monkeypatch.setattr(batches, "SHARED_MEMORY", Path())
    monkeypatch.setattr(batches.shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    for first, batch in enumerate(batches.in_workers(ramp, range(3), workers=2)):
        assert torch.equal(batch, ramp(first)) and batch.is_shared() == shared


def die(_):
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_worker_that_is_killed_gets_two_lines():
    with pytest.raises(robench.RobenchError, match=r"loads images has died.*\n.*fewer `workers=`"):
        list(batches.in_workers(die, range(2), workers=1))


@pytest.mark.parametrize("stop_early", [False, True])
def test_pooled_apgdt_gives_the_same_rows_in_fewer_calls(monkeypatch, stop_early):
    network, calls, rows = small_cnn(10), [], []
    counted = Around(network, lambda images: calls.append(len(images)) or images).eval()
    for pooled in ({}, {"cpu": 4}):
        monkeypatch.setattr("robench.evaluation.attacked.BATCHES_POOLED", pooled)
        options = {"eps": "2/255", "steps": 5, "stop_early": stop_early, "batch_size": 8, "root": str(len(pooled))}
        calls.clear()
        robench.attack(counted, labelled_by(network, 32), "apgdt", **options)
        rows.append((robench.records(root=options["root"]).query("condition != 'clean'"), len(calls)))
    (alone, many), (together, few) = rows
    assert 3 < alone["correct"].sum() < 25 and few < 0.7 * many
    assert alone["prediction"].tolist() == together["prediction"].tolist()
    assert alone["l2"].tolist() == pytest.approx(together["l2"].tolist(), rel=1e-4)


def test_the_command_line_sets_its_environment_before_torch_loads():
    code = "import os, robench.cli as cli; cli.start_process(); print(*map(os.getenv, cli.READ_AS_TORCH_LOADS))"
    output = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"GOMP_SPINCOUNT": "7"}, text=True)
    assert output.split() == ["7", "1"]
