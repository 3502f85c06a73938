"""What the formats share: handing images to a file in its own format, and taking scores and a gradient from it."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from robench.core.errors import RobenchError, first_line, is_out_of_memory
from robench.models.exported.input_format import InputFormat
from robench.models.external import ExternalModel

Outputs = dict[str, Tensor]
Graph = Callable[[Tensor], Outputs]

COPY_TOLERANCE = 0.01
"""How far a copy's logits may be from the file's, relative to their spread."""
SHARE_AGREEING = 0.75
"""The share of images on which they must be that close. A rounding step may fall the other way on a few."""


class ExportedModel(ExternalModel):
    """Maps normalised images [N, C, H, W] to those outputs of the file that could be class scores, by name.

    The scores are always the file's own. If it `is_converted`, their gradient is that of `differentiable_copy`.
    """

    def __init__(self, name: str, input_format: InputFormat, files: list[Path]) -> None:
        super().__init__()
        self.name = name
        self.input_format = input_format
        self.files = files
        """The model file, and those that hold its weights."""
        self.white = 1
        """The factor on the images, which is 255 for a file that takes pixels in [0, 255]."""
        self.normalises = False
        """Whether the file is known to take plain pixels."""
        self._vectorises = True
        self.macs_batch_size = input_format.batch_size or 1
        if input_format.dtype != torch.uint8:
            self.input_dtype = input_format.dtype

    def run(self, batch: Tensor) -> Outputs:
        """Run the file on one batch in its own format."""
        raise NotImplementedError

    def differentiable_copy(self, device: torch.device) -> Graph:
        """Return `run` in torch operations, for a batch of floats. Raise NotImplementedError if there is none."""
        raise NotImplementedError

    def run_scaling(self, batch: Tensor) -> Tensor:
        """Run only the additions and multiplications by constants that the graph begins with."""
        raise NotImplementedError

    def forward(self, images: Tensor) -> Outputs:
        batch = self._as_input(images)
        if not self.is_converted:
            return self._in_one_pass(self.run, batch)
        scores = self._scores(batch)
        if not (torch.is_grad_enabled() and batch.requires_grad):
            return scores
        copies = self._in_one_pass(self.differentiable_copy(batch.device), batch)
        return {name: scores[name] + (copy - copy.detach()) for name, copy in copies.items()}

    def why_no_gradient(self, images: Tensor) -> str | None:
        if self.is_converted:
            batch = self._as_input(images)
            scores = self._scores(batch)
            try:
                with torch.no_grad():
                    copies = self._in_one_pass(self.differentiable_copy(batch.device), batch)
            except NotImplementedError as error:
                return first_line(error)
            except Exception as error:  # a converter can fail in any way on a graph that it misreads
                if is_out_of_memory(error):
                    raise
                return f"its copy in PyTorch fails ({first_line(error)[:120].rstrip('.')})"
            if copies.keys() != scores.keys() or not all(_agree(scores[name], copies[name]) for name in scores):
                return "its copy in PyTorch gives other logits than the file"
        return super().why_no_gradient(images)

    def for_counting_macs(self, device: torch.device) -> Graph:
        return lambda images: self._batch_by_batch(self.differentiable_copy(device), self._as_input(images))

    def _as_input(self, images: Tensor) -> Tensor:
        """Return the images in the file's layout and range, still as floats."""
        wanted = self.input_format
        if images.shape[1] != wanted.channels:
            raise RobenchError(
                f"{self.name} takes images with {wanted.channels} channels, and gets {images.shape[1]}.\n"
                "For a greyscale model, convert the images first, and give one number for each of `mean=` and `std=`."
            )
        if wanted.size not in (None, images.shape[2:]):
            raise RobenchError(
                "{} takes only {}x{} px, and gets {}x{}.\n".format(self.name, *wanted.size or (), *images.shape[2:])
                + "Pass pictures, which robench resizes, or arrays of that size, and give no other `input_size=`."
            )
        batch = wanted.arrange(images * self.white if self.white != 1 else images)
        if wanted.dtype == torch.uint8:  # rounded as it must be, with a straight-through gradient
            return batch.detach().round().clamp(0, 255) + (batch - batch.detach())
        return batch.to(wanted.dtype)

    def _scores(self, batch: Tensor) -> Outputs:
        return self._batch_by_batch(self.run, batch.detach().to(self.input_format.dtype))

    def _batch_by_batch(self, graph: Graph, batch: Tensor) -> Outputs:
        """Run any number of images through a graph that may take only one batch size."""
        size = self.input_format.batch_size
        if size is None:
            return _class_scores(graph(batch), len(batch))
        parts = [_class_scores(graph(part), size) for part in _padded(batch, size).split(size)]
        return {name: torch.cat([part[name] for part in parts])[: len(batch)] for name in parts[0]}

    def _in_one_pass(self, graph: Graph, batch: Tensor) -> Outputs:
        """Like `_batch_by_batch` for a graph in torch, but several times faster where torch.vmap can run it."""
        size = self.input_format.batch_size
        if size is not None and len(batch) > size and self._vectorises:
            vectorised = torch.vmap(lambda part: _class_scores(graph(part), size), randomness="different")
            try:
                outputs = vectorised(_padded(batch, size).unflatten(0, (-1, size)))
                return {name: values.flatten(0, 1)[: len(batch)] for name, values in outputs.items()}
            except RuntimeError as error:  # a shape that depends on the data, say; any other fault recurs below
                if is_out_of_memory(error):
                    raise
                self._vectorises = False
        return self._batch_by_batch(graph, batch)


def _padded(batch: Tensor, size: int) -> Tensor:
    """Fill the batch up to a multiple of `size` with copies of its first image."""
    missing = -len(batch) % size
    return torch.cat([batch, batch[:1].detach().expand(missing, *batch.shape[1:])]) if missing else batch


def _class_scores(outputs: Outputs, count: int) -> Outputs:
    """Keep the outputs that have one row of numbers for each of `count` images, each as [count, width]."""
    kept = {}
    for name, values in outputs.items():
        has_batch_axis = values.shape[:1] == (count,)
        per_image = values.shape[1:] if has_batch_axis else values.shape
        if (has_batch_axis or count == 1) and sum(side > 1 for side in per_image) <= 1:
            kept[name] = values.reshape(count, -1).float()
    if not kept:
        shapes = ", ".join(f"{name} {list(values.shape)}" for name, values in outputs.items())
        raise RobenchError(
            f"The model's outputs are {shapes}, and none has the shape [batch, classes].\n"
            "robench measures classifiers. Export the model with its class scores as an output."
        )
    return kept


def _agree(scores: Tensor, copy: Tensor) -> bool:
    if scores.shape != copy.shape:
        return False
    spread = scores.amax(dim=1) - scores.amin(dim=1) if scores.shape[1] > 1 else scores.abs()[:, 0]
    close = (scores - copy).abs().amax(dim=1) <= COPY_TOLERANCE * spread + 1e-6
    return bool(close.float().mean() >= SHARE_AGREEING)
