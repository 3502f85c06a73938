import click

from robench.cli.options import device_option, root_option


@click.command()
@device_option
@root_option
def demo(device: str | None, root: str) -> None:
    """Train, attack, corrupt and report on built-in data, in about five minutes."""
    from robench.api.demo import run_demo
    from robench.cli.output.reports import print_reports

    print_reports(run_demo(device, root))
