"""Data that a Python caller passes in: a Dataset, or a pair of tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from robench.core.errors import RobenchError
from robench.data.dataset import DataSet
from robench.data.decoding import to_rgb
from robench.data.images import ImageSet

ROUNDING = 1e-5


class ItemReader:
    def __init__(self, items: Any) -> None:
        self.items = items

    def read(self, source: int) -> Image.Image | Tensor:
        image = self.items[source][0]
        return to_rgb(image) if isinstance(image, Image.Image) else checked_pixels(torch.as_tensor(image))

    def content(self, source: int) -> bytes:
        pixels = np.asarray(self.read(source))
        return f"{pixels.shape}{pixels.dtype}".encode() + pixels.tobytes()


def checked_pixels(image: Tensor) -> Tensor:
    if image.ndim != 3 or image.shape[0] != 3:
        raise RobenchError(f"Images must have the shape [3, height, width], not {list(image.shape)}.")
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

    def _open(self, split: str) -> ImageSet:
        count = len(self._items)
        if not count:
            raise RobenchError("The data has no images.")
        # A Dataset's `targets` may predate its target_transform, so the items themselves are asked.
        labels = np.array([np.asarray(torch.as_tensor(self._label(index)).cpu()) for index in range(count)])
        if labels.ndim != 1 or (labels != labels.round()).any() or labels.min() < 0:
            raise RobenchError("Labels must be class indices from 0, one per image, and not one-hot.")
        labels = labels.astype(np.int64)
        base = self._items
        while isinstance(base, torch.utils.data.Subset):
            base = base.dataset
        names = [str(name) for name in getattr(base, "wnids", None) or getattr(base, "classes", ())]
        named = len(set(names)) == len(names) > labels.max() and not getattr(base, "target_transform", None)
        # Names let a subset's labels be matched to a model's outputs, or be refused if they cannot.
        if named and not all(name.isdecimal() for name in names):
            classes, indexed = tuple(names), False
        else:
            present, labels = np.unique(labels, return_inverse=True)
            classes, indexed = tuple(map(str, present)), True
        return ImageSet([*map(str, range(count))], labels, classes, range(count), ItemReader(self._items), indexed)

    def _label(self, index: int) -> Any:
        item = self._items[index]
        if not isinstance(item, tuple | list) or len(item) < 2 or isinstance(item[1], str):
            raise RobenchError("Each item of the data must be a pair of an image and a class index.")
        return item[1]
