"""Any function from a batch of images to scores as a model: another framework's, or a client of a server."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robench.core.errors import RobenchError
from robench.core.hashing import digest, source_of
from robench.models.external import ExternalModel
from robench.models.identity import network_digest
from robench.models.outputs import as_logits, sum_to_one

Function = Callable[[Tensor], Any]


class FunctionModel(ExternalModel):
    """Calls the function with a float tensor [N, C, H, W], and counts the images that it is given: its queries."""

    def __init__(self, function: Function) -> None:
        super().__init__()
        self._function = function
        self.name = _name_of(function)
        self.digest = _digest_of(function)
        self._needs_the_cpu = False
        self._returns: type | None = None
        """The type of its first answer."""
        self._gives_probabilities = False
        self._has_failed = False
        self._queries = 0
        self._queries_until: list[tuple[str, int]] = []

    @property
    def has_failed(self) -> bool:
        """Whether any call has raised."""
        return self._has_failed

    def forward(self, images: Tensor) -> Any:
        output = self._call(images)
        is_first = self._returns is None
        if _holds_tensors(output):
            self._returns = Tensor
            return self._checked(output, images).clone() if isinstance(output, Tensor) else output
        scores = self._checked(self._as_tensor(output), images)
        self._returns = type(output)
        if is_first:
            self._gives_probabilities = scores.ndim == 2 and scores.shape[1] > 1 and sum_to_one(scores)
        return (as_logits(scores) if self._gives_probabilities else scores).float()

    def why_no_gradient(self, images: Tensor) -> str | None:
        if self._returns not in (Tensor, None):
            return "it returns no torch tensor"
        return super().why_no_gradient(images[:2])

    def charge_queries_to(self, key: str) -> None:
        """Note that the queries since the last such note went into the result with this key."""
        self._queries_until.append((key, self._queries))

    def queries_of(self, keys: Sequence[str]) -> list[int]:
        """Share all queries so far among the results with these keys.

        Those for checks, and for the steps of an audit, count towards the result that they led up to.
        """
        queries = dict.fromkeys(keys, 0)
        charged = 0
        for key, until in [*self._queries_until, (keys[0], self._queries)]:
            if key in queries:
                queries[key] += until - charged
                charged = until
        return [queries.pop(key, 0) for key in keys]

    def _call(self, images: Tensor) -> Any:
        """The images are on the measurement's device, unless the first call there fails, as NumPy does on a GPU."""
        self._queries += len(images)
        try:
            return self._function(images.cpu() if self._needs_the_cpu else images)
        except Exception:
            self._has_failed = True
            if self._returns or self._needs_the_cpu or images.device.type == "cpu":
                raise
        self._needs_the_cpu = True
        return self._call(images)

    def _as_tensor(self, output: Any) -> Tensor:
        array = np.array(output.get("logits", output) if isinstance(output, Mapping) else output)
        if array.dtype.kind in "OSU" or not array.ndim:
            raise RobenchError(
                f"{self.name} returns a {type(output).__name__} that is no array of numbers.\n"
                "It must return the scores [batch, classes], as a tensor or a NumPy array."
            )
        return torch.from_numpy(array if array.dtype.kind in "biu" else array.astype(np.float64))

    def _checked(self, scores: Tensor, images: Tensor) -> Tensor:
        if not scores.is_floating_point() and scores.numel() == len(images):
            raise RobenchError(
                f"{self.name} returns one label for each image, and robench needs a score for each class.\n"
                "Return those, as predict_proba does, or else numpy.eye(classes)[labels]."
            )
        if scores.shape[:1] != images.shape[:1] and len(images) > 1:
            raise RobenchError(
                f"{self.name} returns {list(scores.shape)} for {len(images)} images.\n"
                "It must return a row of scores for each. If it takes only so many at a time, give `batch_size=`."
            )
        return scores if scores.is_floating_point() else scores.float()


def _holds_tensors(output: Any) -> bool:
    parts = output.values() if isinstance(output, Mapping) else output if isinstance(output, tuple | list) else [output]
    return any(isinstance(part, Tensor) for part in parts) or isinstance(getattr(output, "logits", None), Tensor)


def _name_of(function: Any) -> str:
    if isinstance(function, partial):
        return _name_of(function.func)
    if inspect.ismethod(function):
        return type(function.__self__).__name__
    name = str(getattr(function, "__name__", type(function).__name__))
    return "function" if name == "<lambda>" else name


def _digest_of(function: Any) -> str:
    """Digest its code and the modules that it names.

    Other state, such as a client's count of calls, must not give it a new identity. Whether that state has changed
    its answers is checked before any stored result is used.
    """
    modules = [network_digest(value) for value in _named_values(function) if isinstance(value, nn.Module)]
    while isinstance(function, partial):
        function = function.func
    if getattr(function, "__name__", "") == "<lambda>" and hasattr(function, "__code__"):
        return digest(_compiled(function.__code__), modules)  # its source is its whole line, with the call around it
    return digest(source_of(function if inspect.isroutine(function) else type(function)), modules)


def _compiled(code: Any) -> list[object]:
    constants = [_compiled(each) if inspect.iscode(each) else repr(each) for each in code.co_consts]
    return [code.co_code.hex(), constants, code.co_names, code.co_freevars]


def _named_values(function: Any) -> Iterator[object]:
    """Yield the objects that it is bound to, closes over or reads as globals."""
    if isinstance(function, partial):
        yield from (function.func, *function.args, *function.keywords.values())
    elif inspect.ismethod(function):
        yield function.__self__
    elif inspect.isfunction(function):
        yield from function.__defaults__ or ()
        yield from (function.__globals__.get(name) for name in function.__code__.co_names)
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # not assigned yet
                yield cell.cell_contents
