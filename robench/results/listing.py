"""Stored results by model, data set, condition or key: a line for each, or their per-image records."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import pandas as pd

from robench.core.condition import CLEAN
from robench.core.errors import RobenchError, unknown
from robench.core.keywords import one_or_more
from robench.core.workspace import PathLike, Workspace
from robench.results.current import StoredResults, measured_on, read_sets, results_of
from robench.results.groups import IN_LABELS, ImageFacts, predicted_classes
from robench.results.measurement import Measurement
from robench.results.metadata import Identity
from robench.results.metric import METRICS
from robench.results.old_formats import request_of
from robench.results.query import Choice, query
from robench.results.selector import ConditionSelector
from robench.results.store import Result, classes_of
from robench.results.summary import FlagFinder, summarize

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Listing:
    results: list[Result]
    stored_sets: list[StoredResults]
    """That they come from."""

    def frame(self) -> pd.DataFrame:
        """One row for each result, with how and when it was measured."""
        outdated = {key: reason for stored_set in self.stored_sets for key, reason in stored_set.outdated.items()}
        finders = {stored_set.data: FlagFinder(stored_set.current) for stored_set in self.stored_sets}
        rows = []
        for result in self.results:
            identity, made = result.identity, result.details.provenance
            summary = summarize(result, finders[identity.sample.data].flags_of(result))
            request = request_of(identity, result.details, self.stored_sets[0].places)
            command = "" if request.obstacle else request.lines[-1]
            if reason := outdated.get(identity.key):
                summary.flags.append(f"outdated: {reason}")
            rows.append(
                vars(summary)
                | {"label": identity.condition.label, "eval_seed": identity.seed, "precision": identity.precision}
                | {"created": made.created, "device": made.device, "command": command, "file": str(result.file)}
                | {"value": _value_in_words(result), "method": result.method, "release": made.release}
            )
        return pd.DataFrame(rows).astype({"severity": "Int64", "accuracy": float}) if rows else pd.DataFrame()

    def delete(self) -> None:
        for result in self.results:
            if result.file:
                result.file.unlink(missing_ok=True)


def _value_in_words(result: Result) -> str:
    """In its measurement's own metric, which is named unless it is the accuracy."""
    metric = METRICS[result.measurement.metric]
    if not metric.applies_to(result.measurement) or (score := metric.score(result)) is None:
        return ""
    value = (
        metric.number_format(result.identity.condition.settings.get("norm"), score.value).mean(score.value)
        + metric.unit
    )
    return value if metric.name == Measurement.metric else f"{metric.title.lower()} {value}"


def find_results(
    workspace: Workspace,
    models: Sequence[str] = (),
    data: Sequence[PathLike] = (),
    conditions: Sequence[str] = (),
    keys: Sequence[str] = (),
    *,
    current: bool = False,
) -> Listing:
    """List the stored results that pass every filter. A name that matches no result at all is an error."""
    stored_sets = read_sets(workspace, data)
    for problem in (problem for stored_set in stored_sets for problem in stored_set.problems):
        log.warning("%s", problem)
    everything = [
        result
        for stored_set in stored_sets
        for result in (stored_set.current if current else stored_set.results)
        if not result.is_derived and (not data or any(measured_on(each, result, stored_set.places) for each in data))
    ]
    models = list(map(workspace.places(remember=False).shareable, models))
    passing = [
        _passing(everything, models, "measured model", results_of, lambda r: r.identity.model.run.configuration),
        _passing(everything, conditions, "measured condition", _under, lambda r: r.identity.condition.shown_name),
        _passing(everything, keys, "key", _with_key, lambda r: r.identity.key),
    ]
    return Listing(
        [result for result in everything if all(result.identity.key in each for each in passing)], stored_sets
    )


def _under(condition: str, results: Iterable[Result]) -> list[Result]:
    selector = ConditionSelector.parse(condition)
    found = [result for result in results if selector.matches(result.identity.condition)]
    # A plug-in attack may have the name of a family of corruptions, and is then meant alone.
    return [result for result in found if result.identity.condition.name == selector.name] or found


def _with_key(key: str, results: Iterable[Result]) -> list[Result]:
    return [result for result in results if result.identity.key == key]


def _passing(
    results: list[Result],
    names: Sequence[str],
    kind: str,
    matching: Callable[[str, list[Result]], list[Result]],
    name_of: Callable[[Result], str],
) -> set[str]:
    """The keys of the results that match any of `names`. With no names, all."""
    kept = [] if names else results
    for name in names if results else ():
        if not (found := matching(name, results)):
            raise unknown(kind, name, sorted(set(map(name_of, results))))
        kept += found
    return {result.identity.key for result in kept}


def records(
    model: str | Iterable[str] | None = None,
    data: PathLike | None = None,
    condition: str | Iterable[str] | None = None,
    *,
    root: PathLike | None = None,
) -> pd.DataFrame:
    """Read the per-image records of the current stored results.

    Args:
        model: One or more models, named as for `compare`. By default all.
        data: The data set's name or path. By default all.
        condition: One or more conditions, as in "pgd", "fog" or "fog:3". By default all. "clean" is the model's own
            preprocessing, and "uncorrupted" the crop that the corruptions start from.
        root: The workspace. By default `$ROBENCH_ROOT`, or the working directory.

    Returns:
        One row for each image of each result. `model`, `data`, `kind`, `condition`, `severity`, `variant` and
        `changes` say which result it is. Where a condition was measured in several ways, `key` tells them apart, and
        `in_tables` marks the one that a report uses. Then come `file`, as the label file or the folder spells it,
        `class`, `predicted_class`, `correct`, `confidence` and the other columns that docs/formats.md lists. The last
        are the label file's other columns, as they are today. One whose name is taken ends in `_in_labels`.

    Example:
        >>> import robench, torch
        >>> images = torch.rand(20, 3, 1, 1, generator=torch.Generator().manual_seed(0))
        >>> labels = images.flatten(1).argmax(dim=1)  # the brightest channel
        >>> _ = robench.evaluate(torch.nn.Flatten(), (images, labels), name="exact", root=".")
        >>> int(robench.records("exact", condition="clean")["correct"].sum())
        20
    """
    found = find_results(
        Workspace.at(root), one_or_more(model), one_or_more(data), one_or_more(condition), current=True
    )
    stored_sets = found.stored_sets
    if not (results := found.results):
        notes = " ".join(note for stored_set in stored_sets for note in stored_set.notes())
        raise RobenchError(
            f"There are no such stored results. {notes or 'A measurement stores its own when it is given `root=`.'}"
        )
    used = {
        summary.key
        for stored_set in stored_sets
        for summary, in_tables in query(stored_set, Choice()).summaries
        if in_tables
    }
    repeated = _repeated_clean([result for result in results if result.identity.key in used])
    results = [result for result in results if result.identity.key not in repeated]
    facts = {stored_set.data: ImageFacts(stored_set) for stored_set in stored_sets}
    own = [facts[result.identity.sample.data].of(result) for result in results]
    rows = [_rows(result, each.files, result.identity.key in used) for result, each in zip(results, own, strict=True)]
    frame = pd.concat(rows, ignore_index=True).astype({"severity": "Int64"})
    others = pd.concat([each.columns for each in own], ignore_index=True).apply(_numbers_or_text)
    return frame.join(others.rename(columns={name: name + IN_LABELS for name in frame}))


def _numbers_or_text(cells: pd.Series) -> pd.Series:
    """Numbers where every cell that is filled spells one. A code such as 007 stays text."""
    values = pd.Series(cells.dropna().unique(), dtype=object)
    if (values == "").all() or not values.str.fullmatch(r"(-?(0|[1-9]\d{0,14})(\.\d+)?)?").all():
        return cells
    return pd.to_numeric(cells)


def _repeated_clean(results: Sequence[Result]) -> set[str]:
    """An attack scores its own sample clean too. These are the keys of such results that a larger one holds whole."""
    clean = [result for result in results if result.identity.condition.key == CLEAN.key]
    images = {result.identity.key: set(result.columns("image").get("image", ())) for result in clean}

    def repeats(part: Identity, whole: Identity) -> bool:
        same_task = (part.model, part.sample.data, part.restricted) == (
            whole.model,
            whole.sample.data,
            whole.restricted,
        )
        return same_task and part.same_input_as(whole) and set() < images[part.key] < images[whole.key]

    return {each.identity.key for each in clean if any(repeats(each.identity, other.identity) for other in clean)}


def _rows(result: Result, files: Sequence[str | None], in_tables: bool) -> pd.DataFrame:
    identity, condition, rows = result.identity, result.identity.condition, result.rows()
    labels = {
        "model": identity.model.name,
        "data": identity.sample.data,
        "kind": condition.kind,
        "condition": condition.shown_name,
    }
    more = {
        "severity": condition.severity,
        "variant": condition.variant,
        "changes": condition.shown_changes,
        "key": identity.key,
        "in_tables": in_tables,
    }
    stored = rows.drop(columns=["file", "class", "predicted_class"], errors="ignore")
    named = {"file": files, "class": classes_of(result), "predicted_class": predicted_classes(result)}
    return pd.DataFrame(labels | more | named, index=rows.index).join(stored)
