"""A model made ready for one data set."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from robench.core.condition import Condition
from robench.core.errors import RobenchError, first_line
from robench.data.batches import load_batch
from robench.data.images import FileReader, ImageSet
from robench.data.preprocessing import to_unit
from robench.models.class_mapping import map_classes
from robench.models.classifier import Classifier
from robench.models.macs import count_macs
from robench.models.model import Model
from robench.results.identity import Identity, Sample
from robench.results.recorder import Rows
from robench.results.store import Result
from robench.runtime.devices import Runtime
from robench.runtime.seeds import seeded

NO_PREDICTION = -1


class Subject:
    """The caller keeps the network frozen and on the device while this is in use."""

    def __init__(self, model: Model, images: ImageSet, runtime: Runtime, restrict_classes: bool) -> None:
        self.model, self.runtime, self.name = model, runtime, model.info.name
        self.classifier = Classifier(model.network, model.preprocessing, runtime.precision).to(runtime.device)
        self._probe = to_unit(
            load_batch(images, model.preprocessing.crop, range(min(2, len(images)))).to(runtime.device)
        )
        self.size = (self._probe.shape[2], self._probe.shape[3])

        logits, again = self._try(0), self._try(1)
        if len(logits) != len(self._probe) or logits.shape[1] < 2:
            raise RobenchError(
                f"{self.name} returns {list(logits.shape)} for {len(self._probe)} images. robench needs one logit "
                "per class; turn a single logit z into two with torch.cat([-z, z], 1) / 2."
            )
        self.deterministic = torch.allclose(logits, again, rtol=1e-5, atol=1e-6, equal_nan=True)
        self.returns_probabilities = bool(logits.min() >= 0 and (logits.sum(dim=1) - 1).abs().max() < 5e-3)

        from_files = isinstance(images.reader, FileReader)
        self._class_outputs = np.array(
            map_classes(
                images.classes, images.indexed, model.classes, logits.shape[1], self.name, from_files=from_files
            )
        )
        self.restricted = restrict_classes and len(self._class_outputs) < logits.shape[1]
        self.outputs = len(self._class_outputs) if self.restricted else logits.shape[1]
        if self.restricted:
            self.classifier.outputs = torch.from_numpy(self._class_outputs).to(runtime.device)

    def _try(self, seed: int) -> Tensor:
        try:
            with torch.no_grad(), seeded(seed, self.runtime.device):
                return self.classifier(self._probe)
        except (RuntimeError, AssertionError, TypeError, ValueError) as error:
            raise RobenchError(
                f"{self.name} fails on images of shape {list(self._probe.shape)}: {first_line(error)}\n"
                "If it expects another size, give `input_size=`."
            ) from error

    @property
    def flags(self) -> list[str]:
        found = {"probabilities": self.returns_probabilities, "random outputs": not self.deterministic}
        return [flag for flag, holds in found.items() if holds]

    @cached_property
    def static_macs(self) -> float:
        plain = Classifier(self.model.network, self.model.preprocessing).to(self.runtime.device)
        with seeded(0, self.runtime.device):
            return count_macs(plain, self._probe[:1]) or float("nan")  # 0: it uses no operation that is counted

    @cached_property
    def fastest_layout(self) -> torch.memory_format:
        """A CPU convolves channels-last images faster, but some models fail on them, or misread them."""
        if self.runtime.device.type == "cpu" and self.deterministic:
            with suppress(RuntimeError, AssertionError):
                logits = self.run(self._probe.contiguous(memory_format=torch.channels_last), 0)[0]
                if torch.allclose(logits, self.run(self._probe, 0)[0], rtol=1e-4, atol=1e-4):
                    return torch.channels_last
        return torch.contiguous_format

    @cached_property
    def signature(self) -> tuple[float, ...]:
        """Some logits on a fixed pattern. They catch a change that the model's digest cannot see."""
        if not self.deterministic or self.classifier.is_gated:  # a gate may flip on another device
            return ()
        pattern = torch.arange(self._probe[0].numel(), device=self.runtime.device).mul(0.37).sin().add(1).div(2)
        return tuple(self.run(pattern.view_as(self._probe[:1]), 0)[0][0, :8].nan_to_num().tolist())

    def check_unchanged(self, stored: Result) -> None:
        before = stored.details.signature
        if before and self.signature and not np.allclose(self.signature, before, 0, 0.05 * np.abs(before).max()):
            raise RobenchError(
                f"{self.name} has the weights of a stored result but gives other logits, so code that it uses has "
                f"changed.\nMeasure it under another `name=`, or delete {Path(str(stored.source)).parent}."
            )

    def identity(self, sample: Sample, condition: Condition, seed: int, batch_size: int | None = None) -> Identity:
        preprocessing = self.model.preprocessing.as_dict() | {"size": self.size}
        # A random model's draws follow the batches, whatever the condition.
        batched = condition.kind in ("attack", "audit") or not self.deterministic
        return Identity(
            *(self.model.info, sample, condition, preprocessing, self.outputs, self.restricted),
            *(seed, self.runtime.precision, min(batch_size, sample.count) if batch_size and batched else None),
        )

    def targets(self, labels: np.ndarray) -> Tensor:
        """The data's labels as indices into the classifier's logits."""
        return torch.from_numpy(labels if self.restricted else self._class_outputs[labels]).to(self.runtime.device)

    @torch.no_grad()
    def run(self, pixels: Tensor, seed: int) -> tuple[Tensor, Tensor | None]:
        """Logits and, for a gated model, gates."""
        with seeded(seed, pixels.device):
            if self.classifier.is_gated:
                return self.classifier.gated_forward(pixels, "hard")
            return self.classifier(pixels), None

    def macs(self, gates: Tensor) -> Tensor | None:
        counter = getattr(self.model.network, "gated_macs", None)
        return counter(gates) if counter else None

    def score(self, pixels: Tensor, ids: Sequence[str], labels: np.ndarray, seed: int) -> Rows:
        """One record per image. `label` and `prediction` index the model's own outputs."""
        logits, gates = self.run(pixels, seed)
        confidence = (logits if self.returns_probabilities else logits.softmax(dim=1)).amax(dim=1)
        choice = logits.argmax(dim=1).cpu().numpy()
        # argmax would call a row of NaNs class 0.
        valid = logits.amax(dim=1).isfinite().cpu().numpy()
        prediction = np.where(valid, self._class_outputs[choice] if self.restricted else choice, NO_PREDICTION)
        columns = {
            "image": list(ids),
            "label": self._class_outputs[labels].astype(np.int32),
            "prediction": prediction.astype(np.int32),
            "correct": prediction == self._class_outputs[labels],
            "confidence": confidence.cpu().numpy(),
        }
        if gates is None:
            return columns | {"macs": np.full(len(ids), float(self.static_macs))}
        macs = self.macs(gates)
        return columns | {
            "fixation": gates.flatten(1).mean(dim=1).cpu().numpy(),
            "macs": np.full(len(ids), np.nan) if macs is None else macs.cpu().numpy().astype(float),
        }
