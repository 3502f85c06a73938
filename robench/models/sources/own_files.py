"""`file.py:factory`, `FILE.onnx` and `FILE.pt2`: the models that users bring as files. FILE#NAME chooses an output."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch import nn

from robench.core.errors import RobenchError
from robench.core.hashing import digest
from robench.core.model_spec import INPUT_RANGES, ModelSpec
from robench.core.workspace import Workspace
from robench.data.preprocessing import Preprocessing
from robench.models.checkpoint import split_key
from robench.models.exported.file import ExportedFile
from robench.models.exported.pt2_file import load_pt2
from robench.models.model import Model, network_digest, wrap
from robench.models.normalisation import ask_if_blue_is_first
from robench.models.source import SOURCES, Request, Source, is_factory, run_factory
from robench.results.inputs import file_digest
from robench.results.metadata import ModelInfo


def _load_factory(request: Request) -> Model:
    spec = request.model
    file, _, function = spec.rpartition(":")
    built, imports = run_factory(spec)
    if not callable(built) or isinstance(built, type):
        raise RobenchError(
            f"{spec} returned a {type(built).__name__}. It must return a torch.nn.Module, or a function from images "
            "to scores."
        )
    network, stored = built, None
    if request.checkpoint and not isinstance(network, nn.Module):
        raise RobenchError(f"{spec} returns a function, which `checkpoint=` cannot be loaded into.")
    if request.checkpoint and isinstance(network, nn.Module):
        stored = request.checkpoint.load_into(network)
    with imports.active():  # the digest looks up the source of its classes
        identity = network_digest(network, function, Path(file).expanduser().read_bytes().hex())
    model = wrap(network, request.name, identity, stored=stored)
    return replace(
        model, users_code=True, imports=imports, weights=request.spec.checkpoint or f"those that {spec} returns"
    )


def _names_a_factory(text: str, _: Workspace) -> bool:
    return is_factory(text)


def _moved_factory(text: str, move: Callable[[str], str]) -> str:
    file, colon, function = text.rpartition(":")
    return f"{move(file)}:{function}" if colon else text


SOURCES.add(
    Source(
        "file.py:factory",
        _names_a_factory,
        lambda request: [_load_factory(request)],
        takes_checkpoint=True,
        moved=_moved_factory,
    )
)


def _load_onnx(path: Path, output: str) -> ExportedFile:
    if missing := [name for name in ("onnx", "onnxruntime", "onnx2torch") if not find_spec(name)]:
        raise RobenchError(f"{path} needs {missing[0]}, which is not installed.\nRun: pip install 'robench[onnx]'")
    from robench.models.exported.onnx_file import OnnxFile

    return OnnxFile(path, output)


def _load_exported(open_file: Callable[[Path, str], ExportedFile], request: Request) -> list[Model]:
    file, output = split_key(request.model)
    if not (path := Path(file).expanduser()).is_file():
        raise RobenchError(f"There is no model file at {path}.")
    network = open_file(path, output)
    _settle_input_range(network, request.spec)
    identity = digest([file_digest(each) for each in network.files], output, network.white)
    size = network.input_format.size
    model = Model(
        network,
        ModelInfo(request.name, digest=identity),
        Preprocessing().changed({"size": size}),
        weights=f"those in {file}",
        users_code=True,  # a graph can be random, depend on the batch or hide its gradient, as code can
        obeys_precision=path.suffix.lower() != ".onnx",
        knows_size=size is not None,
        files=tuple(("weights", each.absolute()) for each in network.files),
    )
    return [model]


def _settle_input_range(network: ExportedFile, spec: ModelSpec) -> None:
    """Take the range of the pixels from the user or else from the file, and ask if neither tells it."""
    given = Preprocessing().changed({"mean": spec.mean, "std": spec.std})
    takes_bytes = network.input_format.dtype == torch.uint8
    shown, mean, std = network.normalisation_shown() or (None, [], [])
    # A `std=` of 1/255 brings the pixels to 0-255 already.
    scaled_by_std = not any(given.mean) and all(math.isclose(255 * each, 1, rel_tol=0.01) for each in given.std)
    if takes_bytes and (spec.input_range == "0-1" or (given.normalises and not scaled_by_std)):
        raise RobenchError(
            f"{network} takes plain pixels as bytes, from 0 to 255.\nLeave `input_range=`, `mean=` and `std=` out."
        )
    if spec.input_range:
        network.white = 1 if scaled_by_std else INPUT_RANGES[spec.input_range]
    elif given.normalises:
        if any(mean) and len(mean) in (1, 3) and np.allclose([mean, std], [given.mean, given.std], rtol=0.01):
            raise RobenchError(
                f"{network} begins with this very normalisation, and would get it twice.\n"
                "Leave `mean=` and `std=` out or, if twice is right, add `input_range=0-1`."
            )
    elif takes_bytes or shown or spec.mean or spec.std:
        network.white = 255 if takes_bytes else shown or 1
    else:
        raise RobenchError(
            f"{network} does not say how its input is normalised.\n"
            "Give that of its training, such as `mean=0.485,0.456,0.406` `std=0.229,0.224,0.225` for ImageNet, or for "
            "plain pixels `input_range=0-1` or `input_range=0-255`."
        )
    if not spec.channel_order:
        ask_if_blue_is_first(network.name, mean, std)


def _has_suffix(suffix: str, text: str, _: Workspace) -> bool:
    return split_key(text)[0].lower().endswith(suffix)


for _suffix, _open_file in ((".onnx", _load_onnx), (".pt2", load_pt2)):
    SOURCES.add(
        Source(
            f"FILE{_suffix}",
            partial(_has_suffix, _suffix),
            partial(_load_exported, _open_file),
            takes_input_range=True,
            moved=lambda text, move: move(text),
            turn=-1,  # so that a file in a folder called timm or hf is still a file
        )
    )
