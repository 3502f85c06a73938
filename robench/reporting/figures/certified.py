"""Certified accuracy at every L2 radius."""

import numpy as np

from robench.reporting.figure import BANDS, FIGURES, FigureKind, caption_for
from robench.reporting.style import Chart
from robench.reporting.survival import Panel, draw_panels, thresholds_of
from robench.results.certificates import largest_radius
from robench.results.grid import Grid
from robench.results.radii import radii_of

POINTS = 211  # of which the last ten lie beyond the largest radius, so that the drop to 0 shows


def certified(grid: Grid) -> Chart | None:
    averages = ((key, grid.average(config, key)) for key in grid.keys("certified") for config in grid.all_configs())
    results = {key: average.sources[0] for key, average in averages if average}
    if not results:
        return None
    panels = []
    for key, result in results.items():
        radii = np.linspace(0, 1.05 * largest_radius(result.identity.condition.settings), POINTS)
        panels.append(Panel(key, thresholds_of(grid, key, radii_of), radii, "L2 radius"))
    figure, data = draw_panels(
        grid, "Certified accuracy of the smoothed classifier", panels, "radius", "Certified accuracy (%)"
    )
    caveats = dict.fromkeys(result.measurement.caveat(result) for result in results.values())
    text = (
        f"Certified accuracy against the radius. {' '.join(caveats)} A curve ends where its draws can certify no more."
    )
    return Chart("certified", caption_for(grid, text, data, BANDS), figure, data)


FIGURES.add(FigureKind("certified", certified))
