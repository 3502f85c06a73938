"""The norm that bounds a stored attack. Its definition needs torch, and a plug-in's may be gone."""

from robench.results.store import Result


def norm_of(result: Result) -> str | None:
    if result.details.norm:
        return result.details.norm
    # Earlier releases did not store it. Of their attacks, only a plug-in's is unknown.
    condition = result.identity.condition
    return None if "code" in condition.settings else "l2" if condition.name == "pgdl2" else "linf"
