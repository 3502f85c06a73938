"""A named data set: its classes and its splits."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from robench.core.errors import RobenchError
from robench.data.images import ImageSet


class DataSet(ABC):
    name: str
    """The name that its runs and results are filed under."""
    argument: str | None = None
    """The name or path that opens it again."""
    tinted: bool = False
    """Whether the training images are tinted already."""
    attack_limit: int | None = None
    """How many images to attack when the user does not say."""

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
            self._opened[split] = self._open(split)
        return self._opened[split]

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
