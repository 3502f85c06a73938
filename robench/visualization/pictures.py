"""`robench visualize`: the FDT paper's Figures 1 and 7 to 9, and an image beside its perturbed versions."""

import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Unpack

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from robench.attacks.attacked_model import AttackedModel
from robench.attacks.conditions import attack_conditions
from robench.attacks.definition import ATTACKS, Problem
from robench.core.class_names import describe_class
from robench.core.condition import Condition
from robench.core.errors import RobenchError
from robench.core.files import slug
from robench.core.hashing import digest
from robench.core.terminal import start_of
from robench.core.workspace import PathLike
from robench.corruptions.applying import apply_condition, corruption_conditions
from robench.corruptions.definition import fitting_flavor
from robench.data.batches import batch_ranges, load_batch
from robench.data.corruptible import crop_for
from robench.data.images import ImageSet, unlabelled
from robench.data.preprocessing import resize, to_unit
from robench.evaluation.fitting import fit
from robench.evaluation.setup import Options, Setup
from robench.models.fdt import FDT
from robench.models.loading import Models
from robench.models.model import Model
from robench.reporting.figure import Chart, styled
from robench.runtime.classifier import Classifier
from robench.runtime.devices import Runtime
from robench.runtime.memory import halving_batches
from robench.visualization.attention import attention_maps
from robench.visualization.inversion import invert
from robench.visualization.panels import (
    WRONG_COLOUR,
    add_heat_scale,
    as_array,
    fixation_path,
    picture_grid,
    show,
    show_heat,
    show_path,
)

MAX_IMAGES = 16
"""More images than this would be too small to see in one figure."""
DEFAULT_COUNTS = {"fixations": 6, "attention": 6, "inversion": 4, "difficulty": 6, "perturbations": 2}
OF_ALL_MODELS = ("attention", "inversion")
"""The other kinds draw a picture for each model."""
DISPLAY_HEIGHT = 224
FIXATION_SCALE = "Share of blocks that fixate a patch"


@dataclass(frozen=True)
class PicturedModel:
    """A model that is frozen and on its device, with the images to draw it on."""

    model: Model
    classifier: Classifier
    images: ImageSet
    source: str
    """Where the images come from, for the title."""
    runtime: Runtime

    @property
    def name(self) -> str:
        return self.model.info.name

    @property
    def fdt(self) -> FDT:
        if not isinstance(self.model.network, FDT):
            raise RobenchError(f"{self.name} has no fixations. Use an FDT model, or `robench visualize attention`.")
        return self.model.network

    def inputs(self, indices: Sequence[int] | None = None) -> Tensor:
        """The images at `indices`, or all, as the model's input in [0, 1]."""
        chosen = range(len(self.images)) if indices is None else indices
        return to_unit(load_batch(self.images, self.model.preprocessing.crop, chosen).to(self.runtime.device))

    def pictures(self) -> list[np.ndarray]:
        """The same crops as `inputs`, enlarged for display, as [H, W, 3] arrays."""
        height, width = self.model.preprocessing.size
        large = replace(self.model.preprocessing, size=(DISPLAY_HEIGHT, round(DISPLAY_HEIGHT * width / height)))
        return [as_array(image) for image in to_unit(load_batch(self.images, large.crop, range(len(self.images))))]

    def class_name(self, index: int) -> str:
        return describe_class(self.model.classes[index]) if self.model.classes else f"class {index}"


def _patch_rows(pictured: PicturedModel, **maps: Tensor) -> pd.DataFrame:
    """A table with one row for each patch of each image, and one column for each of the `maps`."""
    image, row, column = np.indices(next(iter(maps.values())).shape).reshape(3, -1)
    place = {"model": pictured.name, "image": np.array(pictured.images.ids)[image], "row": row, "column": column}
    return pd.DataFrame(place | {name: values.flatten().numpy() for name, values in maps.items()})


def _relative_to_peak(heat: Tensor) -> Tensor:
    return heat / heat.max().clamp(min=1e-12)


def fixations(pictured: PicturedModel) -> Chart:
    """Draw which patches FDT fixates, and in what order: Figure 9 of its paper or, for a single image, Figure 1."""
    blocks = len(pictured.fdt.blocks)
    maps = attention_maps(pictured.classifier, pictured.inputs(), pictured.name)
    pictures = pictured.pictures()
    assert maps.fixation_logits is not None and maps.fixation is not None
    title = f"Where {pictured.name} looks ({pictured.source})"
    if len(pictures) == 1:
        figure, (panels,) = picture_grid(title, [""], 2, extra_height=1.1)
        show(panels[0], pictures[0])
        show_path(panels[1], pictures[0], maps.fixation_logits[0], font_size=8)
        panels[0].set_xlabel("Image")
        panels[1].set_xlabel(f"The likeliest fixation of each of the {blocks} blocks")
    else:
        figure, rows = picture_grid(
            title, ["Image", "Fixation order", "Fixation map", "Attention"], len(pictures), 0.45
        )
        for index, picture in enumerate(pictures):
            show(rows[0][index], picture)
            show_path(rows[1][index], picture, maps.fixation_logits[index], font_size=5.5)
            show_heat(rows[2][index], picture, maps.fixation[index])
            show_heat(rows[3][index], picture, _relative_to_peak(maps.attention[index]))
        add_heat_scale(figure, f"{FIXATION_SCALE}; attention rollout, relative to its peak")
    data = _patch_rows(pictured, fixation=maps.fixation, attention=maps.attention)
    order: dict[tuple[str, int, int], str] = {}
    for image, logits in zip(pictured.images.ids, maps.fixation_logits, strict=True):
        for block, row, column in fixation_path(logits):
            order[image, row, column] = f"{order.get((image, row, column), '')} {block}".strip()
    data["likeliest_in_blocks"] = [
        order.get(place, "") for place in zip(data["image"], data["row"], data["column"], strict=True)
    ]
    return Chart("fixations", title, figure, data)


def attention(models: Sequence[PicturedModel]) -> Chart:
    """Draw each model's attention rollout over the images, in one row for each model."""
    title = f"Attention rollout to the class token ({models[0].source})"
    figure, rows = picture_grid(title, ["Image", *(pictured.name for pictured in models)], len(models[0].images), 0.45)
    for panel, picture in zip(rows[0], models[0].pictures(), strict=True):
        show(panel, picture)
    data = []
    for pictured, panels in zip(models, rows[1:], strict=True):
        maps = attention_maps(pictured.classifier, pictured.inputs(), pictured.name).attention
        for panel, picture, heat in zip(panels, pictured.pictures(), maps, strict=True):
            show_heat(panel, picture, _relative_to_peak(heat))
        data.append(_patch_rows(pictured, attention=maps))
    add_heat_scale(figure, "Attention, relative to each image's peak")
    return Chart("attention", title, figure, pd.concat(data))


def inversion(models: Sequence[PicturedModel], steps: int, seed: int) -> Chart:
    """Draw the images that can be rebuilt from each model's features: Figure 7 of the FDT paper."""
    title = f"Feature inversion ({models[0].source})"
    names = ["Image", *(pictured.name for pictured in models)]
    figure, rows = picture_grid(title, names, len(models[0].images), 0.17 * len(models))
    for panel, image in zip(rows[0], models[0].inputs(), strict=True):
        show(panel, as_array(image))
    data = []
    for pictured, panels in zip(models, rows[1:], strict=True):
        for panel, name, image in zip(panels, pictured.images.ids, pictured.inputs(), strict=True):
            found = invert(pictured.classifier, image, steps, seed, pictured.name)
            show(panel, as_array(found.image))
            panel.set_xlabel(f"distance {found.first_distance:.3g} → {found.distance:.2g}", fontsize=6.5, labelpad=2)
            data.append(
                {
                    "model": pictured.name,
                    "image": name,
                    "first_distance": found.first_distance,
                    "distance": found.distance,
                }
            )
    return Chart("inversion", title, figure, pd.DataFrame(data))


@torch.no_grad()
def difficulty(pictured: PicturedModel, count: int, batch_size: int) -> Chart:
    """Draw the images on which FDT spends the least and the most compute: Figure 8 of its paper."""
    network = pictured.fdt
    classifier = pictured.classifier
    if len(pictured.images) < 2:
        raise RobenchError("Easy and hard samples need at least two images.")
    batches = batch_ranges(len(pictured.images), batch_size)
    macs = torch.cat(
        [network.gated_macs(classifier.gated_forward(pictured.inputs(b), "hard")[1]).cpu() for b in batches]
    )
    order = macs.argsort(stable=True).tolist()
    half = max(1, min(count, len(macs)) // 2)
    chosen = order[:half] + order[-half:]
    shown = replace(pictured, images=pictured.images.take(chosen))
    maps = attention_maps(classifier, shown.inputs(), pictured.name).fixation
    assert maps is not None
    title = f"The easiest and hardest of {len(macs)} images for {pictured.name} ({pictured.source})"
    figure, (top, bottom) = picture_grid(title, ["Image", "Fixation map"], len(chosen), 0.8)
    gmacs = (macs[chosen].cpu().double() / 1e9).tolist()
    for index, picture in enumerate(shown.pictures()):
        show(top[index], picture)
        show_heat(bottom[index], picture, maps[index])
        top[index].set_title("easy" if index < half else "hard", pad=2)
        bottom[index].set_xlabel(f"{gmacs[index]:#.3g} GMACs", fontsize=6.5, labelpad=2)
    add_heat_scale(figure, FIXATION_SCALE)
    data = pd.DataFrame(
        {"model": pictured.name, "image": shown.images.ids, "gmacs": gmacs, "fixation": maps.mean(dim=(1, 2))}
    )
    return Chart("difficulty", title, figure, data)


def perturbations(pictured: PicturedModel, conditions: Sequence[Condition], seed: int) -> Chart:
    """Draw each image beside its attacked and corrupted versions, with the model's predictions.

    The attacks move away from the model's own prediction, so the images need no labels.
    """
    classifier = pictured.classifier
    clean = pictured.inputs()
    device = pictured.runtime.device
    logits = classifier(clean)
    versions = {"clean": clean}
    for condition in conditions:
        if condition.kind == "corruption":
            crops = load_batch(pictured.images, crop_for(str(condition.variant), pictured.images), range(len(clean)))
            corrupted = apply_condition(crops[:, : clean.shape[1]].to(device), condition, seed, pictured.images.ids)
            versions[condition.label] = to_unit(resize(corrupted, (clean.shape[2], clean.shape[3])))
        elif not (attack := ATTACKS[condition.name]).why_skipped(logits.shape[1]):
            problem = Problem(AttackedModel(classifier, device), clean, logits.argmax(dim=1), logits.shape[1], seed)
            versions[condition.label] = attack.propose(problem, condition.settings)

    has_gates = isinstance(pictured.model.network, FDT)
    names = ["Input", "Fixation map"] if has_gates else ["Input"]
    title = f"{pictured.name} under attack and corruption ({pictured.source})"
    extra_height = 0.3 * len(clean) + 0.2 + (0.45 if has_gates else 0)  # for the captions and the colour bar
    figure, rows = picture_grid(title, names * len(clean), len(versions), extra_height)
    data: list[dict[str, object]] = []
    for column, (label, pixels) in enumerate(versions.items()):
        rows[0][column].set_title(textwrap.fill(label.replace("_", " "), 20), pad=3, fontsize=7)
        confidences, predictions = classifier(pixels).softmax(dim=1).max(dim=1)
        maps = attention_maps(classifier, pixels, pictured.name).fixation if has_gates else None
        for index, image in enumerate(pixels):
            panel = rows[index * len(names)][column]
            predicted = pictured.class_name(int(predictions[index]))
            changed = bool(predictions[index] != logits[index].argmax())
            show(panel, as_array(image))
            caption = f"{start_of(predicted, 22)}\n{confidences[index]:.0%}{', changed' if changed else ''}"
            panel.set_xlabel(caption, fontsize=6.5, labelpad=2, color=WRONG_COLOUR if changed else "black")
            data.append(
                {
                    "model": pictured.name,
                    "image": pictured.images.ids[index],
                    "condition": label,
                    "prediction": predicted,
                }
            )
            data[-1]["confidence"] = float(confidences[index])
            if maps is not None:
                show_heat(rows[2 * index + 1][column], as_array(image), maps[index])
                data[-1]["fixation"] = float(maps[index].mean())
    if has_gates:
        add_heat_scale(figure, FIXATION_SCALE)
    return Chart("perturbations", title, figure, pd.DataFrame(data))


def draw(
    kind: str,
    files: Sequence[str],
    models: Models,
    data: PathLike | None = None,
    *,
    steps: int,
    attacks: Sequence[str],
    corruptions: Sequence[str],
    severity: int,
    eps: str | None = None,
    count: int | None = None,
    out: Path | None = None,
    **options: Unpack[Options],
) -> Iterator[Path]:
    """Draw `files`, or else the data set's images, and yield each PNG's path. The keywords are the command's flags."""
    picks_images = kind == "difficulty"  # from the whole sample
    if max(count or 0, 0 if picks_images else len(files)) > MAX_IMAGES:
        raise RobenchError(f"One figure shows at most {MAX_IMAGES} images.")
    conditions = attack_conditions(attacks, "standard", eps, None)
    count = count or DEFAULT_COUNTS[kind]
    setup = Setup(models, data, options)
    if files:
        images = whole = unlabelled(files, setup.places.shareable)
        source = "own images"
    else:
        whole = setup.dataset.split("val")
        images = whole.sample(options.get("limit") if picks_images else count, setup.seed)
        source = setup.dataset.name
    conditions += corruption_conditions(corruptions, [severity], fitting_flavor(whole.common_size))[1:]
    kinds: dict[str, Callable[[list[PicturedModel]], Chart]] = {
        "fixations": lambda group: fixations(group[0]),
        "attention": attention,
        "inversion": lambda group: inversion(group, steps, setup.seed),
        "difficulty": lambda group: halving_batches(partial(difficulty, group[0], count), batch_size=64),
        "perturbations": lambda group: perturbations(group[0], conditions, setup.seed),
    }
    folder = out or setup.workspace.reports / "visualizations"
    for shown in [setup.models] if kind in OF_ALL_MODELS else [[each] for each in setup.models]:
        with setup.in_use(shown) as classifiers, styled():
            group = []
            for model, classifier in zip(shown, classifiers, strict=True):
                fitted = replace(model, preprocessing=fit(model, classifier, images, whole, setup.runtime.device)[0])
                group.append(PicturedModel(fitted, classifier, images, source, setup.runtime))
            chart = kinds[kind](group)
        # The name depends on the content, so that a picture of other images or models does not replace this one.
        contents = digest(images.listing_digest, [each.model.info.digest for each in group], chart.data.to_csv())
        chart = replace(chart, name=f"{kind}-{slug(group[0].name)}-{contents[:6]}")
        chart.save(folder)
        yield folder / f"{chart.name}.png"
