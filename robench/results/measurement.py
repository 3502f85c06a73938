"""What a measurement is, and the registry of them all.

A measurement declares how it is run and what its conditions mean. What its results hold, such as an audit's checks or
each image's radius, they say themselves. The command line builds its help from the measurements, so they import NumPy
and torch only when they run.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, is_dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import robench
from robench.core.condition import Condition, Key, Settings
from robench.core.errors import RobenchError
from robench.core.hashing import code_digest
from robench.core.keywords import NoSettings, settings_of
from robench.core.registry import Registry
from robench.core.user_code import Origin, origin_of

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

ReadColumns = Callable[..., "dict[str, np.ndarray]"]
"""Returns those of the named columns that a result has."""


@dataclass(frozen=True)
class Workload:
    """What a study's dry run multiplies by a model's speed. All but `results` are per image."""

    results: int = 1
    forward_passes: float = 1
    gradient_passes: float = 0
    corruptions: int = 0
    flavor: str = "imagenet-c"
    """Of those corruptions."""
    factor_if_gated: float = 1
    """On the gradient passes, since a model with gates has several gradients to follow."""


class Measurement:
    """One kind of result. The docstring of a subclass is the help of its command.

    A subclass needs `name`, `kind`, `title` and either `score` or `measure`. All else has a default that suits an
    accuracy on changed images.
    """

    name: ClassVar[str]
    """Of its command, its Python function and its section in a study."""
    kind: ClassVar[str]
    """What its stored results call it."""
    title: ClassVar[str]
    """In tables."""
    settings: ClassVar[type] = NoSettings
    """A frozen dataclass whose fields are declared with `robench.setting`."""
    version: ClassVar[int] = 1
    """Raise it when the numbers are corrected. Results of earlier versions are then not reused."""
    order: ClassVar[int] = 100
    """Its place among the measurements in tables."""
    examples: ClassVar[tuple[str, ...]] = ("--model net.py:build --checkpoint best.pt --data photos",)
    """The arguments of the commands that begin its help."""
    epilog: ClassVar[str | None] = None
    """Ends the help of its command."""
    meaning: ClassVar[str] = ""
    """Explains its title on the page, for a reader who does not know it."""
    origin: Origin | None = None
    """Set for a plug-in."""

    columns: ClassVar[tuple[str, ...]] = ("correct", "prediction", "label_rank", "confidence", "macs", "fixation")
    """The per-image columns that describe the model under the condition. A metric applies if it needs no others."""
    metric: ClassVar[str] = "accuracy"
    """What tables show by default."""
    tested_metric: ClassVar[str | None] = None
    """What paired tests compare, where that is not `metric`."""

    accuracy_means: ClassVar[str] = "accuracy"
    """What the column `accuracy` of its rows is, which `fail_under=` tests."""

    adversarial: ClassVar[bool] = False
    """Whether it is an attack's upper bound on robustness, which a hidden gradient inflates."""
    depends_on_batch: ClassVar[bool] = True
    """False if an image's record is the same in any batch, so that the batch size need not identify the result."""
    own_crop: ClassVar[bool] = False
    """Whether it crops images in its own way, and not as the model's preprocessing does."""
    figure: ClassVar[str | None] = None
    """The registered figure that its command draws."""

    # A suite has many conditions, which a table shows on one sample of images and may average. Any other
    # measurement's results each stand alone, with their own sample.
    means: ClassVar[Mapping[str, tuple[Key, ...]]] = {}
    """The conditions of each mean that users can name. The first is that of the whole suite."""
    is_suite: ClassVar[bool] = False
    variant_setting: ClassVar[str | None] = None
    """The setting whose value is stored as `Condition.variant`."""
    unperturbed: ClassVar[Condition | None] = None
    """The condition that gives the accuracy on this suite's own images, before anything is done to them."""
    unperturbed_key: ClassVar[Key | None] = None
    """Where tables put that."""
    aliases: ClassVar[Mapping[str, str]] = {}
    """Other spellings of the names of its conditions."""
    qualifiers: ClassVar[tuple[str, ...]] = ()
    """The words that may narrow a selection, as in `pgd:targeted`."""
    detail_setting: ClassVar[str] = "eps"
    """The setting that a number selects, as in `pgd:8/255`."""

    @property
    def positional_setting(self) -> str | None:
        """The setting whose values are plain words after the command."""
        return next((each.name for each in settings_of(self.settings) if each.positional), None)

    # Measuring

    def check(self, settings: Any) -> None:
        """Raise RobenchError for settings that cannot be meant. It runs before any model or image is loaded."""

    def check_in_study(self, settings: Any) -> None:
        """Likewise for a section of a study, before any model is trained."""
        self.check(settings)

    def measure(self, setup: Any, settings: Any) -> Any:
        """Measure every model of the `Setup`, or find its result in the store. Return the list of those results."""
        return setup.score_batches(self.condition(settings), partial(self.score, settings), self)

    def score(self, settings: Any, under_test: Any, images: "Tensor", batch: Any) -> dict[str, Any]:
        """Return the records of one batch of images in [0, 1]: those of `under_test.score`, and any others."""
        raise NotImplementedError

    def condition(self, settings: Any) -> Condition:
        """The condition that identifies a result with these settings."""
        values = asdict(settings)
        changes = ", ".join(f"{name}={value}" for name, value in values.items())
        if self.origin:
            values["code"] = code_digest(type(self).score)
        return Condition(self.kind, self.kind, settings=values, changes=changes, version=self.version)

    def workload(self, settings: Any) -> Workload:
        return Workload()

    def jobs_for_all_models(self, settings: Any) -> dict[str, Settings]:
        """How a study splits it if the models are measured `together`: each job's name and changed settings."""
        return {"all": {}}

    # What its conditions mean

    def has_clean_predictions(self, condition: Condition) -> bool:
        """Whether the column `prediction` is that of the untouched images."""
        return False

    def untouched_predictions(self, condition: Condition, read: ReadColumns) -> "np.ndarray | None":
        """What the model said of each image before any change, if the records tell. It shows mismatched labels."""
        return read("prediction").get("prediction") if self.has_clean_predictions(condition) else None

    def adapts_to_the_model(self, condition: Condition) -> bool:
        """Whether it also holds against hidden gradients, and so is better evidence than a fixed attack."""
        return False

    def is_unperturbed(self, condition: Condition) -> bool:
        return self.unperturbed is not None and condition.key == self.unperturbed.key

    def qualifiers_of(self, condition: Condition) -> set[str]:
        """Those of `qualifiers` that describe this condition."""
        return set()

    def comparison_rows(
        self, shared: Sequence[Key], stored: Sequence[Key], metric: str
    ) -> Iterator[tuple[str, Sequence[Key]]]:
        """Yield the name of each row of `robench compare`, and the conditions that it averages.

        Both models have a value for the `shared` conditions. `stored` also has those that had to be skipped.
        `metric` is the title of what is compared.
        """
        for key in shared:
            yield " ".join(map(str, key[1:] or key)), [key]

    def method(self, condition: Condition, norm: str | None) -> str:
        """The settings in words, for captions, as far as the condition's label does not tell them."""
        return ""

    def caveat(self, condition: Condition) -> str:
        """A sentence without which its numbers would be misread. Tables and figures print it."""
        return ""

    def radii_shown(self, condition: Condition) -> list[float]:
        """If there are any, a table shows the accuracy beyond each of these radii, in place of one value."""
        return []


MEASUREMENTS: Registry[Measurement] = Registry("measurement", "robench.measurements")


def all_measurements() -> list[Measurement]:
    return sorted(MEASUREMENTS, key=lambda measurement: (measurement.order, measurement.name))


class UnloadedMeasurement(Measurement):
    """Stands in for a plug-in that is not loaded. Its results are listed, but nothing says what their rows mean."""

    name = kind = title = "unknown"
    columns = ()


def measurement_of(kind: object) -> Measurement:
    """The measurement that makes results of this kind."""
    return next((each for each in MEASUREMENTS if each.kind == kind), UnloadedMeasurement())


OTHER_COMMANDS = ("data", "demo", "doctor", "models", "results", "visualize")


def register_measurement(definition: type[Measurement]) -> type[Measurement]:
    """Add a kind of measurement. It gets a command, a function in `robench`, and a section in studies.

    Its results reach `table`, `compare` and the report. On the command line, all of those need `--plugin FILE.py`.

    Args:
        definition: A subclass of `robench.Measurement` with a `name`, a `kind`, a `title` and a method `score`.

    Returns:
        The class, so that this can be a decorator.

    Example:
        >>> import robench, torch
        >>> @robench.register_measurement
        ... class Negative(robench.Measurement):
        ...     "Measure the accuracy on negatives."
        ...     name = kind = "negative"
        ...     title = "Negative"
        ...     def score(self, settings, under_test, images, batch):
        ...         return under_test.score(1 - images, batch.ids, batch.labels, batch.seed)
        >>> images = torch.eye(3).view(3, 3, 1, 1)
        >>> robench.negative(torch.nn.Flatten(), (images, torch.arange(3)))["accuracy"].tolist()
        [0.0]
    """
    if not (isinstance(definition, type) and issubclass(definition, Measurement)):
        raise RobenchError("register_measurement takes a subclass of robench.Measurement.")
    if absent := [each for each in ("name", "kind", "title") if not hasattr(definition, each)]:
        raise RobenchError(f"The measurement {definition.__name__} needs a `{absent[0]}`.")
    if not is_dataclass(definition.settings):
        raise RobenchError(f"The `settings` of {definition.__name__} must be a dataclass of `robench.setting` fields.")
    others = [each for each in MEASUREMENTS if each.origin is None or each.name != definition.name]
    taken = {*robench.__all__, *OTHER_COMMANDS, *(word for each in others for word in (each.name, each.kind))}
    for word in (definition.name, definition.kind):
        if word in taken or not re.fullmatch(r"[a-z][a-z0-9_]*", word):
            raise RobenchError(f"'{word}' is taken, or is not made of lower-case letters, digits and '_'.")
    measurement = definition()
    measurement.origin = origin_of(definition)
    MEASUREMENTS.replace(measurement)
    return definition
