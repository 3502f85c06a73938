"""A model made ready for one data set."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from robench.attacks.adaptive import Resized
from robench.attacks.attacked_model import AttackedModel
from robench.core.condition import Condition
from robench.core.device_errors import is_device_fault, is_out_of_memory
from robench.core.errors import RobenchError, first_line
from robench.data.images import ImageSet
from robench.evaluation.fitting import fit
from robench.evaluation.traits import Traits, examine, sum_to_one
from robench.evaluation.witness import Witness
from robench.models.class_mapping import map_classes
from robench.models.classifier import Classifier
from robench.models.macs import count_macs
from robench.models.model import Model
from robench.results.identity import Identity, Sample
from robench.results.recorder import Rows, joined
from robench.runtime.devices import Runtime
from robench.runtime.seeds import seeded
from robench.runtime.transfers import to_host

log = logging.getLogger(__name__)


NO_PREDICTION = -1


class Subject:
    """The caller keeps the network frozen and on the device while this is in use."""

    def __init__(
        self, model: Model, images: ImageSet, whole: ImageSet, runtime: Runtime, restrict_classes: bool
    ) -> None:
        self.model, self.runtime, self.name = model, runtime, model.info.name
        found = fit(model, images, whole, runtime)
        self.preprocessing, self.classifier, self._probe = found.preprocessing, found.classifier, found.probe
        self.size = (self._probe.shape[2], self._probe.shape[3])
        self.full_precision = runtime.precision == "fp32" and self.classifier.input_dtype in (
            torch.float32,
            torch.float64,
        )
        self._sums_to_one, outputs = sum_to_one(found.logits), found.logits.shape[1]
        self.values, self.all_outputs = self._probe[0].numel(), outputs
        self._unrestricted = self._twin(runtime.precision)

        mapped = map_classes(
            images.classes, images.indexed, model.classes, outputs, self.name, all_classes=images.all_classes
        )
        self.class_outputs = np.array(mapped)
        self.restricted = (restrict_classes or images.restricts) and len(mapped) < outputs
        self.outputs = len(mapped) if self.restricted else outputs
        if self.restricted:
            self.classifier.outputs = torch.from_numpy(self.class_outputs).to(runtime.device)

    @cached_property
    def traits(self) -> Traits:
        return examine(self._unrestricted, self._probe, self.full_precision, self.model.users_code)

    def prepare_gradients(self) -> None:
        """A model that cannot give any is run without them from now on."""
        if not (self.model.users_code and self.classifier.differentiable and (failure := self._on_pattern()[1])):
            return
        reason = first_line(failure.__cause__ or failure)[:100]
        if is_device_fault(failure):
            raise RobenchError(
                f"{self.name} gives no gradient on {self.runtime.device}: {reason}\nUse `device=cpu`."
            ) from failure
        log.warning("%s has no gradient (%s), so attacks that need one stand still.", self.name, reason)
        self.classifier.differentiable = False

    def _twin(self, precision: str) -> Classifier:
        """The classifier with no output left out."""
        twin = Classifier(self.model.network, self.preprocessing, precision).to(self.runtime.device)
        twin.culprit, twin.input_dtype, twin.channels = self.name, self.classifier.input_dtype, self.classifier.channels
        return twin

    @cached_property
    def static_macs(self) -> float:
        """NaN where it uses no operation that is counted, or cannot run under the counter."""
        for images in (self._probe[:1], self._probe):  # some normalisation needs two
            with suppress(RobenchError), seeded(0, self.runtime.device):
                return count_macs(self._twin("fp32"), images) / len(images) or float("nan")
        return float("nan")

    @cached_property
    def fastest_layout(self) -> torch.memory_format:
        """A CPU convolves channels-last images faster, but some models fail on them, or misread them."""
        if self.runtime.device.type == "cpu" and self.traits.per_image:
            with suppress(RobenchError):
                logits = self.run(self._probe.contiguous(memory_format=torch.channels_last), 0)[0]
                if torch.allclose(logits, self.run(self._probe, 0)[0], rtol=1e-4, atol=1e-4):
                    return torch.channels_last
        return torch.contiguous_format

    @cached_property
    def witness(self) -> Witness:
        circumstances = f"{self.runtime.device_name} {self.runtime.precision} {self.size}"
        return Witness(self.model.network, lambda: self._on_pattern()[0], circumstances)

    def _on_pattern(self) -> tuple[list[Tensor], Exception | None]:
        """The logits of two fixed images and a gradient of them, or the logits and why there is none."""
        places = torch.arange(2 * self._probe[0].numel(), device=self.runtime.device)
        pattern = places.mul(0.37).sin().add(1).div(2).view(2, *self._probe.shape[1:])
        with seeded(0, pattern.device), torch.enable_grad():
            try:
                logits = AttackedModel(self._unrestricted, pattern.device)(images := pattern.clone().requires_grad_())
                return [logits, torch.autograd.grad((logits[:, 0] - logits[:, 1]).sum(), images)[0]], None
            except (RobenchError, RuntimeError) as error:
                if is_out_of_memory(error):
                    raise
                failure = error
        with seeded(0, pattern.device), torch.no_grad():
            return [self._unrestricted(pattern)], failure

    def identity(self, sample: Sample, condition: Condition, seed: int, batch_size: int | None) -> Identity:
        # Corruptions have a crop of their own.
        preprocessing = self.model.preprocessing if condition.kind == "corruption" else self.preprocessing
        return Identity(
            *(
                self.model.info,
                sample,
                condition,
                preprocessing.as_dict() | {"size": self.size},
                self.outputs,
                self.restricted,
            ),
            *(seed, self.runtime.precision, batch_size and min(batch_size, sample.count)),
        )

    def targets(self, labels: np.ndarray) -> Tensor:
        """The data's labels as indices into the classifier's logits."""
        return torch.from_numpy(labels if self.restricted else self.class_outputs[labels]).to(self.runtime.device)

    @torch.no_grad()
    def run(self, pixels: Tensor, seed: int) -> tuple[Tensor, Tensor | None]:
        """Logits and, for a gated model, gates."""
        with seeded(seed, pixels.device):
            if self.classifier.is_gated:
                return self.classifier.gated_forward(pixels, "hard")
            return self.classifier(pixels), None

    def score_in_batches(self, pixels: Tensor, ids: Sequence[str], labels: np.ndarray, seed: int, size: int) -> Rows:
        spans = [slice(start, start + size) for start in range(0, len(ids), size)]
        return joined([self.score(pixels[span], ids[span], labels[span], seed) for span in spans])

    def for_foreign_pixels(self) -> nn.Module:
        """The classifier, for images of another model's size."""
        return Resized(self.classifier, self.size)

    def macs(self, gates: Tensor) -> Tensor | None:
        counter = getattr(self.model.network, "gated_macs", None)
        return counter(gates) if counter else None

    def score(self, pixels: Tensor, ids: Sequence[str], labels: np.ndarray, seed: int) -> Rows:
        """One record per image. `label` and `prediction` index the model's own outputs."""
        logits, gates = self.run(pixels, seed)
        on_device = {
            "confidence": (logits if self._sums_to_one else logits.softmax(dim=1)).amax(dim=1),
            "choice": logits.argmax(dim=1),
            "valid": logits.amax(dim=1).isfinite(),  # argmax would call a row of NaNs class 0
        }
        if gates is not None:
            on_device["fixation"] = gates.flatten(1).mean(dim=1)
            if (macs := self.macs(gates)) is not None:
                on_device["macs"] = macs
        found = to_host(**on_device)
        choice = self.class_outputs[found["choice"]] if self.restricted else found["choice"]
        prediction = np.where(found["valid"], choice, NO_PREDICTION)
        columns = {
            "image": list(ids),
            "label": self.class_outputs[labels].astype(np.int32),
            "prediction": prediction.astype(np.int32),
            "correct": prediction == self.class_outputs[labels],
            "confidence": found["confidence"],
        }
        if gates is None:
            return columns | {"macs": np.full(len(ids), float(self.static_macs))}
        return columns | {
            "fixation": found["fixation"],
            "macs": found.get("macs", np.full(len(ids), np.nan)).astype(float),
        }
