"""`open_clip/ORG/NAME`: a CLIP model as a classifier of the data set's classes (Radford et al., 2021).

The preprocessing and the logit scale are the model's. A class's normalised embeddings are averaged over the prompts, as
in the CLIP paper. The text tower runs once, and its embeddings are kept in `datasets/cache/`. With `input_size`, images
are attacked at that size, and enlarged within the model.

An underscore in a class's name becomes a space. ImageNet's WordNet ids get the names that CLIP's authors chose, and
other ids their first name in WordNet. Numbered classes, such as `7` or `class_7`, need a class list in the order of
their numbers. A longer list lets other classes compete. A saved model brings its prompts to a study and to
`transfer_from`.
"""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from robench.core.class_names import describe_class, imagenet_classes
from robench.core.errors import RobenchError, first_line, some
from robench.core.files import cached
from robench.core.hashing import digest
from robench.core.keywords import group_by
from robench.core.labels import read_class_list
from robench.core.progress import progress
from robench.data.preprocessing import OwnCrop, Preprocessing, to_bytes
from robench.models.model import Model, resized_for
from robench.models.source import SOURCES, Context, Request, Source, files_of_folder, hub_or_folder
from robench.models.weights import tensor_digest
from robench.results.metadata import ModelInfo
from robench.runtime.freezing import frozen
from robench.runtime.memory import halving_batches

PREFIX = "open_clip/"
DEFAULT_PROMPT = "a photo of a {}."
TEXTS_AT_ONCE = 256
CROP_MODES = {"shortest": "center", "longest": "border", "squash": "squash"}
"""timm's name for each of open_clip's ways to resize."""


class ImageTower(nn.Module):
    """From images to embeddings of length 1. It takes `clip` over, and drops the layers that read text."""

    def __init__(self, clip: Any, size: tuple[int, int]) -> None:
        super().__init__()
        for name in dict(clip.named_children()).keys() - {"visual"}:
            delattr(clip, name)
        self.clip, self.size = clip, size

    def forward(self, images: Tensor) -> Tensor:
        return self.clip.encode_image(resized_for(images, self.size), normalize=True)


def _load(request: Request) -> list[Model]:
    names, outputs = _classes(request)
    words, prompts = _in_words(request, names), sorted(request.spec.prompt or [DEFAULT_PROMPT])
    model, tokenizer = _load_clip(request)
    clip: Any = model.network
    tokens = torch.stack([tokenizer([text.replace("{}", word) for text in prompts]) for word in words])
    _refuse_twins(names, words, tokens)
    # Of what the embeddings are made from, since their own last bits differ between devices.
    identity = digest(model.info.digest, tensor_digest({"tokens": tokens}))
    embeddings = _class_embeddings(clip, tokens, identity, request.context)

    head = nn.utils.skip_init(nn.Linear, embeddings.shape[1], len(embeddings))
    with torch.no_grad():
        head.weight.copy_(clip.logit_scale.exp() * embeddings)
        head.bias.fill_(0 if getattr(clip, "logit_bias", None) is None else clip.logit_bias.item())  # SigLIP has one
    more = f" and {len(prompts) - 1} more" * (len(prompts) > 1)
    return [
        replace(
            model,
            network=nn.Sequential(ImageTower(clip, model.preprocessing.size), head).eval(),
            info=replace(model.info, digest=identity),
            classes=outputs,
            weights=f"{model.weights}, with {len(words)} classes as in {prompts[0].replace('{}', words[0])!r}{more}",
        )
    ]


def _load_backbone(request: Request) -> Model:
    model, _ = _load_clip(request)
    return replace(model, network=ImageTower(model.network, model.preprocessing.size).eval())


# The classes


def _classes(request: Request) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return each output's name for the prompts, and the name by which the data's classes find it."""
    dataset, listed = request.context.data(), request.spec.class_list
    numbers = _numbers_in(dataset.classes)
    if listed is None:
        if numbers:
            raise RobenchError(
                f"{request.name} needs words for the classes, and these are only numbered: {some(dataset.classes)}.\n"
                "Name them with `class_list=FILE`, one a line in the order of their numbers."
            )
        return dataset.classes, dataset.classes
    names = read_class_list(listed) if isinstance(listed, str) else tuple(map(str, listed))
    if set(numbers) <= set(names) or sorted(numbers.values()) not in (
        [*range(len(names))],
        [*range(1, len(names) + 1)],
    ):
        return names, names
    if min(numbers.values()) == 0 and dataset.split(dataset.splits[0]).indexed:
        return names, names
    return names, tuple(sorted(numbers, key=numbers.__getitem__))


def _numbers_in(classes: Sequence[str]) -> dict[str, int]:
    """Each class's number if that is all that tells them apart, as with 7 or class_7. Otherwise it is empty."""
    parts = [re.fullmatch(r"(?!n\d{8}$)(\D*)(\d+)(\D*)", name) for name in classes]
    found = [each for each in parts if each]
    if len(found) < len(classes) or len({(each[1], each[3]) for each in found}) > 1:
        return {}
    return {each[0]: int(each[2]) for each in found}


def _in_words(request: Request, names: Sequence[str]) -> list[str]:
    """ImageNet's ids get the names that CLIP's authors chose, and other WordNet ids their first."""
    chosen = dict(zip(imagenet_classes(), _library(request).IMAGENET_CLASSNAMES, strict=True))
    words = [chosen.get(name) or describe_class(name).replace("_", " ") for name in names]
    if unknown := [word for word in words if re.fullmatch(r"n\d{8}", word)]:
        raise RobenchError(f"robench has no word for the WordNet id {some(unknown)}.\nName that class in words.")
    return words


def _refuse_twins(names: Sequence[str], words: Sequence[str], tokens: Tensor) -> None:
    """Of two classes with the same texts, the second would never be predicted."""
    for same in group_by(range(len(names)), lambda index: tokens[index].numpy().tobytes()).values():
        twins = [names[index] for index in same]
        # CLIP's own names for ImageNet have two such pairs, which published numbers include.
        if len(twins) > 1 and not (
            len({words[index] for index in same}) == 1 and set(twins) <= set(imagenet_classes())
        ):
            raise RobenchError(
                f"The classes {some(twins)} reach the text tower as the same text.\n"
                f"Name them apart, or shorten the `prompt=`: only {tokens.shape[2]} tokens are read."
            )


def _class_embeddings(clip: Any, tokens: Tensor, identity: str, context: Context) -> Tensor:
    """For `tokens` [classes, prompts, length], the mean of each class's embeddings, scaled to length 1 again."""

    def encode(batch_size: int) -> Tensor:
        texts, parts = tokens.flatten(0, 1), []
        with torch.no_grad(), frozen(clip, context.device), progress(len(texts), "prompts", "text") as bar:
            for part in texts.split(batch_size):
                parts.append(clip.encode_text(part.to(context.device), normalize=True).cpu())
                bar.update(len(part))
        return F.normalize(torch.cat(parts).unflatten(0, tokens.shape[:2]).mean(dim=1), dim=1)

    def write(path: Path) -> None:
        safetensors.torch.save_file({"classes": halving_batches(encode, TEXTS_AT_ONCE)}, path)

    if context.cache is None:
        return halving_batches(encode, TEXTS_AT_ONCE)
    return safetensors.torch.load_file(cached(context.cache / f"{identity}.prompts", write))["classes"]


# The network


def _library(request: Request) -> ModuleType:
    try:
        import open_clip
    except ImportError as error:
        raise RobenchError(f"{request.model} needs open_clip: pip install 'robench[open_clip]'") from error
    return open_clip


def _load_clip(request: Request) -> tuple[Model, Any]:
    """Return both towers as a `Model`, and their tokenizer."""
    open_clip, place, checkpoint = _library(request), request.model.removeprefix(PREFIX), request.checkpoint
    if (folder := Path(place).expanduser()).is_dir():
        name = f"local-dir:{folder}"
    elif re.fullmatch(r"\w[\w.-]*/[\w.-]+", place):
        name = f"hf-hub:{place}"
    else:
        raise RobenchError(
            f"'{place}' is no folder, and no name on the Hugging Face hub.\n"
            "Write it as in open_clip/timm/vit_base_patch32_clip_224.openai, or open_clip/./FOLDER."
        )
    # A tower's own weights have no such prefix, and `unwrapped` takes off one that all share.
    is_whole = checkpoint is not None and any(key.startswith("visual.") for key in checkpoint.unwrapped)
    try:
        with torch.random.fork_rng(devices=[]), _without_warnings() if is_whole else nullcontext():
            clip = open_clip.create_model(
                name, load_weights=not is_whole, require_pretrained=not is_whole, pretrained_text=False
            )
        config, tokenizer = open_clip.get_model_config(name), open_clip.get_tokenizer(name)
        settings = open_clip.get_model_preprocess_cfg(clip)
    except Exception as error:  # the hub's client raises many kinds
        raise RobenchError(f"Cannot load {request.model}: {first_line(error)[:300]}") from error
    stored = checkpoint.load_into(clip if is_whole else clip.visual) if checkpoint else {}
    weights = f"those of {place}"
    if checkpoint:
        weights = checkpoint.source if is_whole else f"{checkpoint.source} for the vision tower, and else {weights}"
    model = Model(
        clip.eval(),
        ModelInfo(request.name, digest=digest(config, settings["fill_color"], tensor_digest(clip.state_dict()))),
        _preprocessing(open_clip, settings).changed(stored),
        weights=weights,
        trained_as_stated=not checkpoint,
        files=files_of_folder(place),
    )
    return model, tokenizer


@contextmanager
def _without_warnings() -> Iterator[None]:
    """open_clip would call the weights random, just before a checkpoint replaces them all."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(before)


@dataclass(frozen=True)
class _Pixels:
    """open_clip's transform, built without normalisation, as a function to bytes."""

    transform: Any

    def __call__(self, image: Image.Image) -> Tensor:
        return to_bytes(self.transform(image))


def _preprocessing(open_clip: ModuleType, settings: dict[str, Any]) -> Preprocessing:
    size = (settings["size"],) * 2 if isinstance(settings["size"], int) else tuple(settings["size"])
    resizing = {key: settings[key] for key in ("resize_mode", "interpolation", "fill_color")}
    transform = open_clip.image_transform(size, is_train=False, mean=(0.0,) * 3, std=(1.0,) * 3, **resizing)
    return Preprocessing(
        size=size,
        crop_pct=1.0,
        crop_mode=CROP_MODES[settings["resize_mode"]],
        interpolation="bilinear" if settings["interpolation"] == "bilinear" else "bicubic",
        mean=settings["mean"],
        std=settings["std"],
        own_crop=OwnCrop(_Pixels(transform), size, 1.0),
    )


SOURCES.add(
    Source(
        "open_clip/ORG/NAME",
        lambda text, _: text.startswith(PREFIX) and ".py:" not in text,
        _load,
        takes_checkpoint=True,
        takes_prompts=True,
        load_backbone=_load_backbone,
        moved=partial(hub_or_folder, PREFIX),
    )
)
