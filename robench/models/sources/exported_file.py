"""`FILE.onnx` and `FILE.pt2`: a model as it was exported. FILE#NAME chooses among several outputs."""

import math
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

from robench.core.errors import RobenchError
from robench.core.hashing import digest
from robench.core.model_spec import INPUT_RANGES, ModelSpec
from robench.core.user_code import blamed_on
from robench.core.workspace import Workspace
from robench.data.preprocessing import Preprocessing
from robench.models.checkpoint import split_key
from robench.models.exported.input_format import range_from_scaling
from robench.models.exported.model import ExportedModel
from robench.models.exported.pt2_model import load_pt2
from robench.models.model import Model
from robench.models.source import SOURCES, Request, Source
from robench.results.identity import ModelInfo
from robench.results.inputs import file_digest


def _load_onnx(path: Path, output: str) -> ExportedModel:
    if missing := [name for name in ("onnx", "onnxruntime", "onnx2torch") if not find_spec(name)]:
        raise RobenchError(f"{path} needs {missing[0]}, which is not installed.\nRun: pip install 'robench[onnx]'")
    from robench.models.exported.onnx_model import OnnxModel

    return OnnxModel(path, output)


def _load(open_file: Callable[[Path, str], ExportedModel], request: Request) -> list[Model]:
    file, output = split_key(request.model)
    if not (path := Path(file).expanduser()).is_file():
        raise RobenchError(f"There is no model file at {path}.")
    network = open_file(path, output)
    _settle_input_range(network, request.spec)
    network.digest = digest([file_digest(each) for each in network.files], output, network.white)
    size = network.input_format.size
    model = Model(
        network,
        ModelInfo(request.name, digest=network.digest),
        Preprocessing().changed({"size": size}),
        weights=f"those in {file}",
        users_code=True,  # a graph can be random, depend on the batch or hide its gradient, as code can
        knows_size=size is not None,
        files=tuple(("weights", each.absolute()) for each in network.files),
    )
    return [model]


def _settle_input_range(network: ExportedModel, spec: ModelSpec) -> None:
    """Take the range of the pixels from the file or from the user, and ask if neither tells it."""
    takes_bytes = network.input_format.dtype == torch.uint8
    with blamed_on(network.name):
        shown = 255 if takes_bytes else range_from_scaling(network.run_scaling, network.input_format)
    stated = INPUT_RANGES[spec.input_range] if spec.input_range else None
    if shown and stated and shown != stated:
        raise RobenchError(f"{network.name} shows that it takes pixels from 0 to {shown}.\nLeave `input_range=` out.")
    if not (shown or stated or spec.mean or spec.std):
        raise RobenchError(
            f"{network.name} does not say how its input is normalised.\n"
            "Give that of its training, such as `mean=0.485,0.456,0.406` `std=0.229,0.224,0.225` for ImageNet, or for "
            "plain pixels `input_range=0-1` or `input_range=0-255`."
        )
    scaled_by_std = (
        spec.std and not any(spec.mean or ()) and all(math.isclose(255 * s, 1, rel_tol=0.01) for s in spec.std)
    )
    if not (scaled_by_std and 255 in (shown, stated)):  # a `std=` of 1/255 brings the pixels to 0-255 already
        network.white = shown or stated or 1
        network.normalises = shown is not None


def _has_suffix(suffix: str, text: str, _: Workspace) -> bool:
    return split_key(text)[0].lower().endswith(suffix)


for _suffix, _open_file in ((".onnx", _load_onnx), (".pt2", load_pt2)):
    SOURCES.add(
        Source(
            f"FILE{_suffix}",
            partial(_has_suffix, _suffix),
            partial(_load, _open_file),
            takes_input_range=True,
            moved=lambda text, move: move(text),
            turn=-1,  # so that a file in a folder called timm or hf is still a file
        )
    )
