from typing import Any

import click

from robench.cli.options import combine, json_option, plugin_option, root_option
from robench.core.workspace import Workspace

filter_options = combine(
    click.argument("keys", metavar="[KEY]...", nargs=-1),
    click.option("--model", "models", multiple=True, help="A model with all its seeds, or one run. Repeatable."),
    click.option("--data", metavar="NAME|PATH", multiple=True, help="Repeatable."),
    click.option(
        "--condition", "conditions", multiple=True, help="Such as pgd, pgd:8/255, fog:3 or noise. Repeatable."
    ),
    plugin_option,
    root_option,
)


@click.group()
@root_option
def results(root: str) -> None:
    """List, show or delete stored results. Each takes KEYs from the list, and filters."""


@results.command("list")
@filter_options
@json_option
def list_results(root: str, as_json: bool, plugins: tuple[str, ...], **filters: Any) -> None:
    """One line for each result."""
    from robench.cli.output.columns import print_json
    from robench.cli.output.results import print_listing
    from robench.results.listing import find_results

    found = find_results(Workspace.at(root), **filters)
    if as_json or found.results:
        (print_json if as_json else print_listing)(found.frame())
    else:
        click.echo("No stored results match.")


@results.command()
@filter_options
@json_option
def show(root: str, as_json: bool, plugins: tuple[str, ...], **filters: Any) -> None:
    """How each result was measured, and its accuracy per class."""
    from robench.cli.output.columns import as_records, print_json
    from robench.cli.output.results import print_in_full
    from robench.results.classes import accuracy_per_class
    from robench.results.listing import find_results

    if not (found := find_results(Workspace.at(root), **filters)).results:
        raise click.ClickException("No stored results match.")
    table, classes = found.frame(), accuracy_per_class(found.results)
    if as_json:
        print_json(table.assign(per_class=[as_records(classes[key]) for key in table["key"]]))
    else:
        print_in_full(table, classes)


@results.command()
@root_option
def scrub(root: str) -> None:
    """Take the arguments of calling scripts out of the files that earlier releases stored. No number changes."""
    from robench.results.old_formats import scrub

    click.echo(f"Rewrote {len(scrub(Workspace.at(root)))} files. `robench report` rewrites the reports.")


@results.command()
@filter_options
@click.option("--yes", "-y", is_flag=True, help="Do not ask. Without a filter, that deletes every result.")
def rm(root: str, yes: bool, plugins: tuple[str, ...], **filters: Any) -> None:
    """Delete results, after listing them and asking."""
    from robench.cli.output.results import print_listing
    from robench.results.listing import find_results

    if not (found := find_results(Workspace.at(root), **filters)).results:
        raise click.ClickException("No stored results match.")
    print_listing(found.frame())
    if not yes:
        click.confirm(f"Delete these {len(found.results)} results?", abort=True)
    found.delete()
    click.echo(f"Deleted {len(found.results)} results. `robench report` rewrites the reports without them.")
