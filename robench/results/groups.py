"""A result's images in the user's own terms: their files, classes by name, and the label file's other columns.

The label file is read as it is today, so an edit to its other columns shows without a new measurement.
"""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from robench.core.class_names import as_text, describe_class, imagenet_classes
from robench.core.errors import RobenchError, likely_meant, some
from robench.core.labels import listed_for
from robench.results.current import StoredResults
from robench.results.inputs import Input
from robench.results.store import Result, classes_of

log = logging.getLogger(__name__)

CLASS = "class"
IN_LABELS = "_in_labels"
"""Ends the name of a label file's column where one of robench's own has that name."""

Groups = dict[str, np.ndarray]
"""The places of the images that have each value."""


@dataclass(frozen=True)
class Listed:
    """What the label file says of some images, or else their folder."""

    files: Sequence[str | None]
    """None for arrays."""
    columns: pd.DataFrame

    @classmethod
    def read(cls, files: Sequence[str], classes: Sequence[str], label_file: Path | None) -> Self:
        """`files` are relative to their folder, or else the images' ids."""
        names, columns = list(map(as_text, files)), dict[str, list[str]]()
        if label_file:
            try:
                names, columns = listed_for(files, classes, label_file)
            except RobenchError as error:
                log.warning("%s", error)
        return cls(names, pd.DataFrame(columns, index=range(len(files)), dtype=object))

    def column(self, name: str) -> np.ndarray:
        columns = self.columns.rename(columns={CLASS: CLASS + IN_LABELS})
        if (found := name if name in columns else name.removesuffix(IN_LABELS)) in columns:
            return np.asarray(columns[found])
        meant = "".join(f" Did you mean '{each}'?" for each in likely_meant(name, [CLASS, *columns])[:1])
        hint = " Any others come from a label file, which must be on this machine." * columns.empty
        raise RobenchError(
            f"The data has no column '{name}'.{meant}\nChoose from: {some([CLASS, *columns], 30)}.{hint}"
        )


class ImageFacts:
    """For the results of one data set."""

    def __init__(self, stored_set: StoredResults) -> None:
        self._stored_set = stored_set
        self._listed: dict[object, Listed] = {}
        self._groups: dict[tuple[str, str], Groups] = {}

    def of(self, result: Result) -> Listed:
        sample = result.identity.sample.digest, bool(result.details.skipped_because)  # which has no rows
        if sample not in self._listed:
            self._listed[sample] = self._read(result)
        return self._listed[sample]

    def groups(self, result: Result, by: str) -> Groups:
        """By class or by a column of the label file, in the order of their names. An empty value is a group too."""
        if (key := (result.identity.sample.digest, by)) not in self._groups:
            self._groups[key] = grouped(classes_of(result) if by == CLASS else self.of(result).column(by))
        return self._groups[key]

    def paths(self, result: Result) -> list[Path] | None:
        """Where its images lie on this machine, if they are files."""
        images = _images_input(result)
        if images is None or (files := self._scored_files(result)) is None:
            return None
        folder = self._stored_set.places.path_of(images.place)
        return [folder / file for file in files]

    @cached_property
    def _label_file(self) -> Path | None:
        """A corrupted set has none of its own, and shares that of its source."""
        results = sorted(self._stored_set.current, key=lambda result: result.last_used, reverse=True)
        inputs = (each for result in results for each in result.details.inputs)
        places = dict.fromkeys(each.place for each in inputs if each.role == "labels")
        return next(filter(Path.is_file, map(self._stored_set.places.path_of, places)), None)

    def _scored_files(self, result: Result) -> list[str] | None:
        with suppress(RobenchError):  # the list stays on the machine that measured
            if images := _images_input(result):
                files = self._stored_set.files.members(images)
                return files if len(files) == result.identity.sample.count else None
        return None

    def _read(self, result: Result) -> Listed:
        ids, count = result.columns("image").get("image"), len(result.columns("correct")["correct"])
        if ids is None or not count or "/" not in ids[0]:
            return Listed([None] * count, pd.DataFrame(index=range(count)))
        return Listed.read(self._scored_files(result) or list(ids), list(classes_of(result)), self._label_file)


def _images_input(result: Result) -> Input | None:
    return next((each for each in result.details.inputs if each.members), None)


def grouped(values: np.ndarray) -> Groups:
    codes, names = pd.factorize(values)
    places = np.split(codes.argsort(kind="stable"), np.bincount(codes).cumsum()[:-1])

    def order(name: str) -> tuple[bool, str]:
        return not name, name.zfill(20) if name.isdecimal() else name

    return dict(sorted(zip(map(str, names), places, strict=False), key=lambda group: order(group[0])))


def group_title(name: str) -> str:
    """As tables show it: a WordNet id with its English name, and an empty value in words."""
    return " ".join(dict.fromkeys([name, describe_class(name)])) or "(empty)"


def output_names(result: Result) -> dict[int, str]:
    """The class of each output that the result has, as a label or a prediction."""
    columns = result.columns("label", "prediction")
    labels, first = np.unique(columns["label"], return_index=True)
    known = dict(zip(labels.tolist(), map(str, classes_of(result)[first]), strict=True))
    return all_outputs_named((result.details.other_classes or {}) | known, columns["prediction"].max() + 1)


def all_outputs_named(known: Mapping[int, str], count: int) -> dict[int, str]:
    """Name the first `count` outputs too. Where the known ones are ImageNet's or their own numbers, so are the rest."""
    imagenet = dict(enumerate(imagenet_classes()))
    usual = imagenet if known.items() <= imagenet.items() else {}
    prefix = "" if all(name == str(output) for output, name in known.items()) else "output "
    return {output: usual.get(output, f"{prefix}{output}") for output in range(count)} | dict(known)


def known_predictions(result: Result) -> np.ndarray:
    """Each image's predicted output, or -1 where there is none.

    That is where the logits were not finite, a smoothed classifier abstained, or another result broke an audit's image.
    """
    columns = result.columns("label", "prediction", "correct", "abstained")
    is_void = columns.get("abstained", False) | (~columns["correct"] & (columns["prediction"] == columns["label"]))
    return np.where(is_void, -1, columns["prediction"])


def predicted_classes(result: Result) -> pd.Series | None:
    """By name. None for a result without predictions."""
    if len(result.columns("label", "prediction")) < 2:
        return None
    return pd.Series(known_predictions(result)).map(output_names(result))
