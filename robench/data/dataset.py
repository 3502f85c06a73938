"""A named data set: its classes and its splits."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from robench.core.errors import RobenchError
from robench.data.bit_depth import check_bit_depth
from robench.data.images import ImageSet
from robench.data.training_copies import is_standard, without_training_copies


class DataSet(ABC):
    name: str
    """The name that its runs and results are filed under."""
    argument: str | None = None
    """The name or path that opens it again."""
    tinted: bool = False
    """Whether the training images are tinted already."""
    attack_limit: int | None = None
    """How many images to attack when the user does not say."""
    cache: Path | None = None
    """For data that is read from files."""
    is_standard: bool = False
    """Whether it is a published set as its authors released it."""

    @property
    @abstractmethod
    def splits(self) -> Sequence[str]: ...

    @abstractmethod
    def _open(self, split: str) -> ImageSet: ...

    @property
    def classes(self) -> tuple[str, ...]:
        return self.split(self.splits[0]).classes

    @property
    def in_memory(self) -> bool:
        """Then workers gain nothing, and a forked one could not read a GPU's memory."""
        return False

    def default_recipe(self) -> str | None:
        """Where the data calls for another than the model's own."""
        return None

    def paths(self, split: str) -> Sequence[Path]:
        """The files and folders that hold the split's images and labels."""
        return []

    def split(self, split: str) -> ImageSet:
        if split not in self.splits:
            raise RobenchError(f"{self.name} has no {split} split. Lay it out as train/CLASS/... and val/CLASS/...")
        if split not in self._opened:
            self._opened[split] = self._held_out(self.as_listed(split)) if split == "val" else self.as_listed(split)
        return self._opened[split]

    def as_listed(self, split: str) -> ImageSet:
        """Even with images that are in another split too."""
        if split not in self._listed:
            self._listed[split] = self._open(split)
            check_bit_depth(self._listed[split], self.name)
        return self._listed[split]

    def _held_out(self, images: ImageSet) -> ImageSet:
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
    """Images that are corrupted already. Each cell is a split called `corruption/severity`."""

    flavor: str

    def split(self, split: str) -> ImageSet:
        if split not in self.splits:
            raise RobenchError(
                f"This folder holds corrupted images only, and no '{split}'. It suits `robench corrupt`."
            )
        return self._open(split)

    def as_listed(self, split: str) -> ImageSet:
        return self.split(split)
