"""Killed, interrupted, concurrent and distributed commands, each in real processes."""

import errno
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import timm
import torch
from safetensors.torch import load_file

import robench
from robench.cli import main
from robench.evaluation import recorder
from robench.runtime.devices import Runtime
from robench.training.objective import Objective
from tests.helpers import assert_same_records, error_of, labelled_by, records, robench_cli, small_cnn, unwrapped

# A server that has imported torch forks each process, which saves seconds per start.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    ["robench.api.measurements", "robench.training.run", "robench.cli", "tests.helpers", "torch._dynamo"]
)


def _command(arguments, folder, ready):
    os.chdir(folder)
    sys.stderr = sys.stdout = Path("output.log").open("a", buffering=1)  # noqa: SIM115
    signal.signal(signal.SIGINT, signal.default_int_handler)
    recorder.SECONDS_BETWEEN_PIECES = 0.05
    ready.set()
    main([*map(str, arguments), "--device", "cpu"])


def start(arguments, folder):
    ready = PROCESSES.Event()
    process = PROCESSES.Process(target=_command, args=(arguments, Path(folder).absolute(), ready))
    process.start()
    assert ready.wait(120)
    return process


def finish(process):
    process.join(120)
    return process.exitcode


def everything(folder):
    """Weights, rows and built files."""
    weights = {str(p.relative_to(folder)): load_file(p) for p in Path(folder).rglob("*.safetensors")}
    built = [p for p in Path(folder, "datasets").rglob("*") if p.is_file() and p.suffix not in (".json", ".lock")]
    return weights, records(folder), {str(path.relative_to(folder)): path.read_bytes() for path in built}


@pytest.mark.parametrize(
    "command",
    [
        ("train", "fdt-nano", "--seed", "1", "--epochs", "6", "--recipe"),
        ("attack", "pgd", "apgd", "gn", "--steps", "8", "--model", "fdt-nano", "--batch-size", "2"),
        ("corrupt", "fog", "snow", "shot_noise", "--model", "fdt-nano", "--batch-size", "2"),
        ("data", "build", "corrupted", "--corruption", "weather", "--workers", "0"),
        ("data", "build", "tinted", "--workers", "0"),
    ],
    ids=lambda command: " ".join(command[:3]),
)
def test_a_killed_command_ends_as_an_unbroken_one(_trained, recipe, command):
    command = (*command, recipe) if command[0] == "train" else command
    for folder in ("unbroken", "killed"):
        shutil.copytree(_trained, folder)
    process = start(command, "unbroken")
    started = time.monotonic()
    assert finish(process) == 0
    duration, moments, kills = time.monotonic() - started, random.Random(0), 0
    for _ in range(4):
        process = start(command, "killed")
        time.sleep(duration * moments.uniform(0.15, 0.45) * (1 if kills else 0.5))
        process.kill()
        kills += finish(process) == -signal.SIGKILL
    assert kills and finish(start(command, "killed")) == 0

    (weights, rows, files), (weights_after, rows_after, files_after) = everything("unbroken"), everything("killed")
    torch.testing.assert_close(weights, weights_after, rtol=0, atol=0)
    assert_same_records(rows, rows_after)
    assert files == files_after


def test_ctrl_c_exits_and_says_how_to_go_on(trained, recipe):
    process = start(("train", "fdt-nano", "--seed", "1", "--epochs", "5000", "--recipe", recipe), ".")
    while not list(trained.rglob("checkpoint.safetensors")):
        assert process.is_alive()
        time.sleep(0.05)
    assert "Another process is training" in error_of("train", "fdt-nano", "--seed", "1", "--recipe", recipe)
    os.kill(process.pid, signal.SIGINT)
    assert finish(process) == 130
    assert Path("output.log").read_text().endswith("repeat the same command to go on.\n")


def test_commands_that_run_at_once_lose_nothing(_trained):
    commands = [
        ("corrupt", *names, "--model", "fdt-nano", "--batch-size", "2") for names in (["noise"], ["noise", "fog"])
    ]
    for folder in ("in turn", "at once"):
        shutil.copytree(_trained, folder)
    assert [finish(start(command, "in turn")) for command in commands] == [0, 0]
    assert [finish(process) for process in [start(command, "at once") for command in commands]] == [0, 0]
    assert_same_records(records("in turn"), records("at once"))


def test_a_full_disk_gives_a_clear_error_and_leaves_the_rest(trained, monkeypatch):
    def fill_up(table, path, **options):
        path.write_bytes(b"PAR1")
        raise OSError(errno.ENOSPC, "full")

    before = records(".")
    with monkeypatch.context() as patch:
        patch.setattr(pq, "write_table", fill_up)
        assert "No space left on device" in error_of("attack", "fgsm", "--model", "fdt-nano")
    assert not list(trained.rglob("*.partial"))
    assert_same_records(before, records("."))
    robench_cli("attack", "fgsm", "--model", "fdt-nano")


@pytest.mark.parametrize(
    "damage", [lambda data: data[:200], lambda data: data[:-9] + b"\x7f" + data[-8:]], ids=["cut", "flipped"]
)
def test_damaged_weights_are_an_error_for_that_run_alone(trained, recipe, damage):
    path = Path("model_zoo/runs/photos/fdt-nano-b0.5-seed0/model.safetensors")
    path.write_bytes(damage(path.read_bytes()))
    assert "model.safetensors is damaged" in error_of("evaluate", "--model", "fdt-nano")
    robench_cli("evaluate", "--model", "deit-nano")
    assert "deit-nano-seed0" in robench_cli("models").stdout
    path.rename(path.with_name("checkpoint.safetensors"))
    assert "--overwrite starts this run afresh" in error_of("train", "fdt-nano", "--recipe", recipe)
    robench_cli("train", "fdt-nano", "--recipe", recipe, "--overwrite")


@pytest.mark.parametrize("problem", ["is damaged", "Upgrade robench"])
@pytest.mark.usefixtures("no_figures")
def test_a_damaged_or_newer_result_is_named_and_the_rest_is_reported(trained, problem):
    (path,) = Path("reports/results/photos/fdt-nano-b0.5-seed0").glob("*.parquet")
    if problem == "is damaged":
        path.write_bytes(path.read_bytes()[:300])
    else:
        table = pq.read_table(path)
        metadata = {key: value.replace(b'"format": 1', b'"format": 2') for key, value in table.schema.metadata.items()}
        pq.write_table(table.replace_schema_metadata(metadata), path)
    assert problem in error_of("evaluate", "--model", "fdt-nano")
    output = unwrapped(robench_cli("report").stdout)
    assert path.name in output and problem in output and "\nDeiT-nano  " in output


def _gradients(share, shard=False):
    torch.manual_seed(0)
    network = timm.create_model("fdt_nano_patch8_64", img_size=16, patch_size=4, num_classes=4)
    images, targets = torch.randn(8, 3, 16, 16), torch.rand(8, 4).softmax(dim=1)
    result = Objective(network, Runtime.choose("cpu", shard=shard), 0.2, 5).backward(
        images[share], targets[share], 7, micro_batch=3
    )
    return [result.loss, *(parameter.grad for parameter in network.parameters())]


def _rank(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
    if rank == 0:  # in the caller's own group, a call by one rank waits for no other
        assert robench.evaluate(small_cnn(), labelled_by(small_cnn()))["correct"][0] == 12
    torch.save(_gradients(slice(4 * rank, 4 * rank + 4), shard=True), f"{folder}/{rank}.pt")


def test_two_ranks_give_the_gradients_of_one_process(tmp_path):
    ranks = [PROCESSES.Process(target=_rank, args=(rank, tmp_path)) for rank in (0, 1)]
    for process in ranks:
        process.start()
    assert [finish(process) for process in ranks] == [0, 0]
    for rank in (0, 1):
        torch.testing.assert_close(torch.load(f"{rank}.pt"), _gradients(slice(None)))


UNDER_TORCHRUN = """
import atexit, os, robench, sys, torch
atexit.register(lambda: torch.distributed.is_initialized() and os._exit(3))  # it runs after robench's own
robench.train("fdt-nano", seed=1, recipe=sys.argv[1], epochs=1, device="cpu")
robench.attack("fdt-nano-b0.5-seed0", None, ["pgd", "gn"], batch_size=2, device="cpu", root=".")
robench.corrupt("fdt-nano-b0.5-seed0", None, "fog", severities=1, batch_size=2, device="cpu", root=".")
robench.audit("deit-nano-seed0", eps=0.2, batch_size=2, device="cpu", root=".")
"""


def test_torchrun_trains_one_run_and_counts_each_of_eleven_images_once(_trained, recipe):
    for folder in ("one", "two"):
        shutil.copytree(_trained, folder, ignore=shutil.ignore_patterns("*.parquet"))
    Path("script.py").write_text(UNDER_TORCHRUN)
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    subprocess.run([*launcher, "../script.py", recipe], cwd="two", check=True, timeout=240)
    alone = robench.train("fdt-nano", seed=1, recipe=recipe, epochs=1, root="one")
    robench.attack("fdt-nano-b0.5-seed0", None, ["pgd", "gn"], batch_size=2, root="one")
    robench.corrupt("fdt-nano-b0.5-seed0", None, "fog", severities=1, batch_size=2, root="one")
    robench.audit("deit-nano-seed0", eps=0.2, batch_size=2, root="one")
    assert_same_records(records("one"), records("two"))
    assert {len(rows) for rows in records("two").values()} == {11}
    torch.testing.assert_close(load_file(alone), load_file(Path("two", *alone.parts[1:])), atol=1e-3, rtol=0)
