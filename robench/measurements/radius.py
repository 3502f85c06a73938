"""Each image's smallest adversarial perturbation, which gives the accuracy at every bound."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from robench.core.condition import Condition, Key
from robench.core.keywords import setting
from robench.core.threat import Threat, threat_names
from robench.results.measurement import MEASUREMENTS, Measurement, Workload

if TYPE_CHECKING:
    from robench.evaluation.setup import Setup
    from robench.results.store import Result

PASSES = 300  # gradient passes for an image and a search, for a study's estimate of its time


@dataclass(frozen=True)
class RadiusSettings:
    norm: str = setting("linf", "How the size of a perturbation is measured.", choices=threat_names())
    own_gradients: bool = setting(False, "Follow only the model's own gradient, and no adaptive one.")


class Radius(Measurement):
    """Find each image's smallest adversarial perturbation, and so the accuracy at every epsilon.

    Returns:
        One row for each model. `median_radius` lies between `median_low` and `median_high` with 95% confidence, and
        counts a misclassified image as 0. `curve` lists pairs of a bound and the accuracy there. `accuracy` is the
        clean one.

    Example:
        >>> import robench, torch
        >>> images = torch.tensor([[0.8, 0.2, 0.0], [0.2, 0.6, 0.0], [0.0, 0.4, 0.6]]).view(3, 3, 1, 1)
        >>> rows = robench.radius(torch.nn.Flatten(), (images, torch.arange(3)))
        >>> round(float(rows["median_radius"][0]), 2)  # half the gap between the two brightest channels
        0.2
    """

    name = "radius"
    kind = "radius"
    title = "Radius"
    settings = RadiusSettings
    order = 4
    examples = ("--model net.py:build --checkpoint best.pt --data photos --limit 100",)
    meaning = (
        "The size of the smallest change that was found to make the model get an image wrong. Larger is more robust. "
        "It follows gradients that adapt to the model, unless it says 'own gradients'."
    )
    columns = ("radius",)  # the others are the clean image's
    metric = "median_radius"
    tested_metric = "mean_radius"
    accuracy_means = "clean accuracy"
    adversarial = True
    figure = "radius"
    qualifiers = ("adaptive", "own_gradients", *threat_names())

    def check(self, settings: RadiusSettings) -> None:
        Threat.parse(settings.norm, 0)

    def measure(self, setup: "Setup", settings: RadiusSettings) -> "list[Result]":
        from robench.evaluation.worst_cases import measure_radius

        runner = setup.runner(gradients=True, default_limit=setup.dataset.attack_limit)
        results = []
        for model in setup.models:
            with setup.models_under_test(runner, [model]) as (under_test,):
                results.append(measure_radius(runner, under_test, settings.norm.lower(), bool(settings.own_gradients)))
        return results

    def workload(self, settings: RadiusSettings) -> Workload:
        return Workload(gradient_passes=PASSES, factor_if_gated=1 if settings.own_gradients else 3)

    def has_clean_predictions(self, condition: Condition) -> bool:
        return True

    def adapts_to_the_model(self, condition: Condition) -> bool:
        return not condition.settings["own_gradients"]

    def qualifiers_of(self, condition: Condition) -> set[str]:
        return {condition.settings["norm"], "adaptive" if self.adapts_to_the_model(condition) else "own_gradients"}

    def comparison_rows(
        self, shared: Sequence[Key], stored: Sequence[Key], metric: str
    ) -> Iterator[tuple[str, Sequence[Key]]]:
        """Named as in "mean radius (linf)"."""
        for key in shared:
            yield metric.lower() + str(key[1]).removeprefix(self.kind), [key]


MEASUREMENTS.add(Radius())
