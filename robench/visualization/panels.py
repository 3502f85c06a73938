"""Drawing images, heat maps and fixation paths into the panels of a grid."""

import textwrap
from collections.abc import Sequence
from itertools import pairwise

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke
from scipy.ndimage import gaussian_filter
from torch import Tensor

from robench.reporting.figure import WIDTH, new_figure

HEAT = "magma"
WRONG_COLOUR = "#B03A00"
"""For a prediction that is wrong or has changed."""
UNIT_SQUARE = (0, 1, 1, 0)


def picture_grid(
    title: str, row_names: Sequence[str], columns: int, extra_height: float = 0
) -> tuple[Figure, list[list[Axes]]]:
    """A figure with a labelled row of square panels for each name. `extra_height` is room for captions, in inches."""
    side = min((WIDTH - 0.4) / columns, 1.6)
    figure, axes = new_figure(title, side * len(row_names) + 0.35 + extra_height, len(row_names), columns)
    figure.set_layout_engine("compressed", w_pad=0.015, h_pad=0.025, wspace=0, hspace=0)
    rows = [axes[start : start + columns] for start in range(0, len(axes), columns)]
    for name, row in zip(row_names, rows, strict=True):
        for panel in row:
            panel.set(xticks=[], yticks=[], frame_on=False)
        row[0].set_ylabel(textwrap.fill(name, max(14, int(19 * side))), fontsize=7)
    return figure, rows


def as_array(image: Tensor) -> np.ndarray:
    """Convert a tensor [C, H, W] to the [H, W, 3] array that matplotlib shows."""
    return image.detach().cpu().expand(3, -1, -1).permute(1, 2, 0).numpy()


def show(axes: Axes, picture: np.ndarray) -> None:
    axes.imshow(picture, extent=UNIT_SQUARE, aspect=picture.shape[0] / picture.shape[1])


def show_heat(axes: Axes, picture: np.ndarray, heat: Tensor) -> None:
    """Draw `heat`, from 0 to 1, over a greyscale copy of the picture."""
    show(axes, picture.mean(axis=2, keepdims=True).repeat(3, axis=2))
    aspect = picture.shape[0] / picture.shape[1]
    axes.imshow(
        heat.numpy(), HEAT, vmin=0, vmax=1, alpha=0.7, extent=UNIT_SQUARE, aspect=aspect, interpolation="bilinear"
    )


def add_heat_scale(figure: Figure, label: str) -> None:
    scale = ScalarMappable(Normalize(0, 1), HEAT)
    bar = figure.colorbar(scale, ax=figure.axes, location="bottom", shrink=0.5, aspect=40, pad=0.02, alpha=0.8)
    bar.set_label(label, fontsize=7)


def fixation_path(logits: Tensor) -> list[tuple[int, int, int]]:
    """The block number, row and column of each block's likeliest fixation. A block that fixates nothing is left out."""
    return [
        (block, *divmod(int(block_logits.argmax()), int(block_logits.shape[1])))
        for block, block_logits in enumerate(logits, start=1)
        if block_logits.max() > 0
    ]


def show_path(axes: Axes, picture: np.ndarray, logits: Tensor, font_size: float) -> None:
    """Draw the fixations in order, from green to yellow, and blur the rest of the picture."""
    blocks, rows, columns = logits.shape
    height, width, _ = picture.shape
    path = [(block, (column + 0.5) / columns, (row + 0.5) / rows) for block, row, column in fixation_path(logits)]
    y, x = (np.mgrid[:height, :width] + 0.5) / np.array([height, width])[:, None, None]
    radius = max(0.11, 0.6 / rows)
    sharpness = np.zeros((height, width))
    for _, centre_x, centre_y in path:
        sharpness = np.maximum(sharpness, np.clip(3 * (1.25 - np.hypot(x - centre_x, y - centre_y) / radius), 0, 1))
    blurred = 0.8 * gaussian_filter(picture, (height / 40, width / 40, 0))
    show(axes, (blurred + sharpness[..., None] * (picture - blurred)).clip(0, 1))

    def colour(block: int) -> tuple[float, ...]:
        return mpl.colormaps["viridis"](0.6 + 0.4 * (block - 1) / max(blocks - 1, 1))

    outline = [withStroke(linewidth=1.8, foreground="black")]
    for (_, *start), (block, *end) in pairwise(path):
        if start != end:
            arrow = {
                "arrowstyle": "-|>",
                "color": colour(block),
                "lw": 0.8,
                "shrinkA": 4,
                "shrinkB": 4,
                "path_effects": outline,
            }
            axes.annotate("", (end[0], end[1]), (start[0], start[1]), arrowprops=arrow | {"mutation_scale": 6})
    visits: dict[tuple[float, float], list[int]] = {}
    for block, centre_x, centre_y in path:
        visits.setdefault((centre_x, centre_y), []).append(block)
    for place, numbers in visits.items():
        box = {"boxstyle": "round,pad=0.2,rounding_size=0.6", "facecolor": colour(numbers[0]), "linewidth": 0.4}
        axes.text(
            *place,
            textwrap.fill(", ".join(map(str, numbers)), 6).replace(" ", ""),
            size=font_size,
            ha="center",
            va="center",
            bbox=box,
            in_layout=False,
        )
