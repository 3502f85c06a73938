"""Attacks by name, with every setting spelled out."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor

from robench.attacks.stop_early import STOPPING_EARLY
from robench.core.errors import RobenchError, unknown
from robench.core.hashing import code_digest
from robench.core.suites import ATTACKS, NORMS, STOP_EARLY
from robench.plugins import check_name
from robench.results.record import Condition, format_eps

UserAttack = Callable[..., Tensor]

# torchattacks 3.5.1's defaults.
STANDARD: dict[str, dict[str, Any]] = {
    "apgd": {"eps": 8 / 255, "steps": 10},
    "apgdt": {"eps": 8 / 255, "steps": 10},
    "bim": {"eps": 8 / 255, "alpha": 2 / 255, "steps": 10},
    "cw": {"c": 1, "kappa": 0, "steps": 50, "lr": 0.01},
    "eotpgd": {"eps": 8 / 255, "alpha": 2 / 255, "steps": 10, "eot_iter": 2},
    "ffgsm": {"eps": 8 / 255, "alpha": 10 / 255},
    "fgsm": {"eps": 8 / 255},
    "gn": {"std": 0.1},
    "mifgsm": {"eps": 8 / 255, "alpha": 2 / 255, "steps": 10, "decay": 1.0},
    "pgd": {"eps": 8 / 255, "alpha": 2 / 255, "steps": 10},
    "pgdl2": {"eps": 1.0, "alpha": 0.2, "steps": 10},
    "rfgsm": {"eps": 8 / 255, "alpha": 2 / 255, "steps": 10},
    "tpgd": {"eps": 8 / 255, "alpha": 2 / 255, "steps": 10},
}
# The defaults of torchattacks 3.2, which fit the paper's Table 5, with the paper's epsilon for PGD.
PAPER: dict[str, dict[str, Any]] = STANDARD | {
    "apgd": {"eps": 8 / 255, "steps": 100},
    "apgdt": {"eps": 8 / 255, "steps": 100},
    "bim": {"eps": 4 / 255, "alpha": 1 / 255, "steps": 5},
    "cw": {"c": 1e-4, "kappa": 0, "steps": 1000, "lr": 0.01},
    "eotpgd": {"eps": 0.3, "alpha": 2 / 255, "steps": 40, "eot_iter": 10},
    "fgsm": {"eps": 0.007},
    "mifgsm": {"eps": 8 / 255, "alpha": 2 / 255, "steps": 5, "decay": 1.0},
    "pgd": {"eps": 0.1, "alpha": 2 / 255, "steps": 40},
    "pgdl2": {"eps": 1.0, "alpha": 0.2, "steps": 40},
    "rfgsm": {"eps": 16 / 255, "alpha": 8 / 255, "steps": 1},
    "tpgd": {"eps": 8 / 255, "alpha": 2 / 255, "steps": 7},
}
PRESETS = {"paper": PAPER, "standard": STANDARD}

registered: dict[str, tuple[UserAttack, str | None, dict[str, Any]]] = {}


def register_attack(name: str, function: UserAttack, *, norm: str | None = "linf", **settings: Any) -> None:
    """Add `function(model, images, labels, **settings)`, which returns adversarial images in [0, 1].

    With a `norm`, the settings must include `eps`, and robench checks that bound. "all" keeps meaning the 13.
    """
    check_name(name, ATTACKS)
    if norm is not None and norm not in NORMS:
        raise unknown("norm", norm, NORMS)
    if (norm is None) == ("eps" in settings):
        raise RobenchError(f"Give the attack '{name}' an eps, or norm=None and no eps if it is unbounded.")
    registered[name] = (function, norm, settings)


def norm_of(name: str) -> str | None:
    """The norm in which `eps` bounds the attack."""
    if name in registered:
        return registered[name][1]
    return {"cw": None, "gn": None, "pgdl2": "l2"}.get(name, "linf")


def parse_eps(value: float | str, norm: str = "linf") -> float:
    try:
        top, slash, bottom = str(value).partition("/")
        eps = float(top) / (float(bottom) if slash else 1)
    except (ValueError, ZeroDivisionError) as error:
        raise RobenchError(f"--eps takes a number or a fraction such as 8/255, not '{value}'.") from error
    if not math.isfinite(eps) or eps < 0:
        raise RobenchError(f"--eps must be 0 or more, not {value}.")
    if norm == "linf" and eps >= 1 and not (slash and eps == 1):
        raise RobenchError(
            f"--eps {value} would allow any image, since pixels lie in [0, 1]. Did you mean {eps:g}/255?"
        )
    return eps


def with_eps(settings: Mapping[str, Any], eps: float) -> dict[str, Any]:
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
        raise RobenchError("--steps must be at least 1.")
    asked = [name.lower() for name in ([names] if isinstance(names, str) else names)]
    defaults = PRESETS[preset] | {name: plugin[2] for name, plugin in registered.items()}
    chosen = dict.fromkeys(member for name in asked for member in (ATTACKS if name == "all" else [name]))
    for name in chosen:
        if name not in defaults:
            raise unknown("attack", name, defaults)
    for option, value in (("eps", eps), ("steps", steps)):
        if value is not None and parse_eps(value, "l2") and not any(option in defaults[name] for name in chosen):
            raise RobenchError(f"--{option} does not apply to {', '.join(chosen)}.")

    conditions = []
    for name in chosen:
        settings, changes, norm = dict(defaults[name]), [], norm_of(name)
        bound = None if eps is None else parse_eps(eps, norm or "l2")
        # No attack may move an image when epsilon is 0, not even those that have no bound.
        if bound is not None and (norm or bound == 0) and bound != settings.get("eps"):
            settings = with_eps(settings, bound) if norm else settings | {"eps": 0.0}
            changes.append(f"eps={format_eps(bound, norm)}")
        if steps is not None and settings.get("steps", steps) != steps:
            settings["steps"] = steps
            changes.append(f"steps={steps}")
        if stop_early and name in STOPPING_EARLY:
            settings[STOP_EARLY] = True
        if name in registered:
            settings["code"] = code_digest(registered[name][0])
        conditions.append(Condition("attack", name, None, preset, settings, " ".join(changes)))
    return conditions
