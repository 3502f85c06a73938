"""Finding the size, channels and precision in which a data set's images must reach a model."""

import logging
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product

import torch
from torch import Tensor

from robench.core.errors import RobenchError, first_line
from robench.data.batches import load_batch
from robench.data.class_names import imagenet_classes
from robench.data.images import ImageSet
from robench.data.preprocessing import Preprocessing, is_grey, to_unit
from robench.evaluation.normalisation import check_normalisation
from robench.models.classifier import Classifier
from robench.models.external import ExternalModel
from robench.models.function import FunctionModel
from robench.models.model import Model
from robench.runtime.devices import Runtime
from robench.runtime.seeds import seeded

log = logging.getLogger(__name__)


IMAGENET_OUTPUTS = 1000


@dataclass(frozen=True)
class Fit:
    """A way of feeding the model that was tried and works."""

    preprocessing: Preprocessing
    cropped: bool
    """False where the images are the model's input already."""
    classifier: Classifier
    probe: Tensor
    """Two of the images, as the model gets them."""
    logits: Tensor


def fit(model: Model, images: ImageSet, whole: ImageSet, runtime: Runtime) -> Fit:
    """Try the likely ways of feeding `images` to `model`, and return the one to use. Raise if it is ambiguous.

    `images` are a sample of `whole`. The choice depends on `whole` alone, so that every sample is treated alike.
    """
    network = model.network
    if isinstance(network, ExternalModel) and not network.obeys_precision and runtime.precision != "fp32":
        raise RobenchError(f"{model.info.name} runs in the precision that it was exported in.\nLeave `precision=` out.")
    found = _best_candidate(model, images, whole, runtime)
    if isinstance(network, FunctionModel) and network.has_failed:
        # A server that was down for a moment has not rejected a size or a number of channels, so ask again.
        found = _best_candidate(model, images, whole, runtime)
    _check_outputs(model, found)
    check_normalisation(model, found.classifier, found.probe)
    _log_preprocessing(model, found)
    _check_size(model, found)
    return found


def _best_candidate(model: Model, images: ImageSet, whole: ImageSet, runtime: Runtime) -> Fit:
    """Return the first of the `_candidates` that the model runs on."""
    fits: list[Fit] = []
    failures: list[RobenchError] = []
    for preprocessing, cropped in _candidates(model, images, whole):
        probe = to_unit(load_batch(images, preprocessing.crop, range(min(2, len(images)))).to(runtime.device))
        try:
            fits.append(_first_that_runs(model, preprocessing, cropped, probe, runtime, _likely_widths(model, whole)))
        except RobenchError as error:
            failures.append(error)
        # A network for ImageNet expects 224 px, whatever else it runs on.
        if fits and (cropped or fits[-1].logits.shape[1] < IMAGENET_OUTPUTS):
            break
    if not fits:
        raise failures[0]
    return fits[-1]


def _likely_widths(model: Model, whole: ImageSet) -> set[int]:
    """Return the numbers of logits that the model may have, by which logits are told from features."""
    if model.classes:
        return {len(model.classes), 1} if len(model.classes) == 2 else {len(model.classes)}
    if set(whole.classes) <= set(imagenet_classes()):
        return {len(whole.classes), IMAGENET_OUTPUTS, IMAGENET_OUTPUTS + 1}
    count = max(map(int, whole.classes)) + 1 if whole.indexed else len(whole.classes)
    return {count, 1} if count == 2 else {count}


def _first_that_runs(
    model: Model, preprocessing: Preprocessing, cropped: bool, probe: Tensor, runtime: Runtime, widths: set[int]
) -> Fit:
    """Try each input type and number of channels until the network runs, since it declares neither."""
    own = next((tensor.dtype for tensor in model.network.parameters() if tensor.is_floating_point()), torch.float32)
    may_be_grey = is_grey(probe) and len({*preprocessing.mean}) == len({*preprocessing.std}) == 1
    channels = [3]
    if may_be_grey:
        channels = [1, 3] if probe.shape[1] == 1 else [3, 1]
    failures = []
    declared = model.network.input_dtype if isinstance(model.network, ExternalModel) else None
    for dtype, count in product([declared] if declared else dict.fromkeys([torch.float32, own]), channels):
        classifier = Classifier(
            model.network, preprocessing, runtime.precision, widths=widths, imports=model.imports
        ).to(runtime.device)
        classifier.culprit = model.info.name
        classifier.input_dtype = dtype
        classifier.channels = count
        try:
            with torch.no_grad(), seeded(0, runtime.device):
                logits = classifier(images := probe[:, :count])
                if logits.shape[1] == 1:
                    logits = _with_one_output_as_two(classifier, images, logits)
            return Fit(replace(preprocessing, grey=count < probe.shape[1]), cropped, classifier, images, logits)
        except RobenchError as error:
            failures.append(_with_a_hint(model, probe, error))
    # Having the wrong channels is the cause only if nothing else went wrong.
    raise min(failures[-len(channels) :], key=lambda error: "channels" in error.message)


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


def _with_one_output_as_two(classifier: Classifier, images: Tensor, output: Tensor) -> Tensor:
    """Set up a binary classifier with one output, and return its two logits.

    That output is a probability if it stays between 0 and 1 even on extreme inputs, and else a logit.
    """
    noise = torch.rand(1, *images.shape[1:], device=images.device).expand_as(images)
    outputs = [output]
    with suppress(RobenchError):  # the model rejects such input
        outputs += [classifier(extreme) for extreme in (50 * noise - 10, -20 * noise, 0 * noise, 0 * noise + 1)]
    seen = torch.cat(outputs).nan_to_num(0.5)
    classifier.read_one_output_as("probability" if seen.min() >= 0 and seen.max() <= 1 else "logit")
    return classifier(images)


def _check_outputs(model: Model, found: Fit) -> None:
    if len(found.logits) != len(found.probe):
        raise RobenchError(
            f"{model.info.name} returns {list(found.logits.shape)} for {len(found.probe)} images, "
            "and robench needs a row of logits for each."
        )


def _log_preprocessing(model: Model, found: Fit) -> None:
    """Tell the user which weights and preprocessing are in force."""
    name, size = model.info.name, (found.probe.shape[2], found.probe.shape[3])
    log.info(
        "%s: weights: %s. Images: %s.",
        name,
        model.weights,
        replace(found.preprocessing, size=size).in_words(found.cropped),
    )


def _check_size(model: Model, found: Fit) -> None:
    name, size = model.info.name, (found.probe.shape[2], found.probe.shape[3])
    if model.trained_as_stated and size != (made_for := model.preprocessing.size):
        raise RobenchError(
            f"{name} is made for {made_for[0]}x{made_for[1]} px, and these arrays, which are never resized, have "
            f"{size[0]}x{size[1]} px.\nPass pictures, or confirm that size with `input_size={size[0]}x{size[1]}`."
        )
