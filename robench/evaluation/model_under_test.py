"""A model made ready for one data set: its preprocessing, its class mapping, and what was found out about it."""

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
from robench.core.errors import RobenchError, first_line, is_device_fault, is_out_of_memory
from robench.core.flags import MISSES
from robench.core.hashing import digest
from robench.data.batches import load_batch
from robench.data.images import ImageSet
from robench.data.preprocessing import to_unit
from robench.evaluation.fingerprints import Fingerprinter
from robench.evaluation.fitting import fit
from robench.evaluation.gradient_check import gradient_misses
from robench.evaluation.traits import FEW_CALLS, Traits, examine, repeats
from robench.models.class_mapping import map_classes
from robench.models.external import ExternalModel
from robench.models.macs import count_macs
from robench.models.model import Model
from robench.models.outputs import sum_to_one
from robench.results.identity import Identity, Sample
from robench.results.measurement import measurement_of
from robench.results.recorder import Rows, joined
from robench.runtime.devices import Runtime, to_host
from robench.runtime.memory import halving_batches
from robench.runtime.seeds import generator_states, seeded

log = logging.getLogger(__name__)


NO_PREDICTION = -1
"""The prediction for an image whose logits are not finite."""
SKETCH = "clean_sketch"
"""The column with a fixed weighted sum of an image's clean logits."""
SKETCH_SCALE = "clean_length"
"""The column with the L2 norm of those logits."""
FINGERPRINTED_IMAGES = 2
FINGERPRINTED_EPSILONS = (2 / 255, 8 / 255)
GRADIENT_CHECK_IMAGES = 8
MOST_CLASSES_PROBED = 1000
"""A user's model is tested for randomness on one image of each class, up to this many."""
PROBED_AT_ONCE = 16


class ModelUnderTest:
    """What every measurement scores images with.

    The caller keeps the network frozen and on the device while this is in use. `images` are the sample that will be
    measured, and `whole` is the split that they were drawn from.
    """

    def __init__(
        self, model: Model, images: ImageSet, whole: ImageSet, runtime: Runtime, restrict_classes: bool, seed: int
    ) -> None:
        self.model = model
        self.name = model.info.name
        self.runtime = runtime
        self.seed = seed
        self._images = images
        self.clean_rows: dict[object, Rows] = {}
        """The runner's cache of `describe_clean` on whole samples."""

        found = fit(model, images, whole, runtime)
        self.preprocessing = found.preprocessing
        self.classifier = found.classifier
        self.classifier.doubles_a_single_image = not isinstance(model.network, ExternalModel)
        self._unrestricted = self.classifier.unrestricted(runtime.precision)
        self._probe = found.probe
        self.size = (self._probe.shape[2], self._probe.shape[3])
        self.shape = tuple(self._probe.shape[1:])
        """Of one image: channels, height and width."""
        self.values = self._probe[0].numel()
        """The number of values in one image."""
        has_wide_floats = self.classifier.input_dtype in (torch.float32, torch.float64)
        self.full_precision = runtime.precision == "fp32" and has_wide_floats
        self._sums_to_one = sum_to_one(found.logits)
        self.all_outputs = outputs = found.logits.shape[1]

        mapped = map_classes(
            images.classes, images.indexed, model.classes, outputs, self.name, all_classes=images.all_classes
        )
        self.class_outputs = np.array(mapped)
        """The index of the model's output for each class of the data."""
        self.restricted = (restrict_classes or images.restricts) and len(mapped) < outputs
        self.outputs = len(mapped) if self.restricted else outputs
        """The number of classes that compete."""
        if self.restricted:
            self.classifier.outputs = torch.from_numpy(self.class_outputs).to(runtime.device)

    @cached_property
    def traits(self) -> Traits:
        """Whether the model is random, depends on the batch or returns probabilities."""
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
        """The flag for a user's model whose gradient misses part of it. A random model has a flag already."""
        if self.is_black_box or not (
            self.model.users_code and self.traits.per_image and self.classifier.differentiable
        ):
            return []
        images = self._load(self._images.spread(GRADIENT_CHECK_IMAGES))
        model = AttackedModel(self.classifier, images.device)
        with seeded(0, images.device):
            misses = halving_batches(partial(gradient_misses, model, images), GRADIENT_CHECK_IMAGES)
        return [MISSES] if misses else []

    def _load(self, indices: Sequence[int]) -> Tensor:
        return to_unit(load_batch(self._images, self.preprocessing.crop, indices).to(self.runtime.device))

    @cached_property
    def why_black_box(self) -> str | None:
        """Why a function or an exported file gives only scores. None if it has a gradient, or is a module."""
        network = self.model.network
        if not isinstance(network, ExternalModel):
            return None
        images = self._load(self._images.spread(GRADIENT_CHECK_IMAGES))
        with seeded(0, images.device), self.classifier.running(images.device):
            reason = network.why_no_gradient(self.classifier.normalize(images))
        if reason:
            self.classifier.differentiable = False
        return reason

    @property
    def is_black_box(self) -> bool:
        """Whether the model gives scores and nothing else: no gradient, and no code to approximate one from."""
        return self.why_black_box is not None

    @property
    def has_converted_gradient(self) -> bool:
        """Whether the logits come from the exported file, and the gradient from a checked copy of it in torch."""
        network = self.model.network
        return isinstance(network, ExternalModel) and network.is_converted and not self.is_black_box

    def prepare_gradients(self) -> None:
        """Call this before any attack that needs gradients. It raises for a black box.

        A module whose backward pass fails is run without a graph from now on, so its attacks are flagged for zero
        gradients, and the audit can still approximate them.
        """
        if self.is_black_box:
            raise RobenchError(
                f"{self.name} has no gradient, since {self.why_black_box}.\n"
                "Run the audit or the attack with `transfer_from=` a model that has one, or use the attack square."
            )
        if not (self.model.users_code and self.classifier.differentiable):
            return
        _, failure = self._logits_and_gradient(self._pattern())
        if failure is None:
            return
        reason = first_line(failure.__cause__ or failure)[:100]
        if is_device_fault(failure):
            raise RobenchError(
                f"{self.name} gives no gradient on {self.runtime.device}: {reason}\nUse `device=cpu`."
            ) from failure
        log.warning("%s has no gradient (%s), so gradient attacks cannot work. Use the audit.", self.name, reason)
        self.classifier.differentiable = False

    @cached_property
    def static_macs(self) -> float:
        """The MACs of one image, or NaN if the model uses no counted operation or cannot run under the counter."""
        if isinstance(network := self.model.network, ExternalModel):
            if self.is_black_box:
                return float("nan")
            images = self.classifier.normalize(self._probe[:1]).expand(network.macs_batch_size, -1, -1, -1)
            with seeded(0, images.device), self._unrestricted.running(images.device):
                return count_macs(network.for_counting_macs(images.device), images) / len(images) or float("nan")
        for images in (self._probe[:1], self._probe):  # some normalisation needs two
            with suppress(RobenchError), seeded(0, self.runtime.device):
                return count_macs(self.classifier.unrestricted("fp32"), images) / len(images) or float("nan")
        return float("nan")

    @cached_property
    def fastest_layout(self) -> torch.memory_format:
        """Channels-last if the model gives the same logits for it, since a CPU convolves such images faster."""
        is_module = not isinstance(self.model.network, ExternalModel)
        if self.runtime.device.type == "cpu" and is_module and self.traits.per_image:
            with suppress(RobenchError):
                logits = self.run(self._probe.contiguous(memory_format=torch.channels_last), 0)[0]
                if torch.allclose(logits, self.run(self._probe, 0)[0], rtol=1e-4, atol=1e-4):
                    return torch.channels_last
        return torch.contiguous_format

    @cached_property
    def pattern_fingerprinter(self) -> Fingerprinter:
        """Fingerprints the logits and the gradient on a fixed pattern, which is the same for all data."""
        return Fingerprinter(lambda: self._logits_and_gradient(self._pattern())[0], self._circumstances)

    @cached_property
    def image_fingerprinter(self) -> Fingerprinter:
        """Fingerprints the model on a few of the images, and on perturbed ones, which a defence may treat apart."""

        def respond() -> list[Tensor]:
            images = self._load(self._images.spread(FINGERPRINTED_IMAGES))
            signs = (self._pattern()[: len(images)] - 0.5).sign()
            with seeded(0, images.device), torch.no_grad():
                perturbed = [self._unrestricted((images + size * signs).clamp(0, 1)) for size in FINGERPRINTED_EPSILONS]
            return [*self._logits_and_gradient(images)[0], *perturbed]

        return Fingerprinter(
            respond, f"{self._circumstances} {digest(self.preprocessing.as_dict(), self._images.digest)}"
        )

    @property
    def _circumstances(self) -> str:
        """What two fingerprints must share to be comparable."""
        return f"{self.runtime.device_name} {self.runtime.precision} {self.size}"

    def _pattern(self) -> Tensor:
        """Return two fixed images of the model's input shape."""
        places = torch.arange(2 * self._probe[0].numel(), device=self.runtime.device)
        return places.mul(0.37).sin().add(1).div(2).view(2, *self._probe.shape[1:])

    def _logits_and_gradient(self, pixels: Tensor) -> tuple[list[Tensor], Exception | None]:
        """Return ([logits, gradient], None) or, if no gradient can be taken, ([logits], the error)."""
        failure = None
        if not self.is_black_box:
            images = pixels.clone().requires_grad_()
            try:
                with seeded(0, pixels.device), torch.enable_grad():
                    logits = AttackedModel(self._unrestricted, pixels.device)(images)
                    (gradient,) = torch.autograd.grad((logits[:, 0] - logits[:, 1]).sum(), images)
                return [logits, gradient], None
            except (RobenchError, RuntimeError) as error:
                # A function or a file that got here has a gradient, so this is a failure of another kind.
                if is_out_of_memory(error) or isinstance(self.model.network, ExternalModel):
                    raise
                failure = error
        with seeded(0, pixels.device), torch.no_grad():
            return [self._unrestricted(pixels)], failure

    def identity(self, sample: Sample, condition: Condition, seed: int, batch_size: int | None) -> Identity:
        """Return what identifies this model's result under `condition`."""
        # Corruptions have a crop of their own.
        preprocessing = self.model.preprocessing if measurement_of(condition.kind).own_crop else self.preprocessing
        return Identity(
            model=self.model.info,
            sample=sample,
            condition=condition,
            preprocessing=preprocessing.as_dict() | {"size": self.size},
            outputs=self.outputs,
            restricted=self.restricted,
            seed=seed,
            precision=self.runtime.precision,
            batch_size=batch_size and min(batch_size, sample.count),
        )

    def targets(self, labels: np.ndarray) -> Tensor:
        """Return the data's labels as indices into the classifier's logits, on the device."""
        return torch.from_numpy(labels if self.restricted else self.class_outputs[labels]).to(self.runtime.device)

    @torch.no_grad()
    def run(self, pixels: Tensor, seed: int) -> tuple[Tensor, Tensor | None]:
        """Return the logits and, for a gated model, the gates. A random model draws from `seed`."""
        with seeded(seed, pixels.device):
            # A model may be random only on some inputs, such as attacked ones, so keep watching the generators.
            watched = self.model.users_code and "traits" in vars(self) and self.traits.seems_never_to_draw
            before = generator_states(pixels.device) if watched else None
            outputs = (
                self.classifier.gated_forward(pixels, "hard")
                if self.classifier.is_gated
                else (self.classifier(pixels), None)
            )
            has_drawn = watched and generator_states(pixels.device) != before
        if has_drawn:
            self.traits = replace(self.traits, draws=True, deterministic=repeats(self._unrestricted, pixels, FEW_CALLS))
        return outputs

    def describe_clean(self, pixels: Tensor, seed: int) -> Rows:
        """Return the columns by which a later run can tell whether the model still gives these clean logits."""
        logits = self.run(pixels, seed)[0]
        return to_host(
            **_sketch(logits), confidence=self._confidence(logits), logit_range=logits.amax(dim=1) - logits.amin(dim=1)
        )

    def _confidence(self, logits: Tensor) -> Tensor:
        return (logits if self._sums_to_one else logits.softmax(dim=1)).amax(dim=1)

    def score_in_batches(self, pixels: Tensor, ids: Sequence[str], labels: np.ndarray, seed: int, size: int) -> Rows:
        """Call `score` on `size` images at a time, and join the records."""
        spans = [slice(start, start + size) for start in range(0, len(ids), size)]
        return joined([self.score(pixels[span], ids[span], labels[span], seed) for span in spans])

    def for_foreign_pixels(self) -> nn.Module:
        """Return the classifier as a surrogate, which resizes images that were prepared for another model."""
        return Resized(self.classifier, self.size)

    def macs(self, gates: Tensor) -> Tensor | None:
        """Return each image's MACs under these gates, if the model reports them."""
        counter = getattr(self.model.network, "gated_macs", None)
        return counter(gates) if counter else None

    def score(self, pixels: Tensor, ids: Sequence[str], labels: np.ndarray, seed: int, *, sketch: bool = False) -> Rows:
        """Return one record for each image. Its `label` and `prediction` index the model's own outputs.

        With `sketch`, the records also get the columns `SKETCH` and `SKETCH_SCALE`.
        """
        logits, gates = self.run(pixels, seed)
        on_device = {
            "confidence": self._confidence(logits),
            "choice": logits.argmax(dim=1),
            "valid": logits.amax(dim=1).isfinite(),  # argmax would call a row of NaNs class 0
        }
        if gates is not None:
            # The stored name of the share of open gates.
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
    """Condense each image's logits to two numbers, which change if the logits do."""
    weights = torch.arange(logits.shape[1], device=logits.device).mul(0.7).add(1).cos()
    return {SKETCH: (logits * weights).sum(dim=1), SKETCH_SCALE: logits.norm(dim=1)}
