"""How keywords are spelt on the command line, for the commands that messages and reports suggest.

Messages name a setting as `limit=` or `device=cpu`, and the command line shows them through `with_flags`.
"""

import re
import shlex
from collections.abc import Iterable
from itertools import pairwise

SINGULAR = {"attacks": "attack", "corruptions": "corruption", "severities": "severity"}


def flag(keyword: str) -> str:
    return "--" + SINGULAR.get(keyword, keyword).replace("_", "-")


def command_line(*words: object, **settings: object) -> str:
    """A list repeats its flag, a tuple is one value, and True is a switch. None and False are left out."""
    parts = ["robench", *map(str, words)]
    for keyword, values in settings.items():
        for value in values if isinstance(values, list) else [values]:
            if value is True:
                parts.append(flag(keyword))
            elif value is not None and value is not False:
                parts += [flag(keyword), ",".join(map(str, value)) if isinstance(value, tuple) else str(value)]
    return shlex.join(parts)


def values_of(flag: str, words: Iterable[str]) -> list[str]:
    """The values that the words of a command give to `flag`, as `--flag VALUE` or as `--flag=VALUE`."""
    parts = [part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word])]
    return [value for word, value in pairwise(parts) if word == flag]


def with_flags(message: str) -> str:
    def spelt(setting: re.Match[str]) -> str:
        keyword, value = setting.groups()
        return flag(keyword) if value in ("", "True") else f"{flag(keyword)} {value}"

    return re.sub(r"`([a-z_]+)=([^`]*)`", spelt, message)
