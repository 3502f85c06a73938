"""The figures that need a model: the paper's Figures 1 and 7-9, and an image beside its perturbed versions."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from robench.attacks.attacked_model import AttackedModel
from robench.attacks.definition import ATTACKS, Problem
from robench.core.class_names import describe_class
from robench.core.condition import Condition
from robench.core.errors import RobenchError
from robench.corruptions.applying import apply_condition
from robench.data.batches import batch_ranges, load_batch
from robench.data.corruptible import crop_for
from robench.data.images import ImageSet
from robench.data.preprocessing import resize, to_unit
from robench.models.classifier import Classifier
from robench.models.fdt import FDT
from robench.models.model import Model
from robench.reporting.style import Chart
from robench.runtime.devices import Runtime
from robench.visualization.attention import gaze
from robench.visualization.inversion import invert
from robench.visualization.panels import (
    add_heat_scale,
    as_array,
    fixation_path,
    picture_grid,
    show,
    show_heat,
    show_path,
)

DISPLAY_HEIGHT = 224
FIXATION_SCALE = "Share of blocks that fixate a patch"


@dataclass(frozen=True)
class Viewer:
    """One model, frozen and on the device, and the images to show it."""

    model: Model
    classifier: Classifier
    images: ImageSet
    source: str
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
        chosen = range(len(self.images)) if indices is None else indices
        return to_unit(load_batch(self.images, self.model.preprocessing.crop, chosen).to(self.runtime.device))

    def pictures(self) -> list[np.ndarray]:
        """The model's crop, at a size that people can see."""
        height, width = self.model.preprocessing.size
        large = replace(self.model.preprocessing, size=(DISPLAY_HEIGHT, round(DISPLAY_HEIGHT * width / height)))
        return [as_array(image) for image in to_unit(load_batch(self.images, large.crop, range(len(self.images))))]

    def class_name(self, index: int) -> str:
        return describe_class(self.model.classes[index]) if self.model.classes else f"class {index}"


def _patch_rows(viewer: Viewer, **maps: Tensor) -> pd.DataFrame:
    image, row, column = np.indices(next(iter(maps.values())).shape).reshape(3, -1)
    place = {"model": viewer.name, "image": np.array(viewer.images.ids)[image], "row": row, "column": column}
    return pd.DataFrame(place | {name: values.flatten().numpy() for name, values in maps.items()})


def _to_peak(heat: Tensor) -> Tensor:
    return heat / heat.max().clamp(min=1e-12)


def fixations(viewer: Viewer) -> Chart:
    """Figure 9 or, for a single image, Figure 1."""
    blocks = len(viewer.fdt.blocks)
    seen, pictures = gaze(viewer.classifier, viewer.inputs(), viewer.name), viewer.pictures()
    assert seen.fixation_odds is not None and seen.fixation is not None
    title = f"Where {viewer.name} looks ({viewer.source})"
    if len(pictures) == 1:
        figure, (panels,) = picture_grid(title, [""], 2, extra_height=1.1)
        show(panels[0], pictures[0])
        show_path(panels[1], pictures[0], seen.fixation_odds[0], font_size=8)
        panels[0].set_xlabel("Image")
        panels[1].set_xlabel(f"The likeliest fixation of each of the {blocks} blocks")
    else:
        figure, rows = picture_grid(
            title, ["Image", "Fixation order", "Fixation map", "Attention"], len(pictures), 0.45
        )
        for index, picture in enumerate(pictures):
            show(rows[0][index], picture)
            show_path(rows[1][index], picture, seen.fixation_odds[index], font_size=5.5)
            show_heat(rows[2][index], picture, seen.fixation[index])
            show_heat(rows[3][index], picture, _to_peak(seen.attention[index]))
        add_heat_scale(figure, f"{FIXATION_SCALE}; attention rollout, relative to its peak")
    data = _patch_rows(viewer, fixation=seen.fixation, attention=seen.attention)
    order: dict[tuple[str, int, int], str] = {}
    for image, odds in zip(viewer.images.ids, seen.fixation_odds, strict=True):
        for block, row, column in fixation_path(odds):
            order[image, row, column] = f"{order.get((image, row, column), '')} {block}".strip()
    data["likeliest_in_blocks"] = [
        order.get(place, "") for place in zip(data["image"], data["row"], data["column"], strict=True)
    ]
    return Chart("fixations", title, figure, data)


def attention(viewers: Sequence[Viewer]) -> Chart:
    title = f"Attention rollout to the class token ({viewers[0].source})"
    figure, rows = picture_grid(title, ["Image", *(viewer.name for viewer in viewers)], len(viewers[0].images), 0.45)
    for panel, picture in zip(rows[0], viewers[0].pictures(), strict=True):
        show(panel, picture)
    data = []
    for viewer, panels in zip(viewers, rows[1:], strict=True):
        maps = gaze(viewer.classifier, viewer.inputs(), viewer.name).attention
        for panel, picture, heat in zip(panels, viewer.pictures(), maps, strict=True):
            show_heat(panel, picture, _to_peak(heat))
        data.append(_patch_rows(viewer, attention=maps))
    add_heat_scale(figure, "Attention, relative to each image's peak")
    return Chart("attention", title, figure, pd.concat(data))


def inversion(viewers: Sequence[Viewer], steps: int, seed: int) -> Chart:
    """Figure 7."""
    title = f"Feature inversion ({viewers[0].source})"
    names = ["Image", *(viewer.name for viewer in viewers)]
    figure, rows = picture_grid(title, names, len(viewers[0].images), 0.17 * len(viewers))
    for panel, image in zip(rows[0], viewers[0].inputs(), strict=True):
        show(panel, as_array(image))
    data = []
    for viewer, panels in zip(viewers, rows[1:], strict=True):
        for panel, name, image in zip(panels, viewer.images.ids, viewer.inputs(), strict=True):
            found = invert(viewer.classifier, image, steps, seed, viewer.name)
            show(panel, as_array(found.image))
            panel.set_xlabel(f"distance {found.first_distance:.3g} → {found.distance:.2g}", fontsize=6.5, labelpad=2)
            data.append(
                {
                    "model": viewer.name,
                    "image": name,
                    "first_distance": found.first_distance,
                    "distance": found.distance,
                }
            )
    return Chart("inversion", title, figure, pd.DataFrame(data))


@torch.no_grad()
def difficulty(viewer: Viewer, count: int, batch_size: int) -> Chart:
    """Figure 8: the images that cost the least and the most."""
    network, classifier = viewer.fdt, viewer.classifier
    if len(viewer.images) < 2:
        raise RobenchError("Easy and hard samples need at least two images.")
    batches = batch_ranges(len(viewer.images), batch_size)
    macs = torch.cat([network.gated_macs(classifier.gated_forward(viewer.inputs(b), "hard")[1]).cpu() for b in batches])
    order, half = macs.argsort(stable=True).tolist(), max(1, min(count, len(macs)) // 2)
    chosen = order[:half] + order[-half:]
    shown = replace(viewer, images=viewer.images.take(chosen))
    maps = gaze(classifier, shown.inputs(), viewer.name).fixation
    assert maps is not None
    title = f"The easiest and hardest of {len(macs)} images for {viewer.name} ({viewer.source})"
    figure, (top, bottom) = picture_grid(title, ["Image", "Fixation map"], len(chosen), 0.8)
    gmacs = (macs[chosen].cpu().double() / 1e9).tolist()
    for index, picture in enumerate(shown.pictures()):
        show(top[index], picture)
        show_heat(bottom[index], picture, maps[index])
        top[index].set_title("easy" if index < half else "hard", pad=2)
        bottom[index].set_xlabel(f"{gmacs[index]:#.3g} GMACs", fontsize=6.5, labelpad=2)
    add_heat_scale(figure, FIXATION_SCALE)
    data = pd.DataFrame(
        {"model": viewer.name, "image": shown.images.ids, "gmacs": gmacs, "fixation": maps.mean(dim=(1, 2))}
    )
    return Chart("difficulty", title, figure, data)


def perturbations(viewer: Viewer, conditions: Sequence[Condition], seed: int) -> Chart:
    """Attacks aim away from the model's own prediction, so the images need no labels."""
    classifier, clean, device = viewer.classifier, viewer.inputs(), viewer.runtime.device
    logits = classifier(clean)
    versions = {"clean": clean}
    for condition in conditions:
        if condition.kind == "corruption":
            crops = load_batch(viewer.images, crop_for(str(condition.variant), viewer.images), range(len(clean)))
            corrupted = apply_condition(crops[:, : clean.shape[1]].to(device), condition, seed, viewer.images.ids)
            versions[condition.label] = to_unit(resize(corrupted, (clean.shape[2], clean.shape[3])))
        elif not (attack := ATTACKS[condition.name]).why_skipped(logits.shape[1]):
            problem = Problem(AttackedModel(classifier, device), clean, logits.argmax(dim=1), logits.shape[1], seed)
            versions[condition.label] = attack.propose(problem, condition.settings)

    has_gates = isinstance(viewer.model.network, FDT)
    names = ["Input", "Fixation map"][: 1 + has_gates]
    title = f"{viewer.name} under attack and corruption ({viewer.source})"
    figure, rows = picture_grid(title, names * len(clean), len(versions), 0.3 * len(clean) + 0.2 + 0.45 * has_gates)
    data: list[dict[str, object]] = []
    for column, (label, pixels) in enumerate(versions.items()):
        rows[0][column].set_title(textwrap.fill(label.replace("_", " "), 20), pad=3, fontsize=7)
        confidences, predictions = classifier(pixels).softmax(dim=1).max(dim=1)
        maps = gaze(classifier, pixels, viewer.name).fixation if has_gates else None
        for index, image in enumerate(pixels):
            panel, predicted = rows[index * len(names)][column], viewer.class_name(int(predictions[index]))
            changed = bool(predictions[index] != logits[index].argmax())
            show(panel, as_array(image))
            caption = f"{predicted[:22]}\n{confidences[index]:.0%}{', changed' if changed else ''}"
            panel.set_xlabel(caption, fontsize=6.5, labelpad=2, color="#B03A00" if changed else "black")
            data.append(
                {"model": viewer.name, "image": viewer.images.ids[index], "condition": label, "prediction": predicted}
            )
            data[-1]["confidence"] = float(confidences[index])
            if maps is not None:
                show_heat(rows[2 * index + 1][column], as_array(image), maps[index])
                data[-1]["fixation"] = float(maps[index].mean())
    if has_gates:
        add_heat_scale(figure, FIXATION_SCALE)
    return Chart("perturbations", title, figure, pd.DataFrame(data))
