"""Reading the graph and the weights from a .pt2 archive, as JSON and raw bytes.

`torch.export.load` is not used, because a file can make it run code in many ways: it unpickles sample inputs, weights
and constants, evaluates shape expressions and guards as Python, imports modules by name and loads compiled libraries.
"""

import io
import json
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from robench.core.errors import RobenchError

SCHEMA_MAJOR_VERSION = 8
# By their numbers in the schema, torch/_export/serde/schema.py.
DTYPES = dict(
    enumerate(
        [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.float32, torch.float64],
        start=1,
    )
) | {10: torch.complex64, 11: torch.complex128, 12: torch.bool, 13: torch.bfloat16}
EXPORT_AGAIN = "Export a model that holds only tensors, with torch.export.save of torch 2.9 or later."


def read_archive(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the exported program as plain values, and its parameters, buffers and constants by name."""
    with zipfile.ZipFile(path) as archive:
        # Every member lies in one top folder, which is named after the file.
        members = {name.partition("/")[2]: name for name in archive.namelist()}

        def read(name: str) -> bytes:
            return archive.read(members[name])

        if any(name.startswith("data/aotinductor/") for name in members):
            raise RobenchError(
                f"{path} holds code compiled by AOTInductor, which robench does not run.\n{EXPORT_AGAIN}"
            )
        if "data/weights/model_weights_config.json" not in members:
            raise RobenchError(
                f"{path} is no archive of torch.export, or is in its old, pickled format.\n{EXPORT_AGAIN}"
            )
        for name in members:
            if name.endswith(".pt"):
                _refuse_pickled_objects(path, name, read(name))
        program = json.loads(read("models/model.json"))
        if (version := program["schema_version"]["major"]) != SCHEMA_MAJOR_VERSION:
            raise RobenchError(
                f"{path} has version {version} of torch.export's format, and robench reads {SCHEMA_MAJOR_VERSION}.\n"
                "Upgrade robench, or export the model to ONNX."
            )
        tensors = {}
        for kind in ("weights", "constants"):
            for name, entry in json.loads(read(f"data/{kind}/model_{kind}_config.json"))["config"].items():
                if entry["use_pickle"] or not entry["tensor_meta"]:
                    raise RobenchError(
                        f"{path} holds '{name}' as a pickled object, which could run code.\n{EXPORT_AGAIN}"
                    )
                tensors[name] = _tensor(read(f"data/{kind}/{entry['path_name']}"), entry["tensor_meta"])
    return program, tensors


def _refuse_pickled_objects(path: Path, name: str, content: bytes) -> None:
    """robench has no use for the sample inputs, but whoever ships the file should know if they are not safe."""
    try:
        if content:
            torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle raises any kind
        raise RobenchError(
            f"{path} holds pickled Python objects in {name}, which could run code.\n{EXPORT_AGAIN}"
        ) from error


def _tensor(content: bytes, meta: dict[str, Any]) -> Tensor:
    dtype = DTYPES[meta["dtype"]]
    sizes, strides = ([each["as_int"] for each in meta[key]] for key in ("sizes", "strides"))
    storage = torch.frombuffer(bytearray(content), dtype=dtype) if content else torch.empty(0, dtype=dtype)
    return storage.as_strided(sizes, strides, meta["storage_offset"]["as_int"])
