import click

from robench.cli.options import root_option
from robench.core.suites import FLAVOR_NAMES, PRESETS


@click.command()
@click.option("--data", metavar="NAME|PATH", help="Default: every data set with results.")
@click.option("--published", is_flag=True, help="Aggregate the paper's Tables 5-8 instead, and check its Tables 1-3.")
@click.option("--preset", type=click.Choice(PRESETS), help="Where both were measured, show this one.")
@click.option("--flavor", type=click.Choice(FLAVOR_NAMES), help="Likewise.")
@click.option("--limit", type=click.IntRange(1), help="Where several samples were measured, prefer this size.")
@root_option
def report(
    data: str | None, published: bool, preset: str | None, flavor: str | None, limit: int | None, root: str
) -> None:
    """Write Tables 1-8, the figures and index.html from stored results."""
    from robench.core.workspace import Workspace
    from robench.reporting.formats import to_markdown
    from robench.reporting.measured import Choice
    from robench.reporting.writer import write_published, write_reports

    workspace = Workspace.at(root)
    for written in (
        [write_published(workspace)] if published else write_reports(workspace, data, Choice(preset, flavor, limit))
    ):
        for name in ("table2", "table3", "worst_case"):
            if written.tables.get(name) and written.tables[name].cells:
                click.echo(to_markdown(written.tables[name]))
        for note in written.notes:
            click.echo(note)
        if written.missing:
            click.echo("To fill the empty cells:\n" + "\n".join(f"  {command}" for command in written.missing))
        click.echo(f"\nAll tables and figures: {written.folder / 'index.html'}\n")
