"""A .pt2 file of `torch.export.save` as a model."""

import json
import zipfile
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from robench.core.errors import RobenchError, first_line, unknown
from robench.models.exported.input_format import WRAP_IT, InputFormat
from robench.models.exported.model import ExportedModel, Graph, Outputs
from robench.models.exported.pt2_archive import DTYPES, read_archive
from robench.models.exported.pt2_graph import GraphBuilder

SCALING = (
    *("add", "sub", "mul", "div"),
    *("to", "_to_copy", "clone", "contiguous", "permute", "transpose", "view", "reshape", "flatten", "unsqueeze"),
)
SIGNS_OF_DAMAGE = (zipfile.BadZipFile, zlib.error, LookupError, ValueError, TypeError, AttributeError, RuntimeError)


def load_pt2(path: Path, output: str) -> "Pt2Model":
    """Load the file. `output` names the output that holds the class scores, or is empty."""
    try:
        return Pt2Model(path, output)
    except SIGNS_OF_DAMAGE as error:
        raise RobenchError(
            f"{path} is damaged, or is no file of torch.export.save ({first_line(error)[:100]}).\n"
            "Copy or export it again."
        ) from error


class Pt2Model(ExportedModel):
    def __init__(self, path: Path, output: str) -> None:
        program, tensors = read_archive(path)
        module = program["graph_module"]
        super().__init__(str(path), _input_format(module, path), [path])
        # No gradient leads to an integer, so that of a uint8 input is taken on the same numbers as floats.
        self.is_converted = self.input_format.dtype == torch.uint8

        builder = GraphBuilder(str(path))
        inputs = [_input_node(builder, spec, tensors) for spec in module["signature"]["input_specs"]]
        outputs = _score_outputs(module, builder.add_graph(module["graph"], inputs), path, output)
        builder.graph.output(list(outputs.values()))
        self.graph_module = fx.GraphModule(builder.weights, builder.graph)
        self._images = builder.images
        self._output_names = list(outputs)
        self.how_to_choose_an_output = f"Name the one with the class scores, as in {path}#{self._output_names[0]}."

    def run(self, batch: Tensor) -> Outputs:
        # A copy, since the graph may normalise its input in place.
        return dict(zip(self._output_names, self.graph_module(batch.clone()), strict=True))

    def differentiable_copy(self, device: torch.device) -> Graph:
        return self.run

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


def _input_node(builder: GraphBuilder, spec: dict[str, Any], tensors: dict[str, Tensor]) -> fx.Node | None:
    ((kind, content),) = spec.items()
    if kind == "user_input":
        return builder.images
    if kind == "constant_input":  # the export has put its value wherever it is used
        return None
    return builder.add_weight(tensors[content[f"{kind}_name"]])


def _score_outputs(module: dict[str, Any], nodes: list[Any], path: Path, chosen: str) -> dict[str, fx.Node]:
    """Return the outputs that could be class scores, by name: the `chosen` one, or all but indices and repeats."""
    specs = module["signature"]["output_specs"]
    returned = [
        (spec["user_output"]["arg"], node) for spec, node in zip(specs, nodes, strict=True) if "user_output" in spec
    ]
    outputs = dict(zip(_output_names(module, len(returned)), returned, strict=True))
    if chosen and chosen not in outputs:
        raise unknown(f"output of {path}", chosen, outputs)
    found: dict[str, fx.Node] = {}
    for name in [chosen] if chosen else sorted(outputs, key=lambda name: name != "logits"):
        declared, node = outputs[name]
        if "as_tensor" not in declared:
            continue
        dtype = DTYPES[module["graph"]["tensor_values"][declared["as_tensor"]["name"]]["dtype"]]
        # A softmax changes no prediction, but it rounds to 0 and 1, where attacks would find no gradient.
        if _name(node) in ("softmax", "_softmax") and node.args[1] != 0:
            node = node.args[0]
        if dtype.is_floating_point and node not in found.values():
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
