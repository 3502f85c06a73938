"""Data that a Python caller passes in: a Dataset, or a pair of tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from robench.core.errors import RobenchError
from robench.core.user_code import blamed_on
from robench.data.dataset import DataSet
from robench.data.decoding import to_rgb
from robench.data.images import ImageSet
from robench.data.spelling import refuse_lookalike_names

ROUNDING = 1e-5


class ItemReader:
    def __init__(self, items: Any) -> None:
        self.items = items

    def read(self, source: int) -> Image.Image | Tensor:
        with blamed_on(f"Item {source} of the data"):
            image = self.items[source][0]
        return to_rgb(image) if isinstance(image, Image.Image) else checked_pixels(torch.as_tensor(image))

    def content(self, source: int) -> bytes:
        pixels = np.asarray(self.read(source))
        return f"{pixels.shape}{pixels.dtype}".encode() + pixels.tobytes()


def checked_pixels(image: Tensor) -> Tensor:
    if image.ndim != 3 or image.shape[0] not in (1, 3):
        raise RobenchError(f"Images must have the shape [3 or 1, height, width], not {list(image.shape)}.")
    image = image.detach().cpu()
    if image.dtype == torch.uint8:
        return image
    low, high = image.min().item(), image.max().item()
    if not (low >= -ROUNDING and high <= 1 + ROUNDING):
        raise RobenchError(
            f"Pixels must lie in [0, 1] or be uint8, but these span [{low:.3g}, {high:.3g}]. "
            "If they are normalised, pass plain pixels, and give mean= and std= instead."
        )
    return image.float().clamp(0, 1)


class MemorySet(DataSet):
    def __init__(self, data: Dataset | Sequence[Any]) -> None:
        if isinstance(data, tuple | list) and len(data) == 2 and getattr(data[0], "ndim", 0) > 0:
            if len(data[0]) != len(data[1]):
                raise RobenchError(f"There are {len(data[0])} images but {len(data[1])} labels.")
            data = TensorDataset(torch.as_tensor(data[0]), torch.as_tensor(data[1]))
        if type(data) is TensorDataset:  # in one copy from a GPU, and not in one for each image
            data = TensorDataset(*(tensor.detach().cpu() for tensor in data.tensors))
        if isinstance(data, DataLoader | IterableDataset) or not hasattr(data, "__len__"):
            raise RobenchError(
                f"A {type(data).__name__} cannot be indexed. Pass a name, a path, a Dataset (such as loader.dataset), "
                "or (images, labels)."
            )
        self.name = "tensors" if isinstance(data, TensorDataset) else type(data).__name__
        self._items: Any = data

    @property
    def splits(self) -> list[str]:
        return ["val"]

    @property
    def _base(self) -> Any:
        base = self._items
        while isinstance(base, Subset):
            base = base.dataset
        return base

    @property
    def in_memory(self) -> bool:
        if isinstance(self._base, TensorDataset | list):
            return True
        with blamed_on("Item 0 of the data"):
            return any(isinstance(part, Tensor) and not part.is_cpu for part in self._items[0])

    def _open(self, split: str) -> ImageSet:
        count = len(self._items)
        if not count:
            raise RobenchError("The data has no images.")
        # A Dataset's `targets` may predate its target_transform, so the items themselves are asked.
        labels = np.array([np.asarray(torch.as_tensor(self._label(index)).cpu()) for index in range(count)])
        if labels.ndim != 1 or (labels != labels.round()).any() or labels.min() < 0:
            raise RobenchError("Labels must be class indices from 0, one per image, and not one-hot.")
        labels = labels.astype(np.int64)
        # Names go through the same check against a model's outputs as those of folders do.
        names = self._class_names()
        if named := len(names) > labels.max():
            refuse_lookalike_names(names, f"This {self.name}")
            classes, indexed = tuple(names), names == [str(index) for index in range(len(names))]
        else:
            present, labels = np.unique(labels, return_inverse=True)
            classes, indexed = tuple(map(str, present)), True
        return ImageSet(
            [*map(str, range(count))],
            labels,
            classes,
            range(count),
            ItemReader(self._items),
            indexed,
            all_classes=bool(named),
            thread_safe=type(self._base) in (TensorDataset, list),
        )

    def _class_names(self) -> list[str]:
        """By index. Empty where the labels are all that is known."""
        base = self._items
        while isinstance(base, Subset | ConcatDataset):
            parts = base.datasets if isinstance(base, ConcatDataset) else [base.dataset]
            if len({tuple(getattr(part, "classes", ())) for part in parts}) > 1:
                raise RobenchError(
                    "The joined data sets have different classes, so their labels mean different things."
                )
            base = parts[0]
        names = [str(name) for name in getattr(base, "wnids", None) or getattr(base, "classes", ())]
        positions = getattr(base, "class_to_idx", None)
        if isinstance(positions, dict) and set(positions) == set(names):
            if sorted(positions.values()) != list(range(len(names))):  # mapped to a model's outputs already
                return []
            names.sort(key=positions.__getitem__)
        return [] if len(set(names)) < len(names) or getattr(base, "target_transform", None) else names

    def _label(self, index: int) -> Any:
        with blamed_on(f"Item {index} of the data"):
            item = self._items[index]
        if not isinstance(item, tuple | list) or len(item) < 2 or isinstance(item[1], str):
            raise RobenchError("Each item of the data must be a pair of an image and a class index.")
        return item[1]
