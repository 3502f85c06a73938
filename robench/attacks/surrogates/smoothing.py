"""Keeping each operation's values, and giving a smooth derivative to those that have none."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from robench.attacks.surrogates.surrogate import tied
from robench.attacks.surrogates.tracing import Operation, Tracing
from robench.core.errors import is_device_fault

LEAVING = {"numpy", "array", "dlpack"}
CUTTING = {"detach", "detach_", "data", "requires_grad_"}
UNRELATED = ("new_", "is", "arg", "sort", "eq", "ne", "len", "bool", "item", "tolist", "setitem", "register")


SATURATING = {"sigmoid", "tanh"}
SATURATED_FROM = 8  # the typical size of their input beyond which they are steps in all but name


def _spread(values: Tensor) -> Tensor:
    return values.detach().square().mean().sqrt().nan_to_num(1) + 1e-6


def _blend(condition: Tensor, chosen: Any, otherwise: Any) -> Tensor:
    return condition * chosen + (1 - condition) * otherwise


def stand_ins(width: float) -> dict[str, Callable[..., Tensor]]:
    """Return, for each operation, a smooth function of the same arguments.

    At a `width` of 1, a step is as wide as the values lie from it, and rounding is the identity. A narrower one has a
    gradient only for the values that are about to jump.
    """

    def step(excess: Tensor) -> Tensor:
        return torch.sigmoid(excess / (width * _spread(excess)))

    def staircase(values: Tensor, jumps_at: float = 0) -> Tensor:
        if width == 1:
            return values
        from_the_jump = values - jumps_at - (values.detach() - jumps_at).round()
        return torch.tanh(from_the_jump / width) / (2 * math.tanh(0.5 / width))

    return {
        "round": lambda x, **decimals: x if decimals else staircase(x, jumps_at=0.5),
        **dict.fromkeys(("floor", "ceil", "trunc", "fix"), staircase),
        **dict.fromkeys(("fake_quantize_per_tensor_affine", "fake_quantize_per_channel_affine"), lambda x, *_: x),
        **dict.fromkeys(("floor_divide", "floordiv"), lambda x, by: staircase(x / by)),
        **dict.fromkeys(("remainder", "fmod", "mod", "frac"), lambda x, *_: 0 * x),
        **dict.fromkeys(("gt", "ge", "greater", "greater_equal"), lambda a, b: step(a - b)),
        **dict.fromkeys(("lt", "le", "less", "less_equal"), lambda a, b: step(b - a)),
        **dict.fromkeys(("sign", "sgn", "tanh"), lambda x: 2 * step(x)),
        **dict.fromkeys(("invert", "logical_not"), lambda x: -x),
        "sigmoid": step,
        "heaviside": lambda x, _: step(x),
        "rshift": lambda x, by: x / 2**by,
        "lshift": lambda x, by: x * 2**by,
        "where": _blend,
        "masked_fill": lambda x, condition, value: _blend(condition, value, x),
    }


class Smoothing(Tracing):
    """Gives smooth derivatives to rounding, comparisons, casts and steps in NumPy."""

    def __init__(self, images: Tensor, outputs: int, width: float = 1) -> None:
        super().__init__(images, outputs)
        self._width = width
        self._stand_ins = stand_ins(width)
        # Integers and masks cannot carry a gradient, so a float twin does.
        self._twins = WeakIdKeyDictionary()
        self._left: list[Tensor] = []
        """What went to NumPy, and has not come back."""
        self._smoothed: dict[str, None] = {}

    def describe(self) -> str:
        if not self._smoothed:
            return ""
        width = "" if self._width == 1 else f" of width {self._width:g}"
        return f"smooth derivatives{width} for {', '.join(list(self._smoothed)[:4])}"

    def run(self, name: str, operation: Operation, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if self._left and name not in LEAVING and not name.endswith("_"):
            arguments = tree_map_only(Tensor, self._coming_back, arguments)
        live = [each for each in tree_leaves(arguments) if isinstance(each, Tensor) and self._twin(each).requires_grad]
        if not live:
            return operation(*arguments, **keywords)
        if name in LEAVING:
            self._left.append(self._twin(live[0]))
            return operation(live[0].detach(), *arguments[1:], **keywords)
        if name in CUTTING:
            self._smoothed["detach"] = None
            return live[0]
        if name.rstrip("_") in SATURATING and _spread(self._twin(live[0])) < SATURATED_FROM:
            return operation(*arguments, **keywords)
        is_in_place = name.endswith("_") and live[0] is arguments[0] and live[0].is_floating_point()
        if is_in_place and name[:-1] in self._stand_ins:
            return live[0].copy_(
                self.run(name[:-1], getattr(Tensor, name[:-1]), (live[0].clone(), *arguments[1:]), keywords)
            )
        result = operation(*arguments, **keywords)
        if not isinstance(result, Tensor) or name.endswith(("_", "_like")) or name.startswith(UNRELATED):
            return result
        stand_in = self._stand_in(name, operation, arguments, keywords, live, result)
        return result if stand_in is None else self._attach(result, stand_in)

    def _twin(self, values: Tensor) -> Tensor:
        return values if values.is_floating_point() else self._twins.get(values, values)

    def _attach(self, values: Tensor, stand_in: Tensor) -> Tensor:
        if values.is_floating_point():
            return tied(values, stand_in)
        self._twins[values] = tied(values.float(), stand_in)
        return values

    def _stand_in(
        self,
        name: str,
        operation: Operation,
        arguments: tuple[Any, ...],
        keywords: dict[str, Any],
        live: list[Tensor],
        result: Tensor,
    ) -> Tensor | None:
        has_twins = any(not each.is_floating_point() for each in live)
        if keywords.get("rounding_mode"):
            name, keywords = "floor_divide", {}
        if name not in self._stand_ins and result.requires_grad and not has_twins:
            return None
        try:
            found = self._stand_ins.get(name, operation)(*tree_map_only(Tensor, self._twin, arguments), **keywords)
            if found.requires_grad and found.shape == result.shape:
                self._smoothed |= {name: None} if name in self._stand_ins else {}
                return found
        except (RuntimeError, TypeError, IndexError) as error:  # an operation that takes no floats, handled below
            if is_device_fault(error):
                raise
        # A cast, a table of values, a bit mask: these mostly keep the order of what goes in.
        if not result.requires_grad and (same := [each for each in live if each.shape == result.shape]):
            self._smoothed["a cast" if name in ("to", "type", "byte", "int", "long", "short") else name] = None
            return self._twin(same[0])
        return None

    def _coming_back(self, values: Tensor) -> Tensor:
        """The first tensor without a history that is shaped like one that left, or like the images, stands for it."""
        if self._left and not self._twin(values).requires_grad:
            for gone in (*reversed(self._left), self.images):
                if gone.shape == values.shape:
                    self._left = []
                    self._smoothed["a step outside torch"] = None
                    return self._attach(values, gone)
        return values
