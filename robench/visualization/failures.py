"""`robench visualize failures`: finding the images that a condition or a new version breaks, and drawing them."""

import logging
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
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
from robench.core.class_names import as_meant, describe_class
from robench.core.condition import CLEAN, Condition
from robench.core.errors import RobenchError, unknown
from robench.core.files import slug
from robench.core.hashing import digest
from robench.core.keywords import group_by
from robench.core.terminal import start_of
from robench.core.threat import Threat
from robench.core.workspace import PathLike
from robench.corruptions.applying import apply_condition, corruption_conditions
from robench.corruptions.definition import CORRUPTIONS
from robench.data.batches import batch_ranges, load_batch
from robench.data.corruptible import crop_for, flavor_for
from robench.data.images import FileReader, ImageSet
from robench.data.preprocessing import resize, to_unit
from robench.evaluation.fitting import FittedModel
from robench.evaluation.runner import Runner
from robench.evaluation.setup import Options, Setup
from robench.models.loading import Models
from robench.reporting.figure import Chart, styled
from robench.results.comparison import one_configuration
from robench.results.current import read_all_sets, require_results
from robench.results.groups import CLASS, Listed, all_outputs_named, group_title, grouped
from robench.results.measurement import MEASUREMENTS
from robench.results.metadata import ModelInfo
from robench.results.query import EvaluationProtocol
from robench.results.selector import ConditionSelector
from robench.results.store import Result, newest
from robench.visualization.panels import WRONG_COLOUR, as_array, picture_grid, show

log = logging.getLogger(__name__)

DEFAULT_COUNT = 6
MAX_IMAGES = 24
IMAGES_PER_ROW = 6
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


def draw_failures(
    models: Models,
    data: PathLike | None = None,
    *,
    condition: str = "clean",
    against: str | None = None,
    groups: Sequence[tuple[str, str]] = (),
    count: int = DEFAULT_COUNT,
    out: Path | None = None,
    **options: Unpack[Options],
) -> Iterator[Path]:
    """Draw and save each model's failures, and yield each PNG's path. The predictions are those for the pixels shown.

    `against` keeps the images that this model's stored result has right. Each of `groups` is "class" or a column of
    the label file, with the value that an image must have there.
    """
    if count > MAX_IMAGES:
        raise RobenchError(f"One figure shows at most {MAX_IMAGES} images.")
    wanted = ConditionSelector.parse(condition)
    if any(wanted.name in measurement.means for measurement in MEASUREMENTS):
        raise RobenchError(f"'{wanted}' is a mean. Name one condition, such as pgd or fog:3.")
    if wanted.name in CORRUPTIONS and not wanted.detail:
        wanted = ConditionSelector(wanted.name, "3")
    setup = Setup(models, data, options)
    runner = setup.runner()
    listed = _listed(runner.images, setup.dataset.paths("val"))
    files, ids = dict(zip(runner.images.ids, listed.files, strict=True)), set(runner.images.ids)
    for by, value in groups:
        ids &= _in_group(runner.images, listed, by, value)
    narrowed = "".join(f", {by} {group_title(value)}" for by, value in groups)
    folder = out or setup.workspace.reports / "visualizations"

    for model in setup.models:
        name, own = model.info.name, _stored(wanted, runner, model.info)
        stored: Result | None
        if against:
            stored, broken = _broken_since(against, own, wanted, setup)
            candidates, what = ids & broken, f"{against} gets right and {name} wrong"
        else:
            stored, candidates, what = newest(own) if own else None, ids, f"{name} gets wrong"
        chosen = stored.identity.condition if stored else _default_condition(wanted, runner)
        what += "" if chosen.kind == "clean" else f" after {chosen.label.replace('_', ' ')}"
        with setup.models_under_test(runner, [model]) as (under_test,):
            search = _Search(under_test, chosen, stored, candidates, was_right=not against and chosen.kind != "clean")
            found = replace(runner, batch_size=BATCH).within_memory(partial(search.first, count))
        if not found:
            log.warning("There is no image that %s (%s%s).", what, runner.sample.data, narrowed)
            continue
        share = (
            f"{len(found)} of the {len(candidates)} images" if against and len(found) < len(candidates) else "Images"
        )
        with styled():
            chart = _chart(f"{share} that {what} ({runner.sample.data}{narrowed})", found, search, runner.images, files)
        chart.save(folder)
        yield folder / f"{chart.name}.png"


def _listed(images: ImageSet, paths: Sequence[Path]) -> Listed:
    if not isinstance(images.reader, FileReader):
        return Listed([None] * len(images), pd.DataFrame())
    files = [source.removeprefix(f"{paths[0]}/") for source in images.sources]
    return Listed.read(
        files, [images.classes[label] for label in images.labels], next(filter(Path.is_file, paths), None)
    )


def _in_group(images: ImageSet, listed: Listed, by: str, value: str) -> set[str]:
    groups = grouped(np.array(images.classes)[images.labels] if by == CLASS else listed.column(by))
    meant = (
        [value] if value in groups else [name for name in groups if as_meant(describe_class(name)) == as_meant(value)]
    )
    if not meant:
        raise unknown(by, value, map(describe_class, groups))
    return {images.ids[place] for name in meant for place in groups[name]}


def _stored(wanted: ConditionSelector, runner: Runner, model: ModelInfo) -> list[Result]:
    """The model's results under that condition, whose images can be made again."""
    return [
        result
        for result in runner.store.scan(runner.sample.data, f"{slug(model.name)}/*")
        if result.identity.model == model and wanted.matches(condition := result.identity.condition)
        if condition.kind in VERSIONS and condition.severity != 0 and not ELSEWHERE & condition.settings.keys()
        if not result.details.skipped_because
    ]


def _broken_since(old: str, new: Sequence[Result], wanted: ConditionSelector, setup: Setup) -> tuple[Result, set[str]]:
    """Of the `new` results the largest that `old` has too, and its wrong images that every seed of `old` has right."""
    stored_sets, old = list(read_all_sets(setup.workspace, setup.dataset.name)), setup.places.shareable(old)
    theirs = one_configuration(old, require_results(old, stored_sets))

    def task(result: Result) -> object:
        return EvaluationProtocol.of(result.identity, paired=True), result.identity.condition.label

    alike, keys = group_by(theirs, task), {result.identity.key for result in new}
    paired = [each for each in stored_sets[0].current if each.identity.key in keys and task(each) in alike]
    if not paired:
        raise RobenchError(
            f"`against=` needs stored results of both models under {wanted}, on the same images.\n"
            "Measure both with one command, naming both models."
        )
    stored = max(paired, key=lambda result: (result.identity.sample.count, result.last_used))
    was_right = np.all([each.columns("correct")["correct"] for each in alike[task(stored)]], axis=0)
    columns = stored.columns("image", "correct")
    return stored, set(columns["image"][was_right & ~columns["correct"]])


def _default_condition(wanted: ConditionSelector, runner: Runner) -> Condition:
    if wanted.name == "clean":
        return CLEAN
    if wanted.name in CORRUPTIONS:
        if not wanted.detail.isdecimal():
            raise RobenchError(f"A severity is 1 to 5, and not {wanted.detail}.")
        return corruption_conditions([wanted.name], [int(wanted.detail)], flavor_for(runner.whole, None))[1]
    if wanted.name == "worst_case":
        threat = Threat.parse("linf", wanted.detail or None)
        return Condition("audit", wanted.name, settings=asdict(threat), changes=str(threat))
    if wanted.name in ATTACKS:
        return attack_conditions(wanted.name, "paper", wanted.detail or None, None)[0]
    raise unknown("condition", wanted.name, ["clean", *(each.name for each in (*ATTACKS, *CORRUPTIONS))])


@dataclass(frozen=True)
class _Search:
    """For the `candidates` that a model gets wrong under a condition. `stored` tells where to look first."""

    under_test: FittedModel
    condition: Condition
    stored: Result | None
    candidates: Collection[str]
    was_right: bool
    """Whether it must have had them right before."""

    def first(self, count: int, runner: Runner) -> list[Failure]:
        return list(islice(self._failures(runner), count))

    def _failures(self, runner: Runner) -> Iterator[Failure]:
        images, columns = runner.images, self.stored.columns("image", "correct") if self.stored else None
        wrong = set(columns["image"][~columns["correct"]]) if columns else set()
        order = [index for index, name in enumerate(images.ids) if name in self.candidates]
        order.sort(key=lambda index: (images.ids[index] not in wrong, digest(runner.seed, images.ids[index])))
        seed = self.stored.identity.seed if self.stored else runner.seed
        for span in batch_ranges(len(order), runner.batch_size):
            chosen = images.take(order[span.start : span.stop])
            pixels = VERSIONS[self.condition.kind](runner, self.under_test, chosen, self.condition, seed)
            before, after = (self.under_test.score(each, chosen.ids, chosen.labels, seed) for each in pixels)
            for i in np.flatnonzero((before["correct"] | (not self.was_right)) & ~after["correct"]).tolist():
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


def _chart(
    title: str, found: Sequence[Failure], search: _Search, images: ImageSet, files: Mapping[str, str | None]
) -> Chart:
    under_test, condition = search.under_test, search.condition
    known = dict(enumerate(under_test.model.classes or ()))
    known |= zip(under_test.class_outputs.tolist(), images.classes, strict=True)
    names = all_outputs_named(known, under_test.all_outputs)

    def name_of(output: int) -> str:
        return describe_class(names.get(output, "no class"))

    is_clean = condition.kind == "clean"
    sides = ["Image"] if is_clean else ["Before", "After"]
    columns = min(len(found), IMAGES_PER_ROW)
    blocks = math.ceil(len(found) / IMAGES_PER_ROW)
    figure, rows = picture_grid(title, sides * blocks, columns, blocks * (0.2 + 0.3 * len(sides)))
    records = []
    for index, failure in enumerate(found):
        panels = [rows[index // columns * len(sides) + side][index % columns] for side in range(len(sides))]
        panels[0].set_title(start_of(name_of(failure.label), 20), pad=2, fontsize=7)
        for panel, pixels, output, confidence in zip(
            panels, failure.pixels, failure.predictions, failure.confidences, strict=False
        ):
            show(panel, as_array(pixels))
            colour = "black" if output == failure.label else WRONG_COLOUR
            panel.set_xlabel(
                f"{start_of(name_of(output), 20)}\n{confidence:.0%}", fontsize=6.5, labelpad=2, color=colour
            )
        records.append(
            (
                under_test.name,
                condition.label,
                failure.image,
                files[failure.image],
                *map(name_of, (failure.label, *failure.predictions)),
                *failure.confidences,
            )
        )
    table = pd.DataFrame(
        records,
        columns=[
            "model",
            "condition",
            "image",
            "file",
            "class",
            "before",
            "after",
            "confidence_before",
            "confidence_after",
        ],
    )
    # The name depends on the content, so that a picture of other images or weights does not replace this one.
    contents = digest(under_test.model.info.digest, title, table.to_csv())[:6]
    name = f"failures-{slug(under_test.name)}-{slug(condition.name)}-{contents}"
    return Chart(name, title, figure, table)
