"""Results of earlier releases that are known to be wrong. They still open, but no table uses them."""

from robench.results.store import Result

# How many times epsilon the steps of each attack had to add up to.
REACH = {"bim": 1, "mifgsm": 1, "tpgd": 1, "eotpgd": 1.75, "pgd": 1.75, "pgdl2": 1.75, "rfgsm": 1.75}


def correction_of(result: Result) -> str | None:
    condition, settings = result.identity.condition, result.identity.condition.settings
    is_attacked = condition.kind in ("attack", "audit", "radius")
    if is_attacked and "random outputs" in result.details.flags and not result.details.fresh_draws:
        return "the random model was scored on draws that its attack had seen"
    scaled = (
        condition.kind == "attack"
        and condition.name in REACH
        and ("eps=" in condition.changes or "steps=" in condition.changes)
        and "alpha=" not in condition.changes
    )
    if scaled and (settings["steps"] > 1 or "steps=" in condition.changes):
        travelled = settings["alpha"] * settings["steps"]
        if travelled < REACH[condition.name] * settings["eps"] * (1 - 1e-6):
            return "its steps were too small to reach the bound"
    return None
