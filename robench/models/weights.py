"""Writing and reading robench's own weight files, and loading weights into a network."""

import hashlib
import json
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from robench.core.errors import RobenchError, some
from robench.core.files import write_bytes
from robench.results.trainings import WEIGHTS_FORMAT, RunDescription, describe_weights

WRAPPER_NAMES = ("module", "_orig_mod")


def tensor_digest(tensors: Mapping[str, Any]) -> str:
    """Return a digest of the names, shapes, types and values of a state dict."""
    sha = hashlib.sha256()
    for name, value in sorted(tensors.items()):
        # A quantised layer keeps its weight and bias as a tuple.
        for part in value if isinstance(value, tuple | list) else [value]:
            if isinstance(part, Tensor):
                part = part.dequantize() if part.is_quantized else part
                sha.update(f"{name}{tuple(part.shape)}{part.dtype}".encode())
                sha.update(part.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return sha.hexdigest()[:16]


def save(path: Path, tensors: Mapping[str, Tensor], description: RunDescription) -> None:
    """Write a safetensors file, with the run's description and a checksum in its header."""
    # Copies, because safetensors refuses tensors that share memory.
    stored = {
        name: value.detach().cpu().clone(memory_format=torch.contiguous_format) for name, value in tensors.items()
    }
    header = {"format": WEIGHTS_FORMAT} | asdict(replace(description, checksum=tensor_digest(stored)))
    write_bytes(path, safetensors.torch.save(stored, {"robench": json.dumps(header)}))


def read(path: Path) -> dict[str, Tensor]:
    """Return the tensors of a safetensors file. If robench wrote it, verify its checksum."""
    description, tensors = describe_weights(path), safetensors.torch.load_file(path)
    if description and description.checksum != tensor_digest(tensors):
        raise RobenchError(f"{path} is damaged (its checksum differs). Restore it or train again.")
    return tensors


def plain_name(name: str) -> str:
    """Return a weight's name without the parts that DataParallel and torch.compile add."""
    return ".".join(part for part in name.split(".") if part not in WRAPPER_NAMES)


def load_into(network: nn.Module, tensors: Mapping[str, Tensor], source: object) -> None:
    """Load `tensors` into `network`, or raise before anything is changed if any weight does not fit."""
    expected = network.state_dict()
    own_names = {plain_name(name): name for name in expected}
    given = {plain_name(name): value for name, value in tensors.items()}
    # Checkpoints from before torch 0.4.1 lack this counter, which inference never reads.
    counters = {name: expected[own] for name, own in own_names.items() if name.endswith("num_batches_tracked")}
    given = counters | given
    problems = {
        "missing": sorted(own_names.keys() - given.keys()),
        "unexpected": sorted(given.keys() - own_names.keys()),
        "of another shape": [
            f"{name} {list(value.shape)}, not {list(expected[own_names[name]].shape)}"
            for name, value in given.items()
            if name in own_names and isinstance(value, Tensor) and value.shape != expected[own_names[name]].shape
        ],
    }
    if any(problems.values()):
        details = "; ".join(f"{kind}: {some(names, 2)}" for kind, names in problems.items() if names)
        raise RobenchError(f"{source} does not fit the model. Weights {details}.")
    state: Any = OrderedDict((own_names[name], value) for name, value in given.items())
    state._metadata = getattr(expected, "_metadata", None)  # quantised layers read their keys by its versions
    network.load_state_dict(state)
