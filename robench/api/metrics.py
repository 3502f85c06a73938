"""Users' own metrics. Nothing here imports torch, so that a table with one needs none."""

import math
import re
from collections.abc import Callable
from numbers import Real
from typing import Any

import pandas as pd

from robench.core.errors import RobenchError
from robench.core.user_code import blamed_on, origin_of
from robench.results.classes import classes_of
from robench.results.measurement import Measurement
from robench.results.metric import METRICS, Metric, Records
from robench.results.store import Result


def register_metric(
    name: str,
    function: Callable[[pd.DataFrame], float],
    *,
    higher_is_better: bool | None = None,
    title: str | None = None,
) -> None:
    """Add a metric that `table` and `compare` can show for results that are stored already.

    Its 95% interval and its paired test come from a seeded bootstrap, which calls `function` 1,000 times a result.

    Args:
        name: What `metric=` will call it: lower-case letters, digits and "_".
        function: From the records of one result to a number. It gets a DataFrame with a row for each image, and the
            columns of `robench.records` from `image` on. It has no value for a result that lacks a column it reads,
            or where it returns NaN.
        higher_is_better: Without it, no model is called better in this metric, and no cell is bold.
        title: For tables. By default the name.

    Example:
        >>> import robench, torch
        >>> robench.register_metric("errors", lambda records: (~records["correct"]).sum(), higher_is_better=False)
        >>> images = torch.eye(3).repeat(4, 1).view(12, 3, 1, 1)
        >>> labels = torch.tensor([0, 1, 2] * 3 + [0, 0, 0])
        >>> _ = robench.evaluate(torch.nn.Flatten(), (images, labels), name="brightest", root=".")
        >>> robench.table("brightest", metric="errors")["mean"].tolist()
        [2.0]
    """
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise RobenchError(f"A metric's name is made of lower-case letters, digits and '_', unlike {name!r}.")
    if name in METRICS and not isinstance(METRICS[name], UserMetric):
        raise RobenchError(f"'{name}' is one of robench's own metrics. Choose another name.")
    if not callable(function):
        raise RobenchError(f"The metric '{name}' needs a function from a DataFrame to a number.")
    METRICS.replace(UserMetric(name, function, higher_is_better, title or name))


class UserMetric(Metric):
    def __init__(
        self, name: str, function: Callable[[pd.DataFrame], float], higher_is_better: bool | None, title: str
    ) -> None:
        self.name = name
        self.title = title
        self.higher_is_better = higher_is_better
        self._function = function
        self._among_its_modules = origin_of(function).context
        self._absent_columns: dict[str, None] = {}

    def records(self, result: Result) -> Records:
        # An audit's `confidence`, for one, is the clean image's wherever that survived. It would mislead.
        misleading = set(Measurement.columns) - set(result.measurement.columns)
        rows = result.rows().assign(**{"class": classes_of(result)})
        return {name: rows[name].to_numpy() for name in rows if name not in misleading}

    def compute(self, records: Records) -> float:
        with self._among_its_modules(), blamed_on(f"The metric '{self.name}'"):
            try:
                value: Any = self._function(pd.DataFrame(records))
            except KeyError as error:
                if not isinstance(column := error.args[0], str) or column in records:
                    raise
                self._absent_columns[column] = None
                return math.nan
        value = value.item() if getattr(value, "ndim", None) == 0 else value
        if not isinstance(value, Real | float):
            raise RobenchError(f"The metric '{self.name}' must return one number, and not a {type(value).__name__}.")
        return float(value)

    @property
    def requirement(self) -> str:
        columns = ", ".join(map(repr, self._absent_columns))
        return f"It reads {columns}, which their records lack." if columns else "It returned NaN."
