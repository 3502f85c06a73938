"""Accuracy against epsilon, for radii whose curve has a closed form."""

import numpy as np
import pytest

from robench.core.flags import Radii
from robench.reporting.figure import FIGURES, styled
from robench.results.current import read_set
from robench.results.query import Choice, query
from tests.helpers import store_result
from tests.reporting.made_up import RADIUS


@pytest.mark.parametrize(("robust", "scale"), [(2 / 255, "linear"), (20 / 255, "function")])
def test_a_weak_models_curve_stays_readable_and_true_beside_a_robust_one(tmp_path, robust, scale):
    largest = {"plain": 1 / 255, "robust": robust}
    for name, radius in largest.items():
        radii = np.linspace(0, radius, 500)
        store_result(tmp_path, name, RADIUS, radii > 0, radius=radii, more={"radii": Radii(1, 1, [], None)})
    with styled():
        chart = FIGURES["radius"].draw(query(read_set(tmp_path / "reports/results/set"), Choice()).grid)
    (axes,) = chart.figure.axes
    assert axes.get_xscale() == scale and ("square-root" in axes.get_xlabel()) == (scale == "function")
    for line, radius in zip(axes.lines, largest.values(), strict=False):
        levels, accuracy = line.get_data()
        np.testing.assert_allclose(accuracy, 100 * (1 - levels / 255 / radius).clip(min=0), atol=0.3)
        assert (accuracy > 0).sum() >= 20
