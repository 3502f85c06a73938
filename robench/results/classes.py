"""Accuracy per class."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from robench.results.old_formats import classes_from
from robench.results.statistics import interval
from robench.results.store import Result


def classes_of(result: Result) -> np.ndarray:
    """Each image's class."""
    columns = result.columns("class", "image", "label")
    if "class" in columns or not len(columns.get("image", ())):
        return columns.get("class", np.array([], dtype=object))
    return classes_from(columns["image"], columns["label"])


def accuracy_per_class(results: Iterable[Result]) -> dict[str, pd.DataFrame]:
    """By each result's key."""
    return {result.identity.key: _per_class(result) for result in results}


def _per_class(result: Result) -> pd.DataFrame:
    classes, correct, rows = classes_of(result), result.columns("correct")["correct"], []
    for name in sorted(set(classes), key=lambda name: name.zfill(12) if name.isdecimal() else name):
        own = correct[classes == name]
        rows.append((str(name), len(own), int(own.sum()), 100 * float(own.mean()), *interval(own)))
    return pd.DataFrame(rows, columns=["class", "n", "correct", "accuracy", "ci_low", "ci_high"])
