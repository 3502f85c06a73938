"""A digest of a network, so that a changed model is never given an old model's results."""

import inspect
import re

from torch import Tensor, nn

from robench.core.hashing import code_digest, digest, source_of
from robench.models.weights import tensor_digest

LIBRARIES = ("torch.", "torchvision.", "timm.", "robench.")


def network_digest(network: nn.Module, *also: object) -> str:
    """Return a digest of the weights, the structure, the source of the user's classes and `also`.

    It covers plain public attributes too, such as a temperature. Stored results are found by it, so it must not change.
    """
    tensors = dict(network.state_dict()) | dict(network.named_buffers())
    structure = []
    for name, module in network.named_modules():
        attributes = {key: value for key, value in vars(module).items() if key[0] != "_" and key != "training"}
        tensors |= {f"{name}.{key}": value for key, value in attributes.items() if isinstance(value, Tensor)}
        settings = {
            key: code_digest(value) if inspect.isfunction(value) else re.sub(r" at 0x\w+", "", repr(value))
            for key, value in attributes.items()
            if inspect.isfunction(value) or isinstance(value, int | float | str | tuple | list)
        }
        structure.append((name, type(module).__name__, settings))
    classes = {type(module) for module in network.modules()}
    sources = sorted(source_of(kind) for kind in classes if not kind.__module__.startswith(LIBRARIES))
    return digest(tensor_digest(tensors), structure, sources, *also)
