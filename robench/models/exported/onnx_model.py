"""An ONNX file as a model. onnxruntime gives the scores, since that is what ships."""

import re
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import onnx
import onnxruntime
import torch
from torch import Tensor, nn

from robench.core.errors import RobenchError, first_line
from robench.models.exported import onnx_graph
from robench.models.exported.model import ExportedModel, Graph, Outputs
from robench.models.outputs import as_logits

FATAL_ONLY = 4
"""onnxruntime's level of logging. It raises its errors anyway."""


class OnnxModel(ExportedModel):
    is_converted = True
    obeys_precision = False

    def __init__(self, path: Path, output: str) -> None:
        """Load the file. `output` names the output that holds the class scores, or is empty."""
        whole = onnx_graph.read_onnx(path)
        self._input, input_format = onnx_graph.image_input(whole, path)
        self._outputs = onnx_graph.score_outputs(whole, path, output)
        # Dynamic quantisation takes its scale from the whole batch. Alone, an image has scores of its own.
        if input_format.batch_size is None and any(n.op_type.startswith("DynamicQuantize") for n in whole.graph.node):
            input_format = replace(input_format, batch_size=1)
        super().__init__(str(path), input_format, [path, *onnx_graph.weight_files(whole, path)])
        self._copy_device = torch.device("cpu")
        self._folder = path.absolute().parent
        self._graph = onnx_graph.with_outputs(whole, [each.value for each in self._outputs.values()])
        self._session = self._start_session(self._graph)
        self.how_to_choose_an_output = f"Name the one with the class scores, as in {path}#{next(iter(self._outputs))}."

    def run(self, batch: Tensor) -> Outputs:
        arrays = self._session.run(None, {self._input: batch.cpu().numpy()})
        outputs = {}
        for (name, output), array in zip(self._outputs.items(), arrays, strict=True):
            scores = torch.from_numpy(array)
            outputs[name] = (as_logits(scores) if output.is_probability else scores).float().to(batch.device)
        return outputs

    def run_scaling(self, batch: Tensor) -> Tensor:
        scaling = onnx_graph.with_outputs(self._graph, [onnx_graph.end_of_scaling(self._graph, self._input)])
        return torch.from_numpy(self._start_session(scaling).run(None, {self._input: batch.numpy()})[0])

    def differentiable_copy(self, device: torch.device) -> Graph:
        if self._copy_device != device:
            self._copy.to(device)
            self._copy_device = device

        def run(batch: Tensor) -> Outputs:
            outputs = self._copy(batch)
            return dict(zip(self._outputs, outputs if isinstance(outputs, list) else [outputs], strict=True))

        return run

    @cached_property
    def _copy(self) -> nn.Module:
        if onnx_graph.is_quantised(self._graph):
            raise NotImplementedError("it is quantised")
        from robench.models.exported.onnx_to_torch import convert  # slow to import, and only attacks need it

        return convert(self._graph, self._folder)

    def _start_session(self, graph: onnx.ModelProto) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = FATAL_ONLY
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # torch needs the cores in between
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(self._folder))
        try:
            return onnxruntime.InferenceSession(graph.SerializeToString(), options, providers=["CPUExecutionProvider"])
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
