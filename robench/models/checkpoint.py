"""Reading the checkpoints that other training code saves, and finding the model's weights in them.

A checkpoint is loaded with `weights_only=True`. It may be nested under `model` or `state_dict`, and its keys may carry
the prefixes of wrappers, such as `module.`, `module.net.` or `_orig_mod.`. Where it also holds averaged (EMA) weights,
`FILE#KEY` must say which to use, as in `best.pt#model_ema`. One from the `robustness` package brings its normalisation.
"""

import argparse
import re
from collections.abc import Iterator, Mapping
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
    """The weights that were found in a checkpoint file."""

    source: str
    """As the user wrote it: FILE or FILE#KEY."""
    tensors: Mapping[str, Tensor]
    """By name, without prefixes such as `module.`."""
    file: Path

    def load_into(self, network: nn.Module) -> Settings:
        """Load the weights into `network`. Return the `mean` and `std` that the file holds beside them, if any."""
        wanted = set(map(plain_name, network.state_dict()))
        layers = list(self._unwrapped_in_turn())
        fitting = max(layers, key=lambda tensors: len(wanted & tensors.keys()))
        load_into(network, fitting, self.source)
        for mean, std in NORMALISERS if fitting is not self.tensors else ():
            if mean in self.tensors and std in self.tensors:
                return {"mean": self.tensors[mean].flatten().tolist(), "std": self.tensors[std].flatten().tolist()}
        return {}

    @property
    def outputs(self) -> int:
        """The number of classes, read from the shape of the head's weight."""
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
        """The weights without the prefixes of any wrappers."""
        return [each for each in self._unwrapped_in_turn() if each is self.tensors or "." in "".join(each)][-1]

    def _unwrapped_in_turn(self) -> Iterator[Mapping[str, Tensor]]:
        """Yield the weights, and again after each prefix that they all share, such as Lightning's `model.`."""
        tensors = self.tensors
        yield tensors
        beside = {name for pair in NORMALISERS if set(pair) <= tensors.keys() for name in pair}
        parts = {name.partition(".")[0] for name in tensors.keys() - beside}
        held = {part for part in parts if not AVERAGED.search(part)} - {"attacker", "normalizer"}
        while len(held) == 1 and (tensors := _under(held.pop(), tensors)):
            yield tensors
            held = {name.partition(".")[0] for name in tensors}


def read_checkpoint(source: str) -> Checkpoint:
    """Read a checkpoint. `source` is a file, or FILE#KEY for the weights under one of its keys."""
    file, key = split_key(source)
    path = Path(file).expanduser()
    content = _find_weights(_read(path), file, key)
    if not isinstance(content, Mapping) or not any(isinstance(value, Tensor) for value in content.values()):
        keys = _parts(content) if isinstance(content, Mapping) else []
        hint = f" Choose among its keys {some(keys, 6)} as FILE#KEY." if keys else ""
        raise RobenchError(f"{file} holds no weights, at its top or under {some(NESTING_KEYS)}.{hint}")
    tensors = {plain_name(str(name)): value for name, value in content.items() if name != "n_averaged"}
    return Checkpoint(source, tensors, path.absolute())


def split_key(source: str) -> tuple[str, str]:
    """Split FILE#KEY. The key is empty if there is none, or if the `#` is part of the file's name."""
    if "#" not in source or Path(source).expanduser().is_file():
        return source, ""
    file, _, key = source.rpartition("#")
    return file, key


def _find_weights(content: object, file: str, key: str) -> object:
    """Descend through nested dictionaries to the state dict, by `key` or else by the usual keys."""
    user_chose = bool(key)
    while isinstance(content, Mapping):
        parts = _parts(content)
        averaged = [name for name in parts if AVERAGED.search(name)]
        nested = [name for name in NESTING_KEYS if isinstance(content.get(name), Mapping)]
        if not user_chose:
            _refuse_choice_of_weights(content, file, nested or [part for part in parts if part in NESTING_KEYS])
        if key in parts:
            content = content[key] if key in content else _under(key, content)
            key = ""
        elif nested:
            content = content[nested[0]]
        elif averaged and len(parts) == 1 and averaged[0] in content:
            content = content[averaged[0]]
        elif key:
            raise unknown(f"key in {file}", key, parts)
        else:
            break
    return content


def _refuse_choice_of_weights(content: Mapping[Any, object], file: str, plain: list[str]) -> None:
    """Stop if averaged (EMA) weights lie beside the `plain` ones, since only the user knows which are meant."""
    if not plain:
        return
    if unnamed := [name for name in content if _is_unnamed_average(name, content)]:
        raise RobenchError(
            f"{file} also holds averaged (EMA) weights under '{unnamed[0]}', without their names.\n"
            f"Copy them into the model and save its state_dict, or name the plain ones: {file}#{plain[0]}."
        )
    if averaged := [name for name in _parts(content) if AVERAGED.search(name)]:
        raise RobenchError(
            f"{file} holds both plain and averaged (EMA) weights, which can differ by several points.\n"
            f"Name the ones that you mean: {file}#{averaged[0]} or {file}#{plain[0]}."
        )


def _read(path: Path) -> object:
    """Return the content of the file. Nothing is unpickled but tensors, plain values and the `HARMLESS` types."""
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
    """Return the keys that hold weights: those of nested dictionaries, and the prefixes of flat names."""

    def has_weights(value: object) -> bool:
        return isinstance(value, Mapping) and any(
            isinstance(each, Tensor) or has_weights(each) for each in value.values()
        )

    flat = (plain_name(str(name)) for name, value in content.items() if isinstance(value, Tensor))
    prefixes = (name.partition(".")[0] for name in flat if "." in name)
    return list(dict.fromkeys([*(str(name) for name, value in content.items() if has_weights(value)), *prefixes]))


def _is_unnamed_average(key: object, content: Mapping[Any, object]) -> bool:
    """Whether `key` holds EMA weights as a bare list, as torch_ema and diffusers store them."""
    value = content[key]
    lists = value.values() if isinstance(value, Mapping) else [value]
    return bool(AVERAGED.search(str(key))) and any(
        isinstance(each, list | tuple) and any(isinstance(part, Tensor) and part.ndim for part in each)
        for each in lists
    )


def _under(prefix: str, tensors: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return the tensors whose names start with `prefix`, without that prefix."""
    plain = {plain_name(name): value for name, value in tensors.items()}
    return {name.removeprefix(f"{prefix}."): value for name, value in plain.items() if name.startswith(f"{prefix}.")}
