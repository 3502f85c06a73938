"""An ONNX file as a model. onnxruntime gives the scores, since that is what ships."""

import re
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import onnx
import onnxruntime
import torch
from google.protobuf.message import DecodeError, Message
from onnx import TensorProto
from torch import Tensor, fx

from robench.core.errors import RobenchError, first_line, some, unknown
from robench.models.exported.file import WRAP_IT, ExportedFile, InputFormat

FATAL_ONLY = 4
"""onnxruntime's level of logging. It raises its errors anyway."""


class OnnxFile(ExportedFile):
    def __init__(self, path: Path, output: str) -> None:
        """Load the file. `output` names the output that holds the class scores, or is empty."""
        self._model = read_onnx(path)
        self._input, input_format = image_input(self._model, path)
        # Dynamic quantisation takes its scale from the whole batch. Alone, an image has scores of its own.
        if input_format.batch_size is None and self._has_operator("^DynamicQuantize"):
            input_format = replace(input_format, shape=(1, *input_format.shape[1:]))
        files = [path, *weight_files(self._model, path)]
        super().__init__(str(path), input_format, files, score_outputs(self._model, path, output))
        self._folder = path.absolute().parent
        self._session = self._start_session(str(path))

    def run(self, batch: Tensor) -> list[Tensor]:
        arrays = self._session.run(self.outputs, {self._input: batch.cpu().numpy()})
        return [torch.from_numpy(array).to(batch.device) for array in arrays]

    def run_scaling(self, batch: Tensor) -> Tensor:
        scaling = self._part([end_of_scaling(self._model, self._input)]).SerializeToString()
        return torch.from_numpy(self._start_session(scaling).run(None, {self._input: batch.numpy()})[0])

    def in_torch(self) -> fx.GraphModule:
        if self._has_operator("Quantize|QLinear|Integer"):
            raise NotImplementedError("it is quantised")
        from robench.models.exported.onnx_to_torch import convert  # slow to import, and only attacks need it

        return convert(self._part(self.outputs))

    def _has_operator(self, pattern: str) -> bool:
        return any(re.search(pattern, node.op_type) for node in self._model.graph.node)

    def _part(self, values: Sequence[str]) -> onnx.ModelProto:
        """Return a copy of the graph as far as these values, with its weights."""
        part = with_outputs(self._model, values)
        load_weights(part, self._folder)
        return part

    def _start_session(self, model: str | bytes) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = FATAL_ONLY
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # torch needs the cores in between
        try:
            return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # its errors have no common base class
            raise self._explained(error) from error

    def _explained(self, error: Exception) -> RobenchError:
        text = " ".join(str(error).split())
        runtime = f"onnxruntime {onnxruntime.__version__}"
        missing = r"No Op registered for (\S+)|(\S+?)\(-?\d+\) is not a registered|find an implementation for (\w+)"
        if match := re.search(missing, text):
            return RobenchError(
                f"{self.name} uses the operator {next(filter(None, match.groups()))}, which {runtime} cannot run on a "
                "CPU.\nExport it with standard operators, or call your own session from a function, and pass that."
            )
        if re.search("IR version|[Oo]pset", text):
            return RobenchError(
                f"{self.name} is in a version of ONNX that {runtime} does not read.\n"
                "Run pip install -U onnxruntime, or export it for an earlier opset."
            )
        cause = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(cc|h):\d+ .*?\) ", "", first_line(error))
        return RobenchError(f"{runtime} cannot load {self.name}: {cause[:250]}\nCopy or export it again.")


DTYPES = {
    TensorProto.FLOAT: torch.float32,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.DOUBLE: torch.float64,
    TensorProto.UINT8: torch.uint8,
}
SCALING = ("Identity", "Cast", "Flatten", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "Add", "Sub", "Mul", "Div")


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


def score_outputs(model: onnx.ModelProto, path: Path, chosen: str) -> list[str]:
    """Return the names of the outputs that could be class scores: the `chosen` one, or all but indices."""
    types = {each.name: each.type.tensor_type.elem_type for each in model.graph.output}
    if chosen and chosen not in types:
        raise unknown(f"output of {path}", chosen, types)
    names = [chosen] if chosen else list(types)
    if not (found := [name for name in names if types[name] in (*DTYPES, TensorProto.INT8)]):
        raise RobenchError(
            f"{path} gives {some(names)}, which is no tensor of class scores.\n"
            "Export it with its logits or probabilities as an output."
        )
    return ["logits"] if "logits" in found else found


def load_weights(model: onnx.ModelProto, folder: Path) -> None:
    """Read the weights that lie in other files into `model`. onnx's own loader refuses a link, as into a cache."""
    for tensor in _tensors(model):
        if entries := {entry.key: entry.value for entry in tensor.external_data}:
            with (folder / entries["location"]).open("rb") as file:
                file.seek(int(entries.get("offset", 0)))
                tensor.raw_data = file.read(int(entries.get("length", -1)))
            del tensor.external_data[:]
            tensor.data_location = TensorProto.DEFAULT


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
