"""How a data set's images reach a model."""

import logging
import re
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from robench.core.errors import RobenchError, first_line
from robench.core.model_spec import ModelSpec
from robench.data.batches import load_batch
from robench.data.decoding import UnreadableImage
from robench.data.images import ImageSet
from robench.data.preprocessing import Preprocessing, to_unit
from robench.models.classifier import Classifier
from robench.models.model import Model
from robench.runtime.devices import Runtime
from robench.runtime.seeds import seeded

log = logging.getLogger(__name__)


SIZES_COMPARED = 24
IMAGENET_OUTPUTS = 1000


@dataclass(frozen=True)
class Fit:
    preprocessing: Preprocessing
    cropped: bool
    """False where the images are the model's input already."""
    classifier: Classifier
    probe: Tensor
    """Two of the images, as the model gets them."""
    logits: Tensor


def fit(model: Model, images: ImageSet, whole: ImageSet, runtime: Runtime) -> Fit:
    """`images` are a sample of `whole`, and which sample makes no difference."""
    own = (tensor.dtype for tensor in model.network.parameters() if tensor.is_floating_point())
    dtypes, fits, failures = dict.fromkeys([torch.float32, next(own, torch.float32)]), [], []
    for preprocessing, cropped in _candidates(model, images, whole):
        probe = to_unit(load_batch(images, preprocessing.crop, range(min(2, len(images)))).to(runtime.device))
        for dtype in dtypes:
            classifier = Classifier(model.network, preprocessing, runtime.precision).to(runtime.device)
            classifier.culprit, classifier.input_dtype = model.info.name, dtype
            try:
                with torch.no_grad(), seeded(0, runtime.device):
                    fits.append(Fit(preprocessing, cropped, classifier, probe, classifier(probe)))
                break
            except RobenchError as error:
                failures.append((probe, error))
        # A network for ImageNet expects 224 px, whatever else it runs on.
        if fits and (cropped or fits[-1].logits.shape[1] < IMAGENET_OUTPUTS):
            break
    if not fits:
        raise _explained(model, *failures[len(dtypes) - 1])
    _check_outputs(model, fits[-1])
    _state(model, fits[-1])
    return fits[-1]


def _candidates(model: Model, images: ImageSet, whole: ImageSet) -> list[tuple[Preprocessing, bool]]:
    default, spec = model.preprocessing, model.spec or ModelSpec(None)
    if isinstance(first := images.read(0), Tensor):
        if spec.crop_pct not in (None, 1) or (spec.input_size and first.shape[1:] != default.size):
            raise RobenchError(
                "Tensors are the model's finished input, so `input_size=` and `crop_pct=` cannot change them."
            )
        return [(default, False)]
    size = (first.height, first.width)
    if (
        spec.crop_pct not in (None, 1)
        or (model.knows_size and size != default.size)
        or not _all_have(first.size, whole)
    ):
        return [(default, True)]
    as_they_are = replace(default, size=size, crop_pct=1.0 if spec.crop_pct is None else spec.crop_pct)
    if size == default.size:
        return [(as_they_are, False)]
    both = [(as_they_are, False), (default, True)]
    return both if max(size) <= max(default.size) else both[::-1]


def _all_have(size: tuple[int, int], images: ImageSet) -> bool:
    for index in images.spread(SIZES_COMPARED):
        with suppress(UnreadableImage):
            if images.read(index).size != size:
                return False
    return True


def _explained(model: Model, probe: Tensor, error: RobenchError) -> RobenchError:
    if error.__cause__ is None:
        return error
    cause = first_line(error.__cause__)
    hints = {
        r"to have \d+ channels": "It expects another number of channels than these images have.",
        r"size|shape|height|width|dimension": "If it expects another size, give `input_size=`.",
    }
    hint = next(
        (text for pattern, text in hints.items() if re.search(pattern, cause)), error.message.partition("\n")[2]
    )
    failure = RobenchError(f"{model.info.name} fails on images of shape {list(probe.shape)}: {cause}\n{hint}")
    failure.__cause__ = error.__cause__
    return failure


def _check_outputs(model: Model, found: Fit) -> None:
    logits = found.logits
    if len(logits) == len(found.probe) and logits.shape[1] >= 2:
        return
    advice = "Turn a single logit z into two with torch.cat([-z, z], 1) / 2."
    if logits.min() >= 0 and logits.max() <= 1:
        advice = f"If this is a sigmoid's probability, remove the sigmoid first. {advice}"
    raise RobenchError(
        f"{model.info.name} returns {list(logits.shape)} for {len(found.probe)} images, and robench needs one logit "
        f"per class.\n{advice if logits.shape[1] < 2 else ''}"
    )


def _state(model: Model, found: Fit) -> None:
    name, size = model.info.name, (found.probe.shape[2], found.probe.shape[3])
    log.info(
        "%s: weights: %s. Images: %s.",
        name,
        model.weights,
        replace(found.preprocessing, size=size).in_words(found.cropped),
    )
    libraries = {type(module).__module__.partition(".")[0] for module in model.network.modules()}
    if (
        libraries & {"torchvision", "transformers"}
        and not found.preprocessing.normalises
        and not (model.spec and model.spec.mean)
    ):
        log.warning(
            "%s gets no normalisation. Unless it does its own, give `mean=` and `std=`: torchvision's ImageNet models "
            "take 0.485,0.456,0.406 and 0.229,0.224,0.225.",
            name,
        )
    if model.knows_size and size != model.preprocessing.size:
        log.warning("%s is made for %dx%d px, and gets %dx%d px.", name, *model.preprocessing.size, *size)
