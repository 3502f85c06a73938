"""From the attacks that a user names to conditions with every setting spelled out."""

from collections.abc import Iterable

from robench.attacks.definition import ATTACKS, Attack
from robench.core.condition import STOP_EARLY, Condition, Settings
from robench.core.errors import RobenchError, unknown
from robench.core.hashing import code_digest
from robench.core.suites import ATTACK_SUITE, PRESETS
from robench.core.threat import format_eps, parse_eps


def with_eps(settings: Settings, eps: float) -> Settings:
    """The step size keeps its ratio to epsilon."""
    if eps == settings["eps"]:
        return dict(settings)
    step = {"alpha": settings["alpha"] * eps / settings["eps"]} if "alpha" in settings else {}
    return {**settings, "eps": eps, **step}


def attack_conditions(
    names: str | Iterable[str], preset: str, eps: float | str | None, steps: int | None, stop_early: bool = False
) -> list[Condition]:
    if preset not in PRESETS:
        raise unknown("preset", preset, PRESETS)
    if steps is not None and steps < 1:
        raise RobenchError("`steps=` must be at least 1.")
    asked = [name.lower() for name in ([names] if isinstance(names, str) else names)]
    chosen = dict.fromkeys(member for name in asked for member in (ATTACK_SUITE if name == "all" else [name]))
    attacks = [ATTACKS[name] for name in chosen]
    for keyword, value in (("eps", eps), ("steps", steps)):
        if value is not None and parse_eps(value, "l2") and not any(keyword in each.settings for each in attacks):
            raise RobenchError(f"`{keyword}=` does not apply to {', '.join(chosen)}.")
    return [_condition(attack, preset, eps, steps, stop_early) for attack in attacks]


def _condition(attack: Attack, preset: str, eps: float | str | None, steps: int | None, stop_early: bool) -> Condition:
    settings, changes = dict(attack.settings_in(preset)), []
    bound = None if eps is None else parse_eps(eps, attack.norm or "l2")
    # No attack may move an image when epsilon is 0, not even those that have no bound.
    if bound is not None and (attack.norm or bound == 0) and bound != settings.get("eps"):
        settings |= with_eps(settings, bound) if attack.norm else {"eps": 0.0}
        changes.append(f"eps={format_eps(bound, attack.norm)}")
    if steps is not None and settings.get("steps", steps) != steps:
        settings["steps"] = steps
        changes.append(f"steps={steps}")
    if stop_early and attack.stopping_early:
        settings[STOP_EARLY] = True
    if attack.user_code:
        settings["code"] = code_digest(attack.user_code)
    return Condition("attack", attack.name, None, preset, settings, " ".join(changes), attack.version)


def simplest_equivalent(condition: Condition, deterministic: bool, precision: str) -> tuple[str, Settings]:
    """The cheapest attack that is sure to give this one's accuracy on such a model."""
    settings, simpler = dict(condition.settings), ATTACKS[condition.name].if_deterministic
    if not deterministic or precision != "fp32":
        settings.pop(STOP_EARLY, None)  # an image that is only just broken might come out right when it is scored
    return simpler(settings) if simpler and deterministic else (condition.name, settings)
