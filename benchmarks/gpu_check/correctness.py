"""The GPU tests, with each outcome written down as it comes."""

import os
import sys
from pathlib import Path

import click
import pytest

from benchmarks.timing import add_figure
from robench.runtime.cores import cpu_count

MOST_PROCESSES = 4  # the tests' models are so small that one process leaves a GPU idle


class _Outcomes:
    def __init__(self, figures: Path) -> None:
        self._figures = figures

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            add_figure(self._figures, report.nodeid, outcome=report.outcome)


@click.command()
@click.option("--figures", type=click.Path(path_type=Path), required=True)
@click.option("--shared", expose_value=False)
@click.option("--small", is_flag=True)
def main(figures: Path, small: bool) -> None:
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # a node's other plug-ins are none of these tests' business
    options = ["-p", "xdist.plugin", "-p", "no:cacheprovider", "-q", "--tb=short", "--show-capture=no"]
    options += ["-n", str(min(MOST_PROCESSES, cpu_count())), "-m", "gpu and quick" if small else "gpu"]
    sys.exit(pytest.main([*options, "tests/gpu"], plugins=[_Outcomes(figures)]))


if __name__ == "__main__":
    main()
