import json
import re
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from click.testing import CliRunner
from torch import nn

from robench.cli import main
from robench.core.condition import Condition
from robench.data.demo import draw
from robench.results.metadata import Details, Identity, ModelInfo, Sample
from robench.results.provenance import provenance
from robench.results.store import Store, write_result
from robench.results.trainings import add_to_study_record

REPOSITORY = Path(__file__).parents[1]
TINY_RECIPE = """
extends = "nano"
img_size = 16
patch_size = 4
presize = 0
epochs = 3
batch_size = 16
"""
PHOTO_CLASSES = {"ant": 0, "bee": 3, "cat": 5, "dog": 8}


def robench_cli(*arguments, fails=False):
    """Run a command in this process. One that `fails` must do so with a short message and no traceback."""
    result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
    assert (result.exit_code != 0) == fails, result.output
    is_for_a_program = "--json" in arguments or "--format" in arguments
    # A report's command for one model is never broken in a pipe, and tests have long paths.
    printed = re.sub(r"(?m)^  (robench|printf) (?!.*--model.*--model).*", "", result.output)
    assert_fits_a_screen(result.stderr if is_for_a_program else printed if "To fill" in printed else result.output)
    return result


def assert_fits_a_screen(output):
    """Only the path of a stored file, and one model's command for a script, stay in one piece however long."""
    for line in output.splitlines():
        if line.startswith("  robench ") and line.count("--model") == 1 and "To fill" in output:
            continue
        columns = len(line) + sum(unicodedata.east_asian_width(each) in "WF" for each in line)
        assert columns <= 100 or Path(re.sub("^(Report|Weights|Figure|File): ", "", line)).exists(), line


def unwrapped(output):
    """With each indented line joined to the one that it goes on from."""
    return re.sub(r"( \\)?\n +", " ", output)


def error_of(*arguments):
    message = unwrapped(robench_cli(*arguments, fails=True).stderr).partition("Error: ")[2].strip()
    assert 1 <= len(message.splitlines()) <= 2, message
    return message


def json_of(*arguments):
    return json.loads(robench_cli(*arguments, "--json").stdout)


def published_zoo():
    """By the name of each committed model, its run and how many validation images the docs say it gets right."""
    rows = re.findall(
        r"^\| `(imagenette-\S+)` \| `(\S+)` \| ([\d,]+) \|", (REPOSITORY / "docs/findings.md").read_text(), re.M
    )
    return {name: (run, int(correct.replace(",", ""))) for name, run, correct in rows}


def write_photos(root, classes=PHOTO_CLASSES, train=64, val=11):
    for split, count in (("train", train), ("val", val)):
        for index in range(count):
            name, kind = list(classes.items())[index % len(classes)]
            (root / split / name).mkdir(parents=True, exist_ok=True)
            draw(split, 10 * index + kind)[0].resize((56, 48)).save(root / split / name / f"{split}{index:03}.png")
    return root


def small_cnn(classes=4, seed=0):
    torch.manual_seed(seed)
    layers = [nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(3), nn.Flatten()]
    network = nn.Sequential(*layers, nn.Dropout(0.2), nn.Linear(72, classes))
    with torch.no_grad():  # centre the logits, or one class would win on every image
        network[-1].weight *= 30
        network[-1].bias -= network.eval()(torch.rand(64, 3, 16, 16)).mean(dim=0)
    return network


def labelled_by(network, count=12, size=16):
    """Random images with the network's own predictions for labels."""
    images = torch.rand(count, 3, size, size, generator=torch.Generator().manual_seed(1))
    with torch.no_grad():
        return images, network(images).argmax(dim=1)


class Around(nn.Module):
    """A network between two functions."""

    def __init__(self, network, before=lambda x: x, after=lambda x: x):
        super().__init__()
        self.network, self.before, self.after = network, before, after

    def forward(self, images):
        return self.after(self.network(self.before(images)))


def records(root, pattern="*"):
    """The stored rows of each result, by path."""
    folder = Path(root) / "reports" / "results"
    return {str(path.relative_to(folder)): pd.read_parquet(path) for path in sorted(folder.rglob(f"{pattern}.parquet"))}


def assert_same_records(first, second):
    assert first and first.keys() == second.keys()
    for name, rows in first.items():
        pd.testing.assert_frame_equal(rows, second[name], check_exact=True)


def store_result(
    root, model, condition, correct, *, data="set", images="all", classes=10, flags=(), more=None, **columns
):
    """A result with made-up rows, for tests of what reads results."""
    info = model if isinstance(model, ModelInfo) else ModelInfo(model, digest=model)
    sample = Sample(data, images, len(correct), len(correct), classes)
    identity = Identity(info, sample, condition, {}, classes, False, 0, "fp32")
    table = pa.table({"correct": np.asarray(correct, bool), "macs": np.full(len(correct), 1e9), **columns})
    details = Details(provenance("cpu"), tuple(flags), **more or {})
    return write_result(Store(Path(root) / "reports" / "results").path(identity), identity, table, details)


def run_info(model, budget=None, seed=0, tinted=False, recipe="one", weights=""):
    return ModelInfo(model, budget, tinted, seed, f"{model}{budget}{seed}{tinted}{weights}", "set", recipe)


def attack_condition(name, preset="paper", **settings):
    return Condition("attack", name, None, preset, settings)


def corruption_condition(name, severity):
    return Condition("corruption", name, severity, "imagenet-c")


def first_right(count, total=100):
    return np.arange(total) < count


class GivenDraws:
    """Hands a corruption the random numbers that its oracle drew."""

    def __init__(self, *arrays):
        self.arrays = list(arrays)

    def uniform(self, *shape):
        values = torch.tensor(np.array(self.arrays.pop(0)), dtype=torch.float32)
        assert values.shape == shape
        return values[None]

    normal = uniform


def as_batch(picture):
    return torch.tensor(np.array(picture)).permute(2, 0, 1)[None].contiguous()


def as_array(batch):
    return batch[0].permute(1, 2, 0).numpy()


def within_one_level(first, second):
    return (np.abs(first.astype(int) - second) <= 1).mean()


def in_this_process(task, *_, **__):
    task.ledger.write(task.name, "done", keys=(keys := task.job.perform(task.root)))
    if task.record:
        add_to_study_record(task.record, keys)
    return "done"
