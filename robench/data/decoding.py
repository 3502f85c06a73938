"""Plain pixels: decoding a file as an image viewer shows it, and checking the range and shape of an array.

EXIF rotation is applied, transparency lies on white, and 16 bits are scaled to 8. If 16-bit files seem to use fewer
bits, robench asks for `data add --bits`. An image may have 80 megapixels, 256 MB, and sides in a ratio of 200 to 1.
"""

import io
import os
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor

from robench.core.errors import RobenchError, first_line

ROUNDING = 1e-5
"""How far outside [0, 1] a pixel may lie, as after undoing a normalisation. It is then clamped."""
MAX_MEGAPIXELS = 80
MAX_MEGABYTES = 256
MAX_ASPECT = 200
"""The largest ratio of an image's sides. Beyond it, resizing the short side would make the long one huge."""
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""What turns an image of each EXIF orientation upright. Pillow's `exif_transpose` fails on slightly damaged EXIF."""


class UnreadableImage(RobenchError):
    """An image that cannot be decoded, with its path and the reason."""

    def __init__(self, path: str, reason: str) -> None:
        super().__init__(path, reason)
        self.path = path
        self.reason = reason

    @property
    def message(self) -> str:
        return (
            f"Cannot read {self.path}: {self.reason}.\n"
            "`robench data check` lists all such files, and `skip_unreadable=True` leaves them out."
        )


def check_file_size(path: str) -> None:
    """Refuse a file that is missing, empty or too large, before it is read."""
    try:
        size = os.path.getsize(path)  # noqa: PTH202 - a Path per image is slow at ImageNet's size
    except OSError as error:
        raise UnreadableImage(path, str(error.strerror)) from error
    if not size:
        raise UnreadableImage(path, "the file is empty")
    if size > MAX_MEGABYTES * 2**20:
        raise UnreadableImage(path, f"it is past the limit of {MAX_MEGABYTES} MB")


def decode(path: str, content: io.BytesIO | None = None, *, bits: int | None = None) -> Image.Image:
    """Decode an image file to 8-bit RGB, upright and with transparency on white.

    If `content` is given, it is decoded and `path` only names the image in errors. `bits` is how many bits the values
    of a 16-bit file use.
    """
    if content is None:
        check_file_size(path)
    too_large = UnreadableImage(path, f"it is past the limit of {MAX_MEGAPIXELS} megapixels")
    try:
        # The file is opened here: given a path, Pillow memory-maps a TIFF, and scrambles one that is rotated.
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
    """Whether a file has 16-bit colour channels. Call it before `load`, after which Pillow no longer tells."""
    tiles: Any = getattr(image, "tile", None)
    return image.format in ("PNG", "TIFF") and not image.mode.startswith("I") and ";16" in str(tiles[0][3])


def stated_bits(image: Image.Image) -> int:
    """The bit depth of a deep image according to its file: 12 if a TIFF says so, and otherwise 16."""
    return 12 if getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample) == (12,) else 16


def to_rgb(image: Image.Image, bits: int = 16) -> Image.Image:
    """Convert an image of any mode to 8-bit RGB. Deep greyscale is scaled down from `bits` bits."""
    if image.mode == "F":
        raise ValueError("floating-point pixels have no agreed range; save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # Pillow's own conversion would clip 16 bits, not scale them
        values = np.asarray(image)
        white = 2**bits - 1
        if values.min() < 0 or values.max() > white:
            raise ValueError(f"its values run from {values.min()} to {values.max()}, which {bits} bits cannot hold")
        image = Image.fromarray((values / (white / 255)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def checked_pixels(image: Tensor, advice: str | None = None) -> Tensor:
    """A copy of the image as [C, H, W] on the CPU, in uint8 or in float32 from 0 to 1.

    Any other range is refused, with `advice` if the caller knows the cause.
    """
    if image.ndim != 3 or image.shape[0] not in (1, 3):
        raise RobenchError(
            f"Images must have 1 or 3 channels, as [C, H, W] or [H, W, C], and not the shape {list(image.shape)}."
        )
    image = image.detach().cpu()
    if image.dtype == torch.uint8:
        return image.clone()  # a Dataset may write its next image into the same buffer
    low, high = image.min().item(), image.max().item()
    if low >= -ROUNDING and high <= 1 + ROUNDING:  # NaN fails
        return image.float().clamp(0, 1)
    if low >= 0 and 10 < high <= 255:  # no usual normalisation reaches 10
        advice = advice or "They seem to run from 0 to 255. Divide them by 255, or pass them as uint8."
    raise RobenchError(
        f"Pixels must lie in [0, 1] or be uint8, but these span [{low:.3g}, {high:.3g}].\n"
        + (advice or "If they are normalised, pass plain pixels, and give mean= and std= instead.")
    )
