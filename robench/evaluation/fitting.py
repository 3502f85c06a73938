"""Fitting a model to a data set: the size and channels in which images reach it, and which output is which class.

- Images that all have the model's input size are left as they are, unless `crop_pct` is given.
- If the model's input size is unknown and it has fewer than 1000 outputs, images that all have one size of up to 224 px
  are left as they are, if the model runs on them.
- Any others are resized and cropped as the model says, or if its size is unknown to 224 px of 256.

Whether all images have one size is judged from 24 of them, and a stray one is resized to fit. If several differ and the
model states no size, robench asks for `input_size`. A greyscale image reaches the model with one channel or three,
whichever it takes.

A model with 1000 outputs, or 1001 with the background first, is matched to classes by WordNet id. Among several
outputs, the logits are those called `logits`, or as wide as the classes. A single logit or probability speaks for the
second of two classes. A module may be quantised to int8 or come from `torch.export`, also with a fixed batch size. Its
GMACs count matrix products, convolutions and LayerNorm (two per element).
"""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robench.attacks.surrogates.surrogate import Reordered, Resized
from robench.auditing.under_test import Images, ModelUnderTest, Rows
from robench.core.class_names import imagenet_classes
from robench.core.condition import Condition
from robench.core.errors import RobenchError, first_line
from robench.data.batches import load_batch
from robench.data.images import ImageSet
from robench.data.preprocessing import Preprocessing, is_grey, to_unit
from robench.models.class_mapping import map_classes
from robench.models.model import Model
from robench.models.normalisation import check_normalisation
from robench.results.inputs import Role
from robench.results.measurement import measurement_of
from robench.results.metadata import Identity, Sample
from robench.runtime.classifier import Classifier
from robench.runtime.devices import Runtime, to_host

log = logging.getLogger(__name__)

IMAGENET_OUTPUTS = 1000
SKETCH = "clean_sketch"
"""The column with a fixed weighted sum of an image's clean logits."""
SKETCH_SCALE = "clean_length"
"""The column with the L2 norm of those logits."""


class FittedModel(ModelUnderTest):
    """A model made ready for `images`, which are a sample of the split `whole`. Its `classifier` is in use."""

    def __init__(
        self,
        model: Model,
        classifier: Classifier,
        images: ImageSet,
        whole: ImageSet,
        runtime: Runtime,
        restrict_classes: bool,
        seed: int,
    ) -> None:
        self.model = model
        self.runtime = runtime
        self.seed = seed
        self.preprocessing, probe, logits = fit(model, classifier, images, whole, runtime.device)
        outputs = logits.shape[1]
        mapped = map_classes(
            images.classes, images.indexed, model.classes, outputs, model.info.name, all_classes=images.all_classes
        )
        self.class_outputs = np.array(mapped)
        """The index of the model's output for each class of the data."""
        self.restricted = (restrict_classes or images.restricts) and len(mapped) < outputs
        if self.restricted:
            classifier.outputs = torch.from_numpy(self.class_outputs).to(runtime.device)

        def load(indices: Sequence[int]) -> Tensor:
            return to_unit(load_batch(images, self.preprocessing.crop, indices).to(runtime.device))

        super().__init__(classifier, Images(load, self._competing(images.labels), images.ids), probe, logits)
        self.clean_rows: dict[object, Rows] = {}
        """The runner's cache of `describe_clean` on whole samples."""
        self.replayers: dict[str, Any] = {}
        """Likewise of its fingerprints."""
        self.confirmed: set[str] = set()
        """The keys of the results that it has just made, or been found to give."""
        self._queries_counted = 0

    def _competing(self, labels: np.ndarray) -> np.ndarray:
        return labels if self.restricted else self.class_outputs[labels]

    def targets(self, labels: np.ndarray) -> Tensor:
        """Return the data's labels as indices into the classifier's logits, on the device."""
        return self.on_device(self._competing(labels))

    def score(self, pixels: Tensor, ids: Sequence[str], labels: np.ndarray, seed: int, *, sketch: bool = False) -> Rows:
        """Return one record for each image. With `sketch`, they also get the columns `SKETCH` and `SKETCH_SCALE`."""
        return {"image": list(ids), **self.records(pixels, self._competing(labels), seed, _sketch if sketch else None)}

    def describe_clean(self, pixels: Tensor, seed: int) -> Rows:
        """Return the columns by which a later run can tell whether the model still gives these clean logits."""
        logits = self.run(pixels, seed)[0]
        return to_host(
            **_sketch(logits), confidence=self.confidence(logits), logit_range=logits.amax(dim=1) - logits.amin(dim=1)
        )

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

    def all_files(self) -> list[tuple[Role, Path]]:
        """Return every file that it depends on, with those that it was seen to use."""
        seen = self.classifier.freezer.files if self.classifier.freezer and not self.model.imports else ()
        return [*self.model.all_files(), *(("code", file) for file in sorted(seen))]

    def new_queries(self) -> int:
        """Return how many images it was given since this was last asked."""
        before, self._queries_counted = self._queries_counted, self.classifier.cost.queries
        return self._queries_counted - before

    def as_surrogate_of(self, other: "FittedModel") -> nn.Module:
        """Return it as a function of the other model's pixels, with its logits in that one's order."""
        resized = Resized(self.classifier, self.size)
        classes = np.arange(len(self.class_outputs))
        ours, theirs = self.targets(classes), other.targets(classes)
        is_alike = self.outputs == other.outputs and torch.equal(ours, theirs)
        return resized if is_alike else Reordered(resized, ours, theirs, other.outputs)


def _sketch(logits: Tensor) -> dict[str, Tensor]:
    """Condense each image's logits to two numbers, which change if the logits do."""
    weights = torch.arange(logits.shape[1], device=logits.device).mul(0.7).add(1).cos()
    return {SKETCH: (logits * weights).sum(dim=1), SKETCH_SCALE: logits.norm(dim=1)}


def fit(
    model: Model, classifier: Classifier, images: ImageSet, whole: ImageSet, device: torch.device
) -> tuple[Preprocessing, Tensor, Tensor]:
    """Settle how `images` reach the model. Return that preprocessing, two of them under it, and their logits.

    `images` are a sample of `whole`. The choice depends on `whole` alone, so that every sample is treated alike.
    """
    name = model.info.name
    if not model.obeys_precision and classifier.precision != "fp32":
        raise RobenchError(f"{name} runs in the precision that it was exported in.\nLeave `precision=` out.")
    classifier.widths = _likely_widths(model, whole)
    candidates = _candidates(model, images, whole)

    def settle(preprocessing: Preprocessing, cropped: bool) -> tuple[Preprocessing, bool, Tensor, Tensor]:
        probe = to_unit(load_batch(images, preprocessing.crop, range(min(2, len(images)))).to(device))
        channels = [3]
        if is_grey(probe) and len({*preprocessing.mean}) == len({*preprocessing.std}) == 1:
            channels = [1, 3] if probe.shape[1] == 1 else [3, 1]
        try:
            logits = classifier.settle_on(probe, channels)
        except RobenchError as error:
            raise _with_a_hint(model, probe, error) from error.__cause__
        grey = classifier.channels < probe.shape[1]
        return replace(preprocessing, grey=grey), cropped, probe[:, : classifier.channels], logits

    def first_that_runs() -> tuple[Preprocessing, bool, Tensor, Tensor]:
        failures, fallback = [], None
        for candidate in candidates:
            try:
                found = settle(*candidate)
            except RobenchError as error:
                failures.append(error)
                continue
            # A network for ImageNet expects 224 px, whatever else it runs on.
            if found[1] or found[3].shape[1] < IMAGENET_OUTPUTS or candidate == candidates[-1]:
                return found
            fallback = candidate
        if fallback is None:
            raise failures[0]
        return settle(*fallback)

    preprocessing, cropped, probe, logits = first_that_runs()
    if not classifier.is_module and classifier.cost.queries > classifier.cost.passes:
        # A server that was down for a moment has not rejected a size or a number of channels, so ask again.
        preprocessing, cropped, probe, logits = first_that_runs()
    check_normalisation(model, classifier, probe)
    size = (probe.shape[2], probe.shape[3])
    log.info("%s: weights: %s. Images: %s.", name, model.weights, replace(preprocessing, size=size).in_words(cropped))
    if model.trained_as_stated and size != (made_for := model.preprocessing.size):
        raise RobenchError(
            f"{name} is made for {made_for[0]}x{made_for[1]} px, and these arrays, which are never resized, have "
            f"{size[0]}x{size[1]} px.\nPass pictures, or confirm that size with `input_size={size[0]}x{size[1]}`."
        )
    return preprocessing, probe, logits


def _likely_widths(model: Model, whole: ImageSet) -> set[int]:
    """Return the numbers of logits that the model may have, by which logits are told from features."""
    if model.classes:
        return {len(model.classes), 1} if len(model.classes) == 2 else {len(model.classes)}
    if set(whole.classes) <= set(imagenet_classes()):
        return {len(whole.classes), IMAGENET_OUTPUTS, IMAGENET_OUTPUTS + 1}
    count = max(map(int, whole.classes)) + 1 if whole.indexed else len(whole.classes)
    return {count, 1} if count == 2 else {count}


def _candidates(model: Model, images: ImageSet, whole: ImageSet) -> list[tuple[Preprocessing, bool]]:
    """Return the preprocessings to try, in order, each with whether it resizes and crops the images."""
    default = model.preprocessing
    must_crop = "crop_pct" in model.overridden and default.crop_pct != 1
    if isinstance(first := images.read(0), Tensor):
        if must_crop or ("size" in model.overridden and first.shape[1:] != default.size):
            raise RobenchError(
                "Arrays are the model's finished input, so `input_size=` and `crop_pct=` cannot change them."
            )
        return [(default, False)]
    size = whole.common_size
    if not size and not model.knows_size and "crop_pct" not in model.overridden:
        _refuse_mixed_sizes(model, whole)
    if not size and model.knows_size and whole.most_have_size(default.size):
        size = default.size
    if not size or must_crop or (model.knows_size and size != default.size):
        return [(default, True)]
    as_they_are = replace(default, size=size, crop_pct=default.crop_pct if default.crop_pct == 1 else 1.0)
    if size == default.size:
        return [(as_they_are, False)]
    both = [(as_they_are, False), (default, True)]
    return both if max(size) <= max(default.size) else both[::-1]


def _refuse_mixed_sizes(model: Model, whole: ImageSet) -> None:
    """Stop if small images mostly agree in size: they may be the model's finished input, or need its crop."""
    sizes = whole.tried_sizes
    usual = max(sizes.values(), key=list(sizes.values()).count, default=None)
    if usual and max(usual) <= max(model.preprocessing.size) and whole.most_have_size(usual):
        odd = next(index for index, size in sizes.items() if size != usual)
        raise RobenchError(
            f"Most images have {usual[0]}x{usual[1]} px, but several such as {whole.ids[odd]} do not, and "
            f"{model.info.name} does not say what it takes.\nGive `input_size=`."
        )


def _with_a_hint(model: Model, probe: Tensor, error: RobenchError) -> RobenchError:
    """Return the model's error on the first images, with the likely fix as its second line."""
    if error.__cause__ is None:
        return error
    cause = first_line(error.__cause__)
    hints = {
        r"to have \d+ channels": "It expects another number of channels than these images have.",
        r"'(CUDA|MPS)' backend": "That operation has no kernel on this device. Use `device=cpu`.",
        r"size|shape|height|width|dimension": "If it expects another size, give `input_size=`.",
    }
    hint = next(
        (text for pattern, text in hints.items() if re.search(pattern, cause)), error.message.partition("\n")[2]
    )
    failure = RobenchError(f"{model.info.name} fails on images of shape {list(probe.shape)}: {cause}\n{hint}")
    failure.__cause__ = error.__cause__
    return failure
