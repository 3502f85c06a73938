"""Data that a Python caller passes in: a pair of tensors, a Dataset, a DataLoader or another iterable."""

from collections.abc import Iterable, Sized
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    IterableDataset,
    Subset,
    TensorDataset,
    default_collate,
    default_convert,
)
from torchvision.datasets import DatasetFolder

from robench.core.errors import RobenchError
from robench.core.progress import progress
from robench.core.user_code import blamed_on
from robench.data.data_loaders import Collated, dataset_of, is_plain_loader
from robench.data.dataset import DataSet
from robench.data.images import ImageSet
from robench.data.items import as_pair, checked_image, checked_label, image_bytes, is_batch, random_data_error
from robench.data.spelling import refuse_lookalike_names
from robench.data.streams import StoredStream
from robench.runtime.seeds import generator_states, seeded

REREAD_ITEMS = 64
"""This many items are read twice, to detect random augmentation. A random flip escapes with probability 2 ** -64."""
REREAD_ITEMS_IF_DRAWING = 2000
"""And this many, if reading draws random numbers. A step that is taken on one image in 100 then shows too."""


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
            _refuse_random_items(self._items)
        labels = self._labels()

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

    def _labels(self) -> np.ndarray:
        """Each item's label. A Dataset's `targets` may not reflect its `__getitem__`, so the items are read."""
        labels = _labels_of_image_folder(self._items)
        if labels is None:
            labels = []
            with progress(len(self._items), "reading labels", "image") as bar:
                for index in range(len(self._items)):
                    labels.append(_label_of(self._items, index))
                    bar.update()
        return np.array([checked_label(label) for label in labels], dtype=np.int64)

    def _class_names(self) -> list[str]:
        """The class names in the order of the labels, or an empty list if only the labels are known."""
        base = self._items
        while isinstance(base, Subset | ConcatDataset | Collated | StoredStream | DataLoader):
            if isinstance(base, Collated) and not base.keeps_labels():
                return []
            if isinstance(base, DataLoader) and base.collate_fn not in (default_collate, default_convert):
                return []  # it may have changed the labels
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


def _label_of(items: Any, index: int) -> Any:
    with blamed_on(f"Item {index} of the data"):
        return torch.as_tensor(as_pair(items[index])[1]).tolist()


def _labels_of_image_folder(items: Any) -> list[Any] | None:
    """The labels of torchvision's ImageFolder, or of a Subset of it, without decoding an image. Else None."""
    if type(items) is Subset:
        labels = _labels_of_image_folder(items.dataset)
        return None if labels is None else [labels[index] for index in items.indices]
    if type(items).__getitem__ is not DatasetFolder.__getitem__ or items.target_transform is not None:
        return None
    return [torch.as_tensor(label).tolist() for _, label in items.samples[: len(items)]]


def _refuse_random_items(items: Any) -> None:
    """Read some items twice, under different seeds, and refuse the data if their pixels or labels differ."""
    cpu = torch.device("cpu")

    def read(count: int, seed: int) -> tuple[list[int], list[Any], bool]:
        """Checksums and labels of so many evenly spaced items, and whether reading them drew random numbers."""
        with seeded(seed, cpu):
            before = generator_states(cpu)
            checksums, labels = [], []
            for index in np.linspace(0, len(items) - 1, count).astype(int).tolist():
                with blamed_on(f"Item {index} of the data"):
                    image, label = as_pair(items[index])
                    checksums.append(hash(image_bytes(checked_image(image, items))))
                    labels.append(torch.as_tensor(label).tolist())
            return checksums, labels, generator_states(cpu) != before

    for count in (REREAD_ITEMS, REREAD_ITEMS_IF_DRAWING):
        first_images, first_labels, has_drawn = read(count, seed=0)
        second_images, second_labels, _ = read(count, seed=1)
        if first_images != second_images:
            raise random_data_error(items)
        if first_labels != second_labels:
            raise RobenchError(
                "The data gives other labels each time it is read, as with label noise.\n"
                "A result on them could not be repeated or compared. Use the true labels."
            )
        if not has_drawn:
            return


def _indexable(data: Any) -> Any:
    """Return `data` as something with a length whose items are (image, label) pairs."""
    if is_plain_loader(data):
        data = dataset_of(data)
    # What `iter(loader)` gives cannot be read again, but the Dataset behind it can.
    if getattr(data, "_collate_fn", None) is default_collate and _is_indexable(getattr(data, "_dataset", None)):
        _refuse_random_items(data._dataset)
    if isinstance(data, tuple | list) and len(data) == 2 and getattr(data[0], "ndim", 0) > 0:
        if len(data[0]) != len(data[1]):
            raise RobenchError(f"There are {len(data[0])} images but {len(data[1])} labels.")
        data = TensorDataset(torch.as_tensor(data[0]), torch.as_tensor(data[1]))
    if type(data) is TensorDataset:  # one copy from a GPU, and not one for each image
        return TensorDataset(*(tensor.detach().cpu() for tensor in data.tensors))
    if isinstance(data, list | tuple) and data and is_batch(as_pair(data[0])[0]):
        return StoredStream(data)
    if _is_indexable(data):
        return data
    if isinstance(data, Iterable):
        return StoredStream(data)
    raise RobenchError(
        f"The data cannot be of type {type(data).__name__}. "
        "Pass a name, a path, (images, labels), a Dataset or a DataLoader."
    )


def _is_indexable(data: Any) -> bool:
    return isinstance(data, Sized) and hasattr(data, "__getitem__") and not isinstance(data, IterableDataset)
