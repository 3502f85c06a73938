"""`robench visualize failures`: finding the images that a condition or a new version breaks, and drawing them."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Unpack

import numpy as np
import pandas as pd
from torch import Tensor

from robench.attacks.attacked_model import AttackedModel
from robench.attacks.conditions import attack_conditions
from robench.attacks.definition import ATTACKS, Problem
from robench.auditing.plan import Plan, audit_surrogates
from robench.auditing.pool import Pool
from robench.core.class_names import describe_class, imagenet_classes
from robench.core.condition import CLEAN, Condition
from robench.core.errors import RobenchError, unknown
from robench.core.files import slug
from robench.core.fonts import cut_to_width
from robench.core.hashing import digest
from robench.core.threat import Threat
from robench.core.workspace import PathLike
from robench.corruptions.applying import apply_condition, corruption_conditions
from robench.corruptions.definition import CORRUPTIONS
from robench.data.batches import batch_ranges, load_batch
from robench.data.corruptible import crop_for, flavor_for
from robench.data.images import ImageSet
from robench.data.preprocessing import resize, to_unit
from robench.evaluation.fitting import FittedModel
from robench.evaluation.runner import Runner
from robench.evaluation.setup import Options, Setup
from robench.models.loading import Models
from robench.reporting.figure import Chart, styled
from robench.results.measurement import MEASUREMENTS
from robench.results.selector import ConditionSelector
from robench.results.store import Result, newest
from robench.visualization.panels import WRONG_COLOUR, as_array, picture_grid, show

log = logging.getLogger(__name__)


BATCH = 16
ELSEWHERE = {"files", "source", "targeted"}  # settings of conditions that need more than the model and the image


@dataclass(frozen=True)
class Failure:
    """An image that the model gets wrong under a condition."""

    image: str
    label: int
    """This and the predictions index the model's outputs."""
    pixels: tuple[Tensor, Tensor]
    """Before and after the condition, as are the predictions and confidences."""
    predictions: tuple[int, int]
    confidences: tuple[float, float]


def condition_for(
    wanted: ConditionSelector, runner: Runner, under_test: FittedModel
) -> tuple[Condition, Result | None]:
    """Return the stored condition that `wanted` selects, with its result, or else its default settings and None."""
    if any(wanted.name in measurement.means for measurement in MEASUREMENTS):
        raise RobenchError(f"'{wanted}' is a mean. Name one condition, such as pgd or fog:3.")
    own = runner.store.scan(runner.sample.data, f"{slug(under_test.name)}/*")
    own = [r for r in own if r.identity.model == under_test.model.info and r.identity.condition.severity != 0]
    own = [
        r for r in own if r.identity.condition.kind in VERSIONS and not ELSEWHERE & r.identity.condition.settings.keys()
    ]
    if wanted.name in CORRUPTIONS and not wanted.detail:
        wanted = ConditionSelector(wanted.name, "3")
    if stored := [r for r in own if wanted.matches(r.identity.condition) and not r.details.skipped_because]:
        return newest(stored).identity.condition, newest(stored)
    if wanted.name == "clean":
        return CLEAN, None
    if wanted.name in CORRUPTIONS:
        if not wanted.detail.isdecimal():
            raise RobenchError(f"A severity is 1 to 5, and not {wanted.detail}.")
        return corruption_conditions([wanted.name], [int(wanted.detail)], flavor_for(runner.whole, None))[1], None
    if wanted.name == "worst_case":
        threat = Threat.parse("linf", wanted.detail or None)
        return Condition("audit", wanted.name, settings=asdict(threat), changes=str(threat)), None
    if wanted.name in ATTACKS:
        return attack_conditions(wanted.name, "paper", wanted.detail or None, None)[0], None
    raise unknown("condition", wanted.name, ["clean", *(each.name for each in (*ATTACKS, *CORRUPTIONS))])


def find_failures(
    runner: Runner, under_test: FittedModel, condition: Condition, stored: Result | None, count: int
) -> list[Failure]:
    """Return the first `count` images that the condition breaks. `stored` tells where to look first."""
    return replace(runner, batch_size=BATCH).within_memory(
        lambda fitting: list(islice(_failures(fitting, under_test, condition, stored), count))
    )


def _failures(
    runner: Runner, under_test: FittedModel, condition: Condition, stored: Result | None
) -> Iterator[Failure]:
    """Yield failures in a seeded order, those of `stored` first. Under `clean`, they are the misclassified images."""
    images, columns = runner.images, stored.columns("image", "correct") if stored else None
    wrong = set(columns["image"][~columns["correct"]]) if columns else set()
    order = sorted(range(len(images)), key=lambda i: (images.ids[i] not in wrong, digest(runner.seed, images.ids[i])))
    seed = stored.identity.seed if stored else runner.seed
    for span in batch_ranges(len(order), runner.batch_size):
        chosen = images.take(order[span.start : span.stop])
        pixels = VERSIONS[condition.kind](runner, under_test, chosen, condition, seed)
        before, after = (under_test.score(each, chosen.ids, chosen.labels, seed) for each in pixels)
        for i in np.flatnonzero((before["correct"] | (condition.kind == "clean")) & ~after["correct"]).tolist():
            yield Failure(
                chosen.ids[i],
                int(before["label"][i]),
                (pixels[0][i], pixels[1][i]),
                (int(before["prediction"][i]), int(after["prediction"][i])),
                (float(before["confidence"][i]), float(after["confidence"][i])),
            )


def _clean(_: Runner, under_test: FittedModel, images: ImageSet, *__: object) -> tuple[Tensor, Tensor]:
    pixels = to_unit(
        load_batch(images, under_test.preprocessing.crop, range(len(images))).to(under_test.runtime.device)
    )
    return pixels, pixels


def _attacked(
    runner: Runner, under_test: FittedModel, images: ImageSet, condition: Condition, seed: int
) -> tuple[Tensor, Tensor]:
    attack, pixels = ATTACKS[condition.name], _clean(runner, under_test, images)[0]
    if reason := attack.why_skipped(under_test.outputs):
        raise RobenchError(f"{condition.name} cannot run, as {reason}.")
    under_test.prepare_gradients()
    model, labels = AttackedModel(under_test.classifier, pixels.device), under_test.targets(images.labels)
    return pixels, attack.propose(Problem(model, pixels, labels, under_test.outputs, seed), condition.settings)


def _corrupted(
    runner: Runner, under_test: FittedModel, images: ImageSet, condition: Condition, seed: int
) -> tuple[Tensor, Tensor]:
    crop = crop_for(str(condition.variant), runner.whole)
    pixels = load_batch(images, crop, range(len(images))).to(under_test.runtime.device)
    pixels = pixels[:, :1] if under_test.preprocessing.grey else pixels
    corrupted = apply_condition(pixels, condition, seed, images.ids)
    return to_unit(resize(pixels, under_test.size)), to_unit(resize(corrupted, under_test.size))


def _searched(
    runner: Runner, under_test: FittedModel, images: ImageSet, condition: Condition, seed: int
) -> tuple[Tensor, Tensor]:
    threat, pixels = (
        Threat(condition.settings["norm"], condition.settings["eps"]),
        _clean(runner, under_test, images)[0],
    )
    plan = Plan(audit_surrogates(under_test, runner.batch_size), threat, fast=False, batch_size=runner.batch_size)
    pool = Pool(plan, pixels, under_test.targets(images.labels).cpu().numpy(), seed)
    pool.run(plan.searches() or plan.thorough())
    return pixels, pool.worst


VERSIONS: dict[str, Callable[[Runner, FittedModel, ImageSet, Condition, int], tuple[Tensor, Tensor]]] = {
    "clean": _clean,
    "attack": _attacked,
    "audit": _searched,
    "corruption": _corrupted,
}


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
