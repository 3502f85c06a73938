"""Which stored results a change to their files, a later measurement or a correction has outdated."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cache

from robench.core.hashing import digest, files_digest
from robench.core.keywords import group_by
from robench.results.inputs import DATA_CHANGED, Inputs
from robench.results.old_formats import data_has_changed
from robench.results.store import Result, correction_of


def newest(results: Iterable[Result]) -> Result:
    return max(results, key=lambda result: result.last_used)


def outdated(results: list[Result], files: Inputs) -> dict[str, str]:
    """Return the reason for each outdated result, by its key."""
    reasons = {result.identity.key: reason for result in results if (reason := correction_of(result))}
    for find_version, reason in SUPERSEDING_CHANGES:
        current = [result for result in results if result.identity.key not in reasons]
        reasons |= {result.identity.key: reason for result in _superseded(current, find_version)}
    # Last, so that an older model of the same name does not come back in place of one whose files have changed.
    digest_of = cache(files_digest)
    for result in results:
        if changed := files.changed(result.details.inputs):
            reasons.setdefault(result.identity.key, changed.change)
        elif data_has_changed(result.details.data_state, digest_of):
            reasons.setdefault(result.identity.key, DATA_CHANGED)
    return reasons


@dataclass(frozen=True)
class Version:
    """What a name stood for when a result was measured."""

    name: Hashable
    content: Hashable


def _superseded(results: list[Result], find_version: Callable[[Result], Version | None]) -> list[Result]:
    """Those for which a name stood for something else than in the result that was used last."""
    versions = {result.identity.key: version for result in results if (version := find_version(result))}
    versioned = [result for result in results if result.identity.key in versions]
    superseded = []
    for same_name in group_by(versioned, lambda result: versions[result.identity.key].name).values():
        latest = versions[newest(same_name).identity.key]
        superseded += [result for result in same_name if versions[result.identity.key] != latest]
    return superseded


def _size_of_the_data(result: Result) -> Version | None:
    """For images in files. A corrupted set that is filed under its source's name may be smaller."""
    if result.details.provenance.data is None or "files" in result.identity.condition.settings:
        return None
    return Version("data", (result.identity.sample.available, result.identity.sample.classes))


def _images_and_labels(result: Result) -> Version | None:
    state = result.details.data_state
    return Version("data", state.edition) if state and state.edition else None


def _sample(result: Result) -> Version:
    """Results that were sampled in one way from one data set have the same images."""
    identity, sample, condition = result.identity, result.identity.sample, result.identity.condition
    limit = sample.count + sample.skipped
    folder_of_corrupted_set = (condition.label, condition.variant) if "files" in condition.settings else None
    sampling = (folder_of_corrupted_set, limit, identity.seed if limit < sample.available else None)
    return Version(sampling, (sample.digest, condition.settings.get("files")))


def _model(result: Result) -> Version:
    return Version(result.identity.model.name, result.identity.model)


def _preprocessing(result: Result) -> Version:
    identity = result.identity
    crop = (identity.condition.kind, identity.condition.variant) if result.measurement.own_crop else None
    return Version((identity.model, crop), digest(identity.preprocessing))


def _surrogate(result: Result) -> Version | None:
    settings = result.identity.condition.settings
    return Version(settings["source"], settings["source_digest"]) if settings.get("source_digest") else None


def _plugin(result: Result) -> Version | None:
    condition = result.identity.condition
    return (
        Version((condition.kind, condition.name), condition.settings["code"]) if "code" in condition.settings else None
    )


SUPERSEDING_CHANGES: tuple[tuple[Callable[[Result], Version | None], str], ...] = (
    (_size_of_the_data, DATA_CHANGED),
    (_images_and_labels, DATA_CHANGED),
    (_sample, DATA_CHANGED),
    (_model, "its name has stood for other weights or preprocessing since; `name=` keeps models apart"),
    (_preprocessing, "the images have reached the model in another way since"),
    (_surrogate, "the model that the attack was made on has changed since"),
    (_plugin, "the plug-in has changed since"),
)
