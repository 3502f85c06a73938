"""The worst case over a grid of rotations and translations (Engstrom et al., 2019).

The model's cropped input is rotated about its centre and then shifted, in one bilinear step. An image's search starts
at the grid's corners, and ends at the first transform that breaks it.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from numbers import Real
from typing import TYPE_CHECKING, Any

from robench.core.condition import Condition, Key
from robench.core.errors import RobenchError
from robench.core.hashing import digest
from robench.core.keywords import LARGEST_SIDE, setting, whole_number
from robench.results.measurement import MEASUREMENTS, Measurement, ReadColumns, Workload

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

    from robench.auditing.under_test import Rows
    from robench.evaluation.fitting import FittedModel
    from robench.evaluation.trial import Batch

# These four are Engstrom et al.'s, whose 3 px are about a tenth of CIFAR-10's side.
ROTATION = 30.0
SHARE_OF_THE_SIDE = 0.1
ANGLES = 31
SHIFTS = 5

MOST_ANGLES = 721
MOST_SHIFTS = 65
Transform = tuple[float, float, float]
"""Degrees clockwise about the centre, and then pixels to the right and down."""
COLUMNS = ("rotation", "shift_x", "shift_y")


@dataclass(frozen=True)
class SpatialSettings:
    rotation: float = setting(ROTATION, "The largest rotation either way, in degrees.", float, metavar="DEGREES")
    translation: int | None = setting(
        None,
        "The largest shift along each axis, in pixels of the model's input. Default: a tenth of its shorter side.",
        int,
        least=0,
        metavar="PIXELS",
    )
    angles: int = setting(ANGLES, "How many rotations the grid has, evenly spaced.", int, least=2)
    shifts: int = setting(SHIFTS, "How many shifts it has along each axis.", int, least=2)

    def checked(self) -> dict[str, Any]:
        """As a result stores them. An axis that does not move has one point."""
        if (
            isinstance(self.rotation, bool)
            or not isinstance(self.rotation, Real | float)
            or not 0 <= self.rotation <= 180
        ):
            raise RobenchError(f"`rotation=` takes degrees from 0 to 180, and not {self.rotation!r}.")
        pixels = None if self.translation is None else whole_number("translation", self.translation, 0, LARGEST_SIDE)
        if self.rotation == 0 and pixels == 0:
            raise RobenchError("`rotation=0` and `translation=0` leave the images as they are. Use `robench evaluate`.")
        angles = whole_number("angles", self.angles, 2, MOST_ANGLES)
        shifts = whole_number("shifts", self.shifts, 2, MOST_SHIFTS)
        return {
            "rotation": float(self.rotation),
            "translation": pixels,
            "angles": angles if self.rotation else 1,
            "shifts": 1 if pixels == 0 else shifts,
        }


class Spatial(Measurement):
    """Find each image's worst case over a grid of rotations and translations.

    An image counts only if the model is right on it untouched and at every point of the grid. No gradient is needed,
    and an image's search ends at the first transform that breaks it.

    Returns:
        One row for each model. In `robench.records`, `rotation`, `shift_x` and `shift_y` give the transform that
        broke each image: degrees clockwise, and then pixels to the right and down.

    Example:
        >>> import robench, torch
        >>> images = torch.zeros(2, 1, 9, 9)
        >>> images[0, 0, 4, 3] = images[1, 0, 4, 7] = 1  # a dot just left of the centre, and one far to its right
        >>> def side(images):
        ...     return torch.stack([images[..., :4].sum(dim=(1, 2, 3)), images[..., 4:].sum(dim=(1, 2, 3))], dim=1)
        >>> robench.spatial(side, (images, torch.arange(2)), rotation=10, translation=1)["accuracy"].tolist()
        [50.0]
    """

    name = kind = "spatial"
    title = "Rotated and shifted"
    settings = SpatialSettings
    order = 6
    examples = ("--rotation 15 --model net.py:build --checkpoint best.pt --data photos",)
    meaning = (
        "An image counts only if the model is right on it at every point of a grid of rotations and translations. "
        "What comes into view is black."
    )
    accuracy_means = "accuracy under the worst rotation and translation"
    columns = ("correct", "prediction", "macs", "fixation")  # rank and confidence are not the worst that the grid has
    depends_on_batch = False
    detail_setting = "rotation"

    def check(self, settings: SpatialSettings) -> None:
        settings.checked()

    def condition(self, settings: SpatialSettings) -> Condition:
        values = settings.checked()
        distance = "a tenth of the side" if values["translation"] is None else f"{values['translation']} px"
        changes = f"{values['rotation']:.10g} degrees, {distance}"
        if values["angles"] not in (1, ANGLES) or values["shifts"] not in (1, SHIFTS):
            changes += f", grid {values['angles']}x{values['shifts']}x{values['shifts']}"
        return Condition(self.kind, self.kind, settings=values, changes=changes, version=self.version)

    def score(self, settings: SpatialSettings, under_test: "FittedModel", images: "Tensor", batch: "Batch") -> "Rows":
        values, side = settings.checked(), min(under_test.size)
        if values["translation"] is None:
            values["translation"] = max(1, round(SHARE_OF_THE_SIDE * side))
        elif values["translation"] >= side:
            raise RobenchError(
                f"`translation={values['translation']}` moves all of an image out of view, as {under_test.name} "
                f"gets {side} px."
            )
        return search(under_test, images, batch, grid_of(**values))

    def workload(self, settings: SpatialSettings) -> Workload:
        values = settings.checked()
        return Workload(forward_passes=values["angles"] * values["shifts"] ** 2)  # if every image survives

    def untouched_predictions(self, condition: Condition, read: ReadColumns) -> "np.ndarray | None":
        import numpy as np

        names = *COLUMNS, "prediction", "label"
        if len(columns := read(*names)) < len(names):
            return None
        is_unmoved = np.all([columns[name] == 0 for name in COLUMNS], axis=0)
        return np.where(is_unmoved, columns["prediction"], columns["label"])

    def comparison_rows(
        self, shared: Sequence[Key], stored: Sequence[Key], metric: str
    ) -> Iterator[tuple[str, Sequence[Key]]]:
        for key in shared:
            yield str(key[1]), [key]

    def method(self, condition: Condition, norm: str | None) -> str:
        return "the worst of {angles} rotations by {shifts} by {shifts} shifts".format(**condition.settings)


def grid_of(rotation: float, translation: int, angles: int, shifts: int) -> list[Transform]:
    """Every transform but the identity, in the order of the search."""

    def axis(limit: float, points: int) -> list[float]:
        return [limit * (2 * point - points + 1) / max(1, points - 1) + 0.0 for point in range(points)]

    def rank(point: Transform) -> tuple[int, str]:
        # Corners break most images. Neighbours fail or hold together, so the rest come in a fixed, scattered order.
        at_a_limit = sum(math.isclose(abs(value), limit) for value, limit in zip(point, limits, strict=True))
        return -at_a_limit, digest(point)

    limits = rotation, translation, translation
    points = product(axis(rotation, angles), axis(translation, shifts), axis(translation, shifts))
    return sorted(filter(any, points), key=rank)


def search(under_test: "FittedModel", images: "Tensor", batch: "Batch", grid: Sequence[Transform]) -> "Rows":
    """Return the record of each image under the first transform that breaks it, or else untouched."""
    import numpy as np
    import torch
    from torchvision.transforms.v2.functional import InterpolationMode, affine

    clean = under_test.score(images, batch.ids, batch.labels, batch.seed)
    rows = {name: np.array(values) for name, values in clean.items() if name != "image"}
    breaking = np.where(rows["correct"][:, None], np.nan, np.zeros((len(images), len(COLUMNS))))
    passes = np.ones(len(images), np.int64)
    done = 0
    while done < len(grid) and len(left := np.flatnonzero(rows["correct"])):
        # As images drop out, several transforms share a call, so that it stays as large as the batch.
        transforms = grid[done : done + len(images) // len(left)]
        pixels = images[under_test.on_device(left)]
        moved = [affine(pixels, angle, [x, y], 1, [0, 0], InterpolationMode.BILINEAR) for angle, x, y in transforms]
        labels = np.tile(batch.labels[left], len(transforms))
        found = under_test.score(torch.cat(moved).clamp_(0, 1), (), labels, batch.seed)

        is_wrong = ~found["correct"].reshape(len(transforms), len(left))
        broken = np.flatnonzero(is_wrong.any(axis=0))
        first = is_wrong.argmax(axis=0)[broken]
        for name, values in rows.items():
            values[left[broken]] = found[name][first * len(left) + broken]
        breaking[left[broken]] = np.array(transforms)[first]
        passes[left] += len(transforms)
        done += len(transforms)
    return clean | rows | dict(zip(COLUMNS, breaking.T, strict=True)) | {"passes": passes}


MEASUREMENTS.add(Spatial())
