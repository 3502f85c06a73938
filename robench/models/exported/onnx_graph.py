"""Reading an ONNX file, and finding its input, its class scores and its weight files."""

import re
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx
import torch
from google.protobuf.message import DecodeError, Message
from onnx import TensorProto

from robench.core.errors import RobenchError, some, unknown
from robench.models.exported.input_format import WRAP_IT, InputFormat

DTYPES = {
    TensorProto.FLOAT: torch.float32,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.DOUBLE: torch.float64,
    TensorProto.UINT8: torch.uint8,
}
RESHAPING = ("Identity", "Cast", "Flatten", "Reshape", "Squeeze", "Unsqueeze")
SCALING = (*RESHAPING, "Transpose", "Add", "Sub", "Mul", "Div")
QUANTISING = ("QuantizeLinear", "DequantizeLinear")


@dataclass(frozen=True)
class ScoreOutput:
    value: str
    """The value in the graph to read. If the output is a softmax, this is the logits that go into it."""
    is_probability: bool
    """True for a quantised softmax. It stays, since its rounding can change the prediction."""


def read_onnx(path: Path) -> onnx.ModelProto:
    """Return the file's graph, without the weights that lie in other files."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        model = onnx.ModelProto()
    if not (model.graph.node and model.graph.output and model.opset_import):
        raise RobenchError(f"{path} is damaged, or is no ONNX file.\nCopy or export it again.")
    return model


def weight_files(model: onnx.ModelProto, path: Path) -> list[Path]:
    """Return the external files that hold its weights. They must exist, and be named from the model's folder down."""
    locations = {entry.value for tensor in _tensors(model) for entry in tensor.external_data if entry.key == "location"}
    for location in sorted(locations):
        if Path(location).is_absolute() or ".." in Path(location).parts:
            raise RobenchError(
                f"{path} would read its weights from {location}, outside its own folder.\n"
                "Export it again, with the weights beside it."
            )
        if not (path.parent / location).is_file():
            raise RobenchError(f"{path} keeps its weights in {location}, which is missing.\nCopy that file beside it.")
    return [path.parent / location for location in sorted(locations)]


def _tensors(message: Message) -> Iterator[TensorProto]:
    """Yield every tensor in a model, also those in attributes, subgraphs and functions."""
    if isinstance(message, TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if isinstance(value, Message) else value:
                yield from _tensors(part)


def image_input(model: onnx.ModelProto, path: Path) -> tuple[str, InputFormat]:
    """Return the name and the format of the graph's one input."""
    weights = {each.name for each in model.graph.initializer}  # old exporters list these as inputs too
    inputs = [each for each in model.graph.input if each.name not in weights]
    if len(inputs) != 1:
        raise RobenchError(
            f"{path} has {len(inputs)} inputs ({some(each.name for each in inputs)}), and robench needs one, the "
            f"images.\n{WRAP_IT}"
        )
    declared = inputs[0].type.tensor_type
    shape = [axis.dim_value if axis.dim_value > 0 else None for axis in declared.shape.dim]
    dtype = DTYPES.get(declared.elem_type) or TensorProto.DataType.Name(declared.elem_type).lower()
    return inputs[0].name, InputFormat.of(str(path), shape, dtype)


def score_outputs(model: onnx.ModelProto, path: Path, chosen: str) -> dict[str, ScoreOutput]:
    """Return the outputs that could be class scores, by name: the `chosen` one, or all but indices and repeats."""
    outputs = {each.name: each.type.tensor_type.elem_type for each in model.graph.output}
    if chosen and chosen not in outputs:
        raise unknown(f"output of {path}", chosen, outputs)
    names = [chosen] if chosen else sorted(outputs, key=lambda name: name != "logits")
    producers = {value: node for node in model.graph.node for value in node.output}
    found: dict[str, ScoreOutput] = {}
    for name in names:
        if outputs[name] in (*DTYPES, TensorProto.INT8):
            output = _before_softmax(name, producers)
            if _origin(output.value, producers) not in {_origin(each.value, producers) for each in found.values()}:
                found[name] = output
    if not found:
        raise RobenchError(
            f"{path} gives {some(names)}, which is no tensor of class scores.\n"
            "Export it with its logits or probabilities as an output."
        )
    return found


def _origin(value: str, producers: dict[str, onnx.NodeProto], through: Iterable[str] = RESHAPING) -> str:
    """Follow a value back through the operators `through`."""
    for _ in producers:  # bounded, since a damaged graph may have a cycle
        node = producers.get(value)
        if node is None or node.op_type not in through or not node.input:
            break
        value = node.input[0]
    return value


def _before_softmax(name: str, producers: dict[str, onnx.NodeProto]) -> ScoreOutput:
    """A softmax changes no prediction, but it rounds to 0 and 1, where attacks would find no gradient."""
    last = producers.get(_origin(name, producers))
    if last and last.op_type == "Softmax" and last.input and attribute(last, "axis") != 0:
        return ScoreOutput(last.input[0], is_probability=False)
    last = producers.get(_origin(name, producers, (*RESHAPING, *QUANTISING)))
    is_dequantised = name in producers and producers[name].op_type != "QuantizeLinear"
    return ScoreOutput(name, is_probability=bool(last and last.op_type.endswith("Softmax") and is_dequantised))


def end_of_scaling(model: onnx.ModelProto, image: str) -> str:
    """Return the value that the input has become after the additions and multiplications that the graph begins with."""
    value = image
    for _ in model.graph.node:
        users = [node for node in model.graph.node if value in node.input and node.op_type != "Shape"]
        if len(users) != 1 or users[0].op_type not in SCALING:
            break
        value = users[0].output[0]
    return value


def with_outputs(model: onnx.ModelProto, values: Iterable[str]) -> onnx.ModelProto:
    """Return a copy whose outputs are `values`, in that order, without the nodes and weights that they do not need."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    graph = copy.graph
    del graph.output[:]
    for value in values:
        output = graph.output.add(name=f"output_{uuid.uuid4().hex}")
        graph.node.append(onnx.helper.make_node("Identity", [value], [output.name]))
    if any(each.HasField("g") for node in graph.node for each in node.attribute):
        return copy  # a branch or a loop may read any value
    producers = {value: node for node in graph.node for value in node.output}
    needed: set[str] = set()
    waiting = [output.name for output in graph.output]
    while waiting:
        if (value := waiting.pop()) and value not in needed:
            needed.add(value)
            waiting += producers[value].input if value in producers else []
    unused_weights = {each.name for each in graph.initializer} - needed
    _keep(graph.node, [not needed.isdisjoint(node.output) for node in graph.node])
    _keep(graph.initializer, [each.name in needed for each in graph.initializer])
    _keep(graph.input, [each.name not in unused_weights for each in graph.input])
    return copy


def _keep(items: list, kept: list[bool]) -> None:
    for index in reversed(range(len(kept))):
        if not kept[index]:
            del items[index]


def attribute(node: onnx.NodeProto, name: str) -> object:
    """Return the value of a node's attribute, or None."""
    return next((onnx.helper.get_attribute_value(each) for each in node.attribute if each.name == name), None)


def is_quantised(model: onnx.ModelProto) -> bool:
    return any(re.search("Quantize|QLinear|Integer", node.op_type) for node in model.graph.node)
