"""How a data set's images reach a model."""

import logging
import re
from dataclasses import dataclass, replace
from itertools import product

import torch
from torch import Tensor
from torchvision.transforms import Normalize, v2

from robench.core.errors import RobenchError, first_line
from robench.data.batches import load_batch
from robench.data.images import ImageSet
from robench.data.preprocessing import Preprocessing, is_grey, to_unit
from robench.models.classifier import Classifier
from robench.models.model import Model
from robench.runtime.devices import Runtime
from robench.runtime.seeds import seeded

log = logging.getLogger(__name__)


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
    fits: list[Fit] = []
    failures: list[RobenchError] = []
    for preprocessing, cropped in _candidates(model, images, whole):
        probe = to_unit(load_batch(images, preprocessing.crop, range(min(2, len(images)))).to(runtime.device))
        try:
            fits.append(_first_that_runs(model, preprocessing, cropped, probe, runtime))
        except RobenchError as error:
            failures.append(error)
        # A network for ImageNet expects 224 px, whatever else it runs on.
        if fits and (cropped or fits[-1].logits.shape[1] < IMAGENET_OUTPUTS):
            break
    if not fits:
        raise failures[0]
    _check_outputs(model, fits[-1])
    _state(model, fits[-1])
    return fits[-1]


def _first_that_runs(model: Model, preprocessing: Preprocessing, cropped: bool, probe: Tensor, runtime: Runtime) -> Fit:
    """Networks do not declare their channels or their precision."""
    own = next((tensor.dtype for tensor in model.network.parameters() if tensor.is_floating_point()), torch.float32)
    may_be_grey = is_grey(probe) and len({*preprocessing.mean}) == len({*preprocessing.std}) == 1
    channels = [3] if not may_be_grey else [1, 3] if probe.shape[1] == 1 else [3, 1]
    failures = []
    for dtype, count in product(dict.fromkeys([torch.float32, own]), channels):
        classifier = Classifier(model.network, preprocessing, runtime.precision).to(runtime.device)
        classifier.culprit, classifier.input_dtype, classifier.channels = model.info.name, dtype, count
        try:
            with torch.no_grad(), seeded(0, runtime.device):
                logits = classifier(images := probe[:, :count])
            return Fit(replace(preprocessing, grey=count < probe.shape[1]), cropped, classifier, images, logits)
        except RobenchError as error:
            failures.append(_explained(model, probe, error))
    # Having the wrong channels is the cause only if nothing else went wrong.
    raise min(failures[-len(channels) :], key=lambda error: "channels" in error.message)


def _candidates(model: Model, images: ImageSet, whole: ImageSet) -> list[tuple[Preprocessing, bool]]:
    default = model.preprocessing
    must_crop = "crop_pct" in model.overridden and default.crop_pct != 1
    if isinstance(first := images.read(0), Tensor):
        if must_crop or ("size" in model.overridden and first.shape[1:] != default.size):
            raise RobenchError(
                "Arrays are the model's finished input, so `input_size=` and `crop_pct=` cannot change them."
            )
        return [(default, False)]
    size = (first.height, first.width)
    if must_crop or (model.knows_size and size != default.size) or size != whole.common_size:
        return [(default, True)]
    as_they_are = replace(default, size=size, crop_pct=default.crop_pct if default.crop_pct == 1 else 1.0)
    if size == default.size:
        return [(as_they_are, False)]
    both = [(as_they_are, False), (default, True)]
    return both if max(size) <= max(default.size) else both[::-1]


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
    _warn_of_normalisation(model, found.preprocessing)
    if model.knows_size and size != model.preprocessing.size:
        log.warning("%s is made for %dx%d px, and gets %dx%d px.", name, *model.preprocessing.size, *size)


def _warn_of_normalisation(model: Model, preprocessing: Preprocessing) -> None:
    name, modules = model.info.name, list(model.network.modules())
    libraries = {type(module).__module__.partition(".")[0] for module in modules}
    if any(isinstance(module, Normalize | v2.Normalize) for module in modules):
        if preprocessing.normalises:
            log.warning("%s has a Normalize layer, and gets normalised images too. Check `mean=` and `std=`.", name)
    elif (
        libraries & {"torchvision", "transformers"} and not preprocessing.normalises and "mean" not in model.overridden
    ):
        log.warning(
            "%s gets no normalisation. Unless it does its own, give `mean=` and `std=`: torchvision's ImageNet models "
            "take 0.485,0.456,0.406 and 0.229,0.224,0.225.",
            name,
        )
