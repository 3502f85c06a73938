"""The commands that train: `train`, `study`, `demo` and `doctor`."""

import logging
from pathlib import Path
from typing import Any

import click

import robench
from robench.cli.help import Command, Whole, section
from robench.cli.options import (
    SingleValued,
    data_option,
    device_option,
    json_option,
    plugin_option,
    root_option,
    runtime_options,
    skip_option,
    tint_strength_option,
    verbose_option,
)
from robench.core.errors import RobenchError, some
from robench.core.progress import progress
from robench.core.workspace import Workspace
from robench.results.measurement import MEASUREMENTS

log = logging.getLogger(__name__)


@click.command(
    cls=SingleValued,
    examples=[
        "robench train fdt-s --budget 0.5",
        "robench train net.py:build --data my-photos --adversarial pgd --eps 4/255",
    ],
)
@click.argument("model")
@section(
    "The run",
    data_option,
    click.option("--recipe", metavar="NAME|FILE|RUN", help="Default: one that fits the data and the model."),
    click.option("--epochs", type=Whole(1), help="Override the recipe's; the warm-up scales with it."),
    click.option("--seed", type=Whole(0), default=0, show_default=True, help="Each seed is a run of its own."),
    click.option("--name", help="The name of the runs of a file.py:factory or a probe."),
    click.option(
        "--init", metavar="FILE|timm/NAME", help="Start from these weights. FDT takes the layers it shares with DeiT."
    ),
    click.option(
        "--probe", is_flag=True, help="Fit only a linear head on MODEL: timm/NAME, hf/ORG/NAME or open_clip/ORG/NAME."
    ),
    click.option(
        "--budget", type=float, help="For FDT models: the share of patches that each block processes. Default: 0.5."
    ),
    click.option("--overwrite", is_flag=True, help="Replace an existing run of this name."),
)
@section(
    "Robust training",
    click.option("--method", metavar="NAME", help="The loss: pgd, trades, augmix, or one that a --plugin registers."),
    click.option(
        "--adversarial", type=click.Choice(["pgd", "trades"], case_sensitive=False), help="Train on attacked images."
    ),
    click.option("--eps", help="The bound of that attack, as in 8/255. Default: 4/255."),
    click.option("--attack-steps", type=Whole(1), help="The steps of that attack. Default: 10."),
    click.option("--augmix", is_flag=True, help="Train with AugMix and its consistency loss."),
    click.option(
        "--noise", type=float, metavar="SIGMA", help="Add Gaussian noise, as in 0.25, to prepare for `robench certify`."
    ),
)
@section(
    "The shortcut test",
    click.option("--tinted", is_flag=True, help="Tint the training images by class, for the shortcut test."),
    tint_strength_option,
)
@section(
    "Output",
    click.option("--tensorboard", is_flag=True, help="Also log each epoch for TensorBoard, in the run's folder."),
    verbose_option,
    json_option,
)
@runtime_options
@section("Device", click.option("--compile", is_flag=True, help="Train through torch.compile."))
@plugin_option
@skip_option
@root_option
def train(model: str, data: str | None, as_json: bool, plugins: tuple[str, ...], **options: Any) -> None:
    """Train a model, plainly or to be robust.

    MODEL is a zoo name such as fdt-s, a timm architecture or file.py:factory. Repeat the command to resume.
    """
    from robench.api.models import train_and_evaluate
    from robench.cli.measured import print_measured

    path, clean = train_and_evaluate(model, data, **options)
    if clean is not None:
        print_measured(MEASUREMENTS["evaluate"], clean, options, as_json)
    click.echo(f"Weights: {path}", err=as_json)


@click.command(cls=Command, examples=["robench study paper-demo --dry-run", "robench study status"])
@click.argument("name", metavar="NAME|FILE.toml|status")
@click.argument("which", required=False, metavar="")
@section(
    "The study",
    click.option("--data", metavar="NAME|PATH", help="Override the study's data set."),
    click.option("--dry-run", is_flag=True, help="List the jobs, with estimates of time and disk."),
    click.option("--jobs", type=Whole(1), help="How many run at once here. Default: one per GPU, or per core."),
    device_option,
)
@section(
    "Slurm",
    click.option("--slurm", is_flag=True, help="Submit the jobs to Slurm, and return."),
    click.option("--partition", help="The partition to submit to."),
    click.option("--account", help="The account to charge."),
    click.option("--qos", help="The quality of service."),
    click.option("--constraint", help="The features that a node must have."),
    click.option("--gpus", type=Whole(0), default=1, show_default=True, help="GPUs per training."),
    click.option("--cpus", type=Whole(1), default=8, show_default=True, help="Cores per GPU, or per job."),
    click.option("--memory", help="Of each job, as in 64G."),
    click.option("--minutes", type=Whole(2), default=1440, show_default=True, help="The time limit."),
)
@verbose_option
@root_option
def study(name: str, which: str | None, **options: Any) -> None:
    """Train, measure and report a whole grid, skipping what is done. `robench study status` shows its progress."""
    from robench.cli.printing import print_estimates, print_status
    from robench.studies.jobs import started_studies

    if name == "status":
        for status in started_studies(Workspace.at(Path(options["root"]).absolute()), which):
            print_status(status)
    elif which:
        raise click.UsageError(f"Run one study at a time, without '{which}'.")
    elif (status := robench.study(name, **options)).estimates:
        print_estimates(status)
    elif options["slurm"]:
        click.echo(f"Submitted {status.submitted} jobs. Follow them with: robench study status")
    else:
        print_status(status)
        if not status.done:
            raise SystemExit(1)


@click.command(cls=Command, examples=["robench demo"])
@device_option
@verbose_option
@root_option
def demo(device: str | None, root: str) -> None:
    """Train, attack, corrupt and report on built-in data, in about five minutes."""
    from robench.cli.printing import print_reports

    click.echo("Data set: the built-in demo. For your own, see `robench data add`.", err=True)
    runs = [
        robench.train(model, "demo", tinted=tinted, device=device, root=root)
        for model in ("deit-nano", "fdt-nano")
        for tinted in (False, True)
    ]
    for measure in (robench.evaluate, robench.attack, robench.corrupt):
        measure(runs, "demo", device=device, root=root)
    print_reports(robench.report("demo", root=root))


@click.command(cls=Command, examples=["robench doctor --device cuda"])
@device_option
@verbose_option
def doctor(device: str | None) -> None:
    """Check a device's results against the CPU's, in about a minute. Paste the output into a bug report."""
    from robench.cli.printing import print_findings
    from robench.doctor.checks import CHECKS, run_check
    from robench.doctor.machine import describe, throughputs
    from robench.runtime.devices import Runtime

    runtime = Runtime.choose(device, training=True, shard=False)
    findings = []
    with progress(len(CHECKS), "checks", "check") as bar:
        for name in CHECKS:
            log.debug("Checking %s.", name)  # a device may crash the process
            findings.append(run_check(name, runtime.device))
            bar.update()
    print_findings(str(runtime.device), findings, [*describe(runtime).items(), *throughputs(runtime)])
    if failed := [each.name for each in findings if not each.passed]:
        raise RobenchError(
            f"{runtime.device} failed {some(failed)}.\nDo not publish its numbers. Please report this output."
        )
