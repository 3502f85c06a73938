"""`robench train`."""

from typing import Any

import click

from robench.cli.options import (
    SingleValued,
    data_option,
    json_option,
    plugin_option,
    root_option,
    runtime_options,
    skip_option,
    tint_strength_option,
)


@click.command(cls=SingleValued)
@click.argument("model")
@data_option
@click.option(
    "--budget", type=float, help="For FDT models: the share of patches that each block processes. Default: 0.5."
)
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
@click.option("--tinted", is_flag=True, help="Tint the training images by class, for the shortcut test.")
@tint_strength_option
@click.option("--method", metavar="NAME", help="The loss: pgd, trades, augmix, or one that a --plugin registers.")
@plugin_option
@click.option(
    "--adversarial", type=click.Choice(["pgd", "trades"], case_sensitive=False), help="Train on attacked images."
)
@click.option("--eps", help="The bound of that attack, as in 8/255. Default: 4/255.")
@click.option("--attack-steps", type=click.IntRange(1), help="The steps of that attack. Default: 10.")
@click.option("--augmix", is_flag=True, help="Train with AugMix and its consistency loss.")
@click.option(
    "--noise", type=float, metavar="SIGMA", help="Add Gaussian noise, as in 0.25, to prepare for `robench certify`."
)
@click.option("--name", help="The name of the runs of a file.py:factory. Default: file-factory.")
@click.option("--epochs", type=click.IntRange(1), help="Override the recipe's; the warm-up scales with it.")
@click.option("--recipe", metavar="NAME|FILE|RUN", help="Default: one that fits the data and the model.")
@click.option(
    "--init", metavar="FILE|timm/NAME", help="Start from these weights. FDT takes the layers it shares with DeiT."
)
@click.option("--overwrite", is_flag=True, help="Replace an existing run of this name.")
@click.option("--tensorboard", is_flag=True, help="Also log each epoch for TensorBoard, in the run's folder.")
@click.option("--compile", is_flag=True, help="Train through torch.compile.")
@skip_option
@runtime_options
@json_option
@root_option
def train(model: str, data: str | None, as_json: bool, plugins: tuple[str, ...], **options: Any) -> None:
    """Train MODEL: a zoo name such as fdt-s, a timm architecture or file.py:factory. Repeat the command to resume."""
    from robench.api.models import train_and_evaluate
    from robench.cli.output.columns import print_json
    from robench.cli.output.measurements import print_clean

    path, clean = train_and_evaluate(model, data, **options)
    if clean is not None:
        (print_json if as_json else print_clean)(clean)
    click.echo(f"Weights: {path}", err=as_json)
