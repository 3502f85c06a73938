"""From the attacks that a user names to conditions with every setting spelled out.

`eps` is an L2 length for pgdl2, and cw and gn have none. It scales the step size too. After `eps` or `steps` the steps
are enlarged, if need be, to add up to eps, or to 1.75 eps after a random start: PGD at 8/255 with 7 steps takes steps
of 2/255. `alpha` sets the step size, and one that cannot reach the bound is flagged.

With `eot`, AutoAttack runs its version for random models. `targeted` draws each image's target from `eval_seed` and the
image's name. It is not for apgd, apgdt, gn, tpgd, autoattack or square. A transferred attack stays within the bound on
the target's pixels, and several sources give a table of source by target. Square makes 5,000 queries by default, and
goes on where the true class ties with another and is still predicted.

The audit's stages can be named as attacks too: `search`, `apgd_margin`, `random_search`, `minimum_norm` and
`expected_loss`.

With `stop_early`, APGD and APGDT leave an image at the first step that misclassifies it, and CW ends once its whole
batch is broken. The accuracy is the same, so such results share tables with the others, and a stored result without the
option serves for one with it. What changes is the image that is kept, and with it the wrong class, the distance and the
fixation on record. On a random model, on one that depends on the batch, or below float32, an image that is only just
broken might not stay so, and the option does nothing.
"""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace

from robench.attacks.definition import ATTACKS, Attack
from robench.core.condition import ABOUT_THE_RUN, ATTACK_SUITE, PRESETS, STOP_EARLY, Condition, Settings
from robench.core.errors import RobenchError, some, unknown
from robench.core.hashing import code_digest
from robench.core.keywords import MOST_STEPS, one_or_more, whole_number
from robench.core.threat import Threat, format_eps, keyed_eps, parse_eps

log = logging.getLogger(__name__)

Eps = float | str

MOST_REPEATS = 10_000  # of restarts, or of draws for one gradient; more can only be a slip


def attack_conditions(
    names: str | Iterable[str],
    preset: str,
    eps: Eps | Iterable[Eps] | None,
    steps: int | None,
    stop_early: bool = False,
    alpha: Eps | None = None,
    targeted: bool = False,
    *,
    restarts: int | None = None,
    eot: int | None = None,
    norm: str | None = None,
    queries: int | None = None,
) -> list[Condition]:
    """Return a condition for each attack and each of several `eps`.

    A setting applies to those of the attacks that can use it, and is refused if none can. None keeps the preset's.

    Args:
        names: Registered attacks, or "all" for the standard 13.
        preset: Whose settings to start from, "paper" or "standard".
        eps: One bound, or several.
        steps: The number of steps, or of Square's queries.
        stop_early: Whether attacks may leave an image once it is misclassified.
        alpha: The step size.
        targeted: Whether to aim each image at a random other class.
        restarts: How many random starts an image must survive.
        eot: Over how many draws of a random model each gradient is averaged.
        norm: The kind of threat, which every one of the attacks must serve.
        queries: The same as `steps`, for the attacks that count their queries alone.

    >>> [each.label for each in attack_conditions(["fgsm", "pgd"], "standard", None, None, restarts=5)]
    ['fgsm', 'pgd (restarts=5)']
    """
    if preset not in PRESETS:
        raise unknown("preset", preset, PRESETS)
    steps = None if steps is None else whole_number("steps", steps, 1, MOST_STEPS)
    restarts = None if restarts is None else whole_number("restarts", restarts, 1, MOST_REPEATS)
    eot = None if eot is None else whole_number("eot", eot, 1, MOST_REPEATS)
    queries = None if queries is None else whole_number("queries", queries, 1, MOST_STEPS)
    norm = None if norm is None else _known_norm(norm)
    attacks = _named_attacks(names, targeted)
    bounds = one_or_more(eps)

    listed = ", ".join(attack.name for attack in attacks)
    moves = any(bound is not None and parse_eps(bound, "l2") for bound in bounds)
    for keyword, is_given in {"eps": moves, "steps": steps is not None, "alpha": alpha is not None}.items():
        if is_given and not any(keyword in attack.settings for attack in attacks):
            raise RobenchError(f"`{keyword}=` does not apply to {listed}.")
    for keyword, count in {"restarts": restarts, "eot": eot}.items():
        if count is not None and not any(_setting_for(keyword, attack) for attack in attacks):
            able = ", ".join(each.name for each in ATTACKS if _setting_for(keyword, each))
            raise RobenchError(f"`{keyword}=` applies to {able}, and not to {listed}.")
    if queries is not None and not any(attack.queries_scores for attack in attacks):
        able = ", ".join(each.name for each in ATTACKS if each.queries_scores)
        raise RobenchError(f"`queries=` applies to {able}, and not to {listed}.")
    if norm is not None:
        _refuse_other_norms(attacks, norm)
    if stop_early and not any(attack.stopping_early for attack in attacks):
        log.warning("`stop_early=True` changes nothing for %s.", some([attack.name for attack in attacks]))

    conditions = {}
    for attack in attacks:
        for bound in bounds or [None]:
            own_steps = queries if queries and attack.queries_scores else steps
            condition = _condition(attack, preset, norm, bound, own_steps, alpha, stop_early)
            condition = _repeated(condition, "restarts", restarts)
            condition = _repeated(condition, "eot", eot)
            if targeted:
                condition = varied(condition, "targeted", targeted=True)
            conditions[condition.label] = condition
    return list(conditions.values())


def conditions_within(names: Iterable[str], threat: Threat) -> list[Condition]:
    """Return the named attacks with the bound of `threat`, and otherwise their standard settings, for an audit.

    An unbounded attack keeps all its settings. The audit projects its images into the threat.
    """
    attacks = _named_attacks([part for name in names for part in name.split(",")], targeted=False)
    if unable := [attack.name for attack in attacks if attack.norm and not attack.serves(threat.norm)]:
        raise RobenchError(f"{some(unable)} cannot attack in {threat.norm}, which is this audit's `norm=`.")
    return [
        _condition(attack, "standard", threat.norm, _exactly(threat.eps))
        if attack.norm
        else _condition(attack, "standard", None, None)
        for attack in attacks
    ]


def _exactly(eps: float) -> str:
    """As a fraction, since a bare 1 is refused in L-infinity."""
    return f"{eps!r}/1"


def varied(condition: Condition, in_words: str, **settings: object) -> Condition:
    """Return `condition` with further settings, and with `in_words` added to its label."""
    return replace(
        condition, settings={**condition.settings, **settings}, changes=f"{condition.changes} {in_words}".strip()
    )


def with_eps(settings: Settings, eps: float) -> Settings:
    """Return `settings` with another bound. The step size keeps its ratio to it."""
    if eps == settings["eps"]:
        return dict(settings)
    step = {"alpha": settings["alpha"] * eps / settings["eps"]} if "alpha" in settings else {}
    return {**settings, "eps": eps, **step}


def _known_norm(norm: str) -> str:
    return Threat.parse(norm, 0).norm


def _named_attacks(names: str | Iterable[str], targeted: bool) -> list[Attack]:
    asked = [name.lower() for name in ([names] if isinstance(names, str) else names)]
    if not asked:
        raise RobenchError("Name at least one attack.")
    chosen = dict.fromkeys(member for name in asked for member in (ATTACK_SUITE if name == "all" else [name]))
    attacks = [ATTACKS[name] for name in chosen]
    unable = [attack.name for attack in attacks if not attack.can_target]
    if not (targeted and unable):
        return attacks
    if set(unable) & set(asked):
        able = ", ".join(each.name for each in ATTACKS if each.can_target)
        raise RobenchError(f"`targeted=True` applies to {able}, and not to {some(unable)}.")
    log.warning("%s cannot be targeted, and are left out.", some(unable, 9))
    return [attack for attack in attacks if attack.can_target]


def _refuse_other_norms(attacks: Sequence[Attack], norm: str) -> None:
    if unable := [attack.name for attack in attacks if not attack.serves(norm)]:
        able = ", ".join(each.name for each in ATTACKS if each.serves(norm)) or "no attack"
        raise RobenchError(f"`norm={norm}` applies to {able}, and not to {some(unable)}.")


def _setting_for(keyword: str, attack: Attack) -> str | None:
    """Return the attack's setting that `restarts=` or `eot=` sets, or None. A plug-in may have one of its own."""
    if keyword in attack.settings:
        return keyword
    if keyword == "restarts":
        return "restarts" if attack.can_restart else None
    return "eot_iter" if attack.can_average or "eot_iter" in attack.settings else None


def _repeated(condition: Condition, keyword: str, count: int | None) -> Condition:
    """Apply `restarts=` or `eot=`. A count that the attack has anyway leaves the condition, and its key, alone."""
    setting = _setting_for(keyword, ATTACKS[condition.name])
    if count is None or setting is None or condition.settings.get(setting, 1) == count:
        return condition
    return varied(condition, f"{keyword}={count}", **{setting: count})


def _condition(
    attack: Attack,
    preset: str,
    norm: str | None,
    eps: Eps | None,
    steps: int | None = None,
    alpha: Eps | None = None,
    stop_early: bool = False,
) -> Condition:
    settings = dict(attack.settings_in(preset))
    changes = []
    if norm is not None and norm != attack.norm:
        settings |= {"norm": norm, "eps": Threat.parse(norm, eps).eps}
        changes += [f"norm={norm}", f"eps={keyed_eps(settings['eps'], norm)}"]
    norm = attack.norm_under(settings)

    bound = None if eps is None else parse_eps(eps, norm or "l2")
    # No attack may move an image when epsilon is 0, not even those that have no bound.
    if bound is not None and (norm or bound == 0) and bound != settings.get("eps"):
        settings |= with_eps(settings, bound) if norm else {"eps": 0.0}
        changes.append(f"eps={keyed_eps(bound, norm)}")
    if steps is not None and settings.get("steps", steps) != steps:
        settings["steps"] = steps
        changes.append(f"steps={steps}")
    if changes and attack.reach and (settings["steps"] > 1 or steps) and _stops_short(settings, attack.reach):
        settings["alpha"] = attack.reach * settings["eps"] / settings["steps"]
    if alpha is not None and "alpha" in settings:
        step_size = parse_eps(alpha, norm or "l2", "alpha")
        if step_size != settings["alpha"]:
            settings["alpha"] = step_size
            changes.append(f"alpha={keyed_eps(step_size, norm)}")

    if stop_early and attack.stopping_early:
        settings[STOP_EARLY] = True
    if attack.user_code:
        settings["code"] = code_digest(attack.user_code)
    return Condition(
        "attack", attack.name, variant=preset, settings=settings, changes=" ".join(changes), version=attack.version
    )


def _stops_short(settings: Settings, reach: float) -> bool:
    return bool(settings["alpha"] * settings["steps"] < reach * settings["eps"] * (1 - 1e-9))


def cannot_reach_its_bound(condition: Condition) -> bool:
    """Return whether a step size that the user chose is too small for the steps to add up to the bound."""
    settings = condition.settings
    if ATTACKS[condition.name].user_code is not None:
        return {"alpha", "eps", "steps"} <= settings.keys() and _stops_short(settings, 1)
    return "alpha=" in condition.changes and _stops_short({"steps": 1, **settings}, 1)


def settings_in_words(name: str, settings: Settings) -> str:
    """Return an attack's settings on one line, such as `linf eps=8/255 steps=10`."""
    norm = ATTACKS[name].norm_under(settings)
    shown = {
        key: format_eps(value, norm) if key in ("eps", "alpha") else value
        for key, value in settings.items()
        if key == STOP_EARLY or key not in (*ABOUT_THE_RUN, "norm")
    }
    return " ".join([norm or "unbounded", *(f"{key}={value}" for key, value in shown.items())])


def simplest_equivalent(condition: Condition, deterministic: bool, exact: bool) -> tuple[str, Settings]:
    """Return the name and settings of the cheapest attack that is sure to give this one's accuracy on such a model.

    `exact` says that the model gives an image the same logits in any batch, to float32's precision.
    """
    settings = dict(condition.settings)
    if not exact:
        settings.pop(STOP_EARLY, None)  # an image that is only just misclassified might come out right when scored
    simpler = ATTACKS[condition.name].if_deterministic
    return simpler(settings) if simpler and deterministic else (condition.name, settings)
