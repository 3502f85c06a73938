"""One row for each result, with every flag that bears on it: its own, its model's and its labels'."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd

from robench.core.condition import Condition, Settings
from robench.core.errors import RobenchError, some
from robench.core.flags import COLLAPSED, UNKNOWN
from robench.core.keywords import settings_text
from robench.results.groups import grouped
from robench.results.measurement import measurement_of
from robench.results.metadata import Identity
from robench.results.metric import METRICS
from robench.results.radii import summarize_certificates, summarize_radii
from robench.results.statistics import interval, sign_test
from robench.results.store import Result, classes_of
from robench.results.worst_case import all_answered, audit_remarks, lowered_by_others

# What an audit finds when even adaptive gradients fail.
BEYOND_ADAPTIVE_GRADIENTS = (UNKNOWN, "black-box beats white-box")

# For the signs that the labels do not mean the model's outputs.
MIN_IMAGES = 6
NEAR_CHANCE = 0.15  # of the way from chance to no error
MIN_GAIN = 0.1
MAX_P = 0.001
COLLAPSED_SHARE = 0.8


@dataclass(frozen=True)
class Summary:
    """The columns that every measurement's rows have. `SHARED_COLUMNS` describes them to users."""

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
    finder = FlagFinder(known)
    rows = []
    for result in results:
        same_model = [other for other in known if other.identity.model == result.identity.model]
        result = lowered_by_others(result, same_model) if result.is_audit else result
        row = vars(summarize(result, finder.flags_of(result)))
        rows.append(row | _own_metric(result) | _own_columns(result))
    return pd.DataFrame(rows).astype({"severity": "Int64", "accuracy": float, "gmacs": float, "fixation": float})


def condition_of(row: Any) -> Condition:
    """Of a `Summary`, or of its row in a DataFrame."""
    severity = None if pd.isna(row.severity) else int(row.severity)
    return Condition(row.kind, row.condition, severity, settings=row.settings, changes=row.changes)


def preprocessing_in_words(identity: Identity) -> str:
    """As far as it applied. Arrays are not cropped, and the corruptions cut a crop of their own."""
    own_crop = measurement_of(identity.condition.kind).own_crop
    if not (own_crop or identity.sample.arrays):
        return settings_text(identity.preprocessing)
    applied = settings_text(
        {key: identity.preprocessing[key] for key in ("size", "mean", "std") if key in identity.preprocessing}
    )
    return f"the corruptions' own crop, then {applied}" if own_crop else applied


def _own_metric(result: Result) -> dict[str, object]:
    """A column for the measurement's metric, where that is not the accuracy."""
    if (name := result.measurement.metric) in Summary.__annotations__:
        return {}
    score = METRICS[name].score(result)
    return {name: score.value if score else None}


def _own_columns(result: Result) -> dict[str, object]:
    """What else its records and details tell."""
    own: dict[str, object] = {}
    columns = result.columns("correct", "prediction", "target", "queries")
    if "target" in columns:
        own["target_success"] = 100 * float((columns["prediction"] == columns["target"]).mean())
    if "queries" in columns and not result.is_audit:
        spent = columns["queries"][~columns["correct"] & (columns["queries"] > 0)]
        own["median_queries"] = float(np.median(spent)) if len(spent) else None
    if audit := result.details.audit:
        own |= asdict(audit) | {"remarks": audit_remarks(result)}
        own["lowered_by"] = [other.identity.condition.label for other in result.revised_by]
        own["adapted"] = all_answered(result.details.flags, [result])
    if result.details.radii:
        own |= summarize_radii(result)
    if result.measurement.radii_shown(result.identity.condition):
        own |= summarize_certificates(result)
    return own


def accuracy_per_class(results: Iterable[Result]) -> dict[str, pd.DataFrame]:
    """By each result's key."""
    return {result.identity.key: _per_class(result) for result in results}


def _per_class(result: Result) -> pd.DataFrame:
    correct = result.columns("correct")["correct"]
    groups = {name: correct[places] for name, places in grouped(classes_of(result)).items()}
    rows = [(name, len(own), int(own.sum()), 100 * float(own.mean()), *interval(own)) for name, own in groups.items()]
    return pd.DataFrame(rows, columns=["class", "n", "correct", "accuracy", "ci_low", "ci_high"])


class FlagFinder:
    """Finds all the flags of a result, given the current results beside it.

    What an audit finds holds for every attack on that model. And labels that look wrong on the clean images are just
    as wrong under attack or corruption.
    """

    def __init__(self, results: Iterable[Result]) -> None:
        self._of_models: dict[str, list[str]] = {}
        self._of_labels: dict[object, list[str]] = {}
        self._own_label_flags: dict[str, list[str]] = {}
        for result in results:
            identity = result.identity
            if result.is_audit:
                self._of_models.setdefault(identity.model.digest, []).extend(result.details.flags)
            if result.measurement.has_clean_predictions(identity.condition):
                with suppress(RobenchError):  # a damaged file is reported where it is read for its own sake
                    self._of_labels[_same_clean_predictions(identity)] = self._label_flags(result)

    def flags_of(self, result: Result) -> list[str]:
        identity = result.identity
        flags = list(result.details.flags)
        if result.measurement.adversarial and not result.is_audit:  # each audit runs the checks itself
            is_adaptive = result.measurement.adapts_to_the_model(identity.condition)
            for flag in dict.fromkeys(self._of_models.get(identity.model.digest, [])):
                if flag not in flags and (not is_adaptive or flag in BEYOND_ADAPTIVE_GRADIENTS):
                    flags.append(f"audit: {flag}")
        return flags + (self._label_flags(result) or self._of_labels.get(_same_clean_predictions(identity), []))

    def _label_flags(self, result: Result) -> list[str]:
        if (key := result.identity.key) not in self._own_label_flags:
            self._own_label_flags[key] = _check_labels(result)
        return self._own_label_flags[key]


def _check_labels(result: Result) -> list[str]:
    predictions = result.measurement.untouched_predictions(result.identity.condition, result.columns)
    if predictions is None or (labels := result.columns("label").get("label")) is None:
        return []
    if result.identity.model.tinted:  # falling to chance is what the shortcut test shows
        return []
    labels, predictions = labels.astype(int), predictions.astype(int)
    return label_flags(labels, predictions, result.identity.outputs) + collapse_flags(labels, predictions)


def _same_clean_predictions(identity: Identity) -> tuple[object, ...]:
    """Equal for the results in which the model sees the same clean pixels."""
    own_crop = measurement_of(identity.condition.kind).own_crop
    return identity.model.digest, identity.sample.digest, identity.outputs, own_crop


def label_flags(labels: np.ndarray, predictions: np.ndarray, outputs: int) -> list[str]:
    """Signs that the labels are mismatched. Both arrays index the model's outputs, of which `outputs` competed."""
    if len(labels) < MIN_IMAGES or predictions.min() < 0 or (right := labels == predictions).mean() > 1 - MIN_GAIN:
        return []
    size = max(outputs, int(labels.max()) + 1, int(predictions.max()) + 1)
    # What guessing gets, with the model's own liking for each class.
    guessing = np.bincount(labels, minlength=size) @ np.bincount(predictions, minlength=size) / len(labels) ** 2
    chance = max(float(guessing), 1 / outputs) if labels.min() < labels.max() else 1 / outputs
    near_chance = right.mean() <= min(chance + NEAR_CHANCE * (1 - chance), 3 * chance + 1 / len(labels))
    doubts = ["accuracy near chance"] if near_chance else []

    def repairs(repaired: np.ndarray) -> bool:
        now_right = repaired == predictions
        wins, losses = int((now_right & ~right).sum()), int((right & ~now_right).sum())
        return wins - losses >= MIN_GAIN * len(labels) and sign_test(wins, losses) < (0.02 if near_chance else MAX_P)

    found = {name: repaired for name, repaired in _repairs(labels, predictions, size) if repairs(repaired)}
    if found:
        best = max(found, key=lambda name: (found[name] == predictions).mean())
        doubts.append(f"the labels look mismatched: {best} would give {100 * (found[best] == predictions).mean():.1f}%")
    return doubts


def collapse_flags(labels: np.ndarray, predictions: np.ndarray) -> list[str]:
    """On unbalanced data, a model that names one class whatever it sees looks both accurate and robust."""
    if len(labels) < MIN_IMAGES or predictions.min() < 0:
        return []
    favourite = np.bincount(predictions).argmax()
    others = predictions[labels != favourite]
    shares = (predictions == favourite).mean(), (others == favourite).mean() if len(others) else 0
    return [COLLAPSED] if min(shares) >= COLLAPSED_SHARE else []


def _repairs(labels: np.ndarray, predictions: np.ndarray, size: int) -> Iterator[tuple[str, np.ndarray]]:
    """The simplest first, which wins a tie."""
    shift = int(np.bincount((predictions - labels) % size).argmax())
    yield f"a shift of each label by {shift if shift <= size // 2 else shift - size:+}", (labels + shift) % size
    yield "the reverse order of the classes", size - 1 - labels
    for first in (0, 1):
        alphabetical = np.array(sorted(range(size), key=lambda index: str(index + first)))
        yield "numeric order of the classes in place of alphabetical (1, 10, 2)", alphabetical[labels]
        yield "alphabetical order of the classes (1, 10, 2) in place of numeric", alphabetical.argsort()[labels]
    # Each half of the images is judged by the order that fits the other, or any errors would suggest one.
    halves, repaired = labels.argsort(kind="stable").argsort() % 2 == 0, labels.copy()
    for half in (halves, ~halves):
        repaired[half] = _best_order(labels[~half], predictions[~half], size)[labels[half]]
    order = _best_order(labels, predictions, size)
    moves = [f"label {label} as output {order[label]}" for label in np.unique(labels) if order[label] != label]
    yield f"another order of the classes ({some(moves)})", repaired


def _best_order(labels: np.ndarray, predictions: np.ndarray, size: int) -> np.ndarray:
    from scipy.sparse import coo_array, eye_array  # slow to import, and seldom needed
    from scipy.sparse.csgraph import min_weight_full_bipartite_matching

    used, places = np.unique(np.concatenate([labels, predictions]), return_inverse=True)
    # Sparse, since there may be 21,000 classes. Pairs that never occur cannot be chosen, so a label that is to
    # move gets a way back to each label that it is mistaken for. A tie leaves a class where it is.
    counts = coo_array((np.ones(len(labels)), tuple(places.reshape(2, -1))), shape=(len(used),) * 2).tocsr()
    # The weights are small whole numbers, because the solver outbids in steps of their smallest difference.
    agreement = 8 * counts + 4 * eye_array(len(used)) + (counts.T > 0)
    order = np.arange(size)
    order[used] = used[min_weight_full_bipartite_matching(agreement.tocsr(), maximize=True)[1]]
    return order
