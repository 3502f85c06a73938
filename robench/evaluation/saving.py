"""Saving adversarial images."""

import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open

from robench.core.files import slug, write_bytes
from robench.core.hashing import digest
from robench.evaluation.runner import Runner
from robench.evaluation.trial import Batch, Trial
from robench.results.recorder import Rows

SAVED_FORMAT = 1


class Saver:
    """Keeps adversarial images as float32, because rounding them to 8 bits undoes the smallest perturbations."""

    def __init__(self, folder: Path, runner: Runner) -> None:
        self.folder, self.runner = folder, runner
        self._stored: dict[Trial, np.ndarray | None] = {}

    def folder_of(self, trial: Trial) -> Path:
        runner = self.runner
        key = trial.under_test.identity(runner.sample, trial.condition, runner.seed, runner.batch_size).key
        return self.folder / slug(trial.under_test.name) / f"{trial.condition.name}-{key}"

    def _path(self, trial: Trial, indices: range) -> Path:
        return self.folder_of(trial) / f"{indices.start:07}-{indices.stop - 1:07}.safetensors"

    def lacks(self, trial: Trial, indices: range) -> bool:
        """Whether the file for these images is missing, damaged, or left from a result that was measured again."""
        try:
            with safe_open(self._path(trial, indices), "pt") as file:
                saved = json.loads(file.metadata()["robench"]).get("rows")
        except (SafetensorError, OSError):
            return True
        if trial not in self._stored:
            result = self.runner.store.find(self.runner.identity(trial))
            self._stored[trial] = result.columns("confidence")["confidence"] if result else None
        confidences = self._stored[trial]
        return bool(saved and confidences is not None and saved != digest(confidences[indices].tolist()))

    def save(self, trial: Trial, batch: Batch, images: torch.Tensor, rows: Rows) -> None:
        """Write one batch, with a digest of its `rows` that ties it to the result."""
        path = self._path(trial, batch.indices)
        # Files from a larger batch that then ran out of memory would hold these images a second time.
        for other in path.parent.glob(f"{batch.indices.start:07}-*.safetensors"):
            other.unlink()
        tensors = {"images": images.cpu().contiguous(), "labels": torch.from_numpy(rows["label"]).long()}
        description = {
            "format": SAVED_FORMAT,
            "ids": list(batch.ids),
            "condition": asdict(trial.condition),
            "rows": digest(rows["confidence"].tolist()),
        }
        write_bytes(path, safetensors.torch.save(tensors, {"robench": json.dumps(description)}))
