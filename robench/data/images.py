"""A list of labelled images, wherever they are kept."""

import hashlib
import logging
import os
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar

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
SIZES_COMPARED = 24
SHARE_OF_STRAYS, MOST = 0.1, 0.7
T = TypeVar("T")


class Reader(Protocol):
    def read(self, source: Any) -> Image.Image | Tensor: ...

    def content(self, source: Any) -> bytes:
        """Bytes that change whenever the image does."""


@dataclass(frozen=True)
class FileReader:
    bits: int | None = None
    """That the values of 16-bit files use, if the user has said."""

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
    ids: Sequence[str]
    """`class/file` for files, so that an image keeps its id, and its random draws, in every layout."""
    labels: np.ndarray
    classes: tuple[str, ...]
    sources: Sequence[Any]
    reader: Reader
    indexed: bool = False
    """Whether the classes are output indices rather than names."""
    skipped: int = 0
    all_classes: bool = True
    """False where `classes` are only those that happen to occur."""
    restricts: bool = False
    """Whether its authors let only its own classes compete."""
    training_copies: int = 0
    """How many were left out of a validation split for being that."""
    thread_safe: bool = True
    """False where reading runs a user's code, which may draw from the generators that an attack has seeded."""

    def __len__(self) -> int:
        return len(self.ids)

    def read(self, index: int) -> Image.Image | Tensor:
        return self.reader.read(self.sources[index])

    def take(self, indices: Sequence[int]) -> Self:
        return replace(
            self,
            ids=[self.ids[index] for index in indices],
            labels=self.labels[list(indices)],
            sources=[self.sources[index] for index in indices],
        )

    def sample(self, limit: int | None, seed: int = 0) -> Self:
        """A class-balanced sample. With one seed, a smaller sample lies within a larger one."""
        if limit is not None and limit < 1:
            raise RobenchError(f"`limit=` must be at least 1, not {limit}.")
        if limit is None or limit >= len(self):
            if limit is not None and limit > len(self):
                log.warning("`limit=%d` is more than the %d images there are; using all of them.", limit, len(self))
            return self
        seen = [0] * len(self.classes)
        turns = []
        for index in sorted(range(len(self)), key=lambda index: digest(seed, self.ids[index])):
            label = self.labels[index]
            turns.append((seen[label], digest(seed, seen[label], self.classes[label]), index))
            seen[label] += 1
        return self.take(sorted(index for *_, index in sorted(turns)[:limit]))

    def unreadable(self) -> dict[int, UnreadableImage]:
        def attempt(index: int) -> UnreadableImage | None:
            try:
                self.read(index)
            except UnreadableImage as error:
                return error.with_traceback(None)
            return None

        return {index: error for index, error in enumerate(self._map(attempt)) if error}

    def without_unreadable(self) -> Self:
        bad = self.unreadable()
        if len(bad) == len(self):
            raise RobenchError(f"None of the {len(self)} images can be read. `robench data check` says why.")
        if bad:
            log.warning("Skipping %d unreadable images, such as %s.", len(bad), next(iter(bad.values())).path)
        return replace(self.take([index for index in range(len(self)) if index not in bad]), skipped=len(bad))

    def checksums(self) -> list[str]:
        return self._map(lambda index: hashlib.sha256(self.reader.content(self.sources[index])).hexdigest())

    @cached_property
    def listing_digest(self) -> str:
        """Identifies names and labels, without reading any image."""
        bits = getattr(self.reader, "bits", None)
        return digest(list(self.ids), self.labels.tolist(), self.classes, *[bits] * (bits not in (None, 16)))

    @cached_property
    def digest(self) -> str:
        """Identifies names, labels and content."""
        return digest(self.listing_digest, self.checksums())

    @cached_property
    def stamp(self) -> str:
        """Changes whenever `digest` does, and for files needs none of them to be read."""
        return self._file_status(lambda status: (status.st_size, status.st_mtime_ns)) or self.digest

    @cached_property
    def edition(self) -> str:
        """Changes with the names and labels, and with the sizes of files, but not when they are copied."""
        return self._file_status(lambda status: status.st_size) or self.listing_digest

    def _file_status(self, part: Callable[[os.stat_result], object]) -> str | None:
        def of(source: str) -> object:
            with suppress(OSError):  # reading it will say what is wrong
                return part(os.stat(source))  # noqa: PTH116 - a Path per image is slow at ImageNet's size
            return None

        return digest(self.listing_digest, list(map(of, self.sources))) if isinstance(self.reader, FileReader) else None

    @cached_property
    def tried_sizes(self) -> dict[int, tuple[int, int]]:
        """The height and width of images that are spread over the set, by their index."""
        sizes = {}
        for index in self.spread(SIZES_COMPARED):
            with suppress(UnreadableImage):
                image = self.read(index)
                sizes[index] = (image.shape[1], image.shape[2]) if isinstance(image, Tensor) else image.size[::-1]
        return sizes

    @cached_property
    def common_size(self) -> tuple[int, int] | None:
        """That of the images that are tried, but for a stray one or two, which must not decide for all the others."""
        size, count = next(iter(Counter(self.tried_sizes.values()).most_common(1)), (None, 0))
        strays = len(self.tried_sizes) - count
        return size if strays < count and strays <= max(1, SHARE_OF_STRAYS * len(self.tried_sizes)) else None

    def most_have_size(self, size: tuple[int, int]) -> bool:
        return list(self.tried_sizes.values()).count(size) > MOST * len(self.tried_sizes)

    def picture(self, index: int) -> Image.Image:
        return as_picture(self.read(index))

    def spread(self, count: int) -> list[int]:
        """Up to `count` indices, from the first image to the last."""
        return list(dict.fromkeys(np.linspace(0, len(self) - 1, count).round().astype(int).tolist()))

    def _map(self, function: Callable[[int], T]) -> list[T]:
        # A user's Dataset need not be thread-safe.
        if not isinstance(self.reader, FileReader):
            return [function(index) for index in range(len(self))]
        values: list[T] = []
        with ThreadPoolExecutor(cpu_count()) as pool, progress(len(self), "reading", "image") as bar:
            for start in range(0, len(self), CHUNK):  # in chunks, so that Ctrl-C need not wait for them all
                values += pool.map(function, range(start, min(start + CHUNK, len(self))))
                bar.update(len(values) - start)
        return values


def unlabelled(files: Sequence[str], id_of: Callable[[str], str] = str) -> ImageSet:
    return ImageSet(list(map(id_of, files)), np.zeros(len(files), dtype=int), ("unknown",), list(files), FileReader())
