"""A .pt2 file of `torch.export.save` as a model. Its graph is rebuilt from JSON, and may call only tensor operators."""

import io
import json
import math
import operator
import re
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn

from robench.core.errors import RobenchError, first_line, unknown
from robench.models.exported.file import WRAP_IT, ExportedFile, InputFormat

SCALING = (
    *("add", "sub", "mul", "div"),
    *("to", "_to_copy", "clone", "contiguous", "permute", "transpose", "view", "reshape", "flatten", "unsqueeze"),
)
SIGNS_OF_DAMAGE = (zipfile.BadZipFile, zlib.error, LookupError, ValueError, TypeError, AttributeError, RuntimeError)


def load_pt2(path: Path, output: str) -> "Pt2File":
    """Load the file. `output` names the output that holds the class scores, or is empty."""
    try:
        return Pt2File(path, output)
    except SIGNS_OF_DAMAGE as error:
        raise RobenchError(
            f"{path} is damaged, or is no file of torch.export.save ({first_line(error)[:100]}).\n"
            "Copy or export it again."
        ) from error


class Pt2File(ExportedFile):
    def __init__(self, path: Path, output: str) -> None:
        program, tensors = read_archive(path)
        module = program["graph_module"]
        input_format = _input_format(module, path)
        builder = GraphBuilder(str(path))
        inputs = [_input_node(builder, spec, tensors) for spec in module["signature"]["input_specs"]]
        outputs = _score_outputs(module, builder.add_graph(module["graph"], inputs), path, output)
        builder.graph.output(list(outputs.values()))
        super().__init__(str(path), input_format, [path], list(outputs))
        # No gradient leads to an integer, so that of a uint8 input is taken on the same numbers as floats.
        self.has_a_copy = input_format.dtype == torch.uint8
        self.graph_module = fx.GraphModule(builder.weights, builder.graph)
        self._images = builder.images
        self._device = torch.device("cpu")

    def run(self, batch: Tensor) -> list[Tensor]:
        if self._device != batch.device:
            self._device = batch.device
            self.graph_module.to(batch.device)
        return self.graph_module(batch)

    def in_torch(self) -> fx.GraphModule:
        return self.graph_module

    def run_scaling(self, batch: Tensor) -> Tensor:
        last = self._images
        while True:
            users = [each for each in last.users if each.target is not getattr and _name(each) != "sym_size"]
            if len(users) != 1 or _name(users[0]) not in SCALING:
                break
            last = users[0]

        def value_of(node: fx.Node) -> Any:
            if node.op == "placeholder":
                return batch
            if node.op == "get_attr":
                return getattr(self.graph_module, str(node.target)).clone()
            arguments, keywords = fx.map_arg((node.args, node.kwargs), value_of)
            function: Any = Tensor.detach if node.op == "call_method" else node.target
            return function(*arguments, **keywords)

        scaled: Tensor = value_of(last)
        return scaled


def _name(node: fx.Node) -> str:
    """Return the name of a node's operator, such as "add" for aten.add_.Tensor."""
    return str(getattr(node.target, "__name__", "")).partition(".")[0].removesuffix("_")


def _input_format(module: dict[str, Any], path: Path) -> InputFormat:
    inputs = [spec["user_input"]["arg"] for spec in module["signature"]["input_specs"] if "user_input" in spec]
    if len(inputs) != 1:
        raise RobenchError(f"{path} has {len(inputs)} inputs, and robench needs one, the images.\n{WRAP_IT}")
    meta = module["graph"]["tensor_values"][inputs[0]["as_tensor"]["name"]]
    return InputFormat.of(str(path), [size.get("as_int") for size in meta["sizes"]], DTYPES[meta["dtype"]])


def _score_outputs(module: dict[str, Any], nodes: list[Any], path: Path, chosen: str) -> dict[str, fx.Node]:
    """Return the outputs that could be class scores, by name: the `chosen` one, or all but indices."""
    specs = module["signature"]["output_specs"]
    returned = [
        (spec["user_output"]["arg"], node) for spec, node in zip(specs, nodes, strict=True) if "user_output" in spec
    ]
    outputs = dict(zip(_output_names(module, len(returned)), returned, strict=True))
    if chosen and chosen not in outputs:
        raise unknown(f"output of {path}", chosen, outputs)
    found: dict[str, fx.Node] = {}
    for name in [chosen] if chosen else outputs:
        declared, node = outputs[name]
        if "as_tensor" not in declared:
            continue
        dtype = DTYPES[module["graph"]["tensor_values"][declared["as_tensor"]["name"]]["dtype"]]
        if dtype.is_floating_point:
            found[name] = node
    if not found:
        raise RobenchError(
            f"{path} gives no tensor of class scores.\nExport it with its logits or probabilities as an output."
        )
    return found


def _output_names(module: dict[str, Any], count: int) -> list[str]:
    """Return the keys if the model returns a flat dictionary, and else the positions."""
    _, structure = json.loads(module["module_call_graph"][0]["signature"]["out_spec"])
    keys = json.loads(structure["context"]) if str(structure["context"]).startswith("[") else []
    return [str(key) for key in (keys if len(keys) == count else range(count))]


# Reading the graph and the weights from a .pt2 archive, as JSON and raw bytes. `torch.export.load` is not used, because
# a file can make it run code in many ways: it unpickles sample inputs, weights and constants, evaluates shape
# expressions and guards as Python, imports modules by name and loads compiled libraries.

SCHEMA_MAJOR_VERSION = 8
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


# Rebuilding the graph. It may call PyTorch's tensor operators and nothing else.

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


def _input_node(builder: GraphBuilder, spec: dict[str, Any], tensors: dict[str, Tensor]) -> fx.Node | None:
    ((kind, content),) = spec.items()
    if kind == "user_input":
        return builder.images
    if kind == "constant_input":  # the export has put its value wherever it is used
        return None
    return builder.add_weight(tensors[content[f"{kind}_name"]])
