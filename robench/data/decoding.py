"""Image files as the RGB pictures that they show."""

import io
import os

import numpy as np
from PIL import ExifTags, Image

from robench.core.errors import RobenchError, first_line

SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".avif")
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


def decode(path: str, content: io.BytesIO | None = None) -> Image.Image:
    """With `content`, `path` only names the image."""
    if content is None:
        check_file_size(path)
    too_large = UnreadableImage(path, f"it is past the limit of {MAX_MEGAPIXELS} megapixels")
    try:
        with Image.open(content or path) as image:
            if image.width * image.height > MAX_MEGAPIXELS * 1e6:
                raise too_large
            if max(image.size) > MAX_ASPECT * min(image.size):
                raise UnreadableImage(path, f"its sides are past the limit of {MAX_ASPECT} to 1")
            image.load()
            turn = UPRIGHT.get(_orientation(image))
            return to_rgb(image.copy() if turn is None else image.transpose(turn))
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


def to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        raise ValueError("floating-point pixels have no agreed range; save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # Pillow's own conversion would clip 16 bits, not scale them
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
