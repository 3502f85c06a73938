"""Results of earlier releases, as they are shown: those named a model, and recorded commands, by absolute paths."""

from dataclasses import replace

from robench.core.places import Places
from robench.results.store import Result


def without_private_paths(result: Result, places: Places) -> Result:
    """It keeps its key, by which its file is found."""
    identity, details, condition = result.identity, result.details, result.identity.condition
    model = replace(identity.model, model=places.shareable(identity.model.model))
    if isinstance(source := condition.settings.get("source"), str) and "source_digest" in condition.settings:
        short = places.shareable(source)
        settings = {**condition.settings, "source": short}
        condition = replace(condition, settings=settings, changes=condition.changes.replace(source, short))
    shown = replace(identity, model=model, condition=condition)
    if shown != identity:
        vars(shown)["key"] = identity.key
    spec = details.spec and details.spec.with_paths(places.shareable)
    details = replace(details, spec=spec, provenance=details.provenance.shareable(places))
    return replace(result, identity=identity if shown == identity else shown, details=details)
