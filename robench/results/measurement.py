"""What a measurement is, and the registry of them all.

The runner, the query, tables, the page, studies and the command line learn all that they know of a kind of result
from its `Measurement`. The command line builds its help from them, so they import NumPy and torch only when they run.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from robench.core.condition import Condition, Key, Settings
from robench.core.errors import RobenchError, some
from robench.core.hashing import code_digest
from robench.core.keywords import NoSettings, settings_of
from robench.core.registry import Registry

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd
    from torch import Tensor

    from robench.core.threat import Threat
    from robench.core.user_code import Origin
    from robench.results.metric import Metric
    from robench.results.recorder import Rows
    from robench.results.selector import ConditionSelector
    from robench.results.store import Result


@dataclass(frozen=True)
class TableColumn:
    title: str
    keys: tuple[Key, ...]
    """The conditions that it averages."""
    metric: "Metric | None" = None
    """For a column that only makes sense in one metric, such as the certified accuracy at one radius."""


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


@dataclass(frozen=True)
class Account:
    """What the page says about how one result came about."""

    headline: str
    text: str
    checks: Sequence[tuple[str, str, str]] = ()
    """The name, verdict and evidence of each."""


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
    """A frozen dataclass whose fields are declared with `core.settings.setting`."""
    version: ClassVar[int] = 1
    """Raise it when the numbers are corrected. Results of earlier versions are then not reused."""
    order: ClassVar[int] = 100
    """Its place among the measurements in tables."""
    epilog: ClassVar[str | None] = None
    """Ends the help of its command."""
    meaning: ClassVar[str] = ""
    """Explains its title on the page, for a reader who does not know it."""
    origin: "Origin | None" = None
    """Set for a plug-in."""

    columns: ClassVar[tuple[str, ...]] = ("correct", "prediction", "confidence", "macs", "fixation")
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
    unperturbed_key: ClassVar[Key | None] = None
    """Where tables put the clean accuracy on this suite's own images."""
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

    def measure(self, setup: Any, settings: Any) -> "list[Result]":
        """Measure every model of the `evaluation.setup.Setup`, or find its result in the store."""
        results: list[Result] = setup.score_batches(self.condition(settings), partial(self.score, settings), self)
        return results

    def score(self, settings: Any, under_test: Any, images: "Tensor", batch: Any) -> "Rows":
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

    # Reading a result

    def has_clean_predictions(self, condition: Condition) -> bool:
        """Whether the column `prediction` is that of the untouched images."""
        return False

    def clean_predictions(self, result: "Result") -> "np.ndarray | None":
        """The model's predictions for the untouched images, if the result tells them. They reveal wrong labels."""
        if not self.has_clean_predictions(result.identity.condition):
            return None
        return result.columns("prediction").get("prediction")

    def flags_of_the_model(self, result: "Result") -> Sequence[str]:
        """What this result shows about the model itself, and so about its other results."""
        return ()

    def is_affected_by(self, flag: str, condition: Condition) -> bool:
        """Whether such a flag of the model makes a result under this condition doubtful too."""
        return self.adversarial

    def has_answered(self, result: "Result", flag: str) -> bool:
        """Whether the result got round what this flag of it says, as an audit does through a surrogate that works."""
        return False

    def adapts_to_the_model(self, condition: Condition) -> bool:
        """Whether it also holds against hidden gradients, and so is better evidence than a fixed attack."""
        return False

    def misclassified_within(self, result: "Result", threat: "Threat") -> "np.ndarray | None":
        """For each image, whether this result found a misclassified version of it inside `threat`."""
        return None

    def in_light_of(self, result: "Result", others: "Sequence[Result]") -> "Result":
        """Return `result` as it is shown, given the other current results of the same model."""
        return result

    def derive(self, results: "Sequence[Result]") -> "list[Result]":
        """Return the results that follow from these results of one model, and are not stored themselves."""
        return []

    def row_details(self, result: "Result") -> dict[str, object]:
        """The columns that its rows have beside those of `Summary`."""
        return {}

    # Showing results

    def is_unperturbed(self, condition: Condition) -> bool:
        """Whether a result under this condition, of any kind, belongs at `unperturbed_key`."""
        return False

    def names_of(self, condition: Condition) -> set[str]:
        """The names by which users may select this condition."""
        return {condition.name}

    def shared_settings(self, condition: Condition) -> str:
        """A digest of what must be the same for all models in one column, beside the condition's label."""
        return condition.comparable

    def qualifiers_of(self, condition: Condition) -> set[str]:
        """Those of `qualifiers` that describe this condition."""
        return set()

    def is_shown_unasked(self, condition: Condition) -> bool:
        """False for a condition that only a table which names it should show."""
        return True

    def table_columns(self, selector: "ConditionSelector", conditions: Sequence[Condition]) -> list[TableColumn]:
        """The columns of `robench table` for the measured conditions that `selector` matches: one for each."""
        ordered = sorted(conditions, key=lambda each: (each.settings.get(self.detail_setting, 0), each.label))
        return [TableColumn(self.title_of(each), (each.key,)) for each in ordered]

    def title_of(self, condition: Condition) -> str:
        return self.title + condition.label.removeprefix(condition.name)

    def comparison_rows(
        self, shared: Sequence[Key], stored: Sequence[Key], metric: "Metric"
    ) -> Iterator[tuple[str, Sequence[Key]]]:
        """Yield the name of each row of `robench compare`, and the conditions that it averages.

        Both models have a value for the `shared` conditions. `stored` also has those that had to be skipped.
        """
        for key in shared:
            yield " ".join(map(str, key[1:] or key)), [key]

    def method(self, result: "Result") -> str:
        """The settings in words, for captions, as far as the condition's label does not tell them."""
        return ""

    def caveat(self, result: "Result") -> str:
        """A sentence without which its numbers would be misread. Tables and figures print it."""
        return ""

    def revision_note(self, result: "Result") -> str:
        """For a result that `in_light_of` has revised: what did so."""
        return ""

    def account(self, result: "Result") -> Account | None:
        return None

    def figure_for(self, rows: "pd.DataFrame") -> str | None:
        """The registered figure that its command draws of these rows."""
        return self.figure

    def text(self, rows: "pd.DataFrame", keywords: Settings) -> Iterator[str] | None:
        """The lines that its command prints, or None for a plain table. `keywords` are those of the command."""
        return None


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


def require_complete(selector: "ConditionSelector", mean: TableColumn, measured: Sequence[Condition]) -> TableColumn:
    """Return the column of a named mean, which never stands for only some of its conditions."""
    keys = {condition.key for condition in measured}
    if absent := [":".join(map(str, key[1:])) for key in mean.keys if key not in keys]:
        raise RobenchError(
            f"'{selector}' is a mean of {len(mean.keys)} conditions, and {some(absent)} are not measured."
        )
    return mean
