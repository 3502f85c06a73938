"""The commands that read stored results: `table`, `compare`, `report` and `results`."""

from typing import Any

import click

import robench
from robench.cli.help import Command, Group, Whole, combine, section
from robench.cli.options import GATE, SingleValued, given, json_option, plugin_option, root_option, verbose_option
from robench.core.condition import FLAVOR_NAMES, PRESETS
from robench.core.errors import RobenchError
from robench.core.workspace import Workspace

FLAVOR_HELP = f"Show the corruptions of this flavor: {', '.join(FLAVOR_NAMES)}."
by_option = click.option("--by", metavar="class|COLUMN", help="Split the images by class, or by a label file's column.")


@click.command(
    cls=SingleValued, examples=["robench table", "robench table --condition clean --condition worst_case --format tex"]
)
@section(
    "Rows and columns",
    click.option("--model", multiple=True, help="A row: a model with all its seeds, or one run. Default: all."),
    click.option("--condition", multiple=True, help="A column, as above. Default: all that have the metric."),
    click.option("--data", metavar="NAME|PATH", multiple=True, help="A group of columns. Default: all with results."),
    by_option,
    click.option(
        "--metric",
        metavar="NAME",
        help="Such as top5, ece, worst_class_accuracy, mce or mean_radius. Default: accuracy, and the median radius.",
    ),
    click.option("--label", metavar="OLD=NEW", multiple=True, help="Rename a row, a column or a data set. Repeatable."),
    click.option("--baseline", metavar="MODEL", help="What the others are tested against. Default: the first row."),
)
@section(
    "Output",
    click.option(
        "--format",
        type=click.Choice(["text", "md", "csv", "tex"], case_sensitive=False),
        default="text",
        help="Markdown, CSV or LaTeX, for a file. Default: text that fits the screen.",
    ),
    verbose_option,
    json_option,
)
@section(
    "Where several were measured",
    click.option("--preset", type=click.Choice(PRESETS, case_sensitive=False), help="Show the attacks of this preset."),
    click.option("--flavor", type=click.Choice(FLAVOR_NAMES, case_sensitive=False), metavar="NAME", help=FLAVOR_HELP),
    click.option("--limit", type=Whole(1), help="Prefer the results on this many images."),
)
@plugin_option
@root_option
def table(as_json: bool, plugins: tuple[str, ...], **options: Any) -> None:
    """Print a table of stored results, as text, Markdown, CSV or LaTeX.

    --model, --condition and --data are repeatable.

    \b
    clean                    without attack or corruption
    uncorrupted              the crop that the corruptions start from
    pgd, pgd:8/255           a white-box attack at each measured bound, or at one
    pgd:targeted             its targeted runs; likewise pgd:transfer and pgd:from=MODEL
    fog, fog:3               a corruption's mean over severities, or one severity
    noise, blur, ...         the mean over a family
    attacks, corruptions     the mean of the 13 attacks, or of the 75 cells
    worst_case               the audit, also as worst_case:8/255 or worst_case:l2
    worst_case:union         the images that survive every audited threat
    radius                   the smallest adversarial perturbation, also as radius:l2
    """
    if as_json:
        from robench.cli.printing import print_json

        print_json(robench.table(**given(options | {"format": None})))
    else:
        click.echo(robench.table(**given(options)), nl=False)


@click.command(
    cls=SingleValued, examples=["robench compare new old", "robench compare new old --by class --tolerance 2"]
)
@click.argument("first")
@click.argument("second")
@section(
    "What to compare",
    click.option("--data", metavar="NAME|PATH", help="Needed if both were measured on several data sets."),
    click.option(
        "--metric", metavar="NAME", help="What to compare, as for `table`. Default: accuracy, and the mean radius."
    ),
    by_option,
)
@section("Output", verbose_option, json_option)
@section(
    GATE,
    click.option("--fail-if-worse", is_flag=True, help="Exit with 3 if FIRST is significantly worse in any row."),
    click.option("--tolerance", type=float, metavar="POINTS", help="Exit with 3 unless a larger loss is ruled out."),
)
@plugin_option
@root_option
def compare(first: str, second: str, as_json: bool, plugins: tuple[str, ...], **options: Any) -> None:
    """Test one model against another on the same images, from stored results.

    Each of FIRST and SECOND is a model (deit-s, timm/resnet50), a configuration with all its seeds (fdt-s-b0.5,
    deit-s-tinted), or one run (fdt-s-b0.5-seed1).
    """
    from robench.cli.printing import print_comparison, print_json
    from robench.results.comparison import Compared

    compared = Compared.of(first, second, **options)
    if as_json:
        print_json(compared.rows)
    elif compared.wholes:
        print_comparison(compared)
    compared.enforce()


@click.command(cls=Command, examples=["robench report", "robench report --data photos --images"])
@section(
    "What it shows",
    click.option("--data", metavar="NAME|PATH", help="Default: every data set with results."),
    click.option("--images", is_flag=True, help="Put the wrong images on the page, with their file names."),
    click.option("--paper", is_flag=True, help="Add the FDT paper's tables. Default: only beside DeiT or FDT."),
    click.option(
        "--published", is_flag=True, help="Report the numbers that the FDT paper published, and check its arithmetic."
    ),
)
@section(
    "Where several were measured",
    click.option("--preset", type=click.Choice(PRESETS), help="Show the attacks of this preset."),
    click.option("--flavor", type=click.Choice(FLAVOR_NAMES), metavar="NAME", help=FLAVOR_HELP),
    click.option("--limit", type=Whole(1), help="Prefer the results on this many images."),
)
@plugin_option
@verbose_option
@root_option
def report(plugins: tuple[str, ...], **options: Any) -> None:
    """Write a page, tables and figures from stored results."""
    from robench.cli.printing import print_reports

    print_reports(robench.report(**options))


filter_options = combine(
    click.argument("keys", metavar="[KEY]...", nargs=-1),
    section(
        "Filters",
        click.option("--model", "models", multiple=True, help="A model with all its seeds, or one run. Repeatable."),
        click.option("--data", metavar="NAME|PATH", multiple=True, help="A data set. Repeatable."),
        click.option(
            "--condition", "conditions", multiple=True, help="Such as pgd, pgd:8/255, fog:3 or noise. Repeatable."
        ),
    ),
    plugin_option,
    root_option,
)


@click.group(cls=Group, examples=["robench results list --model new"])
@root_option
def results(root: str) -> None:
    """List, show or delete stored results. Each takes KEYs from the list, and filters."""


@results.command("list", examples=["robench results list --model new"])
@filter_options
@verbose_option
@json_option
def list_results(root: str, as_json: bool, plugins: tuple[str, ...], **filters: Any) -> None:
    """One line for each result."""
    from robench.cli.printing import print_json, print_listing
    from robench.results.listing import find_results

    found = find_results(Workspace.at(root), **filters)
    if as_json or found.results:
        (print_json if as_json else print_listing)(found.frame())
    else:
        click.echo("No stored results match.")


@results.command(examples=["robench results show --model new --condition clean"])
@filter_options
@json_option
def show(root: str, as_json: bool, plugins: tuple[str, ...], **filters: Any) -> None:
    """How each result was measured, and its accuracy per class."""
    from robench.cli.printing import print_in_full, print_json
    from robench.results.listing import find_results
    from robench.results.summary import accuracy_per_class

    if not (found := find_results(Workspace.at(root), **filters)).results:
        raise RobenchError("No stored results match.")
    if as_json:
        table, classes = found.frame(), accuracy_per_class(found.results)
        print_json(table.assign(per_class=[classes[key].to_dict("records") for key in table["key"]]))
    else:
        print_in_full(found)


@results.command(examples=["robench results scrub"])
@root_option
def scrub(root: str) -> None:
    """Take the arguments of calling scripts out of the files that earlier releases stored. No number changes."""
    from robench.results.old_formats import scrub

    click.echo(f"Rewrote {len(scrub(Workspace.at(root)))} files. `robench report` rewrites the reports.")


@results.command(examples=["robench results rm --model old --condition fog"])
@filter_options
@click.option("--yes", "-y", is_flag=True, help="Do not ask. Without a filter, that deletes every result.")
def rm(root: str, yes: bool, plugins: tuple[str, ...], **filters: Any) -> None:
    """Delete results, after listing them and asking."""
    from robench.cli.printing import echo, print_listing
    from robench.results.listing import find_results

    if not (found := find_results(Workspace.at(root), **filters)).results:
        raise RobenchError("No stored results match.")
    print_listing(found.frame())
    if not yes:
        click.confirm(f"Delete these {len(found.results)} results?", abort=True)
    found.delete()
    echo(f"Deleted {len(found.results)} results. `robench report` rewrites the reports without them.")
