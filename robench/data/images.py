"""`ImageSet`: a list of labelled images that are read on demand, from files, arrays or memory."""

import hashlib
import logging
import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
from PIL import Image
from torch import Tensor

from robench.core.errors import RobenchError
from robench.core.hashing import digest
from robench.core.progress import progress
from robench.data.decoding import UnreadableImage, check_file_size, decode
from robench.data.preprocessing import as_picture
from robench.runtime.cores import cpu_count

log = logging.getLogger(__name__)

CHUNK = 256
"""Images are read in chunks of this many, so that Ctrl-C need not wait for the whole set."""
SIZES_COMPARED = 24
"""The number of images whose size stands for the whole set's."""
MAX_SHARE_OF_OUTLIERS = 0.1
"""A set still has a common size if this share of its images has another."""
LARGE_MAJORITY = 0.7
"""The share of images that `most_have_size` asks for."""
T = TypeVar("T")


class Reader(ABC):
    """Reads images from wherever a data set keeps them."""

    @abstractmethod
    def read(self, source: Any) -> Image.Image | Tensor:
        """Return a PIL image, which is still to be resized and cropped, or a tensor [C, H, W], which is not."""

    @abstractmethod
    def content(self, source: Any) -> bytes:
        """Return bytes that change whenever the image does, for checksums."""

    def map(self, function: Callable[[Image.Image | Tensor], T], sources: Sequence[Any]) -> list[T]:
        """Apply `function` to each image as it is read."""
        return [function(self.read(source)) for source in sources]

    def checksums(self, sources: Sequence[Any]) -> list[str]:
        """The SHA-256 of each image's content."""
        return [hashlib.sha256(self.content(source)).hexdigest() for source in sources]


@dataclass(frozen=True)
class FileReader(Reader):
    """Reads image files by their paths."""

    bits: int | None = None
    """How many bits the values of 16-bit files use, if the user has said."""

    def read(self, source: str) -> Image.Image:
        return decode(source, bits=self.bits)

    def content(self, source: str) -> bytes:
        check_file_size(source)
        try:
            return Path(source).read_bytes()
        except OSError as error:
            raise UnreadableImage(source, str(error.strerror)) from error


@dataclass(frozen=True)
class ImageSet:
    """The images of one split, or a sample of them."""

    ids: Sequence[str]
    """Each image's name.

    It is `class/file` for files, so that an image keeps its id, and the random numbers that the id seeds, in every
    layout.
    """
    labels: np.ndarray
    """Each image's class, as an index into `classes`."""
    classes: tuple[str, ...]
    sources: Sequence[Any]
    """Where `reader` finds each image."""
    reader: Reader
    indexed: bool = False
    """Whether `classes` are a model's output indices, such as "0" and "7", and not names."""
    skipped: int = 0
    """The number of unreadable images that were left out."""
    all_classes: bool = True
    """Whether `classes` is the complete list. If not, it holds only the classes that occur."""
    restricts: bool = False
    """Whether a model's prediction is taken among these classes only, as ImageNet-A and -R prescribe."""
    training_copies: int = 0
    """The number of images that were left out for being copies of training images."""
    thread_safe: bool = True
    """Whether a background thread may read.

    A user's Dataset may draw from the global generators, which attacks seed.
    """

    def __len__(self) -> int:
        return len(self.ids)

    def read(self, index: int) -> Image.Image | Tensor:
        return self.reader.read(self.sources[index])

    def take(self, indices: Sequence[int]) -> Self:
        """The subset of the images at `indices`, in that order."""
        return replace(
            self,
            ids=[self.ids[index] for index in indices],
            labels=self.labels[list(indices)],
            sources=[self.sources[index] for index in indices],
        )

    def sample(self, limit: int | None, seed: int = 0) -> Self:
        """A class-balanced sample of `limit` images, or all for None.

        With the same seed, a smaller sample is a subset of a larger one.
        """
        if limit is not None and limit < 1:
            raise RobenchError(f"`limit=` must be at least 1, not {limit}.")
        if limit is None or limit >= len(self):
            if limit is not None and limit > len(self):
                log.warning("`limit=%d` is more than the %d images there are; using all of them.", limit, len(self))
            return self
        # Each round takes one more image of every class. Hashes of names decide the order, and not positions, so
        # that the same images are chosen in every layout.
        taken_per_class = [0] * len(self.classes)
        ranked = []
        for index in sorted(range(len(self)), key=lambda index: digest(seed, self.ids[index])):
            label = self.labels[index]
            round_number = taken_per_class[label]
            ranked.append((round_number, digest(seed, round_number, self.classes[label]), index))
            taken_per_class[label] += 1
        return self.take(sorted(index for _, _, index in sorted(ranked)[:limit]))

    def unreadable(self) -> dict[int, UnreadableImage]:
        """Try to read every image, and return the errors by index."""

        def attempt(index: int) -> UnreadableImage | None:
            try:
                self.read(index)
            except UnreadableImage as error:
                return error.with_traceback(None)
            return None

        return {index: error for index, error in enumerate(self._map(attempt)) if error}

    def without_unreadable(self) -> Self:
        """The subset of the images that can be read."""
        bad = self.unreadable()
        if len(bad) == len(self):
            raise RobenchError(f"None of the {len(self)} images can be read. `robench data check` says why.")
        if bad:
            log.warning("Skipping %d unreadable images, such as %s.", len(bad), next(iter(bad.values())).path)
        return replace(self.take([index for index in range(len(self)) if index not in bad]), skipped=len(bad))

    def checksums(self) -> list[str]:
        """The SHA-256 of each image's content."""
        if not isinstance(self.reader, FileReader):
            return self.reader.checksums(self.sources)
        return self._map(lambda index: self.reader.checksums([self.sources[index]])[0])

    @cached_property
    def listing_digest(self) -> str:
        """A digest of the ids and labels. It reads no image."""
        bits = getattr(self.reader, "bits", None)
        if bits in (None, 16):
            return digest(list(self.ids), self.labels.tolist(), self.classes)
        return digest(list(self.ids), self.labels.tolist(), self.classes, bits)

    @cached_property
    def digest(self) -> str:
        """A digest of the ids, the labels and the content of every image."""
        return digest(self.listing_digest, self.checksums())

    @cached_property
    def stamp(self) -> str:
        """A quick stand-in for `digest`: for files, it uses sizes and modification times in place of content."""
        return self._digest_of_file_status(lambda status: (status.st_size, status.st_mtime_ns)) or self.digest

    @cached_property
    def edition(self) -> str:
        """A digest of the ids, the labels and the file sizes. Unlike `stamp`, it survives copying the files."""
        return self._digest_of_file_status(lambda status: status.st_size) or self.listing_digest

    def _digest_of_file_status(self, part: Callable[[os.stat_result], object]) -> str | None:
        """A digest of the listing and of `part` of each file's status, or None if the images are not files."""
        if not isinstance(self.reader, FileReader):
            return None

        def status_of(source: str) -> object:
            with suppress(OSError):  # reading it will say what is wrong
                return part(os.stat(source))  # noqa: PTH116 - a Path per image is slow at ImageNet's size
            return None

        return digest(self.listing_digest, list(map(status_of, self.sources)))

    @cached_property
    def tried_sizes(self) -> dict[int, tuple[int, int]]:
        """The height and width of a few evenly spaced images, by index."""
        sizes = {}
        for index in self.spread(SIZES_COMPARED):
            with suppress(UnreadableImage):
                image = self.read(index)
                sizes[index] = (image.shape[1], image.shape[2]) if isinstance(image, Tensor) else image.size[::-1]
        return sizes

    @cached_property
    def common_size(self) -> tuple[int, int] | None:
        """The height and width that the images share, or None. A few outliers are ignored."""
        size, count = next(iter(Counter(self.tried_sizes.values()).most_common(1)), (None, 0))
        outliers = len(self.tried_sizes) - count
        return size if outliers < count and outliers <= max(1, MAX_SHARE_OF_OUTLIERS * len(self.tried_sizes)) else None

    def most_have_size(self, size: tuple[int, int]) -> bool:
        """Whether a large majority of the images have this height and width."""
        return list(self.tried_sizes.values()).count(size) > LARGE_MAJORITY * len(self.tried_sizes)

    def picture(self, index: int) -> Image.Image:
        """Read an image as an RGB PIL image, however it is stored."""
        return as_picture(self.read(index))

    def spread(self, count: int) -> list[int]:
        """Up to `count` evenly spaced indices, from the first image to the last."""
        return list(dict.fromkeys(np.linspace(0, len(self) - 1, count).round().astype(int).tolist()))

    def _map(self, function: Callable[[int], T]) -> list[T]:
        """Call `function` on every index.

        Only files are read in threads, as a user's Dataset need not be thread-safe.
        """
        if not isinstance(self.reader, FileReader):
            return [function(index) for index in range(len(self))]
        values: list[T] = []
        with ThreadPoolExecutor(cpu_count()) as pool, progress(len(self), "reading", "image") as bar:
            for start in range(0, len(self), CHUNK):
                values += pool.map(function, range(start, min(start + CHUNK, len(self))))
                bar.update(len(values) - start)
        return values


def unlabelled(files: Sequence[str], id_of: Callable[[str], str] = str) -> ImageSet:
    """An ImageSet of files without labels, which all get the class "unknown"."""
    return ImageSet(list(map(id_of, files)), np.zeros(len(files), dtype=int), ("unknown",), list(files), FileReader())
