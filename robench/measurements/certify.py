"""Certified accuracy in L2, by randomised smoothing (Cohen, Rosenfeld and Kolter, 2019)."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING

from robench.core.condition import Condition, Key
from robench.core.errors import RobenchError
from robench.core.keywords import Bound, setting, whole_number
from robench.core.threat import parse_eps
from robench.results.measurement import MEASUREMENTS, Measurement, ReadColumns, Workload

if TYPE_CHECKING:
    import numpy as np

    from robench.evaluation.setup import Setup
    from robench.results.store import Result

# These three are Cohen et al.'s.
SAMPLES = 100_000
SELECTION_SAMPLES = 100
ALPHA = 0.001

MOST_SAMPLES = 10**9
LARGEST_SIGMA = 10  # pixels lie in [0, 1], so more can only be meant in 255ths


@dataclass(frozen=True)
class CertifySettings:
    sigma: float | str | None = setting(None, "The standard deviation of the noise, on pixels in [0, 1].", Bound)
    samples: int = setting(SAMPLES, "The draws from which each image's bound is estimated.", int, least=1)
    alpha: float = setting(ALPHA, "The chance that one image's certificate is wrong.", float)

    def condition(self) -> Condition:
        """Raise a `RobenchError` for settings that cannot be meant."""
        if self.sigma is None:
            raise RobenchError("Give the noise with `sigma=`, usually the one that the model was trained with.")
        sigma = parse_eps(self.sigma, "l2", "sigma")
        if sigma == 0:
            raise RobenchError("`sigma=0` adds no noise, and so certifies nothing: every radius is a multiple of it.")
        if sigma > LARGEST_SIGMA:
            raise RobenchError(f"`sigma={self.sigma}` would drown pixels in [0, 1]. Did you mean {sigma:g}/255?")
        samples = whole_number("samples", self.samples, 1, MOST_SAMPLES)
        if not (isinstance(self.alpha, float) and 0 < self.alpha < 0.5):
            raise RobenchError(f"`alpha=` is the chance of a wrong certificate, such as 0.001, and not {self.alpha}.")
        if samples <= (fewest := math.floor(-math.log2(self.alpha))):
            raise RobenchError(f"With `alpha={self.alpha}`, `samples=` must be over {fewest}, or every image abstains.")
        alpha = float(self.alpha)
        settings = {"sigma": sigma, "samples": samples, "alpha": alpha}
        changes = f"sigma={sigma:g} samples={samples}" + ("" if alpha == ALPHA else f" alpha={alpha:g}")
        return Condition("certified", "certified", settings=settings, changes=changes)


class Certify(Measurement):
    """Certify each image's L2 radius for the model smoothed with Gaussian noise.

    The guarantee is for the smoothed classifier, which predicts the class that the model gives most often under
    Gaussian noise. It is not for the model itself. `train` with that noise prepares a model for this.

    Returns:
        One row for each model. `accuracy` is the smoothed classifier's, and `abstained` the percentage of images on
        which it abstains. `curve` lists pairs of a radius and the certified accuracy there. `median_radius` counts an
        image that is wrong or abstains as 0, and no radius can exceed `largest_radius`.

    Example:
        >>> import robench, torch
        >>> images = torch.tensor([[0.9, 0.1], [0.1, 0.9]]).view(2, 1, 1, 2)  # 0.57 from the boundary
        >>> rows = robench.certify(torch.nn.Flatten(), (images, torch.arange(2)), sigma=0.5, samples=10_000)
        >>> bool(0.5 < rows["median_radius"][0] < 0.57)
        True
    """

    name = "certify"
    kind = "certified"
    title = "Smoothed classifier"
    settings = CertifySettings
    order = 5
    examples = ("--sigma 0.25 --model net.py:build --checkpoint best.pt --data photos --limit 100",)
    meaning = (
        "It predicts the class that the model gives most often under Gaussian noise, or abstains, which counts as "
        "wrong. A certificate proves that no change within an L2 radius alters its prediction. That proof is not about "
        "the model itself."
    )
    columns = ("correct", "radius")
    tested_metric = "mean_radius"
    accuracy_means = "accuracy of the smoothed classifier"
    depends_on_batch = False
    figure = "certified"
    aliases = MappingProxyType({name: kind})
    detail_setting = "sigma"

    def check(self, settings: CertifySettings) -> None:
        settings.condition()

    def measure(self, setup: "Setup", settings: CertifySettings) -> "list[Result]":
        from robench.evaluation.worst_cases import certify_images

        runner = setup.runner(default_limit=setup.dataset.attack_limit)
        results = []
        for model in setup.models:
            with setup.models_under_test(runner, [model]) as (under_test,):
                results.append(certify_images(runner, under_test, settings.condition(), SELECTION_SAMPLES))
        return results

    def workload(self, settings: CertifySettings) -> Workload:
        return Workload(forward_passes=settings.samples + SELECTION_SAMPLES)

    def untouched_predictions(self, condition: Condition, read: ReadColumns) -> "np.ndarray | None":
        return read("prediction").get("prediction")  # the smoothed classifier's

    def radii_shown(self, condition: Condition) -> list[float]:
        """The multiples of sigma that so many draws can certify."""
        from robench.results.radii import largest_radius

        sigma = condition.settings["sigma"]
        return [multiple * sigma for multiple in range(math.ceil(largest_radius(condition.settings) / sigma))]

    def comparison_rows(
        self, shared: Sequence[Key], stored: Sequence[Key], metric: str
    ) -> Iterator[tuple[str, Sequence[Key]]]:
        for key in shared:
            yield f"certified {metric.lower()} of the smoothed classifier{str(key[1]).removeprefix(self.kind)}", [key]

    def caveat(self, condition: Condition) -> str:
        settings = condition.settings
        return (
            f"Certificates are L2 radii of the smoothed classifier (sigma {settings['sigma']:g}), and not of the model "
            f"itself; each holds with {100 * (1 - settings['alpha']):.10g}% confidence."
        )


MEASUREMENTS.add(Certify())
