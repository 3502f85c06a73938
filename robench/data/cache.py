"""A cache of training images that are decoded and shrunk once, in one memory-mapped file."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image

from robench.core.files import cached
from robench.core.hashing import digest
from robench.core.progress import progress
from robench.data.batches import batch_ranges, in_workers
from robench.data.images import ImageSet

log = logging.getLogger(__name__)


FORMAT = 1
CHUNK = 256
"""The number of images that a worker shrinks at a time."""
SCHEMA = pa.schema([("size_and_pixels", pa.large_binary())])


class CacheReader:
    """Reads images by their number from a cache file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.column = pa.ipc.open_file(pa.memory_map(str(path))).read_all()["size_and_pixels"]

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return CacheReader, (self.path,)  # a worker maps the file anew, and copies nothing

    def content(self, source: int) -> bytes:
        return bytes(self.column[source].as_py())

    def read(self, source: int) -> Image.Image:
        content = self.content(source)
        width, height = np.frombuffer(content[:8], np.uint32).tolist()
        return Image.frombytes("RGB", (width, height), content[8:])


def presized(images: ImageSet, side: int, folder: Path, workers: int) -> ImageSet:
    """The same images with the shorter side at most `side`, from a cache in `folder` that is built on first use."""

    def write(path: Path) -> None:
        with pa.ipc.new_file(str(path), SCHEMA) as file, progress(len(images), "decoding", "image") as bar:
            for chunk in in_workers(partial(_shrink, images, side), batch_ranges(len(images), CHUNK), workers):
                file.write_batch(pa.record_batch([chunk], SCHEMA))
                bar.update(len(chunk))

    path = cached(folder / f"{digest(FORMAT, images.stamp, side)}.arrow", write)
    return replace(images, sources=range(len(images)), reader=CacheReader(path))


def _shrink(images: ImageSet, side: int, indices: range) -> list[bytes]:
    """Encode each image as its width and height, followed by its RGB bytes."""
    encoded = []
    for index in indices:
        image = images.picture(index)
        if (scale := side / min(image.size)) < 1:
            image = image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.BICUBIC)
        encoded.append(np.array(image.size, np.uint32).tobytes() + image.tobytes())
    return encoded
