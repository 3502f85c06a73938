"""Users' own measurements. Nothing here imports torch, so that a table of their results needs none."""

import re
from dataclasses import is_dataclass

import robench
from robench.core.errors import RobenchError
from robench.core.user_code import origin_of
from robench.results.measurement import MEASUREMENTS, Measurement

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
