"""`robench doctor`."""

import click

from robench.cli.options import device_option
from robench.core.errors import some


@click.command()
@device_option
def doctor(device: str | None) -> None:
    """Check a device's results against the CPU's, in about a minute. Paste the output into a bug report."""
    from robench.cli.output.diagnosis import print_facts, print_findings
    from robench.doctor.checks import CHECKS, run_check
    from robench.doctor.machine import describe, throughputs
    from robench.runtime.devices import Runtime

    runtime = Runtime.choose(device, training=True, shard=False)
    print_facts(describe(runtime).items())
    failed = print_findings(run_check(name, runtime.device) for name in CHECKS)
    print_facts(throughputs(runtime))
    if failed:
        raise click.ClickException(
            f"{runtime.device} failed {some(failed)}.\nDo not publish its numbers. Please report this output."
        )
    click.echo(f"Every check passed on {runtime.device}.")
