"""Turning a DataLoader into the Dataset behind it, so that its batch size and its shuffling make no difference."""

from collections.abc import Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Subset, default_collate

from robench.core.errors import RobenchError
from robench.core.user_code import blamed_on
from robench.data.items import ROUNDING, as_pair
from robench.runtime.seeds import seeded

LABELS_COMPARED = 64
"""On this many items, a collate function must leave the labels alone for the Dataset's class names to hold."""
ITEMS_BATCHED = 8
"""This many items are collated both together and alone, to see whether that makes a difference."""


def is_plain_loader(data: object) -> bool:
    """Whether `data` is a DataLoader that only batches the items of an indexable Dataset."""
    return (
        isinstance(data, DataLoader)
        and type(data).__iter__ is DataLoader.__iter__  # a subclass may change the batches
        and data.batch_sampler is not None  # without one, the Dataset's items may be batches
        and isinstance(data.dataset, Sized)
        and not isinstance(data.dataset, IterableDataset)
    )


def dataset_of(loader: DataLoader) -> Any:
    """The items that a plain loader's sampler draws, in the Dataset's order, as its collate function leaves them.

    With `drop_last`, the items of the last batch are still included. If the collate function makes an image depend
    on the others in its batch, no such Dataset exists, and the loader itself is returned.
    """
    dataset: Any = loader.dataset
    indices = _sampled_indices(loader)
    if indices != list(range(len(dataset))):
        dataset = Subset(dataset, indices)
    if loader.collate_fn is default_collate:
        return dataset
    collated = Collated(dataset, loader.collate_fn)
    return collated if collated.ignores_batch_mates() else loader


def _sampled_indices(loader: DataLoader) -> list[int]:
    sampler = getattr(loader.batch_sampler, "sampler", None)
    name = type(loader.batch_sampler if sampler is None else sampler).__name__
    if isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
        raise RobenchError(
            "The DataLoader has a DistributedSampler, which gives each rank only a part of the images.\n"
            "Pass loader.dataset instead. With shard=True on every rank, robench shares the work itself."
        )

    def one_epoch(seed: int) -> list[int]:
        with seeded(seed, torch.device("cpu")), blamed_on("The DataLoader's sampler"):
            if loader.batch_size is not None:
                return sorted(map(int, loader.sampler))
            return sorted(int(index) for batch in loader.batch_sampler or () for index in batch)

    indices = one_epoch(seed=0)
    if len(set(indices)) < len(indices) or one_epoch(seed=1) != indices:
        raise RobenchError(
            f"The DataLoader's {name} repeats images, or draws other ones in each epoch.\n"
            "Pass loader.dataset, or a Subset of it. `limit=` takes a sample that can be repeated."
        )
    return indices


class Collated(Dataset):
    """A Dataset whose items each go through a user's collate function, as a batch of one."""

    def __init__(self, dataset: Any, collate: Any) -> None:
        self.dataset = dataset
        self._collate = collate

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        images, labels = as_pair(self._collate([self.dataset[index]]))
        if len(images) != 1 or len(labels) != 1:
            raise RobenchError("The DataLoader's collate_fn must return a batch of images and a batch of labels.")
        return images[0], labels[0]

    def ignores_batch_mates(self) -> bool:
        """Whether some evenly spaced items come out the same in one batch as they do alone."""
        indices = sorted(set(np.linspace(0, len(self) - 1, min(len(self), ITEMS_BATCHED)).astype(int).tolist()))
        if len(indices) < 2:
            return True
        with seeded(0, torch.device("cpu")), blamed_on("The DataLoader's collate_fn"):
            items = [self.dataset[index] for index in indices]
            images, _ = as_pair(self._collate(items))
            alone = [as_pair(self._collate([item]))[0][0] for item in items]
        return len(images) == len(alone) and all(map(_same_pixels, images, alone))

    def keeps_labels(self) -> bool:
        """Whether the labels are still the Dataset's own, judged from some evenly spaced items."""
        for index in set(np.linspace(0, len(self) - 1, LABELS_COMPARED).astype(int).tolist()):
            item = self.dataset[index]
            if not isinstance(item, tuple | list) or not np.array_equal(item[1], int(self[index][1])):
                return False
        return True


def _same_pixels(first: Any, second: Any) -> bool:
    first, second = (np.asarray(each.detach().cpu() if isinstance(each, Tensor) else each) for each in (first, second))
    return first.shape == second.shape and np.allclose(first, second, rtol=0, atol=ROUNDING)
