"""Fitting text and commands to the width of a screen. What is too long goes on in the next line, and is never cut."""

import logging
import re
import shlex
import unicodedata
from itertools import accumulate

WIDTH = 100
"""The same on every screen and in a pipe, so that pasted output looks alike."""
INDENT = "  "


def is_verbose() -> bool:
    """Whether to say everything, and not only the answer. `--verbose` puts the `robench` logger at DEBUG."""
    return logging.getLogger("robench").isEnabledFor(logging.DEBUG)


def width_of(text: str) -> int:
    """In columns. A Chinese or Japanese character takes two, and an accent that stands alone none."""
    if text.isascii():
        return len(text)
    return sum(0 if unicodedata.combining(each) else 1 + (unicodedata.east_asian_width(each) in "WF") for each in text)


def start_of(text: str, width: int) -> str:
    """As much of `text` as fits that many columns."""
    return text[: sum(total <= width for total in accumulate(map(width_of, text)))]


def fold(text: str, width: int = WIDTH, indent: str = INDENT) -> list[str]:
    """Break one line between its words, and put `indent` before the further lines."""
    lines = []
    while width_of(text) > width:
        margin, fits = len(text) - len(text.lstrip(" ")), start_of(text, width)
        spaces = [place for place in range(margin + 1, len(fits) + 1) if text[place] == " "]
        outside_code = [place for place in spaces if text.count("`", 0, place) % 2 == 0]
        joints = [joint.end() for joint in re.finditer(r"[-/_.:@,]", fits) if joint.end() > width // 2]
        folders = [place for place in joints if text[place - 1] == "/"]  # a file's name stays whole
        end = (outside_code or spaces or folders or joints or [max(len(fits), margin + 1)])[-1]
        lines.append(text[:end].rstrip())
        text = indent + text[end:].lstrip(" ")
    return [*lines, text] if text.strip() or not lines else lines


def wrap(text: str) -> str:
    """Each line that is too long goes on below, indented a step further."""
    lines = []
    for line in text.expandtabs().split("\n"):
        margin = min(len(line) - len(line.lstrip(" ")), WIDTH // 4)
        lines += fold(line, WIDTH, " " * margin + INDENT)
    return "\n".join(lines)


def wrap_command(command: str, indent: str = INDENT) -> str:
    """With backslashes, so that it can still be pasted into a shell. A flag stays beside its value."""
    if width_of(indent + command) <= WIDTH:
        return indent + command
    if not command.startswith("robench "):  # a remark, or a line that writes a file
        return wrap(indent + command) if command.startswith("#") else indent + command
    room = WIDTH - len(" \\")
    phrases: list[list[str]] = []
    for word in shlex.split(command):
        is_value = phrases and len(phrases[-1]) == 1 and phrases[-1][0].startswith("--") and not word.startswith("--")
        if is_value and width_of(indent + INDENT + shlex.join([*phrases[-1], word])) <= room:
            phrases[-1].append(word)
        else:
            phrases.append([word])
    lines = [indent + shlex.join(phrases[0])]
    for phrase in phrases[1:]:
        if width_of(longer := f"{lines[-1]} {shlex.join(phrase)}") <= room:
            lines[-1] = longer
        elif width_of(alone := indent + INDENT + shlex.join(phrase)) <= room:
            lines.append(alone)
        else:  # a shell joins the pieces of a word, if nothing stands between them
            lines.append("\\\n".join(map(shlex.quote, re.findall(f".{{1,{WIDTH // 3}}}", phrase[0], re.DOTALL))))
    return " \\\n".join(lines)
