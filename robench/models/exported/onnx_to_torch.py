"""Converting an ONNX graph to a PyTorch module, which can give gradients.

onnx2torch does the work, but reads no opset after 17, and today's exporters write 18 to 23. So the graph is first
rewritten in the terms of opset 17. A rewrite that misses something is caught when the copy's logits are checked.
"""

import re
from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx.inliner
import onnx2torch
from onnx import helper, numpy_helper
from onnx2torch.node_converters.registry import add_converter
from onnx2torch.onnx_graph import OnnxGraph
from onnx2torch.onnx_node import OnnxNode
from onnx2torch.utils.common import OperationConverterResult, onnx_mapping_from_node
from torch import nn

from robench.models.exported.onnx_graph import attribute

OPSET = 17
OWN_DOMAIN = "robench"
"""Of the newer operators that are converted here."""
NEWER_ACTIVATIONS = ("Gelu", "Mish")


def convert(original: onnx.ModelProto, folder: Path) -> nn.Module:
    """Return a module that computes the graph's outputs. Raise NotImplementedError for an operator that it lacks."""
    model = onnx.ModelProto()
    model.CopyFrom(onnx.inliner.inline_local_functions(original) if original.functions else original)
    onnx.load_external_data_for_model(model, str(folder))
    for index, node in enumerate(model.graph.node):
        node.name = f"node_{index}"  # onnx2torch puts the name into Python source, where the file's own could be code
    if any(each.domain in ("", "ai.onnx") and each.version > OPSET for each in model.opset_import):
        _lower_opset(model)
    try:
        return onnx2torch.convert(model).eval().requires_grad_(False)
    except NotImplementedError as error:
        operator = re.search(r"operation_type='(\w+)'", str(error))
        what = f"its operator {operator[1]}" if operator else f"it ({error})"
        raise NotImplementedError(f"onnx2torch cannot convert {what}") from error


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
