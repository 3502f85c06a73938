"""The built-in data set: one patterned object on a cluttered background, drawn on demand.

A class is a pattern (five) in a warm or a cool hue. Backgrounds take any hue, so a tint predicts
the class more easily than the object does, which makes it a real shortcut.
"""

import colorsys

import numpy as np
from PIL import Image, ImageDraw

from robench.core.hashing import derive_seed
from robench.data.dataset import DataSet
from robench.data.images import ImageSet, Reader

SIDE = 96
VERSION = 1
"""Raise it when the images change, so that stored results are not reused."""
IMAGES = {"train": 2000, "val": 100}
PATTERNS = ("checked", "diagonal", "horizontal", "plain", "vertical")
HUES = {"cool": (0.45, 0.68), "warm": (-0.05, 0.15)}
CLASSES = tuple(f"{tone}-{pattern}" for tone in HUES for pattern in PATTERNS)


def draw(split: str, index: int) -> tuple[Image.Image, np.ndarray]:
    """Draw one image, and return it with the mask of its object."""
    random = np.random.default_rng(derive_seed("demo", split, index))
    tone, pattern = CLASSES[index % len(CLASSES)].split("-")

    def colour(hue: float, saturation: tuple[float, float], value: tuple[float, float]) -> tuple[int, ...]:
        rgb = colorsys.hsv_to_rgb(hue % 1, random.uniform(*saturation), random.uniform(*value))
        return tuple(round(255 * channel) for channel in rgb)

    background = Image.new("RGB", (SIDE, SIDE), colour(random.random(), (0, 0.2), (0.35, 0.6)))
    pen = ImageDraw.Draw(background)
    for _ in range(16):
        left, top = random.uniform(-10, SIDE, 2)
        width, height = random.uniform(6, 26, 2)
        shape = pen.ellipse if random.random() < 0.5 else pen.rectangle
        shape((left, top, left + width, top + height), fill=colour(random.random(), (0, 0.35), (0.3, 0.7)))

    y, x = np.mgrid[:SIDE, :SIDE] - random.uniform(0.36, 0.64, (2, 1, 1)) * SIDE
    roundness = random.choice([2, 2, 5])
    mask = np.abs(x) ** roundness + np.abs(y) ** roundness < (random.uniform(0.24, 0.31) * SIDE) ** roundness
    frequency = 2 * np.pi / (random.uniform(0.15, 0.19) * SIDE)
    across, down = x * frequency + random.uniform(0, 7), y * frequency + random.uniform(0, 7)
    wave = {
        "checked": np.sin(across) * np.sin(down),
        "diagonal": np.sin((across + down) / np.sqrt(2)),
        "horizontal": np.sin(down),
        "plain": np.ones_like(x),
        "vertical": np.sin(across),
    }[pattern]
    shade = 0.65 + 0.35 * np.clip(3 * wave, -1, 1)
    body = shade[..., None] * colour(random.uniform(*HUES[tone]), (0.6, 0.95), (0.8, 1))
    return Image.fromarray(np.where(mask[..., None], body, np.asarray(background)).astype(np.uint8)), mask


class DemoReader(Reader):
    """Draws an image from its split and index."""

    def read(self, source: tuple[str, int]) -> Image.Image:
        return draw(*source)[0]

    def content(self, source: tuple[str, int]) -> bytes:
        return f"demo {VERSION} {source}".encode()


class DemoSet(DataSet):
    """The built-in data set, which needs no download."""

    name = "demo"
    # The paper's attacks take thousands of passes per image, and the demo must fit a laptop.
    attack_limit = 20

    @property
    def splits(self) -> list[str]:
        return list(IMAGES)

    def _open(self, split: str) -> ImageSet:
        order = sorted(range(IMAGES[split]), key=lambda index: index % len(CLASSES))
        labels = np.array(order) % len(CLASSES)
        ids = [f"{CLASSES[label]}/{split}{index:04}.png" for index, label in zip(order, labels, strict=True)]
        return ImageSet(ids, labels, CLASSES, [(split, index) for index in order], DemoReader())
