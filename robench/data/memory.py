"""Data that a Python caller passes in: a pair of tensors, a Dataset, a DataLoader or another iterable."""

from collections.abc import Iterable, Sized
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, TensorDataset

from robench.core.errors import RobenchError
from robench.core.user_code import blamed_on
from robench.data.data_loaders import Collated, dataset_of, is_plain_loader
from robench.data.dataset import DataSet
from robench.data.images import ImageSet
from robench.data.items import as_pair, checked_image, image_bytes, random_data_error
from robench.data.spelling import refuse_lookalike_names
from robench.data.streams import StoredStream
from robench.runtime.seeds import seeded

REREAD_ITEMS = 64
"""This many items are read twice, to detect random augmentation. A random flip escapes with probability 2 ** -64."""


class ItemReader:
    """Reads the images of an indexable Dataset."""

    def __init__(self, items: Any) -> None:
        self.items = items

    def read(self, source: int) -> Image.Image | Tensor:
        with blamed_on(f"Item {source} of the data"):
            return checked_image(self.items[source][0], self.items)

    def content(self, source: int) -> bytes:
        return image_bytes(self.read(source))


class MemorySet(DataSet):
    """A data set with one split, "val", made from a Python object."""

    def __init__(self, data: Any) -> None:
        self._items = _indexable(data)
        named_after = data.dataset if isinstance(data, DataLoader) else data
        is_tensors = isinstance(self._items, TensorDataset) or isinstance(named_after, TensorDataset)
        self.name = "tensors" if is_tensors else type(named_after).__name__

    @property
    def splits(self) -> list[str]:
        return ["val"]

    @property
    def _base(self) -> Any:
        """The Dataset that any Subsets are taken from."""
        base = self._items
        while isinstance(base, Subset):
            base = base.dataset
        return base

    @property
    def in_memory(self) -> bool:
        if isinstance(self._base, TensorDataset | StoredStream | list):
            return True
        with blamed_on("Item 0 of the data"):
            return any(isinstance(part, Tensor) and not part.is_cpu for part in self._items[0])

    def _open(self, split: str) -> ImageSet:
        count = len(self._items)
        if not count:
            raise RobenchError("The data has no images.")
        runs_no_user_code = type(self._base) in (TensorDataset, StoredStream, list)
        if not runs_no_user_code:
            self._refuse_random_items()
        # A Dataset's `targets` may not reflect its target_transform, so the labels are read from the items.
        labels = np.array([self._label(index) for index in range(count)])
        if labels.ndim != 1 or (labels != labels.round()).any() or labels.min() < 0:
            raise RobenchError("Labels must be class indices from 0, one per image, and not one-hot.")
        labels = labels.astype(np.int64)

        # Class names, if there are any, are matched to a model's outputs in the same way as folder names are.
        names = self._class_names()
        has_names = bool(len(names) > labels.max())
        if has_names:
            refuse_lookalike_names(names, f"This {self.name}")
            indexed = names == [str(index) for index in range(len(names))]
        else:
            present, labels = np.unique(labels, return_inverse=True)
            names = [str(label) for label in present]
            indexed = True
        return ImageSet(
            ids=[str(index) for index in range(count)],
            labels=labels,
            classes=tuple(names),
            sources=range(count),
            reader=ItemReader(self._items),
            indexed=indexed,
            all_classes=has_names,
            thread_safe=runs_no_user_code,
        )

    def _refuse_random_items(self) -> None:
        """Read some items twice, under different seeds, and refuse the data if their pixels differ."""
        reader = ItemReader(self._items)
        indices = np.linspace(0, len(self._items) - 1, REREAD_ITEMS).astype(int).tolist()
        self._label(0)  # an item that is not a pair gets its own message
        with seeded(0, torch.device("cpu")):
            first = [hash(reader.content(index)) for index in indices]
        with seeded(1, torch.device("cpu")):
            second = [hash(reader.content(index)) for index in indices]
        if first != second:
            raise random_data_error(self._items)

    def _class_names(self) -> list[str]:
        """The class names in the order of the labels, or an empty list if only the labels are known."""
        base = self._items
        while isinstance(base, Subset | ConcatDataset | Collated | StoredStream | DataLoader):
            if isinstance(base, Collated) and not base.keeps_labels():
                return []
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

    def _label(self, index: int) -> np.ndarray:
        with blamed_on(f"Item {index} of the data"):
            _, label = as_pair(self._items[index])
            return np.asarray(torch.as_tensor(label).cpu())


def _indexable(data: Any) -> Any:
    """Return `data` as something with a length whose items are (image, label) pairs."""
    if is_plain_loader(data):
        data = dataset_of(data)
    if isinstance(data, tuple | list) and len(data) == 2 and getattr(data[0], "ndim", 0) > 0:
        if len(data[0]) != len(data[1]):
            raise RobenchError(f"There are {len(data[0])} images but {len(data[1])} labels.")
        data = TensorDataset(torch.as_tensor(data[0]), torch.as_tensor(data[1]))
    if type(data) is TensorDataset:  # one copy from a GPU, and not one for each image
        return TensorDataset(*(tensor.detach().cpu() for tensor in data.tensors))
    if isinstance(data, Sized) and hasattr(data, "__getitem__") and not isinstance(data, IterableDataset):
        return data
    if isinstance(data, Iterable):
        return StoredStream(data)
    raise RobenchError(
        f"A {type(data).__name__} cannot be the data. Pass a name, a path, (images, labels), a Dataset or a DataLoader."
    )
