"""Augmented training batches. Each depends only on the seed, the epoch and the step, so a resumed run is exact."""

from collections.abc import Callable, Generator
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image, ImageOps
from timm.data import Mixup, create_transform
from timm.data.auto_augment import AugMixAugment, augmix_ops
from timm.data.random_erasing import RandomErasing
from torch import Tensor
from torchvision.transforms import Compose, RandomCrop
from torchvision.transforms.functional import pil_to_tensor

from robench.core.errors import RobenchError
from robench.core.hashing import derive_seed
from robench.data.batches import on_device
from robench.data.images import ImageSet
from robench.data.preprocessing import Preprocessing, to_unit
from robench.data.tint import tint
from robench.runtime.devices import Runtime
from robench.runtime.ranks import rank, world_size
from robench.runtime.seeds import seed_host, seeded
from robench.training.recipe import Recipe

AUGMIX_OPERATIONS = [
    *("AutoContrast", "Equalize", "PosterizeIncreasing", "SolarizeIncreasing"),
    *("Rotate", "ShearX", "ShearY", "TranslateXRel", "TranslateYRel"),
]
"""Its paper's nine. timm would add colour, contrast, brightness and sharpness, which overlap with the corruptions."""
AUGMIX_SEVERITY = 3
"""The largest magnitude of an operation, out of 10. It is the paper's."""
MIN_SIDE_FOR_FAST_PATHS = 128
"""On smaller images, Pillow is just as fast."""
SHIFTS: dict[str, dict[str, Any]] = {
    "ShearX": {"vertical": False, "shears": True},
    "ShearY": {"vertical": True, "shears": True},
    "TranslateXRel": {"vertical": False, "shears": False},
    "TranslateYRel": {"vertical": True, "shears": False},
}
"""The RandAugment operations that `shifted` replaces, by timm's names, with its keywords for each."""
CUBIC = np.array([[0, 1, 0, 0], [-1, 0, 1, 0], [2, -2, 1, -1], [-1, 1, -1, 1]], np.float32)
"""Pillow's bicubic kernel for affine transforms.

Row k has the four neighbours' weights for the k-th power of the offset.
"""


class DecodedImage:
    """A PIL image that caches its tensor, since repeated augmentation crops it several times."""

    def __init__(self, picture: Image.Image) -> None:
        self.picture = picture

    @cached_property
    def pixels(self) -> Tensor:
        """The image as uint8 [1, 3, H, W], channels-last."""
        return torch.from_numpy(np.array(self.picture)).permute(2, 0, 1)[None]


class TrainingBatches:
    """The training loader. It shuffles, tints and augments the images, and yields this process's share of a batch."""

    def __init__(self, images: ImageSet, recipe: Recipe, preprocessing: Preprocessing, seed: int, tinted: bool) -> None:
        self.images = images
        self.recipe = recipe
        self.preprocessing = preprocessing
        self.seed = seed
        self.tinted = tinted
        if tinted and preprocessing.grey:
            raise RobenchError("A tint is a colour, which a network with one input channel cannot see.")
        self.rank = rank()
        self.ranks = world_size()
        self.mixes = recipe.mixup > 0 or recipe.cutmix > 0
        multiple = self.ranks * (2 if self.mixes else 1)  # mixup pairs the images of each process
        if recipe.batch_size % multiple:
            raise RobenchError(f"The recipe's batch_size, {recipe.batch_size}, must be a multiple of {multiple} here.")
        self.batch_size = min(recipe.batch_size, len(images) // multiple * multiple)
        if self.batch_size < 2:
            raise RobenchError(f"{len(images)} training images are too few for a batch.")
        self.steps = len(images) // self.batch_size
        self._latest_order: dict[int, np.ndarray] = {}
        self.augment = Augmentation(recipe, preprocessing)
        up_to_the_severity = {"magnitude_std": float("inf"), "translate_pct": 1 / 3}
        mixture = AugMixAugment(augmix_ops(AUGMIX_SEVERITY, up_to_the_severity, AUGMIX_OPERATIONS))
        self.view_transforms = [mixture] * 2 if recipe.augmix else []
        self.channels = 1 if preprocessing.grey else 3

    @cached_property
    def input_channels(self) -> int:
        """The channels that a measurement perturbs. A greyscale array has one, even for a network that takes three."""
        first = self.images.read(0)
        return min(len(first), self.channels) if isinstance(first, Tensor) and not self.tinted else self.channels

    def order(self, epoch: int) -> np.ndarray:
        """This process's image indices in one epoch, as [steps, its share of the batch]."""
        if epoch not in self._latest_order:
            shuffled = np.random.default_rng(derive_seed(self.seed, "order", epoch)).permutation(len(self.images))
            repeated = shuffled.repeat(self.recipe.repeated_augmentation)[: self.steps * self.batch_size]
            self._latest_order = {epoch: repeated.reshape(self.steps, self.ranks, -1)[:, self.rank]}
        return self._latest_order[epoch]

    def load(self, number: int) -> Tensor:
        """Load and augment the images of step `number`, counted from the start of training. It runs in a worker.

        Returns uint8 [B, C, H, W], or [B, views, C, H, W] with AugMix.
        """
        epoch, step = divmod(number, self.steps)
        indices = self.order(epoch)[step].tolist()
        read = lru_cache(1)(self._read)  # the repeats of an image follow one another
        pixels = torch.empty(
            len(indices), 1 + len(self.view_transforms), *self.preprocessing.size, 3, dtype=torch.uint8
        )
        with seeded(0, torch.device("cpu")):
            first_position = self.rank * len(indices)  # in the global batch, so that the ranks change no image's draws
            for position, (index, row) in enumerate(zip(indices, pixels.numpy(), strict=True), first_position):
                image = read(index)
                seed_host(derive_seed(self.seed, "augment", epoch, step, position))
                row[0] = picture = self.augment(image)
                for view, transform in zip(row[1:], self.view_transforms, strict=True):
                    view[:] = transform(picture)
        return pixels.permute(0, 1, 4, 2, 3)[:, :, : self.channels].squeeze(1)

    def _read(self, index: int) -> DecodedImage:
        return DecodedImage(self._picture(self.images, index))

    def _picture(self, images: ImageSet, index: int) -> Image.Image:
        picture = images.picture(index)
        if self.tinted:
            return tint(picture, images.labels[index], len(images.classes), self.recipe.tint_strength)
        return picture

    def unaugmented(self, images: ImageSet) -> Tensor:
        """All of `images` as one uint8 batch, cropped as for evaluation but with the tint."""
        crop = pil_to_tensor if isinstance(images.read(0), Tensor) else self.preprocessing.crop
        return torch.stack([crop(self._picture(images, index))[: self.input_channels] for index in range(len(images))])

    def targets(self, labels: Tensor) -> Tensor:
        """The class indices as they are, or as probabilities if the recipe smooths or mixes labels."""
        smoothing, classes = self.recipe.label_smoothing, len(self.images.classes)
        return F.one_hot(labels, classes) * (1 - smoothing) + smoothing / classes if smoothing or self.mixes else labels

    def iterate(self, first_epoch: int, runtime: Runtime) -> Generator[tuple[Tensor, Tensor], None, None]:
        """Yield normalised images and their `targets` from `first_epoch` to the end of training.

        One iterator serves all epochs, so that the workers start only once. Normalisation, erasing and mixup run on the
        device.
        """
        recipe = self.recipe
        device = runtime.device
        classes = len(self.images.classes)
        mean = torch.tensor(self.preprocessing.mean[: self.channels], device=device).view(-1, 1, 1)
        std = torch.tensor(self.preprocessing.std[: self.channels], device=device).view(-1, 1, 1)
        erase = RandomErasing(recipe.random_erasing, mode="pixel", device=device)
        mix = Mixup(recipe.mixup, recipe.cutmix, label_smoothing=recipe.label_smoothing, num_classes=classes)
        numbers = range(first_epoch * self.steps, recipe.epochs * self.steps)
        for number, pixels in zip(numbers, on_device(self.load, numbers, runtime), strict=True):
            epoch, step = divmod(number, self.steps)
            if step == 0:
                labels = torch.from_numpy(self.images.labels[self.order(epoch)]).long().to(device)
            images = (to_unit(pixels) - mean) / std
            with seeded(derive_seed(self.seed, "mix", epoch, step, self.rank), device):
                if recipe.random_erasing:
                    images = erase(images)
                if self.mixes:
                    images, targets = mix(images, labels[step])
                else:
                    targets = self.targets(labels[step])
                if recipe.noise:  # last, since mixup would average it away. It is not clipped
                    images = images + recipe.noise * torch.randn_like(images[:, : self.input_channels]) / std
            yield images, targets


def timm_steps(recipe: Recipe, preprocessing: Preprocessing) -> list[Callable[[Any], Any]]:
    """The PIL-to-PIL steps of timm's training transform. The first is the random crop."""
    try:
        whole = create_transform(
            (3, *preprocessing.size),
            is_training=True,
            scale=(recipe.min_crop_area, 1.0),
            hflip=recipe.hflip,
            color_jitter=0,
            auto_augment=recipe.auto_augment or None,
            interpolation=recipe.interpolation,
            mean=preprocessing.mean,
            use_prefetcher=True,
        )
    except (AssertionError, ValueError) as error:
        raise RobenchError(f"auto_augment = '{recipe.auto_augment}' is not a policy that timm knows.") from error
    return list(whole.transforms[:-1])


class Augmentation:
    """Applies a recipe's crop, flip and RandAugment to one image: timm's, with faster versions of the slowest steps."""

    def __init__(self, recipe: Recipe, preprocessing: Preprocessing) -> None:
        crop, *self.later_steps = timm_steps(recipe, preprocessing)
        self.crop: Any = crop
        self.interpolation = recipe.interpolation
        large = min(preprocessing.size) >= MIN_SIDE_FOR_FAST_PATHS
        self.crops_in_torch = large and torch.backends.cpu.get_cpu_capability().startswith("AVX")
        if recipe.crop_padding:
            shift = RandomCrop(preprocessing.size, recipe.crop_padding)
            self.crop = Compose([partial(ImageOps.fit, size=preprocessing.size[::-1]), shift])
            self.crops_in_torch = False
        for operation in (each for step in self.later_steps for each in getattr(step, "ops", ())):
            if large and operation.name in SHIFTS and operation.kwargs["resample"] == Image.Resampling.BICUBIC:
                operation.aug_fn = partial(shifted, **SHIFTS[operation.name])

    def __call__(self, source: DecodedImage) -> Image.Image:
        picture = self._cropped(source) if self.crops_in_torch else self.crop(source.picture)
        for step in self.later_steps:
            picture = step(picture)
        return picture

    def _cropped(self, source: DecodedImage) -> Image.Image:
        """timm's random resized crop, done by torch, which has Pillow's filters in vector instructions."""
        top, left, height, width = self.crop.get_params(source.picture, self.crop.scale, self.crop.ratio)
        region = source.pixels[..., top : top + height, left : left + width].contiguous(
            memory_format=torch.channels_last
        )
        resized = F.interpolate(region, self.crop.size, mode=self.interpolation, antialias=True)
        return Image.fromarray(resized[0].permute(1, 2, 0).numpy())


def shifted(
    picture: Image.Image, amount: float, *, vertical: bool, shears: bool, fillcolor: tuple[int, ...], **_: object
) -> Image.Image:
    """A faster version of Pillow's bicubic shear or translation.

    Each line of pixels moves as a whole, so a pixel needs 4 neighbours where a general affine transform reads 16.
    """
    pixels = np.asarray(picture.transpose(Image.Transpose.TRANSPOSE) if vertical else picture)
    lines, length, _channels = pixels.shape
    offsets = amount * (np.arange(lines) + 0.5 if shears else np.full(lines, length))
    whole = np.floor(offsets).astype(int)
    weights = torch.from_numpy(np.vander(offsets - whole, 4, increasing=True).astype(np.float32) @ CUBIC)
    margin = np.abs(whole).max() + 3
    padded = np.hstack([np.tile(pixels[:, :1], (1, margin, 1)), pixels, np.tile(pixels[:, -1:], (1, margin, 1))])
    windows = sliding_window_view(padded.reshape(lines, -1), 3 * (length + 3), axis=1)
    moved = torch.from_numpy(windows[np.arange(lines), 3 * (margin + whole - 1)]).float()
    mixed = moved[:, : 3 * length] * weights[:, :1]
    for tap in (1, 2, 3):
        mixed.addcmul_(moved[:, 3 * tap : 3 * (tap + length)], weights[:, tap, None])
    result = Image.fromarray(mixed.add_(1e-3).clamp_(0, 255).to(torch.uint8).view(pixels.shape).numpy())
    sources = np.arange(length) + 0.5 + offsets[:, None]
    result.paste(fillcolor, mask=Image.fromarray((sources < 0) | (sources >= length)))
    return result.transpose(Image.Transpose.TRANSPOSE) if vertical else result
