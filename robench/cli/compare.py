import click

from robench.cli.options import json_option, root_option


@click.command()
@click.argument("first")
@click.argument("second")
@click.option("--data", metavar="NAME|PATH", help="Needed if both were measured on several data sets.")
@json_option
@root_option
def compare(first: str, second: str, data: str | None, as_json: bool, root: str) -> None:
    """Test FIRST against SECOND on the same images, from stored results.

    Each is a model (deit-s, timm/resnet50), a configuration with all its seeds (fdt-s-b0.5, deit-s-tinted), or one
    run (fdt-s-b0.5-seed1).
    """
    import robench
    from robench.cli.output import figure, print_columns, print_json

    table = robench.compare(first, second, data, root=root)
    if as_json:
        print_json(table)
        return

    def span(low: float, high: float) -> str:
        return f"{low:+.1f} to {high:+.1f}" if figure(low) else ""

    rows = [
        [
            *(row.condition + "†" * bool(row.flags), row.n, figure(row.first), figure(row.second)),
            figure(row.difference, "+.1f"),
            *(span(row.images_low, row.images_high), figure(row.images_p_holm, ".2g")),
            *(span(row.seeds_low, row.seeds_high), figure(row.seeds_p_holm, ".2g")),
            {first: "A", second: "B"}.get(row.better, ""),
        ]
        for row in table.itertuples()
    ]
    click.echo(
        f"A = {first} (seeds: {table['first_seeds'].max()}), B = {second} (seeds: {table['second_seeds'].max()})\n"
    )
    print_columns(["condition", "images", "A", "B", "A - B", "over images", "p", "over seeds", "p", "better"], rows)
    click.echo(
        f"\nIntervals are 95% each. p is Holm-adjusted for the {len(table)} rows; 'better' needs every p below 0.05."
    )
    if table["seeds_p"].isna().any():
        click.echo(
            "Without two seeds a side, a row speaks of these weights alone, and not of the way they were trained."
        )
    if flags := dict.fromkeys(flag for flags in table["flags"] for flag in flags):
        click.echo(f"† FLAGGED: {'; '.join(flags)}")
