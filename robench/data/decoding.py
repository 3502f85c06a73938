"""Image files as the RGB pictures that they show."""

import io
import os
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from robench.core.errors import RobenchError, first_line

MAX_MEGAPIXELS = 80
MAX_MEGABYTES = 256
MAX_ASPECT = 200  # resizing the short side makes the long one huge
# By EXIF orientation. Pillow's own helper rewrites the EXIF, and fails on flaws in it.
UPRIGHT = dict(enumerate(map(Image.Transpose, (0, 3, 1, 5, 4, 6, 2)), start=2))


class UnreadableImage(RobenchError):
    def __init__(self, path: str, reason: str) -> None:
        super().__init__(path, reason)
        self.path, self.reason = path, reason

    @property
    def message(self) -> str:
        return (
            f"Cannot read {self.path}: {self.reason}.\n"
            "`robench data check` lists all such files, and `skip_unreadable=True` leaves them out."
        )


def check_file_size(path: str) -> None:
    try:
        size = os.path.getsize(path)  # noqa: PTH202 - a Path per image is slow at ImageNet's size
    except OSError as error:
        raise UnreadableImage(path, str(error.strerror)) from error
    if not size:
        raise UnreadableImage(path, "the file is empty")
    if size > MAX_MEGABYTES * 2**20:
        raise UnreadableImage(path, f"it is past the limit of {MAX_MEGABYTES} MB")


def decode(path: str, content: io.BytesIO | None = None, *, bits: int | None = None) -> Image.Image:
    """With `content`, `path` only names the image. `bits` is how many a 16-bit file's values use."""
    if content is None:
        check_file_size(path)
    too_large = UnreadableImage(path, f"it is past the limit of {MAX_MEGAPIXELS} megapixels")
    try:
        # From a path, Pillow maps a TIFF into memory, and scrambles one that lies on its side.
        with content or open(path, "rb") as file, Image.open(file) as image:  # noqa: PTH123
            if image.width * image.height > MAX_MEGAPIXELS * 1e6:
                raise too_large
            if max(image.size) > MAX_ASPECT * min(image.size):
                raise UnreadableImage(path, f"its sides are past the limit of {MAX_ASPECT} to 1")
            bits = bits or stated_bits(image)
            if bits < 16 and has_16_bit_colour(image):
                raise UnreadableImage(
                    path, "of 16-bit colour only the upper 8 bits can be read, so `bits=` cannot apply"
                )
            image.load()
            turn = UPRIGHT.get(_orientation(image))
            return to_rgb(image.copy() if turn is None else image.transpose(turn), bits)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise too_large from error
    except UnreadableImage:
        raise
    except Exception as error:  # each of Pillow's decoders has its own kinds
        raise UnreadableImage(path, first_line(error)) from error


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers show such a picture as it is stored
        return 1


def has_16_bit_colour(image: Image.Image) -> bool:
    """Before it is loaded."""
    tiles: Any = getattr(image, "tile", None)
    return image.format in ("PNG", "TIFF") and not image.mode.startswith("I") and ";16" in str(tiles[0][3])


def stated_bits(image: Image.Image) -> int:
    """A TIFF can say that its values have 12 bits."""
    return 12 if getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample) == (12,) else 16


def to_rgb(image: Image.Image, bits: int = 16) -> Image.Image:
    if image.mode == "F":
        raise ValueError("floating-point pixels have no agreed range; save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # Pillow's own conversion would clip 16 bits, not scale them
        values, white = np.asarray(image), 2**bits - 1
        if values.min() < 0 or values.max() > white:
            raise ValueError(f"its values run from {values.min()} to {values.max()}, which {bits} bits cannot hold")
        image = Image.fromarray((values / (white / 255)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
