"""The public surface as plain values, so that a release's can be stored and compared."""

import inspect
from importlib import import_module
from typing import get_args, get_origin, get_type_hints

import click

PUBLIC_MODULES = ("robench", "robench.models", "robench.corruptions")


def commands(group, prefix="robench"):
    found = {prefix: {parameter_name(parameter): flag(parameter) for parameter in group.params}}
    context = click.Context(group)
    for name in group.list_commands(context) if isinstance(group, click.Group) else ():
        found |= commands(group.get_command(context, name), f"{prefix} {name}")
    for position, parameter in enumerate(p for p in group.params if isinstance(p, click.Argument)):
        found[prefix][f"argument {position}"] = flag(parameter)
    found[prefix].pop(None, None)
    return found


def parameter_name(parameter):
    return "/".join(parameter.opts + parameter.secondary_opts) if isinstance(parameter, click.Option) else None


def flag(parameter):
    """What a script may rely on. Each word is a promise, so a later release may only add to the list."""
    facts = ["switch" if getattr(parameter, "is_flag", False) else "value"]
    facts += ["optional"] if not parameter.required else []
    facts += ["repeatable"] if parameter.multiple or parameter.nargs == -1 else []
    facts += [f"choice {choice}" for choice in getattr(parameter.type, "choices", ())]
    default = parameter.default
    if isinstance(default, str | int | float | list | tuple) and default not in (False, (), []):
        facts.append(f"default {list(default) if isinstance(default, tuple) else default}")
    return " | ".join(facts)


def keywords(function):
    found = {}
    for position, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        if parameter.kind is parameter.VAR_KEYWORD:
            hint = get_type_hints(function).get(name)
            is_typed = getattr(get_origin(hint), "_name", None) == "Unpack"
            found |= dict.fromkeys(get_type_hints(get_args(hint)[0]) if is_typed else ["**"], "optional")
            continue
        facts = [f"position {position}"] if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else []
        if parameter.default is not parameter.empty:
            facts += ["optional", f"default {parameter.default!r}"]
        found[name] = " | ".join(facts)
    return found


def python_names():
    found = {}
    for module in map(import_module, PUBLIC_MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            found[path] = keywords(value) if inspect.isfunction(value) else {}
            for member, method in vars(value).items() if inspect.isclass(value) else ():
                if not member.startswith("_") or (member == "__init__" and method.__module__.startswith("robench")):
                    found[f"{path}.{member}"] = keywords(method) if inspect.isfunction(method) else {}
    return found


def describe():
    return commands(import_module("robench.cli").main) | python_names()
