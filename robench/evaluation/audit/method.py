"""How an audit got its figure, in a sentence that could go into a paper."""

from collections.abc import Sequence

from robench.core.flags import SelfCheck, Stage
from robench.evaluation.audit.random_models import DRAWS_TO_SCORE
from robench.evaluation.audit.stages import Plan
from robench.evaluation.surrogates import OWN


def method_in_words(plan: Plan, stages: Sequence[Stage], self_check: SelfCheck | None) -> str:
    """Name the gradients that broke images, and the attacks that followed."""
    surrogates = plan.surrogates
    under_test = surrogates.under_test
    removed = {stage.stage: stage.removed for stage in stages}
    worked = [name for name in surrogates.by_name if removed.get(name) or name == surrogates.best]
    gradients = _listed([_gradient_in_words(name, plan) for name in worked])
    named = [condition.name for condition in plan.requested]

    if not under_test.traits.deterministic:
        first = f"PGD on the expected loss over its randomness (EOT), through {gradients}" if worked else ""
        return (
            f"The model was attacked with {_listed([*filter(None, [first]), *named]) or 'queries alone'}, and each "
            f"image's worst version was scored on {DRAWS_TO_SCORE} fresh draws."
        )
    attacks = [f"multi-targeted margin PGD through {gradients}"] if worked else []
    thorough = _listed([_in_words(stage.name) for stage in plan.thorough()])
    attacks += named
    if checks := _listed([_in_words(stage.name) for stage in plan.self_check()]):
        attacks.append(f"{checks} on the survivors with the smallest margins")
    if self_check is None:
        attacks.append(f"{thorough} on every image that was left")
    elif self_check.autoattack_tried:
        attacks.append(f"{thorough} on {self_check.autoattack_tried} survivors")
    return f"The model was attacked with {', then '.join(attacks)}; the unmodified model scored every image."


def _gradient_in_words(name: str, plan: Plan) -> str:
    if name == OWN:
        is_converted = plan.surrogates.under_test.has_converted_gradient
        return "the gradient of a checked PyTorch copy of the file" if is_converted else "its own gradient"
    if name in plan.surrogates.transfers:
        return f"the gradient of {name.removeprefix('transfer from ')}"
    return {
        "straight-through": "straight-through gradients of its gates",
        "open gates": "its gradient with every gate open",
    }.get(name, name)


def _in_words(stage: str) -> str:
    name = stage.removeprefix("autoattack ")
    return name.upper() if name.startswith(("apgd", "fab")) else name.replace("square", "Square")


def _listed(items: Sequence[str]) -> str:
    return " and ".join(items) if len(items) < 3 else f"{', '.join(items[:-1])} and {items[-1]}"
