"""`file.py:factory`: the module or the function that a factory in a user's Python file returns."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from torch import nn

from robench.core.errors import RobenchError
from robench.core.workspace import Workspace
from robench.models.factories import is_factory, run_factory
from robench.models.function import FunctionModel
from robench.models.identity import network_digest
from robench.models.model import Model, wrap
from robench.models.source import SOURCES, Request, Source


def _load(request: Request) -> Model:
    spec = request.model
    file, _, function = spec.rpartition(":")
    built, imports = run_factory(spec)
    if not callable(built) or isinstance(built, type):
        raise RobenchError(
            f"{spec} returned a {type(built).__name__}. It must return a torch.nn.Module, or a function from images "
            "to scores."
        )
    with imports.active():
        network = built if isinstance(built, nn.Module) else FunctionModel(built)
    if request.checkpoint and isinstance(network, FunctionModel):
        raise RobenchError(f"{spec} returns a function, which `checkpoint=` cannot be loaded into.")
    stored = request.checkpoint.load_into(network) if request.checkpoint else {}
    with imports.active():  # the digest looks up the source of its classes
        identity = network_digest(network, function, Path(file).expanduser().read_bytes().hex())
    model = wrap(network, request.name, identity, stored=stored)
    return replace(
        model, users_code=True, imports=imports, weights=request.spec.checkpoint or f"those that {spec} returns"
    )


def _claims(text: str, _: Workspace) -> bool:
    return is_factory(text)


def _moved(text: str, move: Callable[[str], str]) -> str:
    file, colon, function = text.rpartition(":")
    return f"{move(file)}:{function}" if colon else text


SOURCES.add(Source("file.py:factory", _claims, lambda request: [_load(request)], takes_checkpoint=True, moved=_moved))
