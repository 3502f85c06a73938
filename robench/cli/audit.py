from typing import Any

import click

from robench.cli.options import given, measurement_options
from robench.core.threat import NORM_NAMES


@click.command()
@click.option("--eps", help="The bound. Default: 4/255 for linf, 0.5 for l2.")
@click.option("--norm", type=click.Choice(NORM_NAMES, case_sensitive=False), default="linf", show_default=True)
@click.option(
    "--transfer-from", metavar="MODEL", multiple=True, help="Also attack with this model's gradients. Repeatable."
)
@measurement_options
def audit(models: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Measure worst-case accuracy, and check for gradient masking."""
    import robench
    from robench.cli.output import print_json
    from robench.core.workspace import Workspace
    from robench.reporting.figures import epsilon
    from robench.reporting.style import styled
    from robench.reporting.writer import report_folder

    table = robench.audit(models, **given(options))
    audits = table.to_dict("records")
    if as_json:
        print_json(table)
    else:
        for each in audits:
            _print_audit(each)
    with styled():
        chart = epsilon(audits[0]["data"], audits)
    assert chart is not None
    folder = report_folder(Workspace.at(options["root"]), audits[0]["data"])
    chart.save(folder)
    click.echo(f"Accuracy against epsilon: {folder / 'epsilon.png'}", err=True)


def _print_audit(audit: dict[str, Any]) -> None:
    from robench.cli.output import print_columns

    click.echo(f"\n{audit['model']} on {audit['data']}, {audit['threat']}\n")
    reached = [stage for stage in audit["stages"] if stage["removed"] or stage["left"]]
    rows = [
        [stage["stage"], stage["removed"], stage["left"], f"{100 * stage['left'] / audit['n']:.1f}"]
        for stage in reached
    ]
    print_columns(["stage", "removed", "left", "accuracy"], rows)
    click.echo()
    checks = [[check["name"], check["verdict"].replace("flag", "FLAG"), check["evidence"]] for check in audit["checks"]]
    print_columns(["check", "verdict", "evidence"], checks, left=(0, 1, 2))
    click.echo(
        f"\nWorst case: {audit['accuracy']:.1f}% ({audit['correct']} of {audit['n']}; "
        f"95% interval {audit['ci_low']:.1f} to {audit['ci_high']:.1f})"
    )
    if compute := audit["compute"]:
        cost = (
            f", GMACs {compute['clean_gmacs']:.4g} to {compute['attacked_gmacs']:.4g}" if compute["clean_gmacs"] else ""
        )
        click.echo(
            f"Compute attack: fixation {compute['clean_fixation']:.2f} to {compute['attacked_fixation']:.2f}{cost}"
        )
    advice = {check["name"]: check["advice"] for check in audit["checks"]}
    for flag in audit["flags"]:
        click.echo(f"FLAGGED, {flag}. {advice.get(flag, '')}")
