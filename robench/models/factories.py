"""Calling a factory: a function in a user's Python file that builds a network."""

import inspect
from pathlib import Path

from torch import nn

from robench.core.errors import RobenchError, unknown
from robench.core.user_code import Imports, blamed_on


def is_factory(text: str) -> bool:
    return ".py:" in text or text.endswith(".py")


def call_factory(spec: str, **offered: object) -> tuple[nn.Module, Imports]:
    """Call the factory `file.py:function`. Return the network, and the `Imports` that it must run under.

    The factory gets those keywords of `offered` that it has a parameter for.
    """
    network, imports = run_factory(spec, **offered)
    if not isinstance(network, nn.Module):
        raise RobenchError(f"{spec} returned a {type(network).__name__}. It must return a torch.nn.Module.")
    return network, imports


def run_factory(spec: str, **offered: object) -> tuple[object, Imports]:
    """Like `call_factory`, but return whatever the factory does."""
    file, _, function = spec.rpartition(":")
    if spec.endswith(".py"):
        raise RobenchError(f"Name the function that builds the model, as in {spec}:build.")
    imports = Imports(Path(file).expanduser())
    definitions = imports.run()
    if not callable(definitions.get(function)):
        raise unknown(f"function in {file}", function, [key for key, value in definitions.items() if callable(value)])
    with imports.active(), blamed_on(spec):
        wanted = inspect.signature(definitions[function]).parameters if offered else {}
        network = definitions[function](**{key: value for key, value in offered.items() if key in wanted})
    return network, imports
