"""`hf/ORG/NAME`: classifiers and backbones of the transformers library, from the Hugging Face hub or a folder.

It uses the model's own processor, also takes a folder as `hf/./FOLDER`, and runs no code from the hub.
"""

import re
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from robench.core.class_names import as_wordnet_ids
from robench.core.errors import RobenchError, first_line, some
from robench.core.hashing import digest
from robench.core.workspace import Workspace
from robench.data.preprocessing import OwnCrop, Preprocessing, as_picture, to_unit
from robench.models.model import Model
from robench.models.source import SOURCES, Request, Source, files_of_folder, hub_or_folder, no_classifier
from robench.models.weights import tensor_digest
from robench.results.metadata import ModelInfo

PREFIX = "hf/"
OPEN_CLIP_FILE = "open_clip_config.json"
NOT_IN_THE_DIGEST = ("_name_or_path", "transformers_version")


@dataclass(frozen=True)
class _Pixels:
    """Applies only the resize and crop of an image processor, because attacks need pixels in [0, 1]."""

    processor: Any

    def __call__(self, image: Image.Image) -> Tensor:
        batch = self.processor(image, do_rescale=False, do_normalize=False, return_tensors="pt")["pixel_values"]
        return batch[0].float().round().clamp(0, 255).to(torch.uint8)


class _Features(nn.Module):
    """A backbone's own pooled output. Without a trained pooler, its class token or else the mean over the image."""

    def __init__(self, backbone: nn.Module, has_pooler: bool) -> None:
        super().__init__()
        self.backbone, self.has_pooler = backbone, has_pooler
        self.has_class_token = any(name.endswith("cls_token") for name, _ in backbone.named_parameters())

    def forward(self, images: Tensor) -> Tensor:
        output = self.backbone(pixel_values=images)
        if self.has_pooler and (pooled := output.get("pooler_output")) is not None:
            return pooled.flatten(1)
        if (hidden := output["last_hidden_state"]).ndim == 4:
            return hidden.mean(dim=(2, 3))
        return hidden[:, 0] if self.has_class_token else hidden.mean(dim=1)


def _load(request: Request) -> list[Model]:
    network, processor, missing = _fetch(request, with_head=True)
    if missing:
        raise no_classifier(request, f"it has no weights for {some(missing)}")
    names = [network.config.id2label[index] for index in range(network.config.num_labels)]
    unnamed = request.checkpoint or names[0] == "LABEL_0"
    return [replace(_model(request, network, processor), classes=None if unnamed else as_wordnet_ids(names))]


def _load_backbone(request: Request) -> Model:
    network, processor, missing = _fetch(request, with_head=False)
    if lacking := [key for key in missing if not key.startswith("pooler.")]:
        raise RobenchError(f"{request.name} is no trained backbone, as it has no weights for {some(lacking)}.")
    if missing:
        network.pooler = None
    if getattr(network.config, "mask_ratio", 0):  # a masked autoencoder would hide most of each image
        network.config.mask_ratio = 0
    return replace(_model(request, network, processor), network=_Features(network, not missing).eval())


def _model(request: Request, network: Any, processor: Any) -> Model:
    settings = {key: value for key, value in network.config.to_dict().items() if key not in NOT_IN_THE_DIGEST}
    identity = digest(repr(sorted(settings.items())), processor.to_json_string(), tensor_digest(network.state_dict()))
    return Model(
        network.eval(),
        ModelInfo(request.name, digest=identity),
        _preprocessing(processor, request.model),
        weights=request.checkpoint.source if request.checkpoint else f"those of {request.model.removeprefix(PREFIX)}",
        trained_as_stated=not request.checkpoint,
        files=files_of_folder(request.model.removeprefix(PREFIX)),
    )


def _fetch(request: Request, *, with_head: bool) -> tuple[Any, Any, list[str]]:
    """Return the network, its image processor, and the weights that it lacks. No code from the hub is run."""
    try:
        import transformers
    except ImportError as error:
        raise RobenchError(f"{request.model} needs transformers: pip install 'robench[transformers]'") from error
    place, checkpoint = str(Path(request.model.removeprefix(PREFIX)).expanduser()), request.checkpoint
    loading = {"output_loading_info": True, "dtype": torch.float32, "attn_implementation": "eager"}
    mapping = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING if with_head else transformers.MODEL_MAPPING
    transformers.logging.disable_progress_bar()
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # it would print a table of the missing weights
    try:
        config = transformers.AutoConfig.from_pretrained(place, trust_remote_code=False)
        if _is_a_clip(config) and not (with_head and (checkpoint or _is_fine_tuned(config))):
            raise _use_open_clip(request)
        if with_head and type(config) not in mapping:
            raise no_classifier(request, "transformers has no head for it")
        processor = transformers.AutoImageProcessor.from_pretrained(place, trust_remote_code=False)
        if checkpoint:
            if with_head:
                config.num_labels = checkpoint.outputs
            kind = mapping[type(config)]
            kinds = {each.__name__: each for each in (kind if isinstance(kind, tuple) else [kind])}
            kind = kinds.get(next(iter(config.architectures or ()), ""), next(iter(kinds.values())))
            network, info = kind.from_pretrained(None, config=config, state_dict=dict(checkpoint.unwrapped), **loading)
        else:
            auto = transformers.AutoModelForImageClassification if with_head else transformers.AutoModel
            network, info = auto.from_pretrained(place, trust_remote_code=False, **loading)
    except RobenchError:
        raise
    except Exception as error:  # the hub's client raises many kinds
        is_of_open_clip = re.search("clip|siglip", Path(place).name.lower()) or Path(place, OPEN_CLIP_FILE).exists()
        hint = f"\nIf it is a CLIP, try `model=open_clip/{request.model.removeprefix(PREFIX)}`." * bool(is_of_open_clip)
        raise RobenchError(f"Cannot load {request.model}: {first_line(error)[:300]}{hint}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)
    # transformers fills these with random numbers.
    return network, processor, sorted(key for key in info["missing_keys"] if not key.endswith("num_batches_tracked"))


def _is_a_clip(config: Any) -> bool:
    return hasattr(config, "text_config") and hasattr(config, "vision_config")


def _is_fine_tuned(config: Any) -> bool:
    return any(name.endswith("ForImageClassification") for name in config.architectures or ())


def _use_open_clip(request: Request) -> RobenchError:
    return RobenchError(
        f"{request.name} matches images with texts, and has no classes of its own.\n"
        "Name its weights for open_clip, as in `model=open_clip/timm/vit_base_patch32_clip_224.openai`, which "
        "classifies by the data's class names."
    )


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


SOURCES.add(
    Source("hf/ORG/NAME", _claims, _load, _load_backbone, takes_checkpoint=True, moved=partial(hub_or_folder, PREFIX))
)
