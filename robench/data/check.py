"""`robench data check`: class counts, unreadable files and duplicates across splits."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from robench.data.dataset import DataSet
from robench.data.decoding import UnreadableImage


@dataclass(frozen=True)
class Findings:
    """What `check` found."""

    counts: pd.DataFrame
    """Images per class (rows) and split (columns)."""
    unreadable: list[UnreadableImage]
    in_both_splits: list[tuple[str, str]]
    """Training and validation files with the same bytes."""


def check(dataset: DataSet) -> Findings:
    """Read every image of a data set, as `robench data check` does.

    Args:
        dataset: What `open_data` returned.

    Returns:
        The number of images in each class and split, the unreadable images, and those that are in both splits.

    Example:
        >>> import numpy as np
        >>> from robench.core.workspace import Workspace
        >>> from robench.data.check import check
        >>> from robench.data.named_sets import open_data
        >>> np.savez("toy.npz", images=np.zeros((6, 32, 32, 3), dtype=np.uint8), labels=np.arange(6) % 2)
        >>> found = check(open_data("toy.npz", Workspace.at(".")))
        >>> found.counts["val"].tolist(), found.unreadable
        ([3, 3], [])
    """
    counts = {}
    unreadable: list[UnreadableImage] = []
    by_checksum: dict[str, dict[str, list[str]]] = {"train": {}, "val": {}}
    for split in dataset.splits:
        images = dataset.as_listed(split)
        counts[split] = pd.Series(np.bincount(images.labels, minlength=len(images.classes)), index=images.classes)
        bad = images.unreadable()
        unreadable += bad.values()
        if split in by_checksum and {"train", "val"} <= set(dataset.splits):
            readable = images.take([index for index in range(len(images)) if index not in bad])
            for source, checksum in zip(readable.sources, readable.checksums(), strict=True):
                by_checksum[split].setdefault(checksum, []).append(str(source))
    shared = [
        (training, validation)
        for checksum, sources in by_checksum["val"].items()
        for validation in sources
        for training in by_checksum["train"].get(checksum, [])
    ]
    return Findings(pd.DataFrame(counts).fillna(0).astype(int), unreadable, shared)
