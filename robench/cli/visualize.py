from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from robench.cli.options import device_option, eval_seed_option, given, limit_option, model_options, root_option

DEFAULT_COUNTS = {"fixations": 6, "attention": 6, "inversion": 4, "difficulty": 6, "perturbations": 2}
MAX_IMAGES = 16


@click.command()
@click.argument("kind", type=click.Choice(list(DEFAULT_COUNTS), case_sensitive=False), metavar="KIND")
@click.argument("files", metavar="[IMAGE]...", nargs=-1, type=click.Path(exists=True, dir_okay=False))
@model_options
@click.option("--count", type=click.IntRange(1, MAX_IMAGES), help="How many of the data set's images to show.")
@click.option("--steps", type=click.IntRange(1), default=600, show_default=True, help="Of each inversion.")
@click.option(
    "--attack", "attacks", multiple=True, default=["fgsm", "pgd"], show_default=True, help="For perturbations."
)
@click.option("--eps", help="For those attacks, which use the standard preset.")
@click.option(
    "--corruption", "corruptions", multiple=True, default=["fog", "snow"], show_default=True, help="Likewise."
)
@click.option("--severity", type=click.IntRange(1, 5), default=3, show_default=True, help="For those corruptions.")
@click.option("--out", type=click.Path(path_type=Path, file_okay=False), help="Default: reports/visualizations.")
@limit_option
@eval_seed_option
@device_option
@root_option
def visualize(
    kind: str,
    files: tuple[str, ...],
    models: tuple[str, ...],
    data: str | None,
    count: int | None,
    steps: int,
    attacks: tuple[str, ...],
    eps: str | None,
    corruptions: tuple[str, ...],
    severity: int,
    out: Path | None,
    **options: Any,
) -> None:
    """Draw what a model sees in the data set's images, or in your own.

    \b
    fixations      their order, their map and attention (Figure 9; with one image, Figure 1)
    attention      attention rollout, one row per model
    inversion      images rebuilt from the class token (Figure 7)
    difficulty     the cheapest and the costliest images (Figure 8)
    perturbations  an image beside its attacked and corrupted versions
    """
    if len(files) > MAX_IMAGES and kind != "difficulty":
        raise click.ClickException(f"One figure shows at most {MAX_IMAGES} images.")

    from robench.attacks.conditions import attack_conditions
    from robench.core.files import slug
    from robench.core.hashing import digest
    from robench.corruptions.conditions import corruption_conditions
    from robench.data.images import unlabelled
    from robench.evaluation.setup import Setup
    from robench.models.classifier import frozen
    from robench.reporting.style import styled
    from robench.visualization import scenes

    conditions = attack_conditions(attacks, "standard", eps, None)
    conditions += corruption_conditions(corruptions, [severity], "imagenet-c")[1:]
    keywords: Any = given(options)
    setup, count = Setup(models, data, keywords), count or DEFAULT_COUNTS[kind]
    if files:
        images, source = unlabelled(files), "own images"
    else:
        images, source = setup.dataset.split("val"), setup.dataset.name
        images = images.sample(options["limit"] if kind == "difficulty" else count, setup.seed)
    viewers = [scenes.Viewer(model, images, source, setup.runtime) for model in setup.models]
    folder = out or setup.workspace.reports / "visualizations"

    together = kind in ("attention", "inversion")
    for group in [viewers] if together else [[viewer] for viewer in viewers]:
        with ExitStack() as stack, styled():
            for viewer in group:
                stack.enter_context(frozen(viewer.model.network, setup.runtime.device))
            chart = {
                "fixations": lambda group: scenes.fixations(group[0]),
                "attention": scenes.attention,
                "inversion": lambda group: scenes.inversion(group, steps, setup.seed),
                "difficulty": lambda group: scenes.difficulty(group[0], count, 64),
                "perturbations": lambda group: scenes.perturbations(group[0], conditions, setup.seed),
            }[kind](group)
        # Other images or models get another file, and so replace nothing.
        contents = digest(images.listing_digest, [viewer.model.info.digest for viewer in group], chart.data.to_csv())
        chart = replace(chart, name=f"{kind}-{slug(group[0].name)}-{contents[:6]}")
        chart.save(folder)
        click.echo(folder / f"{chart.name}.png")
