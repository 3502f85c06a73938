"""`robench visualize KIND`: loading the models and images, drawing the picture and saving it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Unpack

from robench.attacks.conditions import attack_conditions
from robench.core.condition import Condition
from robench.core.errors import RobenchError
from robench.core.files import slug
from robench.core.hashing import digest
from robench.core.workspace import PathLike
from robench.corruptions.applying import corruption_conditions
from robench.corruptions.definition import fitting_flavor
from robench.data.images import unlabelled
from robench.evaluation.fitting import fit
from robench.evaluation.setup import Options, Setup
from robench.models.loading import Models
from robench.reporting.figure import Chart, styled
from robench.runtime.memory import halving_batches
from robench.visualization import pictures
from robench.visualization.pictures import PicturedModel

MAX_IMAGES = 16
"""More images than this would be too small to see in one figure."""


@dataclass(frozen=True)
class PictureSettings:
    """The command's options that a picture may need."""

    count: int
    steps: int
    """The steps of a feature inversion."""
    conditions: Sequence[Condition]
    """The attacks and corruptions to show."""
    seed: int


@dataclass(frozen=True)
class PictureKind:
    """One KIND of `robench visualize`."""

    draw: Callable[[Sequence[PicturedModel], PictureSettings], Chart]
    count: int
    """How many images it shows by default."""
    shows_all_models: bool = False
    """Whether all models share one picture. If not, each gets its own."""
    picks_images: bool = False
    """Whether it chooses which images to show from the whole sample."""


def _difficulty(models: Sequence[PicturedModel], settings: PictureSettings) -> Chart:
    return halving_batches(partial(pictures.difficulty, models[0], settings.count), batch_size=64)


PICTURE_KINDS = {
    "fixations": PictureKind(lambda models, _: pictures.fixations(models[0]), count=6),
    "attention": PictureKind(lambda models, _: pictures.attention(models), count=6, shows_all_models=True),
    "inversion": PictureKind(
        lambda models, settings: pictures.inversion(models, settings.steps, settings.seed),
        count=4,
        shows_all_models=True,
    ),
    "difficulty": PictureKind(_difficulty, count=6, picks_images=True),
    "perturbations": PictureKind(
        lambda models, settings: pictures.perturbations(models[0], settings.conditions, settings.seed), count=2
    ),
}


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
    """Draw and save the pictures of one kind, as `robench visualize` does. Each is a PNG, a PDF and a CSV.

    Args:
        kind: "fixations", "attention", "inversion", "difficulty" or "perturbations".
        files: Your own image files, which need no labels. With none, the data set's images are shown.
        models: One model or a list, as for `robench.evaluate`.
        data: A registered name or a path. The default is the workspace's current data set.
        steps: The optimisation steps of each feature inversion.
        attacks: The attacks that "perturbations" shows, with the standard preset.
        corruptions: The corruptions that it shows.
        severity: Of those corruptions, from 1 to 5.
        eps: The bound of those attacks, as in "8/255". The default is the preset's.
        count: How many of the data set's images to show, up to 16. The default depends on the kind.
        out: The folder to write to. The default is the workspace's reports/visualizations.
        **options: Those that `robench.evaluate` takes, such as `checkpoint`, `eval_seed`, `device` and `root`.

    Yields:
        The path of each PNG. "attention" and "inversion" make one for all models, and the others one for each.

    Example:
        >>> import torch
        >>> from robench.visualization.drawing import draw
        >>> model = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
        >>> shown = {"attacks": ["fgsm"], "corruptions": ["fog"], "severity": 3, "steps": 1, "count": 1}
        >>> [path.parent.as_posix() for path in draw("perturbations", [], model, "demo", input_size=32, **shown)]
        ['reports/visualizations']
    """
    picture = PICTURE_KINDS[kind]
    if max(count or 0, 0 if picture.picks_images else len(files)) > MAX_IMAGES:
        raise RobenchError(f"One figure shows at most {MAX_IMAGES} images.")
    conditions = attack_conditions(attacks, "standard", eps, None)
    count = count or picture.count
    setup = Setup(models, data, options)
    if files:
        images = whole = unlabelled(files, setup.places.shareable)
        source = "own images"
    else:
        whole = setup.dataset.split("val")
        images = whole.sample(options.get("limit") if picture.picks_images else count, setup.seed)
        source = setup.dataset.name
    conditions += corruption_conditions(corruptions, [severity], fitting_flavor(whole.common_size))[1:]
    settings = PictureSettings(count=count, steps=steps, conditions=conditions, seed=setup.seed)
    folder = out or setup.workspace.reports / "visualizations"
    for shown in [setup.models] if picture.shows_all_models else [[each] for each in setup.models]:
        with setup.in_use(shown) as classifiers, styled():
            group = []
            for model, classifier in zip(shown, classifiers, strict=True):
                fitted = replace(model, preprocessing=fit(model, classifier, images, whole, setup.runtime.device)[0])
                group.append(PicturedModel(fitted, classifier, images, source, setup.runtime))
            chart = picture.draw(group, settings)
        # The name depends on the content, so that a picture of other images or models does not replace this one.
        contents = digest(images.listing_digest, [each.model.info.digest for each in group], chart.data.to_csv())
        chart = replace(chart, name=f"{kind}-{slug(group[0].name)}-{contents[:6]}")
        chart.save(folder)
        yield folder / f"{chart.name}.png"
