"""Making an iterable of images indexable, by reading it into a temporary file."""

import hashlib
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from robench.core.errors import RobenchError
from robench.core.progress import progress
from robench.core.user_code import blamed_on
from robench.data.items import as_pair, checked_image, image_bytes, is_batch, random_data_error
from robench.runtime.seeds import seeded

MIN_IMAGES_TO_JUDGE_REPEATS = 2000
"""From this many images on, a stream that has given each image twice is refused at once, since it may never end."""


@dataclass(frozen=True)
class _StoredImage:
    """One image of the stream, and where its pixels lie in the temporary file."""

    checksum: bytes
    """Of the pixels and the label."""
    label: Any
    start: int
    shape: tuple[int, ...]
    dtype: np.dtype
    is_pil: bool


class StoredStream:
    """The items of an iterable, as an indexable Dataset. The iterable gives (image, label) pairs, or batches of them.

    It is read twice, unless it is an iterator, which cannot be. The images keep their order if it is the same both
    times. Otherwise they are sorted by their content, so that shuffling makes no difference.
    """

    def __init__(self, stream: Iterable[Any]) -> None:
        self.dataset = stream
        with tempfile.TemporaryFile() as file:
            self._images = self._store(file)
            file.flush()
            self._pixels = np.memmap(file, mode="r")  # the mapping outlives the file's name and handle

        if not isinstance(stream, Iterator):
            first = [image.checksum for image in self._images]
            second = [checksum for _, _, checksum in self._read(seed=1)]
            if sorted(first) != sorted(second):
                raise random_data_error(stream, other_cause=", or it is shuffled and drops its last batch")
            if first == second:
                return
        self._images.sort(key=lambda image: image.checksum)

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, index: int) -> tuple[Image.Image | Tensor, Any]:
        stored = self._images[index]
        pixels = np.ndarray(stored.shape, stored.dtype, self._pixels, stored.start).copy()
        return Image.fromarray(pixels) if stored.is_pil else torch.from_numpy(pixels), stored.label

    def _store(self, file: Any) -> list[_StoredImage]:
        """Write every image's pixels to `file`."""
        room = shutil.disk_usage(tempfile.gettempdir()).free / 2
        images: list[_StoredImage] = []
        distinct = set()
        for image, label, checksum in self._read(seed=0):
            pixels = np.asarray(image)
            is_pil = isinstance(image, Image.Image)
            images.append(_StoredImage(checksum, label, file.tell(), pixels.shape, pixels.dtype, is_pil))
            distinct.add(checksum)
            if file.tell() + pixels.nbytes > room:
                raise RobenchError(
                    f"After {len(images):,} images, the data fills half of the free space in {tempfile.gettempdir()}.\n"
                    "If it has no end, pass a finite part of it. Otherwise set TMPDIR to a larger disk."
                )
            file.write(pixels.tobytes())
            if len(images) >= max(MIN_IMAGES_TO_JUDGE_REPEATS, 2 * len(distinct)):
                break
        if not images:
            used_up = " An iterator can be read only once." if isinstance(self.dataset, Iterator) else ""
            raise RobenchError(f"The data has no images.{used_up}")
        if len(images) >= 2 * len(distinct):
            raise RobenchError(
                f"The data repeats itself: of {len(images):,} images, only {len(distinct):,} differ.\n"
                "Each worker of a DataLoader reads all of an IterableDataset, unless it is sharded. Pass one epoch of "
                "the data, with num_workers=0."
            )
        return images

    def _read(self, seed: int) -> Iterator[tuple[Image.Image | Tensor, Any, bytes]]:
        """Iterate the stream once under `seed`, and yield each image with its label and their checksum."""
        with seeded(seed, torch.device("cpu")), progress(None, "reading", "image") as bar, blamed_on("The data"):
            for item in self.dataset:
                for image, label in _unbatched(*as_pair(item)):
                    image = checked_image(image, self.dataset)
                    label = torch.as_tensor(label).tolist()
                    yield image, label, hashlib.sha256(image_bytes(image) + repr(label).encode()).digest()
                    bar.update()


def _unbatched(images: Any, labels: Any) -> Iterable[tuple[Any, Any]]:
    """The pairs of a batch, or the one pair of a single image."""
    if not is_batch(images):
        return [(images, labels)]
    if len(images) != len(labels):
        raise RobenchError(f"A batch of the data has {len(images)} images but {len(labels)} labels.")
    if isinstance(images, Tensor):  # one copy from a GPU, and not one for each image
        images = images.detach().cpu()
        labels = torch.as_tensor(labels).cpu()
    return zip(images, labels, strict=True)
