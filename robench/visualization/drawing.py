"""From a kind of picture, models and images to its files."""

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
from robench.corruptions.conditions import corruption_conditions
from robench.corruptions.flavors import fitting_flavor
from robench.data.images import unlabelled
from robench.evaluation.fitting import fit
from robench.evaluation.options import Options
from robench.evaluation.setup import Setup
from robench.models.loading import Models
from robench.reporting.style import Chart, styled
from robench.runtime.memory import halving_batches
from robench.visualization import scenes
from robench.visualization.scenes import Viewer

MAX_IMAGES = 16


@dataclass(frozen=True)
class Wishes:
    count: int
    steps: int
    conditions: Sequence[Condition]
    seed: int


@dataclass(frozen=True)
class Scene:
    draw: Callable[[Sequence[Viewer], Wishes], Chart]
    count: int
    """How many images it shows by default."""
    all_models: bool = False
    """Whether one picture shows them all."""
    searches: bool = False
    """Whether it picks its images from all that it is given."""


SCENES = {
    "fixations": Scene(lambda viewers, _: scenes.fixations(viewers[0]), 6),
    "attention": Scene(lambda viewers, _: scenes.attention(viewers), 6, all_models=True),
    "inversion": Scene(
        lambda viewers, wishes: scenes.inversion(viewers, wishes.steps, wishes.seed), 4, all_models=True
    ),
    "difficulty": Scene(
        lambda viewers, wishes: halving_batches(partial(scenes.difficulty, viewers[0], wishes.count), 64),
        6,
        searches=True,
    ),
    "perturbations": Scene(lambda viewers, wishes: scenes.perturbations(viewers[0], wishes.conditions, wishes.seed), 2),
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
    """Each picture's PNG. Without `files`, the images are the data set's."""
    scene = SCENES[kind]
    if max(count or 0, 0 if scene.searches else len(files)) > MAX_IMAGES:
        raise RobenchError(f"One figure shows at most {MAX_IMAGES} images.")
    conditions, count = attack_conditions(attacks, "standard", eps, None), count or scene.count
    setup = Setup(models, data, options)
    if files:
        images, source = unlabelled(files, setup.places.shareable), "own images"
    else:
        limit = options.get("limit") if scene.searches else count
        images, source = setup.dataset.split("val").sample(limit, setup.seed), setup.dataset.name
    whole, viewers = images if files else setup.dataset.split("val"), []
    conditions += corruption_conditions(corruptions, [severity], fitting_flavor(whole.common_size))[1:]
    wishes = Wishes(count, steps, conditions, setup.seed)
    for model in setup.models:
        with setup.running([model]):
            found = fit(model, images, whole, setup.runtime)
        viewers.append(
            Viewer(replace(model, preprocessing=found.preprocessing), found.classifier, images, source, setup.runtime)
        )
    folder = out or setup.workspace.reports / "visualizations"

    for group in [viewers] if scene.all_models else [[viewer] for viewer in viewers]:
        with setup.running([viewer.model for viewer in group]), styled():
            chart = scene.draw(group, wishes)
        # Other images or models get another file, and so replace nothing.
        contents = digest(images.listing_digest, [viewer.model.info.digest for viewer in group], chart.data.to_csv())
        chart = replace(chart, name=f"{kind}-{slug(group[0].name)}-{contents[:6]}")
        chart.save(folder)
        yield folder / f"{chart.name}.png"
