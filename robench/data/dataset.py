"""The base classes of a data set: its name, its classes and its splits."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from robench.core.errors import RobenchError
from robench.data.bit_depth import check_bit_depth
from robench.data.images import ImageSet
from robench.data.training_copies import is_standard, without_training_copies


class DataSet(ABC):
    """A data set with one or more splits. A layout subclasses it, and defines `splits` and `_open`."""

    name: str
    """The name under which its runs and results are stored."""
    argument: str | None = None
    """The `--data` argument that opens it again. None for data that was passed as a Python object."""
    tinted: bool = False
    """Whether the training images are tinted already."""
    attack_limit: int | None = None
    """The default number of images to attack, if it is not all of them."""
    cache: Path | None = None
    """The workspace's cache folder. It is set only for data that is read from files."""
    is_standard: bool = False
    """Whether it is a published set as its authors released it. Such a set keeps its duplicate images."""

    @property
    @abstractmethod
    def splits(self) -> Sequence[str]:
        """The names of the splits that exist, usually "train" and "val"."""

    @abstractmethod
    def _open(self, split: str) -> ImageSet:
        """List the images of one split."""

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names, in the order of the labels."""
        return self.split(self.splits[0]).classes

    @property
    def in_memory(self) -> bool:
        """Whether the images are in memory already.

        Loader workers would then gain nothing, and a forked one could not read a GPU's memory.
        """
        return False

    def default_recipe(self) -> str | None:
        """The training recipe that suits this data, or None to use the model's default."""
        return None

    def paths(self, split: str) -> Sequence[Path]:
        """The files and folders that hold the split's images and labels."""
        return []

    def split(self, split: str) -> ImageSet:
        """The images of a split. Copies of training images are left out of "val"."""
        if split not in self.splits:
            raise RobenchError(f"{self.name} has no {split} split. Lay it out as train/CLASS/... and val/CLASS/...")
        if split not in self._opened:
            images = self.as_listed(split)
            self._opened[split] = self._without_training_copies(images) if split == "val" else images
        return self._opened[split]

    def as_listed(self, split: str) -> ImageSet:
        """All images of a split, including any that are copies of training images."""
        if split not in self._listed:
            self._listed[split] = self._open(split)
            check_bit_depth(self._listed[split], self.name)
        return self._listed[split]

    def _without_training_copies(self, images: ImageSet) -> ImageSet:
        if self.cache is None or "train" not in self.splits or self.is_standard or is_standard(images):
            return images
        return without_training_copies(images, self.split("train"), self.name, self.cache)

    @cached_property
    def _listed(self) -> dict[str, ImageSet]:
        return {}

    @cached_property
    def _opened(self) -> dict[str, ImageSet]:
        return {}


class CorruptedSet(DataSet):
    """A data set of images that are corrupted already, with one split for each `corruption/severity`."""

    flavor: str

    def split(self, split: str) -> ImageSet:
        if split not in self.splits:
            raise RobenchError(
                f"This folder holds corrupted images only, and no '{split}'. It suits `robench corrupt`."
            )
        return self._open(split)

    def as_listed(self, split: str) -> ImageSet:
        return self.split(split)
