"""Results of earlier releases that are known to be wrong. They still open, but no table uses them."""

from robench.results.store import Result


def correction_of(result: Result) -> str | None:
    """Why this result is wrong, if it is."""
    is_random = "random outputs" in result.details.flags
    if result.measurement.adversarial and is_random and not result.details.fresh_draws:
        return "the random model was scored on draws that its attack had seen"
    return result.measurement.known_fault(result)
