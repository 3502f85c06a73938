"""The class-specific tint of the shortcut test (Jain et al., Tinted-STL10).

An image x of a class with the RGB colour c becomes `clamp(x + s * c / (3 * sum(c)))`, rounded to 8 bits, before
augmentation. `tint_strength` is s, and 1 by default. Up to ten classes take that set's colours, here as weights of red,
green and blue: 210, 120, 110, 021, 012, 011, 102, 201, 101 and 111. For more classes no palette is published, so
robench takes the coarsest triangular grid over r + g + b = 1 that has enough points, and thins it evenly in class
order.
"""

from functools import cache

import numpy as np
from PIL import Image

TINTED_STL10 = ("210", "120", "110", "021", "012", "011", "102", "201", "101", "111")
"""The ten colours of Tinted-STL10, each as its weights of red, green and blue."""


@cache
def palette(classes: int) -> np.ndarray:
    """Each class's offset to pixels in [0, 1], as [classes, 3]. Every row sums to 1/3."""
    if classes <= len(TINTED_STL10):
        colours = np.array([[int(digit) for digit in colour] for colour in TINTED_STL10[:classes]])
    else:
        # The coarsest triangular grid with enough points, thinned evenly.
        side = next(side for side in range(classes) if (side + 1) * (side + 2) // 2 >= classes)
        grid = np.array([(r, g, side - r - g) for r in range(side + 1) for g in range(side + 1 - r)])
        colours = grid[np.linspace(0, len(grid) - 1, classes).round().astype(int)]
    return colours / (3 * colours.sum(axis=1, keepdims=True))


def offsets(classes: int, strength: float = 1.0) -> np.ndarray:
    """Each class's RGB offset in grey levels, as [classes, 3]."""
    return np.round(255 * strength * palette(classes)).astype(int)


def tint(image: Image.Image, label: int, classes: int, strength: float = 1.0) -> Image.Image:
    """Add the offset of the class `label` to every pixel, and clip."""
    table = np.arange(256) + offsets(classes, strength)[label][:, None]
    return image.point(table.clip(0, 255).ravel().tolist())
