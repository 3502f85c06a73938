"""`hf/ORG/NAME`: image classifiers of the transformers library, from the Hugging Face hub or a folder."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from robench.core.class_names import as_wordnet_ids
from robench.core.errors import RobenchError, first_line, some
from robench.core.hashing import digest
from robench.core.workspace import Workspace
from robench.data.preprocessing import OwnCrop, Preprocessing, as_picture, to_unit
from robench.models.model import Model
from robench.models.source import SOURCES, Request, Source
from robench.models.weights import tensor_digest
from robench.results.metadata import ModelInfo

PREFIX = "hf/"
MODEL_FILES = (".json", ".safetensors", ".bin")
NOT_IN_THE_DIGEST = ("_name_or_path", "transformers_version")


@dataclass(frozen=True)
class _Pixels:
    """Applies only the resize and crop of an image processor, because attacks need pixels in [0, 1]."""

    processor: Any

    def __call__(self, image: Image.Image) -> Tensor:
        batch = self.processor(image, do_rescale=False, do_normalize=False, return_tensors="pt")["pixel_values"]
        return batch[0].float().round().clamp(0, 255).to(torch.uint8)


def _load(request: Request) -> Model:
    network, processor = _fetch(request)
    names = [network.config.id2label[index] for index in range(network.config.num_labels)]
    unnamed = request.checkpoint or names[0] == "LABEL_0"
    settings = {key: value for key, value in network.config.to_dict().items() if key not in NOT_IN_THE_DIGEST}
    identity = digest(repr(sorted(settings.items())), processor.to_json_string(), tensor_digest(network.state_dict()))
    folder = Path(request.model.removeprefix(PREFIX)).expanduser().absolute()  # unless it is on the hub
    return Model(
        network.eval(),
        ModelInfo(request.name, digest=identity),
        _preprocessing(processor, request.model),
        None if unnamed else as_wordnet_ids(names),
        weights=request.checkpoint.source if request.checkpoint else f"those of {request.model.removeprefix(PREFIX)}",
        trained_as_stated=not request.checkpoint,
        files=tuple(("weights", file) for file in sorted(folder.glob("*")) if file.suffix in MODEL_FILES),
    )


def _fetch(request: Request) -> tuple[Any, Any]:
    """Return the network and its image processor. No code from the hub is run."""
    try:
        import transformers
    except ImportError as error:
        raise RobenchError(f"{request.model} needs transformers: pip install 'robench[transformers]'") from error
    place, checkpoint = str(Path(request.model.removeprefix(PREFIX)).expanduser()), request.checkpoint
    loading = {"output_loading_info": True, "dtype": torch.float32, "attn_implementation": "eager"}
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(place, trust_remote_code=False)
        processor = transformers.AutoImageProcessor.from_pretrained(place, trust_remote_code=False)
        if checkpoint:
            config.num_labels = checkpoint.outputs
            kind = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING[type(config)]
            kinds = {each.__name__: each for each in (kind if isinstance(kind, tuple) else [kind])}
            kind = kinds.get(next(iter(config.architectures or ()), ""), next(iter(kinds.values())))
            network, info = kind.from_pretrained(None, config=config, state_dict=dict(checkpoint.unwrapped), **loading)
        else:
            network, info = transformers.AutoModelForImageClassification.from_pretrained(
                place, trust_remote_code=False, **loading
            )
    except RobenchError:
        raise
    except Exception as error:  # the hub's client raises many kinds
        raise RobenchError(f"Cannot load {request.model}: {first_line(error)[:300]}") from error
    # transformers would fill these with random numbers.
    if missing := sorted(key for key in info["missing_keys"] if not key.endswith("num_batches_tracked")):
        raise RobenchError(f"{request.name} is no trained classifier, as it has no weights for {some(missing)}.")
    return network, processor


def _preprocessing(processor: Any, name: str) -> Preprocessing:
    """Describe what the processor does, and check on a random picture that it does nothing more."""
    generator, pixels = torch.Generator().manual_seed(0), _Pixels(processor)
    wide, tall = (
        as_picture(torch.randint(256, (3, *size), dtype=torch.uint8, generator=generator))
        for size in ((90, 120), (120, 90))
    )
    normalises = getattr(processor, "do_normalize", False)
    normalisation = {"mean": processor.image_mean, "std": processor.image_std} if normalises else {}
    size = tuple(pixels(wide).shape[1:])
    preprocessing = Preprocessing().changed({"size": size, **_geometry(processor, size), **normalisation})
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in (preprocessing.mean, preprocessing.std))
    whole = processor(tall, return_tensors="pt")["pixel_values"][0]
    if whole.shape[1:] != size or not torch.allclose((to_unit(pixels(tall)) - mean) / std, whole.float(), atol=0.02):
        raise RobenchError(
            f"The processor of {name} does more than resize, crop and normalise. Wrap the model in a file.py:factory."
        )
    return replace(preprocessing, own_crop=OwnCrop(pixels, preprocessing.size, preprocessing.crop_pct))


def _geometry(processor: Any, size: tuple[int, ...]) -> dict[str, object]:
    """Return the crop of robench's own that is nearest to the processor's. It is used if `input_size=` is given."""
    resized = dict(processor.size)
    short_side = resized.get("shortest_edge")
    share = getattr(processor, "crop_pct", None) or size[0] / (short_side or resized.get("height") or size[0])
    interpolation = Image.Resampling(getattr(processor, "resample", 2)).name.lower()
    return {"crop_pct": share, "crop_mode": "center" if short_side else "squash", "interpolation": interpolation}


def _claims(text: str, _: Workspace) -> bool:
    return text.startswith(PREFIX) and ".py:" not in text


def _moved(text: str, move: Callable[[str], str]) -> str:
    place = text.removeprefix(PREFIX)
    return PREFIX + move(place) if place.startswith("./") or Path(place).expanduser().is_dir() else text


SOURCES.add(Source("hf/ORG/NAME", _claims, lambda request: [_load(request)], takes_checkpoint=True, moved=_moved))
