"""What `doctor` finds, line by line as it goes, since a device may hang."""

from collections.abc import Iterable

import click

from robench.cli.output.columns import print_columns
from robench.doctor.checks import Finding


def print_facts(facts: Iterable[tuple[str, str]]) -> None:
    first, *others = facts
    print_columns(first, others, left=(0, 1))
    click.echo()


def print_findings(findings: Iterable[Finding]) -> list[str]:
    """Returns the names of those that failed."""
    failed = []
    for each in findings:
        click.echo(f"{'ok' if each.passed else 'FAILED':6}  {each.name:18} {each.seconds:5.1f} s  {each.evidence}")
        failed += [] if each.passed else [each.name]
    click.echo()
    return failed
