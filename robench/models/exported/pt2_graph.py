"""Rebuilding the graph of a .pt2 file from its JSON. It may call PyTorch's tensor operators and nothing else."""

import math
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from robench.core.errors import RobenchError

# By their numbers in the schema, torch/_export/serde/schema.py.
DTYPES = dict(
    enumerate(
        [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.float32, torch.float64],
        start=1,
    )
) | {10: torch.complex64, 11: torch.complex128, 12: torch.bool, 13: torch.bfloat16}
# What a graph with dynamic shapes does to sizes.
ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{
        f"_operator.{name}": getattr(operator, name)
        for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg", "pos", "and_", "or_")
    },
    **{f"_operator.{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{f"math.{name}": getattr(math, name) for name in ("ceil", "floor", "trunc")},
    **{f"torch.sym_{name}": getattr(torch, f"sym_{name}") for name in ("int", "float", "min", "max", "not", "ite")},
}
NOT_ON_TENSORS = ("from_file", "_print")
"""The operators of PyTorch's dispatcher that reach outside the process."""
WITHOUT_GRADIENT = "torch.ops.higher_order.wrap_with_set_grad_enabled"
EXPORT_TIME_CHECK = "torch.ops.aten._assert_tensor_metadata.default"
"""It would tie the graph to the device that it was exported on."""
MEMORY_FORMATS = {
    1: torch.contiguous_format,
    2: torch.channels_last,
    3: torch.channels_last_3d,
    4: torch.preserve_format,
}
KEYWORD_ARGUMENT = 2


class GraphBuilder:
    """Builds a torch.fx graph. That becomes Python source, so no name from the file is put into it."""

    def __init__(self, file: str) -> None:
        self._file = file
        self.graph = fx.Graph()
        self.weights = nn.Module()
        self.images = self.graph.placeholder("images")
        self._device = self.graph.call_function(getattr, (self.images, "device"))

    def add_weight(self, tensor: Tensor) -> fx.Node:
        name = f"tensor_{len(self.weights._buffers)}"
        self.weights.register_buffer(name, tensor)
        return self.graph.get_attr(name)

    def add_graph(self, graph: dict[str, Any], inputs: Sequence[Any]) -> list[Any]:
        """Append the nodes of a serialised graph that gets `inputs`, and return its outputs."""
        values: dict[str, Any] = {}
        for declared, value in zip(graph["inputs"], inputs, strict=True):
            self._bind(declared, value, values)
        for node in graph["nodes"]:
            if node["target"] == WITHOUT_GRADIENT:
                self._add_block(node, values)
            elif node["target"] != EXPORT_TIME_CHECK:
                self._add_call(node, values)
        return [self._argument(output, values) for output in graph["outputs"]]

    def _add_block(self, node: dict[str, Any], values: dict[str, Any]) -> None:
        """Inline a `with torch.no_grad():` block."""
        enabled, block, *inputs = (each["arg"] for each in node["inputs"])
        outputs = self.add_graph(block["as_graph"]["graph"], [self._argument(each, values) for each in inputs])
        for declared, output in zip(node["outputs"], outputs, strict=True):
            if not enabled["as_bool"] and "as_tensor" in declared:
                output = self.graph.call_method("detach", (output,))
            self._bind(declared, output, values)

    def _add_call(self, node: dict[str, Any], values: dict[str, Any]) -> None:
        function = self._operator(node["target"])
        arguments, keywords = [], {}
        for each in node["inputs"]:
            value = self._argument(each["arg"], values)
            if each["kind"] != KEYWORD_ARGUMENT:
                arguments.append(value)
            elif each["name"].isidentifier():
                keywords[each["name"]] = value
            else:
                raise ValueError("an argument has no valid name")
        named = {each["name"]: each["arg"] for each in node["inputs"]}
        updates_statistics = named.get("training") == {"as_bool": True} and "as_tensor" in named.get("running_mean", {})
        if updates_statistics:
            raise RobenchError(
                f"{self._file} was exported in training mode, so its batch normalisation would learn from the test "
                "images.\nCall model.eval() before the export."
            )
        result = self.graph.call_function(function, tuple(arguments), keywords)
        if len(node["outputs"]) == 1:
            self._bind(node["outputs"][0], result, values)
        else:
            for index, declared in enumerate(node["outputs"]):
                self._bind(declared, self.graph.call_function(operator.getitem, (result, index)), values)

    def _operator(self, target: str) -> Callable[..., Any]:
        if target in ARITHMETIC:
            return ARITHMETIC[target]
        if match := re.fullmatch(r"torch\.ops\.(aten|quantized_decomposed)\.(\w+)\.(\w+)", target, re.ASCII):
            namespace, name, overload = match.groups()
            if namespace == "quantized_decomposed":
                import torch.ao.quantization.fx._decomposed as _registers_them  # noqa: F401
            # `torch.ops.aten` also has TorchScript's built-ins, such as one that writes files. The dispatcher has not.
            full_name = f"{namespace}::{name}.{overload}".removesuffix(".default")
            if name not in NOT_ON_TENSORS and torch._C._dispatch_has_kernel(full_name):
                found: Callable[..., Any] = getattr(getattr(getattr(torch.ops, namespace), name), overload)
                return found
        raise RobenchError(
            f"{self._file} uses {target}, which is not among the tensor operators that robench runs from a file.\n"
            "If you trust the file, load it with torch.export.load in a file.py:factory."
        )

    def _bind(self, declared: dict[str, Any], value: Any, values: dict[str, Any]) -> None:
        """Record `value` under the name that the file declares for it."""
        ((kind, content),) = declared.items()
        if kind == "as_tensor":
            values[content["name"]] = value
        elif kind == "as_tensors":
            for index, each in enumerate(content):
                values[each["name"]] = self.graph.call_function(operator.getitem, (value, index))
        elif kind.startswith("as_sym_") and "as_name" in content:
            values[content["as_name"]] = value

    def _argument(self, argument: dict[str, Any], values: dict[str, Any]) -> Any:
        """Return the constant or the earlier node that a serialised argument stands for."""
        ((kind, content),) = argument.items()
        match kind:
            case "as_none":
                return None
            case "as_tensor":
                return values[content["name"]]
            case "as_name":
                return values[content]
            case "as_int":
                return int(content)
            case "as_float":
                return float(content)  # also from "Infinity"
            case "as_bool":
                return bool(content)
            case "as_string":
                return str(content)
            case "as_tensors" | "as_ints" | "as_floats" | "as_bools" | "as_strings":
                return [self._argument({kind.removesuffix("s"): each}, values) for each in content]
            case "as_sym_int" | "as_sym_float" | "as_sym_bool" | "as_optional_tensor":
                return self._argument(content, values)
            case "as_sym_ints" | "as_sym_floats" | "as_sym_bools" | "as_optional_tensors":
                return [self._argument(each, values) for each in content]
            case "as_scalar_type":
                return DTYPES[content]
            case "as_memory_format":
                return MEMORY_FORMATS[content]
            case "as_layout":
                return torch.strided
            case "as_device":  # wherever the images are, and not where it was exported
                return self._device
        raise ValueError(f"an argument is of the unknown kind {kind}")
