"""One row per result, with the flags that it inherits from the model's other results."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import pandas as pd

from robench.core.condition import Condition, Settings
from robench.core.errors import RobenchError
from robench.results.grid import Config, Entry, Grid
from robench.results.identity import Identity
from robench.results.label_checks import collapse_flags, label_flags
from robench.results.measurement import measurement_of
from robench.results.metric import METRICS
from robench.results.statistics import interval
from robench.results.store import Result


@dataclass(frozen=True)
class Summary:
    """The columns that every measurement's rows have. docs/own-data-and-models.md describes them."""

    model: str
    data: str
    condition: str
    severity: int | None
    n: int
    correct: int
    accuracy: float | None
    ci_low: float | None
    ci_high: float | None
    gmacs: float | None
    fixation: float | None
    flags: list[str]
    kind: str
    variant: str | None
    changes: str
    settings: Settings
    classes: int
    outputs: int
    unreadable: int
    skipped_because: str | None
    key: str
    preprocessing: Settings


class FlagFinder:
    """Finds all the flags of a result, given the current results beside it.

    What an audit finds holds for every attack on that model. And labels that look wrong on the clean images are just
    as wrong under attack or corruption.
    """

    def __init__(self, results: Iterable[Result]) -> None:
        self._of_models: dict[str, list[str]] = {}
        self._of_labels: dict[object, list[str]] = {}
        self._own_label_flags: dict[str, list[str] | None] = {}
        for result in results:
            identity = result.identity
            self._of_models.setdefault(identity.model.digest, []).extend(result.measurement.flags_of_the_model(result))
            if result.measurement.has_clean_predictions(identity.condition):
                with suppress(RobenchError):  # a damaged file is reported where it is read for its own sake
                    self._of_labels[_same_clean_predictions(identity)] = self._label_flags(result) or []

    def flags_of(self, result: Result) -> list[str]:
        identity = result.identity
        flags = list(result.details.flags)
        for flag in dict.fromkeys(self._of_models.get(identity.model.digest, [])):
            if flag not in flags and result.measurement.is_affected_by(flag, identity.condition):
                flags.append(f"audit: {flag}")
        own = self._label_flags(result)
        return flags + (self._of_labels.get(_same_clean_predictions(identity), []) if own is None else own)

    def _label_flags(self, result: Result) -> list[str] | None:
        """None if the result does not tell the clean predictions."""
        if (key := result.identity.key) not in self._own_label_flags:
            self._own_label_flags[key] = _check_labels(result)
        return self._own_label_flags[key]


def _check_labels(result: Result) -> list[str] | None:
    if (predictions := result.measurement.clean_predictions(result)) is None:
        return None
    if result.identity.model.tinted:  # falling to chance is what the shortcut test shows
        return []
    labels, predictions = result.columns("label")["label"].astype(int), predictions.astype(int)
    return label_flags(labels, predictions, result.identity.outputs) + collapse_flags(labels, predictions)


def _same_clean_predictions(identity: Identity) -> tuple[object, ...]:
    """Equal for the results in which the model sees the same clean pixels."""
    own_crop = measurement_of(identity.condition.kind).own_crop
    return identity.model.digest, identity.sample.digest, identity.outputs, own_crop


def summarize(result: Result, flags: Sequence[str]) -> Summary:
    identity, condition = result.identity, result.identity.condition
    columns = result.columns("correct", "macs", "fixation")
    correct = columns["correct"]
    low, high = interval(correct) if len(correct) else (None, None)
    return Summary(
        model=identity.model.name,
        data=identity.sample.data,
        condition=condition.name,
        severity=condition.severity,
        n=len(correct),
        correct=int(correct.sum()),
        accuracy=100 * int(correct.sum()) / len(correct) if len(correct) else None,
        ci_low=low,
        ci_high=high,
        gmacs=float(columns["macs"].mean()) / 1e9 if "macs" in columns else None,
        fixation=float(columns["fixation"].mean()) if "fixation" in columns else None,
        flags=list(flags),
        kind=condition.kind,
        variant=condition.variant,
        changes=condition.shown_changes,
        settings=condition.settings,
        classes=identity.sample.classes,
        outputs=identity.outputs,
        unreadable=identity.sample.skipped,
        skipped_because=result.details.skipped_because,
        key=identity.key,
        preprocessing=json.loads(json.dumps(identity.preprocessing)),  # the same whether it was stored or not
    )


def summary_frame(results: Sequence[Result], others: Sequence[Result] = ()) -> pd.DataFrame:
    """The rows that a measurement returns. `others` are further current results of the same models."""
    known = list({result.identity.key: result for result in (*others, *results)}.values())
    finder = FlagFinder([*(other for other in others if other.measurement.flags_of_the_model(other)), *results])
    rows = []
    for result in results:
        same_model = [other for other in known if other.identity.model == result.identity.model]
        result = result.measurement.in_light_of(result, same_model)
        row = vars(summarize(result, finder.flags_of(result)))
        rows.append(row | _own_metric(result) | result.measurement.row_details(result))
    return pd.DataFrame(rows).astype({"severity": "Int64", "accuracy": float, "gmacs": float, "fixation": float})


def _own_metric(result: Result) -> dict[str, object]:
    """A column for the measurement's metric, where that is not the accuracy."""
    if (name := result.measurement.metric) in Summary.__annotations__:
        return {}
    score = METRICS[name].score(result)
    return {name: score.value if score else None}


def grid_of(rows: pd.DataFrame) -> Grid:
    """One measurement's rows, to be averaged as a report averages them. Each run is a configuration."""
    grid = Grid(rows["data"].iloc[0])
    for row in rows.itertuples():
        severity = None if pd.isna(row.severity) else row.severity
        condition = Condition(row.kind, row.condition, severity, changes=row.changes)
        entry = Entry(row.accuracy if row.n else None, flags=tuple(row.flags))
        grid.put(Config(row.model), None, condition.key, entry)
    return grid
