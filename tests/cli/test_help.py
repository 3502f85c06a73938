import re
import shlex

import click
import pytest

from robench.cli import main
from tests.helpers import robench_cli, unwrapped


def walk(command=main, words=()):
    yield words, command
    if isinstance(command, click.Group):
        for name in command.list_commands(context := click.Context(command)):
            yield from walk(command.get_command(context, name), (*words, name))


COMMANDS = dict(walk())


def test_every_command_is_listed_once_and_the_four_most_used_come_first():
    listed = re.findall(r"^  ([a-z]+)  +[A-Z]", robench_cli("--help").stdout, re.MULTILINE)
    assert listed[:4] == ["audit", "attack", "corrupt", "table"]
    assert sorted(listed) == sorted(words[0] for words in COMMANDS if len(words) == 1)


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_help_begins_with_examples_that_parse_and_has_every_option_in_a_short_list(words, monkeypatch, tmp_path):
    monkeypatch.setenv("COLUMNS", "200")
    first, *paragraphs = robench_cli(*words, "--help").stdout.split("\n\n")
    heading, *examples = unwrapped(first.replace("\n  robench", "\nrobench")).splitlines()
    assert heading.startswith("Example") and examples
    (tmp_path / "photo.jpg").touch()
    for example in map(shlex.split, examples):
        assert tuple(example[1 : len(words) + 1]) == words
        own = max((each for each in COMMANDS if tuple(example[1 : len(each) + 1]) == each), key=len)
        COMMANDS[own].make_context(None, example[len(own) + 1 :])

    sections = [re.findall(r"^  (?:-\w, )?(--[\w-]+)", each, re.MULTILINE) for each in paragraphs if each[0] != " "]
    options = [each for each in COMMANDS[words].params if isinstance(each, click.Option)]
    assert sorted(flag for section in sections for flag in section) == sorted(["--help", *(o.opts[0] for o in options)])
    assert max(map(len, sections)) <= 13 and all(option.help for option in options)
