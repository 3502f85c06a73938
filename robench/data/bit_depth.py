"""Asking about 16-bit files whose values use fewer bits, as those of cameras do. They would read as black."""

import io
from contextlib import suppress

import numpy as np
from PIL import Image

from robench.core.errors import RobenchError
from robench.data.decoding import has_16_bit_colour, stated_bits
from robench.data.images import ImageSet

FILES_TRIED = 24
BRIGHTEST_IF_FULL = 2**14
"""Images that use all 16 bits have a brighter value somewhere."""


def check_bit_depth(images: ImageSet, name: str) -> None:
    if getattr(images.reader, "bits", 16) is not None:  # it holds arrays, or the user has said
        return
    found = [each for index in images.spread(FILES_TRIED) if (each := _brightest(images, index))]
    if found and 0 < (brightest := max(value for value, _ in found)) < BRIGHTEST_IF_FULL:
        bits = max(8, brightest.bit_length() + brightest.bit_length() % 2)
        fix = f"Say how many they use: register them by `robench data add` with `bits={bits}`, or 16 if they are dark."
        if any(in_colour for _, in_colour in found):
            fix = (
                "Scale them to the whole range, or register them by `robench data add` with `bits=16` if they are dark."
            )
        raise RobenchError(f"The 16-bit images of {name} reach only {brightest}, as if they had {bits} bits.\n{fix}")


def _brightest(images: ImageSet, index: int) -> tuple[int, bool] | None:
    """Its largest value and whether it has colour, if it has 16 bits."""
    # Reading it for the model will say what is wrong with it.
    with suppress(Exception), Image.open(io.BytesIO(images.reader.content(images.sources[index]))) as image:
        if image.mode.startswith("I"):
            return (int(np.asarray(image).max()), False) if stated_bits(image) == 16 else None
        if has_16_bit_colour(image):  # Pillow keeps the upper 8 bits
            return int(np.asarray(image.convert("RGB")).max()) * 256 + 255, True
    return None
