"""What a function in a user's Python file returns."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from torch import nn

from robench.core.errors import RobenchError, unknown
from robench.core.user_code import blamed_on, run_python_file
from robench.core.workspace import Workspace
from robench.models.identity import network_digest
from robench.models.model import Model, wrap
from robench.models.source import SOURCES, Request, Source


def _load(request: Request) -> Model:
    spec = request.model
    file, _, function = spec.rpartition(":")
    if spec.endswith(".py"):
        raise RobenchError(f"Name the function that builds the model, as in {spec}:build.")
    path = Path(file).expanduser()
    definitions = run_python_file(path)
    if not callable(definitions.get(function)):
        raise unknown(f"function in {file}", function, [key for key, value in definitions.items() if callable(value)])
    with blamed_on(spec):
        network = definitions[function]()
    if not isinstance(network, nn.Module):
        raise RobenchError(f"{spec} returned a {type(network).__name__}. It must return a torch.nn.Module.")
    stored = request.checkpoint.load_into(network) if request.checkpoint else {}
    model = wrap(network, request.name, network_digest(network, function, path.read_bytes().hex()), stored=stored)
    return replace(model, users_code=True, weights=request.spec.checkpoint or f"those that {spec} returns")


def _claims(text: str, _: Workspace) -> bool:
    return ".py:" in text or text.endswith(".py")


def _moved(text: str, move: Callable[[str], str]) -> str:
    file, colon, function = text.rpartition(":")
    return f"{move(file)}:{function}" if colon else text


SOURCES.add(Source("file.py:factory", _claims, lambda request: [_load(request)], takes_checkpoint=True, moved=_moved))
