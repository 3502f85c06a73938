"""Turning the corruptions and severities that a user names into the conditions that are measured."""

from collections.abc import Iterable
from dataclasses import replace

from robench.core.condition import CORRUPTION_SUITE, FAMILIES, SEVERITIES, SMALL_FLAVORS, UNCORRUPTED, Condition
from robench.core.errors import RobenchError
from robench.core.hashing import code_digest
from robench.corruptions.applying import check_severity
from robench.corruptions.definition import Corruption, find_corruption
from robench.corruptions.flavors import find_flavor


def corruption_conditions(
    names: str | Iterable[str], severities: Iterable[int] | None, flavor: str, device: str = "cpu"
) -> list[Condition]:
    """One condition for each corruption and severity, after a first one for the same crop without corruption.

    A name may also be a family, such as "blur", or "all". `severities` defaults to all five. `device` is the type of
    device that will apply them.
    """
    levels = list(dict.fromkeys(SEVERITIES if severities is None else severities))
    jpeg_quality = find_flavor(flavor).jpeg_quality
    for level in levels:
        check_severity(level)
    names = [names] if isinstance(names, str) else list(names)
    if not levels or not names:
        raise RobenchError("Name at least one corruption and one severity.")

    # The flavors for small images do not use ImageNet-C's crop, so their baseline is another condition.
    conditions = [replace(UNCORRUPTED, variant=flavor) if flavor in SMALL_FLAVORS else UNCORRUPTED]
    for corruption in _expand_families(names):
        settings: dict[str, object] = {"jpeg": jpeg_quality} if jpeg_quality else {}
        if corruption.user_code:
            settings["code"] = code_digest(corruption.user_code)
            if device != "cpu":  # a user's corruption draws from that device's generator
                settings["draws_on"] = device
        conditions += [
            Condition("corruption", corruption.name, int(level), flavor, settings, version=corruption.version)
            for level in levels
            if level
        ]
    return conditions


def _expand_families(names: Iterable[str]) -> list[Corruption]:
    """The corruptions that these names stand for, each once, in the order given."""
    groups = {"all": CORRUPTION_SUITE, **FAMILIES}
    corruptions = [find_corruption(member) for name in names for member in groups.get(name.lower(), [name])]
    return list({corruption.name: corruption for corruption in corruptions}.values())
