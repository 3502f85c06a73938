"""Help in order of need: an example first, and then the options or commands under headings."""

from collections.abc import Callable, Sequence
from typing import Any

import click

from robench.core.keywords import group_by
from robench.core.terminal import wrap_command

Decorator = Callable[[Any], Any]
OTHER = "Other options"


def combine(*decorators: Decorator) -> Decorator:
    def apply(function: Any) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def section(title: str, *options: Decorator) -> Decorator:
    """Add the options, which help shows under this title. Sections with one title are one."""

    def apply(function: Any) -> Any:
        before = len(getattr(function, "__click_params__", ()))
        function = combine(*options)(function)
        for option in getattr(function, "__click_params__", [])[before:]:
            option.section = title
        return function

    return apply


class Command(click.Command):
    def __init__(self, *arguments: Any, examples: Sequence[str], **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.examples = examples

    def format_help(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Examples" if len(self.examples) > 1 else "Example"):
            formatter.write("".join(f"{wrap_command(example)}\n" for example in self.examples))
        formatter.write_paragraph()
        super().format_help(context, formatter)

    def format_options(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        shown = [each for each in self.get_params(context) if isinstance(each, click.Option) and not each.hidden]
        sections = group_by(shown, lambda option: getattr(option, "section", OTHER))
        for title in sorted(sections, key=OTHER.__eq__):
            with formatter.section(title if len(sections) > 1 else "Options"):
                formatter.write_dl([record for each in sections[title] if (record := each.get_help_record(context))])


class Group(Command, click.Group):
    command_class = Command

    def format_options(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in self.jobs(context).items():
            commands = filter(None, (self.get_command(context, name) for name in names))
            with formatter.section(title):
                formatter.write_dl([(f"{each.name:9}", each.get_short_help_str(limit=200)) for each in commands])
        super().format_options(context, formatter)

    def jobs(self, context: click.Context) -> dict[str, Sequence[str]]:
        """The names of its commands, under their headings."""
        return {"Commands": list(self.commands)}


class Whole(click.IntRange):
    """An integer, which help calls N and not INTEGER RANGE."""

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return "N"
