"""Converting an ONNX graph to a PyTorch module, which can give gradients.

onnx2torch does the work, but reads no opset after 17, and today's exporters write 18 to 23. So the graph is first
rewritten in the terms of opset 17. A rewrite that misses something is caught when the copy's logits are checked.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import onnx
import onnx.inliner
import onnx2torch
import torch
import torch.nn.functional as F
from onnx import helper, numpy_helper
from onnx2torch.node_converters.registry import add_converter
from onnx2torch.onnx_graph import OnnxGraph
from onnx2torch.onnx_node import OnnxNode
from onnx2torch.utils.common import OperationConverterResult, onnx_mapping_from_node
from torch import Tensor, fx, nn

OPSET = 17
OWN_DOMAIN = "robench"
"""Of the newer operators that are converted here."""
NEWER_ACTIVATIONS = ("Gelu", "Mish")


def convert(model: onnx.ModelProto) -> fx.GraphModule:
    """Return a module that computes the graph's outputs. Raise NotImplementedError for an operator that it lacks."""
    model = onnx.inliner.inline_local_functions(model) if model.functions else model
    model = onnx.shape_inference.infer_shapes(model)  # before the padding goes, on which the shapes depend
    paddings = {}
    for index, node in enumerate(model.graph.node):
        node.name = f"node_{index}"  # onnx2torch puts the name into Python source, where the file's own could be code
        if padding := _take_auto_padding(node, model.graph):
            paddings[node.name] = padding
        if node.op_type == "Clip" and len(node.input) > 1:
            _spell_out_bounds(node, model.graph)
    if any(each.domain in ("", "ai.onnx") and each.version > OPSET for each in model.opset_import):
        _lower_opset(model)
    try:
        module = onnx2torch.convert(model).eval().requires_grad_(False)
    except NotImplementedError as error:
        operator = re.search(r"operation_type='(\w+)'", str(error))
        what = f"its operator {operator[1]}" if operator else f"it ({error})"
        raise NotImplementedError(f"onnx2torch cannot convert {what}") from error
    for name, padding in paddings.items():
        setattr(module, name, padding(getattr(module, name)))
    return module


class _SamePadded(nn.Module):
    """Pads so that a convolution or a pooling keeps the size, over its stride. onnx2torch knows only fixed padding."""

    def __init__(self, layer: nn.Module, node: onnx.NodeProto, kernel: Sequence[int], extra_at_the_end: bool) -> None:
        super().__init__()
        self.layer = layer
        self.strides = attribute(node, "strides") or [1] * len(kernel)
        dilations = attribute(node, "dilations") or [1] * len(kernel)
        self.reaches = [(side - 1) * dilation + 1 for side, dilation in zip(kernel, dilations, strict=True)]
        self.extra_at_the_end = extra_at_the_end
        self.fill = -math.inf if node.op_type == "MaxPool" else 0.0
        self.averages_inside = node.op_type == "AveragePool" and not attribute(node, "count_include_pad")

    def forward(self, values: Tensor) -> Tensor:
        amounts: list[int] = []
        for size, stride, reach in zip(values.shape[2:], self.strides, self.reaches, strict=True):
            total = max(0, (math.ceil(size / stride) - 1) * stride + reach - size)
            amounts[:0] = (total // 2, total - total // 2)[:: 1 if self.extra_at_the_end else -1]
        result = self.layer(F.pad(values, amounts, value=self.fill))
        return result / self.layer(F.pad(torch.ones_like(values), amounts)) if self.averages_inside else result


def _take_auto_padding(node: onnx.NodeProto, graph: onnx.GraphProto) -> Callable[[nn.Module], nn.Module] | None:
    """Remove the node's automatic padding. Return what adds it to the converted layer, if it pads at all."""
    if node.op_type not in ("Conv", "MaxPool", "AveragePool") or not (mode := attribute(node, "auto_pad")):
        return None
    node.attribute.remove(next(each for each in node.attribute if each.name == "auto_pad"))
    if not mode.startswith(b"SAME"):
        return None
    kernel = attribute(node, "kernel_shape") or dict(_constants(graph))[node.input[1]].dims[2:]
    return partial(_SamePadded, node=node, kernel=kernel, extra_at_the_end=mode == b"SAME_UPPER")


def _spell_out_bounds(node: onnx.NodeProto, graph: onnx.GraphProto) -> None:
    """onnx2torch takes the empty name of a bound that is left out for a computed one."""
    for place, bound in ((1, -math.inf), (2, math.inf)):
        if node.input[place : place + 1] == [""]:
            node.input[place] = f"{node.name}_bound_{place}"
            graph.initializer.append(helper.make_tensor(node.input[place], onnx.TensorProto.FLOAT, [], [bound]))


def attribute(node: onnx.NodeProto, name: str) -> Any:
    """Return the value of a node's attribute, or None."""
    return next((onnx.helper.get_attribute_value(each) for each in node.attribute if each.name == name), None)


def _lower_opset(model: onnx.ModelProto) -> None:
    constants = dict(_constants(model.graph))
    for node in model.graph.node:
        if node.op_type in NEWER_ACTIVATIONS:
            node.domain = OWN_DOMAIN
        elif node.op_type.startswith("Reduce") and node.op_type != "ReduceSum" and len(node.input) > 1:
            if node.input[1] and node.input[1] not in constants:
                raise NotImplementedError(f"onnx2torch cannot convert its {node.op_type} over computed axes")
            if axes := node.input.pop():  # an input since opset 18
                node.attribute.append(helper.make_attribute("axes", numpy_helper.to_array(constants[axes]).tolist()))
        # `allowzero` matters only for empty tensors, and `num_outputs` repeats the number of outputs.
        for each in [each for each in node.attribute if each.name in ("allowzero", "num_outputs")]:
            node.attribute.remove(each)
    del model.opset_import[:]
    domains = {node.domain for node in model.graph.node} - {""}
    model.opset_import.extend([helper.make_opsetid("", OPSET), *(helper.make_opsetid(each, 1) for each in domains)])


def _constants(graph: onnx.GraphProto) -> Iterator[tuple[str, onnx.TensorProto]]:
    yield from ((each.name, each) for each in graph.initializer)
    for node in graph.node:
        if node.op_type == "Constant" and isinstance(value := attribute(node, "value"), onnx.TensorProto):
            yield node.output[0], value


@add_converter("Gelu", version=1, domain=OWN_DOMAIN)
def _gelu(node: OnnxNode, _: OnnxGraph) -> OperationConverterResult:
    return OperationConverterResult(nn.GELU(node.attributes.get("approximate", "none")), onnx_mapping_from_node(node))


@add_converter("Mish", version=1, domain=OWN_DOMAIN)
def _mish(node: OnnxNode, _: OnnxGraph) -> OperationConverterResult:
    return OperationConverterResult(nn.Mish(), onnx_mapping_from_node(node))
