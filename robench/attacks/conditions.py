"""From the attacks that a user names to conditions with every setting spelled out."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from robench.attacks.definition import ATTACKS, Attack
from robench.core.condition import ABOUT_THE_RUN, STOP_EARLY, Condition, Settings
from robench.core.errors import RobenchError, some, unknown
from robench.core.hashing import code_digest
from robench.core.keywords import MOST_STEPS, whole_number
from robench.core.suites import ATTACK_SUITE, PRESETS
from robench.core.threat import format_eps, keyed_eps, parse_eps

log = logging.getLogger(__name__)


def with_eps(settings: Settings, eps: float) -> Settings:
    """The step size keeps its ratio to epsilon."""
    if eps == settings["eps"]:
        return dict(settings)
    step = {"alpha": settings["alpha"] * eps / settings["eps"]} if "alpha" in settings else {}
    return {**settings, "eps": eps, **step}


Eps = float | str


def attack_conditions(
    names: str | Iterable[str],
    preset: str,
    eps: Eps | Iterable[Eps] | None,
    steps: int | None,
    stop_early: bool = False,
    alpha: Eps | None = None,
    targeted: bool = False,
) -> list[Condition]:
    """One for each attack and each of several `eps`."""
    if preset not in PRESETS:
        raise unknown("preset", preset, PRESETS)
    steps = None if steps is None else whole_number("steps", steps, 1, MOST_STEPS)
    if not (asked := [name.lower() for name in ([names] if isinstance(names, str) else names)]):
        raise RobenchError("Name at least one attack.")
    chosen = dict.fromkeys(member for name in asked for member in (ATTACK_SUITE if name == "all" else [name]))
    attacks = [ATTACKS[name] for name in chosen]
    if targeted and (unable := [attack.name for attack in attacks if not attack.can_target]):
        if set(unable) & set(asked):
            able = ", ".join(each.name for each in ATTACKS if each.can_target)
            raise RobenchError(f"`targeted=True` applies to {able}, and not to {some(unable)}.")
        log.warning("%s cannot be targeted, and are left out.", some(unable, 9))
        attacks = [attack for attack in attacks if attack.can_target]
    bounds: list[Any] = list(eps) if isinstance(eps, list | tuple | range) or np.ndim(eps) else [eps]  # type: ignore[arg-type]
    moves = any(bound is not None and parse_eps(bound, "l2") for bound in bounds)
    for keyword, is_given in {"eps": moves, "steps": steps is not None, "alpha": alpha is not None}.items():
        if is_given and not any(keyword in attack.settings for attack in attacks):
            raise RobenchError(f"`{keyword}=` does not apply to {', '.join(chosen)}.")
    if stop_early and not any(attack.stopping_early for attack in attacks):
        log.warning("`stop_early=True` changes nothing for %s.", some(chosen))
    conditions = [
        _condition(attack, preset, bound, steps, alpha, stop_early) for attack in attacks for bound in bounds or [None]
    ]
    conditions = [varied(each, "targeted", targeted=True) for each in conditions] if targeted else conditions
    return list({condition.label: condition for condition in conditions}.values())


def varied(condition: Condition, in_words: str, **settings: object) -> Condition:
    return replace(
        condition, settings={**condition.settings, **settings}, changes=f"{condition.changes} {in_words}".strip()
    )


def _condition(
    attack: Attack, preset: str, eps: Any, steps: int | None, alpha: Eps | None, stop_early: bool
) -> Condition:
    settings, changes = dict(attack.settings_in(preset)), []
    bound = None if eps is None else parse_eps(eps, attack.norm or "l2")
    # No attack may move an image when epsilon is 0, not even those that have no bound.
    if bound is not None and (attack.norm or bound == 0) and bound != settings.get("eps"):
        settings |= with_eps(settings, bound) if attack.norm else {"eps": 0.0}
        changes.append(f"eps={keyed_eps(bound, attack.norm)}")
    if steps is not None and settings.get("steps", steps) != steps:
        settings["steps"] = steps
        changes.append(f"steps={steps}")
    if changes and attack.reach and (settings["steps"] > 1 or steps) and _falls_short(settings, attack.reach):
        settings["alpha"] = attack.reach * settings["eps"] / settings["steps"]
    if (
        alpha is not None
        and "alpha" in settings
        and (step := parse_eps(alpha, attack.norm or "l2", "alpha")) != settings["alpha"]
    ):
        settings["alpha"] = step
        changes.append(f"alpha={keyed_eps(step, attack.norm)}")
    if stop_early and attack.stopping_early:
        settings[STOP_EARLY] = True
    if attack.user_code:
        settings["code"] = code_digest(attack.user_code)
    return Condition("attack", attack.name, None, preset, settings, " ".join(changes), attack.version)


def _falls_short(settings: Settings, reach: float) -> bool:
    return bool(settings["alpha"] * settings["steps"] < reach * settings["eps"] * (1 - 1e-9))


def cannot_reach_its_bound(condition: Condition) -> bool:
    """Only where the step size is the user's own choice."""
    settings, is_plugin = condition.settings, ATTACKS[condition.name].user_code is not None
    if is_plugin:
        return {"alpha", "eps", "steps"} <= settings.keys() and _falls_short(settings, 1)
    return "alpha=" in condition.changes and _falls_short({"steps": 1, **settings}, 1)


def settings_in_words(name: str, settings: Settings) -> str:
    norm = ATTACKS[name].norm
    shown = {
        key: format_eps(value, norm) if key in ("eps", "alpha") else value
        for key, value in settings.items()
        if key == STOP_EARLY or key not in ABOUT_THE_RUN
    }
    return " ".join([norm or "unbounded", *(f"{key}={value}" for key, value in shown.items())])


def simplest_equivalent(condition: Condition, deterministic: bool, exact: bool) -> tuple[str, Settings]:
    """The cheapest attack that is sure to give this one's accuracy on such a model.

    `exact` says that it gives an image the same logits in any batch, to float32's precision.
    """
    settings, simpler = dict(condition.settings), ATTACKS[condition.name].if_deterministic
    if not exact:
        settings.pop(STOP_EARLY, None)  # an image that is only just broken might come out right when it is scored
    return simpler(settings) if simpler and deterministic else (condition.name, settings)
