"""`robench visualize failures`: images that a condition makes a model misclassify, before and after."""

import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Unpack

import pandas as pd

from robench.core.class_names import describe_class, imagenet_classes
from robench.core.condition import Condition
from robench.core.errors import RobenchError
from robench.core.files import slug
from robench.core.fonts import cut_to_width
from robench.core.hashing import digest
from robench.core.workspace import PathLike
from robench.data.images import ImageSet
from robench.evaluation.failures import Failure, condition_for, find_failures
from robench.evaluation.fitting import FittedModel
from robench.evaluation.setup import Options, Setup
from robench.models.loading import Models
from robench.reporting.style import Chart, styled
from robench.results.selector import ConditionSelector
from robench.visualization.panels import WRONG_COLOUR, as_array, picture_grid, show

log = logging.getLogger(__name__)

DEFAULT_COUNT = 6
MAX_IMAGES = 24
IMAGES_PER_ROW = 6


def draw_failures(
    models: Models,
    data: PathLike | None = None,
    *,
    condition: str,
    count: int = DEFAULT_COUNT,
    out: Path | None = None,
    **options: Unpack[Options],
) -> Iterator[Path]:
    """Draw and save each model's failures, and yield each PNG's path.

    The predictions are those for the pixels shown.
    """
    if count > MAX_IMAGES:
        raise RobenchError(f"One figure shows at most {MAX_IMAGES} images.")
    selector = ConditionSelector.parse(condition)
    setup = Setup(models, data, options)
    runner = setup.runner()
    folder = out or setup.workspace.reports / "visualizations"
    for model in setup.models:
        with setup.models_under_test(runner, [model]) as (under_test,):
            chosen, stored = condition_for(selector, runner, under_test)
            found = find_failures(runner, under_test, chosen, stored, count)
        if not found:
            log.warning(
                "%s gets none of %d images wrong because of %s.", under_test.name, len(runner.images), chosen.label
            )
            continue
        with styled():
            chart = _chart(found, under_test, runner.images, chosen, runner.sample.data)
        chart.save(folder)
        yield folder / f"{chart.name}.png"


def _chart(
    found: Sequence[Failure], under_test: FittedModel, images: ImageSet, condition: Condition, data: str
) -> Chart:
    is_imagenet = set(images.classes) <= set(imagenet_classes()) and under_test.outputs == len(imagenet_classes())
    names = dict(zip(under_test.class_outputs.tolist(), images.classes, strict=True))
    names |= dict(enumerate(under_test.model.classes or (imagenet_classes() if is_imagenet else ())))

    def name_of(output: int) -> str:
        return describe_class(names.get(output, f"output {output}"))

    label = condition.label.replace("_", " ")
    is_clean = condition.kind == "clean"
    sides = ["Image"] if is_clean else ["Before", "After"]
    title = f"Images that {under_test.name} gets wrong" + ("" if is_clean else f" after {label}") + f" ({data})"
    columns = min(len(found), IMAGES_PER_ROW)
    blocks = math.ceil(len(found) / IMAGES_PER_ROW)
    figure, rows = picture_grid(title, sides * blocks, columns, blocks * (0.2 + 0.3 * len(sides)))
    records = []
    for index, failure in enumerate(found):
        panels = [rows[index // columns * len(sides) + side][index % columns] for side in range(len(sides))]
        panels[0].set_title(cut_to_width(name_of(failure.label), 20), pad=2, fontsize=7)
        for panel, pixels, output, confidence in zip(
            panels, failure.pixels, failure.predictions, failure.confidences, strict=False
        ):
            show(panel, as_array(pixels))
            colour = "black" if output == failure.label else WRONG_COLOUR
            panel.set_xlabel(
                f"{cut_to_width(name_of(output), 20)}\n{confidence:.0%}", fontsize=6.5, labelpad=2, color=colour
            )
        records.append(
            (
                under_test.name,
                condition.label,
                failure.image,
                *map(name_of, (failure.label, *failure.predictions)),
                *failure.confidences,
            )
        )
    table = pd.DataFrame(
        records,
        columns=["model", "condition", "image", "class", "before", "after", "confidence_before", "confidence_after"],
    )
    # The name depends on the content, so that a picture of other images or weights does not replace this one.
    contents = digest(under_test.model.info.digest, table.to_csv())[:6]
    name = f"failures-{slug(under_test.name)}-{slug(condition.name)}-{contents}"
    return Chart(name, title, figure, table)
