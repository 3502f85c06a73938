"""Augmented training batches. Each is a function of the seed, epoch and step, which is what makes resuming exact."""

from collections.abc import Generator
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from timm.data import Mixup
from timm.data.random_erasing import RandomErasing
from torch import Tensor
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
from robench.training.augmentation import Augmentation, Decoded
from robench.training.method import METHODS
from robench.training.recipe import Recipe


class Feed:
    def __init__(self, images: ImageSet, recipe: Recipe, preprocessing: Preprocessing, seed: int, tinted: bool) -> None:
        self.images, self.recipe, self.preprocessing, self.seed, self.tinted = (
            images,
            recipe,
            preprocessing,
            seed,
            tinted,
        )
        if tinted and preprocessing.grey:
            raise RobenchError("A tint is a colour, which a network with one input channel cannot see.")
        self.rank, self.ranks = rank(), world_size()
        self.mixes = recipe.mixup > 0 or recipe.cutmix > 0
        multiple = self.ranks * (2 if self.mixes else 1)  # mixup pairs the images of each process
        if recipe.batch_size % multiple:
            raise RobenchError(f"The recipe's batch_size, {recipe.batch_size}, must be a multiple of {multiple} here.")
        self.batch_size = min(recipe.batch_size, len(images) // multiple * multiple)
        if self.batch_size < 2:
            raise RobenchError(f"{len(images)} training images are too few for a batch.")
        self.steps = len(images) // self.batch_size
        self._latest_order: dict[int, np.ndarray] = {}
        self.augment, self.method = Augmentation(recipe, preprocessing), METHODS[recipe.method]
        self.redraws = self.method.redrawn(recipe)
        self.channels = 1 if preprocessing.grey else 3

    def order(self, epoch: int) -> np.ndarray:
        """This process's image indices, as [steps, its share of the batch]."""
        if epoch not in self._latest_order:
            shuffled = np.random.default_rng(derive_seed(self.seed, "order", epoch)).permutation(len(self.images))
            repeated = shuffled.repeat(self.recipe.repeated_augmentation)[: self.steps * self.batch_size]
            self._latest_order = {epoch: repeated.reshape(self.steps, self.ranks, -1)[:, self.rank]}
        return self._latest_order[epoch]

    def load(self, number: int) -> Tensor:
        """A worker's part of that step. Where the method has several versions of an image, they are a second axis."""
        epoch, step = divmod(number, self.steps)
        indices = self.order(epoch)[step].tolist()
        read = lru_cache(1)(self._read)  # the repeats of an image follow one another
        pixels = torch.empty(len(indices), 1 + len(self.redraws), *self.preprocessing.size, 3, dtype=torch.uint8)
        with seeded(0, torch.device("cpu")):
            for position, (index, row) in enumerate(
                zip(indices, pixels.numpy(), strict=True), self.rank * len(indices)
            ):
                image = read(index)
                seed_host(derive_seed(self.seed, "augment", epoch, step, position))
                row[0] = picture = self.augment(image)
                for version, redraw in zip(row[1:], self.redraws, strict=True):
                    version[:] = redraw(picture)
        return pixels.permute(0, 1, 4, 2, 3)[:, :, : self.channels].squeeze(1)

    def _read(self, index: int) -> Decoded:
        return Decoded(self._picture(self.images, index))

    def _picture(self, images: ImageSet, index: int) -> Image.Image:
        picture = images.picture(index)
        return (
            tint(picture, images.labels[index], len(images.classes), self.recipe.tint_strength)
            if self.tinted
            else picture
        )

    def unaugmented(self, images: ImageSet) -> Tensor:
        """As a measurement would crop them, but with the tint."""
        first = images.read(0)
        crop = pil_to_tensor if isinstance(first, Tensor) else self.preprocessing.crop
        channels = len(first) if isinstance(first, Tensor) and not self.tinted else 3
        return torch.stack(
            [crop(self._picture(images, index))[: min(channels, self.channels)] for index in range(len(images))]
        )

    def batches(self, first_epoch: int, runtime: Runtime) -> Generator[tuple[Tensor, Tensor], None, None]:
        """Normalised images and soft targets, to the end of training, so that the workers never start over.

        Normalisation, erasing and mixup run on the device.
        """
        recipe, device, classes = self.recipe, runtime.device, len(self.images.classes)
        mean, std = (
            torch.tensor(v[: self.channels], device=device).view(-1, 1, 1)
            for v in (self.preprocessing.mean, self.preprocessing.std)
        )
        erase = RandomErasing(recipe.random_erasing, mode="pixel", device=device)
        mix = Mixup(recipe.mixup, recipe.cutmix, label_smoothing=recipe.label_smoothing, num_classes=classes)
        numbers = range(first_epoch * self.steps, recipe.epochs * self.steps)
        for number, pixels in zip(numbers, on_device(self.load, numbers, runtime), strict=True):
            epoch, step = divmod(number, self.steps)
            if step == 0:
                labels = torch.from_numpy(self.images.labels[self.order(epoch)]).to(device)
            images = (to_unit(pixels) - mean) / std
            with seeded(derive_seed(self.seed, "mix", epoch, step, self.rank), device):
                if recipe.random_erasing:
                    images = erase(images)
                if self.mixes:
                    images, targets = mix(images, labels[step])
                else:
                    one_hot = F.one_hot(labels[step], classes)
                    targets = one_hot * (1 - recipe.label_smoothing) + recipe.label_smoothing / classes
            yield images, targets
