"""From the corruptions that a user names to the cells that are measured."""

from collections.abc import Iterable
from dataclasses import replace

from robench.core.condition import UNCORRUPTED, Condition
from robench.core.errors import RobenchError
from robench.core.hashing import code_digest
from robench.core.suites import CORRUPTION_SUITE, FAMILIES, SEVERITIES, SMALL_FLAVORS
from robench.corruptions.applying import check_severity
from robench.corruptions.definition import find_corruption
from robench.corruptions.flavors import find_flavor


def corruption_conditions(
    names: str | Iterable[str], severities: Iterable[int] | None, flavor: str, device: str = "cpu"
) -> list[Condition]:
    """The cells to measure, after severity 0: the same crop, untouched. A family's name stands for its members."""
    levels, quality = (
        list(dict.fromkeys(SEVERITIES if severities is None else severities)),
        find_flavor(flavor).jpeg_quality,
    )
    for level in levels:
        check_severity(level)
    groups = {"all": CORRUPTION_SUITE, **FAMILIES}
    asked = [names] if isinstance(names, str) else names
    if not levels or not (asked := list(asked)):
        raise RobenchError("Name at least one corruption and one severity.")
    # The small flavors do not begin with ImageNet-C's crop.
    conditions = [replace(UNCORRUPTED, variant=flavor) if flavor in SMALL_FLAVORS else UNCORRUPTED]
    members = (find_corruption(member) for name in asked for member in groups.get(name.lower(), [name]))
    for each in {member.name: member for member in members}.values():
        settings: dict[str, object] = {"jpeg": quality} if quality else {}
        if each.user_code:
            settings["code"] = code_digest(each.user_code)
            if device != "cpu":  # it gets that device's generator
                settings["draws_on"] = device
        conditions += [
            Condition("corruption", each.name, int(level), flavor, settings, version=each.version)
            for level in levels
            if level
        ]
    return conditions
