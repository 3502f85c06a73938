"""What a function in a user's Python file returns."""

from pathlib import Path

from torch import nn

from robench.core.errors import RobenchError, first_line, unknown
from robench.core.user_code import run_python_file
from robench.models import weights
from robench.models.identity import network_digest
from robench.models.model import Model, wrap
from robench.models.source import SOURCES, Request, Source


def _load(request: Request) -> Model:
    spec, name, tensors = request.model, request.name, request.checkpoint
    file, _, function = spec.rpartition(":")
    if spec.endswith(".py"):
        raise RobenchError(f"Name the function that builds the model, as in {spec}:build.")
    path = Path(file).expanduser()
    definitions = run_python_file(path)
    if not callable(definitions.get(function)):
        raise unknown(f"function in {file}", function, [key for key, value in definitions.items() if callable(value)])
    try:
        network = definitions[function]()
    except Exception as error:
        raise RobenchError(f"{spec} failed with {type(error).__name__}: {first_line(error)}") from error
    if not isinstance(network, nn.Module):
        raise RobenchError(f"{spec} returned a {type(network).__name__}. It must return a torch.nn.Module.")
    if tensors is not None:
        weights.load_into(network, tensors, name)
    return wrap(network, name, network_digest(network, function, path.read_bytes().hex()))


def _claims(text: str) -> bool:
    return ".py:" in text or text.endswith(".py")


SOURCES.add(Source("file.py:factory", _claims, lambda request: [_load(request)], takes_checkpoint=True))
