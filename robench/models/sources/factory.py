"""`file.py:factory`: the network that a function in a user's Python file returns."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from robench.core.workspace import Workspace
from robench.models.factories import call_factory, is_factory
from robench.models.identity import network_digest
from robench.models.model import Model, wrap
from robench.models.source import SOURCES, Request, Source


def _load(request: Request) -> Model:
    spec = request.model
    file, _, function = spec.rpartition(":")
    network, imports = call_factory(spec)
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
