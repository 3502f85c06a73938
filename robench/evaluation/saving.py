"""Saving adversarial images, so that scoring them gives the reported figure."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from robench.auditing.under_test import Rows
from robench.core.errors import RobenchError
from robench.core.files import slug, write_bytes
from robench.core.hashing import digest, later_seed
from robench.data.batches import batch_ranges
from robench.evaluation.fitting import FittedModel
from robench.evaluation.runner import Runner
from robench.evaluation.trial import Batch
from robench.results.metadata import Identity
from robench.results.store import Result, read_table, write_table
from robench.results.worst_case import misclassified_within, threat_of
from robench.runtime.ranks import gather_from_ranks, rank

SAVED_FORMAT = 1


@dataclass(frozen=True)
class SavedImages:
    """The user's folder. Images are float32, because rounding them to 8 bits undoes the smallest perturbations."""

    folder: Path

    def folder_of(self, identity: Identity) -> Path:
        return self.folder / slug(identity.model.name) / f"{identity.condition.name}-{identity.key}"

    def keep(self, identity: Identity, batch: Batch, pixels: Tensor, rows: Rows) -> None:
        """Write one batch, with a digest of its `rows` that ties it to the result."""
        path = self.folder_of(identity) / f"{batch.indices[0]:07}-{batch.indices[-1]:07}.safetensors"
        tensors = {"images": pixels.cpu().contiguous(), "labels": torch.from_numpy(rows["label"]).long()}
        description = {
            "format": SAVED_FORMAT,
            "ids": list(batch.ids),
            "condition": asdict(identity.condition),
            "rows": digest(rows["confidence"].tolist()),
        }
        write_bytes(path, safetensors.torch.save(tensors, {"robench": json.dumps(description)}))

    def holds(self, stored: Result) -> bool:
        columns = stored.columns("image", "confidence")
        waiting = dict(zip(columns["image"], columns["confidence"].tolist(), strict=True))
        for path in self.folder_of(stored.identity).glob("*.safetensors"):
            try:
                with safe_open(path, "pt") as file:
                    saved = json.loads(file.metadata()["robench"])
            except (SafetensorError, OSError):
                continue  # and so written again
            if saved.get("rows") == digest([waiting.get(name) for name in saved["ids"]]):
                for name in saved["ids"]:
                    del waiting[name]
        return not waiting


@dataclass(frozen=True)
class FoundImages:
    """What the searches behind a worst case have found so far. Each file holds rows together with their images."""

    folder: Path

    def keep(self, identity: Identity, batch: Batch, pixels: Tensor, rows: Rows) -> None:
        table = pa.table(
            {
                "image": list(batch.ids),
                "confidence": rows["confidence"],
                "pixels": pa.array([image.numpy().tobytes() for image in pixels.cpu()], pa.large_binary()),
            }
        )
        write_table(self.folder / identity.key / f"search-{digest(list(batch.ids))}.parquet", table)

    def holds(self, stored: Result) -> bool:
        columns, kept = stored.columns("image", "confidence"), set()
        for path in (self.folder / stored.identity.key).glob("search-*.parquet"):
            rows = read_table(path, ["image", "confidence"])
            kept |= set(zip(rows["image"].to_pylist(), map(str, rows["confidence"].to_numpy()), strict=True))
        return kept >= set(zip(columns["image"], map(str, columns["confidence"]), strict=True))

    def versions(self, identity: Identity) -> Iterator[tuple[str, Tensor]]:
        """Yield the name and the flattened pixels of each image of that result."""
        for path in (self.folder / identity.key).glob("search-*.parquet"):
            table = read_table(path)
            for name, pixels in zip(table["image"].to_pylist(), table["pixels"], strict=True):
                yield name, torch.frombuffer(bytearray(pixels.as_buffer()), dtype=torch.float32)


@contextmanager
def found_images(runner: Runner, identity: Identity) -> Iterator[FoundImages]:
    """They lie with the unfinished work of that result, which outlives an interruption, until the block is done."""
    if path := runner.store.path(identity):
        yield FoundImages(folder := path.with_suffix(".phases"))
        gather_from_ranks(None)
        if rank() == 0:
            shutil.rmtree(folder, ignore_errors=True)
    else:
        with TemporaryDirectory() as own:
            yield FoundImages(Path(gather_from_ranks(own)[0]))
            gather_from_ranks(None)


def save_worst_case(
    runner: Runner, under_test: FittedModel, reported: Result, parts: Sequence[Result], found: FoundImages, folder: Path
) -> Path:
    """Write each image's worst case in the order of the data, and return the folder of the files.

    `parts` are the audit itself, and then the results that broke further images and so lowered it to `reported`.
    """
    ids, saved = runner.images.ids, SavedImages(folder)
    places, correct = {name: place for place, name in enumerate(ids)}, reported.columns("correct")["correct"]
    shape = len(ids), int(np.prod(under_test.shape))
    worst = np.lib.format.open_memmap(found.folder / "worst.npy", "w+", np.float32, shape)
    waiting = set(ids)
    for number, part in enumerate(parts):
        broken = _broken_by(part, reported)
        for name, pixels in found.versions(part.identity):
            if number == 0 or (name in waiting and name in broken):
                worst[places[name]] = pixels.numpy()
        waiting -= broken
    for old in saved.folder_of(reported.identity).glob("*.safetensors"):
        old.unlink()
    left = 0
    for indices in batch_ranges(len(ids), runner.batch_size):
        span = slice(indices.start, indices.stop)
        pixels = torch.tensor(worst[span]).view(-1, *under_test.shape)
        batch = Batch(pixels, ids[span], runner.images.labels[span], indices, later_seed(runner.seed, indices.start))
        rows = under_test.score(pixels.to(under_test.device), batch.ids, batch.labels, batch.seed)
        saved.keep(reported.identity, batch, pixels, rows)
        left += int(rows["correct"].sum())
    if under_test.traits.per_image and under_test.full_precision and abs(left - correct.sum()) > 0.005 * len(ids):
        raise RobenchError(
            f"The saved images leave {left} correct, and the worst case {correct.sum()}.\n"
            f"{under_test.name} answers otherwise than it did when it was attacked. Measure again with `fresh=True`."
        )
    return saved.folder_of(reported.identity)


def _broken_by(part: Result, audit: Result) -> set[str]:
    """Return the names of the images that `part` misclassified inside the audit's threat."""
    return set(part.columns("image")["image"][misclassified_within(part, threat_of(audit))])
