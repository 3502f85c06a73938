"""Detecting 16-bit files whose values use only 10 or 12 bits, as cameras write them. They would be read as black."""

import io
from contextlib import suppress

import numpy as np
from PIL import Image

from robench.core.errors import RobenchError
from robench.data.decoding import has_16_bit_colour, stated_bits
from robench.data.images import ImageSet

FILES_TRIED = 24
"""The number of evenly spaced files that are looked at."""
MIN_PEAK_OF_16_BITS = 2**14
"""A set that uses all 16 bits has a value above this in some file."""


def check_bit_depth(images: ImageSet, name: str) -> None:
    """Ask the user for the bit depth, by raising an error, if the images are 16-bit files with only small values."""
    if getattr(images.reader, "bits", 16) is not None:  # it holds arrays, or the user has said
        return
    found = [each for index in images.spread(FILES_TRIED) if (each := _brightest(images, index))]
    if found and 0 < (brightest := max(value for value, _ in found)) < MIN_PEAK_OF_16_BITS:
        bits = max(8, brightest.bit_length() + brightest.bit_length() % 2)
        fix = f"Say how many they use: register them by `robench data add` with `bits={bits}`, or 16 if they are dark."
        if any(in_colour for _, in_colour in found):
            fix = (
                "Scale them to the whole range, or register them by `robench data add` with `bits=16` if they are dark."
            )
        raise RobenchError(f"The 16-bit images of {name} reach only {brightest}, as if they had {bits} bits.\n{fix}")


def _brightest(images: ImageSet, index: int) -> tuple[int, bool] | None:
    """A 16-bit image's largest value and whether it has colour. None for any other image."""
    # Reading it for the model will say what is wrong with it.
    with suppress(Exception), Image.open(io.BytesIO(images.reader.content(images.sources[index]))) as image:
        if image.mode.startswith("I"):
            return (int(np.asarray(image).max()), False) if stated_bits(image) == 16 else None
        if has_16_bit_colour(image):  # Pillow keeps the upper 8 bits
            return int(np.asarray(image.convert("RGB")).max()) * 256 + 255, True
    return None
