"""A model made ready for one data set."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor, nn

from robench.attacks.adaptive import Resized
from robench.attacks.attacked_model import AttackedModel
from robench.core.condition import Condition
from robench.core.device_errors import is_device_fault, is_out_of_memory
from robench.core.errors import RobenchError, first_line
from robench.core.hashing import digest
from robench.data.batches import load_batch
from robench.data.images import ImageSet
from robench.data.preprocessing import to_unit
from robench.evaluation.fingerprints import Fingerprinter
from robench.evaluation.fitting import fit
from robench.evaluation.gradient_check import gradient_misses
from robench.evaluation.traits import FEW_CALLS, Traits, examine, repeats, sum_to_one
from robench.models.class_mapping import map_classes
from robench.models.macs import count_macs
from robench.models.model import Model
from robench.results.flags import MISSES
from robench.results.identity import Identity, Sample
from robench.results.recorder import Rows, joined
from robench.runtime.devices import Runtime
from robench.runtime.memory import halving_batches
from robench.runtime.seeds import generator_states, seeded
from robench.runtime.transfers import to_host

log = logging.getLogger(__name__)


NO_PREDICTION = -1
SKETCH, SKETCH_SCALE = "clean_sketch", "clean_length"
"""Columns: a fixed weighted sum of an image's clean logits, and their length."""
WITNESSED_IMAGES, PATHS_CHECKED, MOST_CLASSES_PROBED, PROBED_AT_ONCE = 2, 8, 1000, 16
NUDGES = (2 / 255, 8 / 255)


class ModelUnderTest:
    """The caller keeps the network frozen and on the device while this is in use."""

    def __init__(
        self, model: Model, images: ImageSet, whole: ImageSet, runtime: Runtime, restrict_classes: bool, seed: int
    ) -> None:
        self.model, self.runtime, self.name = model, runtime, model.info.name
        self.seed, self._images = seed, images
        self.clean_rows: dict[object, Rows] = {}
        """`describe_clean` of whole samples, for the runner to keep."""
        found = fit(model, images, whole, runtime)
        self.preprocessing, self.classifier, self._probe = found.preprocessing, found.classifier, found.probe
        self.size = (self._probe.shape[2], self._probe.shape[3])
        self.full_precision = runtime.precision == "fp32" and self.classifier.input_dtype in (
            torch.float32,
            torch.float64,
        )
        self._sums_to_one, outputs = sum_to_one(found.logits), found.logits.shape[1]
        self.values, self.all_outputs = self._probe[0].numel(), outputs
        self._unrestricted = self.classifier.unrestricted(runtime.precision)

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
        traits = examine(self._unrestricted, self._probe, self.full_precision, self.model.users_code)
        if not (self.model.users_code and traits.deterministic):
            return traits
        one_a_class = np.unique(self._images.labels, return_index=True)[1][:MOST_CLASSES_PROBED].tolist()

        def repeats_on_every_class(size: int) -> bool:
            parts = (one_a_class[start : start + size] for start in range(0, len(one_a_class), size))
            return all(repeats(self._unrestricted, self._load(part), calls=1) for part in parts)

        return replace(traits, deterministic=halving_batches(repeats_on_every_class, PROBED_AT_ONCE))

    @cached_property
    def gradient_flags(self) -> list[str]:
        """Why a user's own model may survive attacks that follow its gradient. A random one has its flag already."""
        if not (self.model.users_code and self.traits.per_image and self.classifier.differentiable):
            return []
        images = self._load(self._images.spread(PATHS_CHECKED))
        model = AttackedModel(self.classifier, images.device)
        with seeded(0, images.device):
            return [MISSES] * halving_batches(partial(gradient_misses, model, images), PATHS_CHECKED)

    def _load(self, indices: Sequence[int]) -> Tensor:
        return to_unit(load_batch(self._images, self.preprocessing.crop, indices).to(self.runtime.device))

    def prepare_gradients(self) -> None:
        """A model that cannot give any is run without them from now on."""
        if not (
            self.model.users_code and self.classifier.differentiable and (failure := self._respond(self._pattern())[1])
        ):
            return
        reason = first_line(failure.__cause__ or failure)[:100]
        if is_device_fault(failure):
            raise RobenchError(
                f"{self.name} gives no gradient on {self.runtime.device}: {reason}\nUse `device=cpu`."
            ) from failure
        log.warning("%s has no gradient (%s), so attacks that need one stand still.", self.name, reason)
        self.classifier.differentiable = False

    @cached_property
    def static_macs(self) -> float:
        """NaN where it uses no operation that is counted, or cannot run under the counter."""
        for images in (self._probe[:1], self._probe):  # some normalisation needs two
            with suppress(RobenchError), seeded(0, self.runtime.device):
                return count_macs(self.classifier.unrestricted("fp32"), images) / len(images) or float("nan")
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
    def pattern_fingerprinter(self) -> Fingerprinter:
        """It holds for every sample of the data."""
        return Fingerprinter(lambda: self._respond(self._pattern())[0], self._circumstances)

    @cached_property
    def image_fingerprinter(self) -> Fingerprinter:
        """On a few of the images and on attacked versions of them, on which a defence may act alone."""

        def respond() -> list[Tensor]:
            images = self._load(self._images.spread(WITNESSED_IMAGES))
            signs = (self._pattern()[: len(images)] - 0.5).sign()
            with seeded(0, images.device), torch.no_grad():
                nudged = [self._unrestricted((images + size * signs).clamp(0, 1)) for size in NUDGES]
            return [*self._respond(images)[0], *nudged]

        return Fingerprinter(
            respond, f"{self._circumstances} {digest(self.preprocessing.as_dict(), self._images.digest)}"
        )

    @property
    def _circumstances(self) -> str:
        return f"{self.runtime.device_name} {self.runtime.precision} {self.size}"

    def _pattern(self) -> Tensor:
        places = torch.arange(2 * self._probe[0].numel(), device=self.runtime.device)
        return places.mul(0.37).sin().add(1).div(2).view(2, *self._probe.shape[1:])

    def _respond(self, pixels: Tensor) -> tuple[list[Tensor], Exception | None]:
        """The logits and a gradient of them, or the logits and why there is none."""
        with seeded(0, pixels.device), torch.enable_grad():
            try:
                logits = AttackedModel(self._unrestricted, pixels.device)(images := pixels.clone().requires_grad_())
                return [logits, torch.autograd.grad((logits[:, 0] - logits[:, 1]).sum(), images)[0]], None
            except (RobenchError, RuntimeError) as error:
                if is_out_of_memory(error):
                    raise
                failure = error
        with seeded(0, pixels.device), torch.no_grad():
            return [self._unrestricted(pixels)], failure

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
            watched = self.model.users_code and "traits" in vars(self) and self.traits.seems_never_to_draw
            before = generator_states(pixels.device) if watched else None
            outputs = (
                self.classifier.gated_forward(pixels, "hard")
                if self.classifier.is_gated
                else (self.classifier(pixels), None)
            )
            has_drawn = watched and generator_states(pixels.device) != before
        if has_drawn:  # on images unlike any that it was examined on
            self.traits = replace(self.traits, draws=True, deterministic=repeats(self._unrestricted, pixels, FEW_CALLS))
        return outputs

    def describe_clean(self, pixels: Tensor, seed: int) -> Rows:
        """Columns by which a later run can tell whether the model still gives these logits."""
        logits = self.run(pixels, seed)[0]
        return to_host(
            **_sketch(logits), confidence=self._confidence(logits), logit_range=logits.amax(dim=1) - logits.amin(dim=1)
        )

    def _confidence(self, logits: Tensor) -> Tensor:
        return (logits if self._sums_to_one else logits.softmax(dim=1)).amax(dim=1)

    def score_in_batches(self, pixels: Tensor, ids: Sequence[str], labels: np.ndarray, seed: int, size: int) -> Rows:
        spans = [slice(start, start + size) for start in range(0, len(ids), size)]
        return joined([self.score(pixels[span], ids[span], labels[span], seed) for span in spans])

    def for_foreign_pixels(self) -> nn.Module:
        """The classifier, for images of another model's size."""
        return Resized(self.classifier, self.size)

    def macs(self, gates: Tensor) -> Tensor | None:
        counter = getattr(self.model.network, "gated_macs", None)
        return counter(gates) if counter else None

    def score(self, pixels: Tensor, ids: Sequence[str], labels: np.ndarray, seed: int, *, sketch: bool = False) -> Rows:
        """One record per image. `label` and `prediction` index the model's own outputs."""
        logits, gates = self.run(pixels, seed)
        on_device = {
            "confidence": self._confidence(logits),
            "choice": logits.argmax(dim=1),
            "valid": logits.amax(dim=1).isfinite(),  # argmax would call a row of NaNs class 0
        }
        if gates is not None:
            on_device["fixation"] = gates.flatten(1).mean(dim=1)
            if (macs := self.macs(gates)) is not None:
                on_device["macs"] = macs
        sketched = _sketch(logits) if sketch else {}
        found = to_host(**on_device, **sketched)
        choice = self.class_outputs[found["choice"]] if self.restricted else found["choice"]
        prediction = np.where(found["valid"], choice, NO_PREDICTION)
        columns = {
            "image": list(ids),
            "label": self.class_outputs[labels].astype(np.int32),
            "prediction": prediction.astype(np.int32),
            "correct": prediction == self.class_outputs[labels],
            "confidence": found["confidence"],
            **{name: found[name] for name in sketched},
        }
        if gates is None:
            return columns | {"macs": np.full(len(ids), float(self.static_macs))}
        return columns | {
            "fixation": found["fixation"],
            "macs": found.get("macs", np.full(len(ids), np.nan)).astype(float),
        }


def _sketch(logits: Tensor) -> dict[str, Tensor]:
    weights = torch.arange(logits.shape[1], device=logits.device).mul(0.7).add(1).cos()
    return {SKETCH: (logits * weights).sum(dim=1), SKETCH_SCALE: logits.norm(dim=1)}
