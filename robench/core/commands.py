"""Calls of robench as plain values, and how they are spelt on the command line.

Messages name a setting as `limit=` or `device=cpu`, and the command line shows them through `with_flags`.
"""

import json
import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from numbers import Real
from typing import Any, Self

from robench.core.hashing import digest

SINGULAR = {"attacks": "attack", "corruptions": "corruption", "severities": "severity"}


@dataclass(frozen=True)
class Call:
    """What robench was asked to do. Results and trainings store theirs, and commands are printed from it."""

    words: Sequence[str]
    """The command and its plain arguments, as in `attack pgd`."""
    flags: Mapping[str, Any] = field(default_factory=dict)
    """By keyword. A list repeats its flag, and True is a switch."""
    texts: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The lines of each file that stands for a value which no flag can hold: a recipe or a list of classes."""
    files: Sequence[str] = ()
    """The user's files that it names."""
    after: Sequence["Call"] = ()
    """The calls that give a meaning to the names in it, such as `data add`."""
    obstacle: str | None = None
    """Why no command can repeat it."""

    @classmethod
    def of(cls, *words: object, **keywords: object) -> Self:
        return cls([str(word) for word in words]).given(**keywords)

    def given(self, **keywords: object) -> Self:
        """With these keywords too, where None and False take one out. Of an object it keeps only that there was one."""
        flags, texts, obstacle = dict(self.flags), dict(self.texts), self.obstacle
        for keyword, value in keywords.items():
            if text := _as_text_file(keyword, value):
                value, texts[text[0]] = text
            try:
                flags[keyword] = _plain(value)
            except TypeError:
                obstacle = f"`{keyword}=` was an object in Python."
        flags = {keyword: value for keyword, value in flags.items() if not (value is None or value is False)}
        return replace(self, flags=flags, texts=texts, obstacle=obstacle)

    def with_paths(self, rewrite: Callable[[str], str]) -> Self:
        """With `rewrite` applied to each argument that may be a path."""

        def rewritten(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(rewritten, value))
            return rewrite(value) if isinstance(value, str) else value

        flags = {key: value if key in ("name", "prompt") else rewritten(value) for key, value in self.flags.items()}
        return replace(self, words=list(map(rewrite, self.words)), flags=flags)

    @cached_property
    def lines(self) -> list[str]:
        """For a POSIX shell: those that write its texts, and then its command."""
        writing = [f"printf '%s\\n' {shlex.join(lines)} > {file}" for file, lines in self.texts.items()]
        return [*writing, command_line(*self.words, **self.flags)]


def _as_text_file(keyword: str, value: object) -> tuple[str, list[str]] | None:
    """The name and the lines of the file that a command takes in place of this value."""
    if keyword == "recipe" and isinstance(value, Mapping):
        return f"recipe-{digest(value)[:6]}.toml", recipe_lines(value)
    if keyword in ("class_list", "classes") and isinstance(value, list | tuple):
        return f"classes-{digest(names := list(map(str, value)))[:6]}.txt", names
    return None


def recipe_lines(recipe: Mapping[str, object]) -> list[str]:
    """As TOML."""
    return [f"{key} = {json.dumps(value)}" for key, value in {"format": 1, **recipe}.items()]


def _plain(value: Any) -> Any:
    """As JSON keeps it. Anything but text, paths, numbers and sequences of them is a TypeError."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list):
        return list(map(_plain, value)) or None
    if isinstance(value, tuple):
        return ",".join(str(_plain(each)) for each in value) or None
    return float(value) if isinstance(value, Real) else os.fspath(value)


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
