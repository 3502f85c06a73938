"""Time and memory at the paper's scale. These have limits to keep, and no peer."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa

from benchmarks.photos import write_folder
from benchmarks.timing import Bench
from robench.attacks.conditions import attack_conditions
from robench.core.condition import CLEAN
from robench.core.workspace import Workspace
from robench.corruptions.applying import corruption_conditions
from robench.data.named_sets import open_data
from robench.results.metadata import Details, Identity, ModelInfo, Sample
from robench.results.provenance import provenance
from robench.results.store import Store, write_result
from robench.studies.plan import plan
from robench.studies.study_file import read_study
from tests.data.packed import WRITERS

# A process started from this one would inherit its peak memory, so a small one in between does the measuring.
MEASURE = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, capture_output=True);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)
POOLING_MODEL = "from torch import nn\ndef build(): return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())"


def _cost(*arguments: object) -> str:
    started = time.perf_counter()
    kilobytes = int(
        subprocess.check_output([sys.executable, "-c", MEASURE, sys.executable, "-m", "robench", *map(str, arguments)])
    )
    return f"{time.perf_counter() - started:.1f} s, peak memory {kilobytes / 1e6:.2f} GB"


def report(_: Bench) -> None:
    """`robench report` over synthetic records of the paper's whole grid."""
    random, count = np.random.default_rng(0), 5000
    conditions = [
        CLEAN,
        *attack_conditions("all", "paper", None, None),
        *corruption_conditions("all", None, "imagenet-c"),
    ]
    names = pa.array([f"n{index // 50:08}/ILSVRC2012_val_{index:08}.JPEG" for index in range(count)])
    with tempfile.TemporaryDirectory() as scratch:
        workspace, sample = Workspace.at(scratch), Sample("synthetic", "images", count, count, 100)
        runs = [chain.run for chain in plan(workspace, read_study(workspace, "paper"), "synthetic", "synthetic")]
        for run in runs:
            model = ModelInfo(run.model, run.budget, bool(run.tinted), run.seed, str(run), "synthetic", "recipe")
            for condition in conditions:
                columns = {
                    "image": names,
                    "correct": random.random(count) < 0.5,
                    "macs": 3e9 + random.integers(0, 10**8, count),
                }
                columns |= {"fixation": random.random(count, np.float32)} if run.budget else {}
                identity = Identity(model, sample, condition, {}, 100, False, 0, "fp32")
                details = Details(provenance("none"))
                write_result(Store(workspace.results).path(identity), identity, pa.table(columns), details)
        print(f"{len(runs)} runs x {len(conditions)} conditions x {count} images: {_cost('report', '--root', scratch)}")


def memory(bench: Bench) -> None:
    """Peak memory on 400 and on 4,000 images, with a model too small to hide any growth."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "pool.py").write_text(POOLING_MODEL)
        folder = write_folder(Path(scratch, "photos"), 4000, ("a", "b", "c"))
        options = ("--model", f"{scratch}/pool.py:build", "--data", folder, "--root", scratch, "--device", bench.device)
        for command in (("attack", "fgsm"), ("corrupt", "contrast", "--severity", 1)):
            for limit in (400, 4000):
                print(
                    f"robench {command[0]} on {limit} images: {_cost(*command, *options, '--limit', limit)}", flush=True
                )


def listing(_: Bench) -> None:
    """Opening a folder of ImageNet's size. The files are hard links to empty ones."""
    with tempfile.TemporaryDirectory() as scratch:
        for split, count in (("train", 1300), ("val", 50)):
            for label in range(1000):
                (home := Path(scratch, split, f"n{label:08}")).mkdir(parents=True)
                (home / "0.JPEG").touch()
                for index in range(1, count):
                    os.link(home / "0.JPEG", home / f"{index}.JPEG")
        for split in ("val", "train"):
            started = time.perf_counter()
            images = open_data(scratch, Workspace.at(scratch)).split(split)
            print(f"Opening {split}, {len(images)} files: {time.perf_counter() - started:.1f} s", flush=True)


def arrays(_: Bench) -> None:
    """Peak memory of `robench evaluate` on 10,000 and 100,000 images of 32 px, in each packed format."""
    random = np.random.default_rng(0)
    for count in (10_000, 100_000):
        images, labels = random.integers(0, 256, (count, 32, 32, 3), np.uint8), np.arange(count) % 3
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "pool.py").write_text(POOLING_MODEL)
            for name, write in WRITERS.items():
                options = "--model", f"{scratch}/pool.py:build", "--root", scratch, "--device", "cpu"
                command = ("corrupt", "fog", "--severity", 1) if name == "cifar-c" else ("evaluate",)
                data = write(Path(scratch, name), images, labels)
                print(f"{name}, {count} images: {_cost(*command, '--data', data, *options)}", flush=True)
