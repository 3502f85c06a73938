"""Accuracy on the images as they are."""

from typing import TYPE_CHECKING, Any

from robench.core.condition import Condition
from robench.results.measurement import MEASUREMENTS, Measurement

if TYPE_CHECKING:
    from robench.evaluation.setup import Setup
    from robench.results.store import Result


class Clean(Measurement):
    """Measure clean accuracy, and what an image costs in GMACs.

    Returns:
        One row for each model.

    Example:
        >>> import robench, torch
        >>> images = torch.rand(50, 3, 1, 1, generator=torch.Generator().manual_seed(0))
        >>> labels = images.flatten(1).argmax(dim=1)  # the brightest channel
        >>> robench.evaluate(torch.nn.Flatten(), (images, labels))[["n", "accuracy"]]
            n  accuracy
        0  50     100.0
    """

    name = "evaluate"
    kind = "clean"
    title = "Clean"
    order = 0
    meaning = "Images as they are, with no attack or corruption."
    depends_on_batch = False
    is_suite = True

    def measure(self, setup: "Setup", settings: Any) -> "list[Result]":
        from robench.evaluation.corrupted import measure_clean

        runner = setup.runner()
        with setup.models_under_test(runner) as models_under_test:
            return measure_clean(runner, models_under_test)

    def has_clean_predictions(self, condition: Condition) -> bool:
        return True


MEASUREMENTS.add(Clean())
