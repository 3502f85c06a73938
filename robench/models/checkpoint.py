"""The checkpoints that other code saves, and which of the weights in them are meant."""

import argparse
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robench.core.condition import Settings
from robench.core.errors import RobenchError, some, unknown
from robench.models import weights
from robench.models.weights import load_into, plain_name

NESTING_KEYS = ("state_dict", "model", "model_state_dict", "model_state", "net", "network", "weights")
AVERAGED = re.compile(r"(?<![a-z])(ema|swa|avg|averaged?|shadow|teacher)(?![a-z])", re.IGNORECASE)
# Where a wrapper keeps the normalisation that its weights expect. The first is the robustness package's (Engstrom et
# al., 2019), and the others are Sequential(Normalize, network).
NORMALISERS = (
    ("normalizer.new_mean", "normalizer.new_std"),
    *(
        (f"{layer}.{mean}", f"{layer}.{std}")
        for layer in ("0", "normalize")
        for mean, std in (("mean", "std"), ("mu", "sigma"))
    ),
)
# Training scripts store their flags and scores beside the weights. None of these runs code when it is built.
_NUMPY_BUILDERS = (np.float64().__reduce__()[0], np.empty(0).__reduce__()[0])
HARMLESS: list[Any] = [
    *(argparse.Namespace, Path().__class__, np.dtype, np.ndarray, *_NUMPY_BUILDERS),
    *(type(np.dtype(code)) for code in "?bBhHiIlLqQefd"),
    *((builder, f"numpy.core.multiarray.{builder.__name__}") for builder in _NUMPY_BUILDERS),  # type: ignore[union-attr]
]


@dataclass(frozen=True)
class Checkpoint:
    source: str
    tensors: Mapping[str, Tensor]
    """Under their plain names."""
    file: Path

    def load_into(self, network: nn.Module) -> Settings:
        """Returns the preprocessing that the file holds beside the weights, if any."""
        wanted = set(map(plain_name, network.state_dict()))
        if wanted & self.tensors.keys():
            load_into(network, self.tensors, self.source)
            return {}
        load_into(network, self.unwrapped, self.source)
        for mean, std in NORMALISERS:
            if mean in self.tensors and std in self.tensors:
                return {"mean": self.tensors[mean].flatten().tolist(), "std": self.tensors[std].flatten().tolist()}
        return {}

    @property
    def outputs(self) -> int:
        """How many its head has, which libraries call by one of a few names."""
        heads = [
            (name, value)
            for name, value in self.unwrapped.items()
            if re.fullmatch(r"(fc|heads?|classifier|cls_classifier)(\.\w+)*\.weight", name) and value.ndim > 1
        ]
        if not heads:
            raise RobenchError(f"{self.source} does not fit the model: it has no weights of a classifier's head.")
        return len(max(heads, key=lambda head: head[0])[1])

    @property
    def unwrapped(self) -> Mapping[str, Tensor]:
        """Without the modules that held the network while it trained, such as Lightning's or a Sequential."""
        normaliser = {name for pair in NORMALISERS if set(pair) <= self.tensors.keys() for name in pair}
        parts = {name.partition(".")[0] for name in self.tensors.keys() - normaliser}
        held = {part for part in parts if not AVERAGED.search(part)} - {"attacker", "normalizer"}
        if len(held) != 1 or not all(part in NESTING_KEYS or part.isdecimal() for part in held):
            return self.tensors
        return _under(held.pop(), self.tensors)


def read_checkpoint(source: str) -> Checkpoint:
    """`source` is a file, or FILE#KEY for the weights under one of its keys."""
    has_key = "#" in source and not Path(source).expanduser().is_file()
    file, key = source.rsplit("#", 1) if has_key else (source, "")
    content = _read(Path(file).expanduser())
    passed_over: list[str] = []
    plain_key = ""
    while isinstance(content, Mapping):
        parts = _parts(content)
        averaged = [name for name in parts if AVERAGED.search(name)]
        nested = [name for name in NESTING_KEYS if isinstance(content.get(name), Mapping)]
        if not has_key and nested and (unnamed := [name for name in content if _is_unnamed_average(name, content)]):
            raise RobenchError(
                f"{file} also holds averaged (EMA) weights under '{unnamed[0]}', without their names.\n"
                f"Copy them into the model and save its state_dict, or name the plain ones: {file}#{nested[0]}."
            )
        if key in parts:
            content, key, passed_over = content[key] if key in content else _under(key, content), "", []
        elif nested or (averaged and len(parts) == 1 and averaged[0] in content):
            if nested and averaged:
                passed_over, plain_key = averaged, nested[0]
            content = content[(nested or averaged)[0]]
        elif key:
            raise unknown(f"key in {file}", key, parts)
        else:
            if averaged and (plain := [part for part in parts if part in NESTING_KEYS]):
                passed_over, plain_key = averaged, plain[0]
            break
    if not isinstance(content, Mapping) or not any(isinstance(value, Tensor) for value in content.values()):
        keys = (
            f" Choose among its keys {some(_parts(content), 6)} as FILE#KEY."
            if isinstance(content, Mapping) and _parts(content)
            else ""
        )
        raise RobenchError(f"{file} holds no weights, at its top or under {some(NESTING_KEYS)}.{keys}")
    if passed_over and not has_key:
        raise RobenchError(
            f"{file} holds both plain and averaged (EMA) weights, which can differ by several points.\n"
            f"Name the ones that you mean: {file}#{passed_over[0]} or {file}#{plain_key}."
        )
    tensors = {plain_name(str(name)): value for name, value in content.items() if name != "n_averaged"}
    return Checkpoint(source, tensors, Path(file).expanduser().absolute())


def _read(path: Path) -> object:
    if not path.is_file():
        raise RobenchError(f"There is no checkpoint at {path}.")
    if path.suffix.lower() == ".safetensors":
        return weights.read(path)
    try:
        with torch.serialization.safe_globals(HARMLESS):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle raises any kind
        raise RobenchError(
            f"{path} is damaged, or holds Python objects, which robench does not unpickle. "
            "Save the weights with torch.save(model.state_dict(), PATH)."
        ) from error


def _parts(content: Mapping[Any, object]) -> list[str]:
    """The keys under which there are weights, nested or as the first part of their names."""

    def has_weights(value: object) -> bool:
        return isinstance(value, Mapping) and any(
            isinstance(each, Tensor) or has_weights(each) for each in value.values()
        )

    flat = (plain_name(str(name)) for name, value in content.items() if isinstance(value, Tensor))
    prefixes = (name.partition(".")[0] for name in flat if "." in name)
    return list(dict.fromkeys([*(str(name) for name, value in content.items() if has_weights(value)), *prefixes]))


def _is_unnamed_average(key: object, content: Mapping[Any, object]) -> bool:
    """torch_ema and diffusers keep a list in the order of the parameters."""
    value = content[key]
    lists = value.values() if isinstance(value, Mapping) else [value]
    return bool(AVERAGED.search(str(key))) and any(
        isinstance(each, list | tuple) and any(isinstance(part, Tensor) and part.ndim for part in each)
        for each in lists
    )


def _under(prefix: str, tensors: Mapping[str, Any]) -> dict[str, Tensor]:
    plain = {plain_name(name): value for name, value in tensors.items()}
    return {name.removeprefix(f"{prefix}."): value for name, value in plain.items() if name.startswith(f"{prefix}.")}
