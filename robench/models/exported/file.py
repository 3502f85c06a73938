"""What the formats share: handing images to a file in its own format, and taking scores and a gradient from it.

The scores are always those of the whole, unedited file. Its graph in torch is only a source of gradients, and is used
only if it is seen to give those scores.
"""

import copy
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

import torch
from torch import Tensor, fx

from robench.core.errors import RobenchError, first_line, is_out_of_memory
from robench.runtime.classifier import count_macs, in_batches_of
from robench.runtime.outputs import as_scores, sum_to_one

Outputs = dict[str, Tensor]
Layout = Literal["NCHW", "NHWC", "NHW", "flat"]

DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.uint8)
WRAP_IT = "Export it again that way, or call it from a function that you give to robench as the model."
COPY_TOLERANCE = 0.01
"""How far a copy's logits may be from the file's, relative to their spread."""
SHARE_AGREEING = 0.75
"""The share of images on which they must be that close. A rounding step may fall the other way on a few."""
LEAST_PROBABILITY = 1e-30  # whose inverse float32 still holds, with room for a gradient


@dataclass(frozen=True)
class InputFormat:
    """What a file says about its input. None stands for anything."""

    dtype: torch.dtype
    shape: tuple[int | None, ...]
    layout: Layout | None
    channels: int | None
    size: tuple[int, int] | None

    @classmethod
    def of(cls, file: str, shape: Sequence[int | None], dtype: torch.dtype | str) -> Self:
        """Read it from the declared shape, in which None is a dynamic axis. The channels are the axis of 1 or 3."""
        if dtype not in DTYPES or isinstance(dtype, str):
            raise RobenchError(f"{file} takes {dtype}, and robench needs an input of floats or of uint8.\n{WRAP_IT}")
        shape, sides = tuple(shape), [side for side in shape[1:] if side != 1]
        ways: dict[Layout, Sequence[int | None]] = {}
        if len(sides) == 1 or len([side for side in sides if side != 3]) == 1 < len(sides):  # a row of pixels
            if len(sides) == 1 and (count := sides[0]) and math.isqrt(count) ** 2 == count:
                ways["flat"] = 1, math.isqrt(count), math.isqrt(count)
        elif len(shape) == 4:
            ways = {"NCHW": shape[1:], "NHWC": (shape[3], *shape[1:3])}
            ways = {way: axes for way, axes in ways.items() if axes[0] in (1, 3)} or {
                way: axes for way, axes in ways.items() if axes[0] is None
            }
        elif len(shape) == 3 and 3 not in sides:
            ways["NHW"] = 1, *shape[1:]
        if len(ways) == 1:
            ((layout, (channels, height, width)),) = ways.items()
            return cls(dtype, shape, layout, channels, (height, width) if height and width else None)
        if ways and not any(sides):
            return cls(dtype, shape, None, None, None)
        raise RobenchError(
            f"{file} takes the shape {['any' if side is None else side for side in shape]}, and robench needs [batch, "
            f"channels, height, width], the channels last, or a flat square of grey pixels.\n{WRAP_IT}"
        )

    @property
    def batch_size(self) -> int | None:
        return self.shape[0]

    def arrange(self, images: Tensor) -> Tensor:
        """Return a batch [N, C, H, W] in this layout."""
        if self.layout == "NHWC":
            images = images.permute(0, 2, 3, 1)
        elif self.layout == "NHW":
            images = images[:, 0]
        elif self.layout == "flat":
            images = images.reshape(len(images), *(side or 1 for side in self.shape[1:]))
        return images.contiguous()

    def candidates(self) -> list[Self]:
        """Return itself or, if no axis is fixed, itself in each layout that it may have."""
        return [self] if self.layout else [replace(self, layout="NCHW"), replace(self, layout="NHWC")]


class ExportedFile:
    """Maps normalised images [N, C, H, W] to those outputs of the file that could be class scores, by name."""

    def __init__(self, name: str, input_format: InputFormat, files: list[Path], outputs: Sequence[str]) -> None:
        self.name = name
        self.input_format = input_format
        self.files = files
        """The model file, and those that hold its weights."""
        self.outputs = outputs
        self.white = 1
        """The factor on the images, which is 255 for a file that takes pixels in [0, 255]."""
        self.has_a_copy = True
        self._graph: fx.GraphModule | None = None
        """What gives the gradient, once it is checked."""
        self._graph_device = torch.device("cpu")
        self._before_softmax: set[str] = set()
        self._vectorises = True

    def __str__(self) -> str:
        return self.name

    def run(self, batch: Tensor) -> Sequence[Tensor]:
        """Run the file on one batch in its own format, and return its `outputs`."""
        raise NotImplementedError

    def in_torch(self) -> fx.GraphModule:
        """Return a module that does the same on floats. Raise NotImplementedError, with the cause, if there is none."""
        raise NotImplementedError

    def run_scaling(self, batch: Tensor) -> Tensor:
        """Run only the additions and multiplications by constants that the graph begins with."""
        raise NotImplementedError

    def __call__(self, images: Tensor) -> Outputs:
        if self.input_format.layout is None:
            self._find_layout(images.detach())
        batch = self._as_input(images)
        if not (torch.is_grad_enabled() and batch.requires_grad):
            return self._scores(batch)
        graph = self._checked_graph(batch)
        if not (self.has_a_copy or self._before_softmax):
            return self._in_torch(graph, batch)
        scores = self._scores(batch)
        for name, copied in self._in_torch(graph, batch).items():
            zero = (copied - copied.detach()).float()
            # The logarithm of such a product has the gradient of the logits, however the softmax has rounded.
            is_cut = name in self._before_softmax
            scores[name] = (
                scores[name].float().clamp(min=LEAST_PROBABILITY) * zero.exp() if is_cut else scores[name] + zero
            )
        return scores

    def count_macs(self, images: Tensor) -> float:
        batch = self._as_input(images)
        graph, size = self._checked_graph(batch), self.input_format.batch_size or 1
        return count_macs(graph, batch[:1].expand(size, *batch.shape[1:]).clone()) / size

    def _find_layout(self, images: Tensor) -> None:
        """Where every axis is dynamic, the layout is the one on which the file runs."""
        declared, running, failures = self.input_format, [], []
        for self.input_format in declared.candidates():
            try:
                self._scores(self._as_input(images))
                running.append(self.input_format)
            except Exception as error:  # a runtime's errors have no common base class
                failures.append(error)
        self.input_format = running[0] if len(running) == 1 else declared
        if len(running) > 1:
            raise RobenchError(f"{self} has no fixed axis, and runs with its channels first or last.\n{WRAP_IT}")
        if not running:
            raise failures[0]

    def _as_input(self, images: Tensor) -> Tensor:
        """Return the images in the file's layout and range, still as floats."""
        wanted = self.input_format
        if wanted.channels not in (None, images.shape[1]):
            raise RobenchError(
                f"{self} takes images with {wanted.channels} channels, and gets {images.shape[1]}.\n"
                "For a greyscale model, convert the images first, and give one number for each of `mean=` and `std=`."
            )
        if wanted.size not in (None, images.shape[2:]):
            raise RobenchError(
                "{} takes only {}x{} px, and gets {}x{}.\n".format(self, *wanted.size or (), *images.shape[2:])
                + "Pass pictures, which robench resizes, or arrays of that size, and give no other `input_size=`."
            )
        batch = wanted.arrange(images * self.white if self.white != 1 else images)
        if wanted.dtype == torch.uint8:  # rounded as it must be, with a straight-through gradient
            return batch.detach().round().clamp(0, 255) + (batch - batch.detach())
        return batch.to(wanted.dtype)

    def _scores(self, batch: Tensor) -> Outputs:
        return self._in_batches(self.run, batch.detach().to(self.input_format.dtype))

    def _in_batches(self, run: Callable[[Tensor], Sequence[Tensor]], batch: Tensor, at_once: bool = False) -> Outputs:
        """Run any number of images through a graph that may take only one batch size."""

        def class_scores(part: Tensor) -> Outputs:
            given = run(part.clone())  # a copy, since the graph may normalise its input in place
            outputs = dict(zip(self.outputs, [given] if isinstance(given, Tensor) else given, strict=True))
            kept = {
                name: scores for name, each in outputs.items() if (scores := as_scores(each, len(part))) is not None
            }
            if not kept:
                shapes = ", ".join(f"{name} {list(values.shape)}" for name, values in outputs.items())
                raise RobenchError(
                    f"The model's outputs are {shapes}, and none has the shape [batch, classes].\n"
                    "robench measures classifiers. Export the model with its class scores as an output."
                )
            return {name: scores if scores.is_floating_point() else scores.float() for name, scores in kept.items()}

        size = self.input_format.batch_size
        return in_batches_of(size, class_scores, batch, at_once=at_once) if size else class_scores(batch)

    def _in_torch(self, graph: fx.GraphModule, batch: Tensor) -> Outputs:
        if self._vectorises and len(batch) > (self.input_format.batch_size or math.inf):
            try:
                return self._in_batches(graph, batch, at_once=True)
            except RuntimeError as error:  # a shape that depends on the data, say; any other fault recurs below
                if is_out_of_memory(error):
                    raise
                self._vectorises = False
        return self._in_batches(graph, batch)

    def _checked_graph(self, batch: Tensor) -> fx.GraphModule:
        if self._graph is None:
            try:
                self._graph = self._graph_that_agrees(batch.detach())
            except Exception as error:  # a converter can fail in any way on a graph that it misreads
                if is_out_of_memory(error) or isinstance(error, NotImplementedError):
                    raise
                raise NotImplementedError(f"its copy in PyTorch fails ({first_line(error)[:90]})") from error
        elif self._graph_device != batch.device:
            self._graph.to(batch.device)
        self._graph_device = batch.device
        return self._graph

    @torch.no_grad()
    def _graph_that_agrees(self, batch: Tensor) -> fx.GraphModule:
        """A softmax rounds to 0 and 1, where attacks would find no gradient. So prefer the graph without it."""
        scores, whole = self._scores(batch), self.in_torch().to(batch.device)
        probabilities = {name for name, values in scores.items() if values.shape[1] > 1 and sum_to_one(values)}
        if probabilities and (cut := _without_last_softmax(whole)):
            copies = self._in_torch(cut, batch)
            logits = {name: each.softmax(dim=1) if name in probabilities else each for name, each in copies.items()}
            if _agree(scores, logits, probabilities):
                self._before_softmax = probabilities
                return cut
        if self.has_a_copy and not _agree(scores, self._in_torch(whole, batch), probabilities):
            raise NotImplementedError("its copy in PyTorch gives other logits than the file")
        return whole

    def normalisation_shown(self) -> tuple[int, list[float], list[float]] | None:
        """Return the value of white, 1 or 255, and the mean and std, if the graph's first steps show them.

        A normalisation maps a middle grey to 0, so the input that it maps to 0 tells the range. A division by 255 alone
        tells it too.
        """
        for way in self.input_format.candidates():
            black = way.arrange(torch.zeros(way.batch_size or 2, way.channels or 3, *(way.size or (8, 8))))
            with suppress(Exception):  # in the wrong layout
                offset = self.run_scaling(black.to(way.dtype)).double()
                slope = self.run_scaling((black + 1).to(way.dtype)).double() - offset
                return _as_normalisation(offset, slope)
        return None


def _as_normalisation(offset: Tensor, slope: Tensor) -> tuple[int, list[float], list[float]] | None:
    if not (slope > 0).all():
        return None
    channels = dict.fromkeys(zip((-offset / slope).flatten().tolist(), slope.flatten().tolist(), strict=True))
    for white in (1, 255):
        mean, std = [grey / white for grey, _ in channels], [1 / (factor * white) for _, factor in channels]
        # A step that shrinks its input converts one normalisation to another, and does not start from pixels.
        centres = all(0.05 < each < 0.95 for each in mean) and max(std) < 1.01
        only_scales = not offset.any() and all(abs(each * (255 if white == 1 else 1) - 1) < 0.01 for each in std)
        if centres or only_scales:
            return white, mean, std
    return None


def _without_last_softmax(module: fx.GraphModule) -> fx.GraphModule | None:
    graph = copy.deepcopy(module.graph)
    for node in reversed(graph.nodes):
        operator = type(module.get_submodule(node.target)) if node.op == "call_module" else node.target
        name = getattr(operator, "__name__", "").lower()
        if "softmax" in name and "log" not in name:
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
            return fx.GraphModule(module, graph)
    return None


def _agree(scores: Outputs, copies: Outputs, probabilities: set[str]) -> bool:
    def agree(name: str) -> bool:
        own, copied = scores[name].float(), copies[name].float()
        if own.shape != copied.shape:
            return False
        if name in probabilities:
            least = LEAST_PROBABILITY if scores[name].itemsize > 2 else 1e-4
            own, copied = own.clamp(min=least).log(), copied.clamp(min=least).log()
        spread = own.amax(dim=1) - own.amin(dim=1) if own.shape[1] > 1 else own.abs()[:, 0]
        close = (own - copied).abs().amax(dim=1) <= COPY_TOLERANCE * spread + 1e-6
        return bool(close.float().mean() >= SHARE_AGREEING)

    return scores.keys() == copies.keys() and all(map(agree, scores))
