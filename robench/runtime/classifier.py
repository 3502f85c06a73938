"""The one door for every model: pixels in [0, 1] go in, and float32 logits come out.

A model is any callable. robench never reads its code: it calls it, and learns what it needs from watching that call.
"""

import inspect
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, Literal, Protocol, Self, runtime_checkable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map
from torch.utils.flop_counter import flop_registry

from robench.core.errors import RobenchError
from robench.core.progress import Meter
from robench.core.user_code import blamed_on
from robench.runtime.devices import autocast
from robench.runtime.freezing import Freezer
from robench.runtime.outputs import (
    RETURN_THEM_ALONE,
    as_logits,
    as_scores,
    as_two_logits,
    key_of_scores,
    named_parts,
    sum_to_one,
)
from robench.runtime.seeds import generator_states, seeded

Network = Callable[[Tensor], Any]
GateMode = Literal["hard", "straight_through", "open"]


@runtime_checkable
class Gated(Protocol):
    """A model with hard gates. Any `nn.Module` that defines `gated_forward` is one, without inheriting from this.

    robench then records the share of open gates for each image, and the audit also attacks through the gates. If the
    model defines `gated_macs(gates)` too, which returns each image's multiply-accumulates, that is its reported cost.

    Example:
        >>> import timm, robench.models
        >>> isinstance(timm.create_model("fdt_nano_patch8_64"), Gated)
        True
    """

    def gated_forward(self, images: Tensor, mode: GateMode) -> tuple[Tensor, Tensor]:
        """Run the model, and tell which gates were open.

        Args:
            images: A normalised batch, as `forward` takes it.
            mode: "hard" is the model as deployed. "straight_through" gives the same values, with gradients that also
                flow through the gates. "open" does all the work, whatever the gates say.

        Returns:
            The logits [batch, classes], and the gates [batch, ...]: 1 where work is done and 0 where it is skipped.
        """


@runtime_checkable
class Exported(Protocol):
    """A model that runs from a file, which can say two things that no call shows."""

    has_a_copy: bool
    """Whether its gradient is that of a copy, and not of what gives the scores."""

    def count_macs(self, images: Tensor) -> float:
        """Return the multiply-accumulates of one of these normalised images."""


@dataclass(frozen=True, kw_only=True)
class Normalisation:
    """How pixels in [0, 1] become a network's input. `mean` and `std` are in the order of the network's channels."""

    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    std: tuple[float, ...] = (1.0, 1.0, 1.0)
    channel_order: str = "rgb"

    def __post_init__(self) -> None:
        for name in ("mean", "std"):
            values = tuple(getattr(self, name))
            object.__setattr__(self, name, values * 3 if len(values) == 1 else values)
        if len(self.mean) != 3 or len(self.std) != 3 or not all(value > 0 for value in self.std):
            raise RobenchError("`mean=` and `std=` take one number or three each, and `std=` must be positive.")
        if not all(value <= 1 for value in (*self.mean, *self.std)):
            raise RobenchError("`mean=` and `std=` apply to pixels in [0, 1]. Divide them by 255.")

    @property
    def normalises(self) -> bool:
        return set(self.mean) != {0} or set(self.std) != {1}


class Classifier(nn.Module):
    """Wraps a network: normalises the images, finds the logits in its output, and counts its passes."""

    mean: Tensor
    std: Tensor
    outputs: Tensor | None
    """The indices of the logits that compete, where not all do."""

    def __init__(
        self,
        network: Network,
        normalisation: Normalisation,
        precision: str = "fp32",
        *,
        name: str = "The model",
        widths: Collection[int] = (),
        users_code: bool = False,
        context: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        """Wrap `network`.

        Args:
            network: A module, or any other function of a batch.
            normalisation: What it expects of its input.
            precision: "fp32", or the type to autocast to.
            name: What messages call it.
            widths: The likely numbers of classes, by which the logits are told from other outputs.
            users_code: Whether it may do anything, unlike a library's architecture, and so needs every check.
            context: What must be in force while it runs, such as the modules beside its file.
        """
        super().__init__()
        self.network: Any = network
        self.normalisation = normalisation
        self.precision = precision
        self.name = name
        self.widths = widths
        self.users_code = users_code
        self.context = context
        self.register_buffer("mean", torch.tensor(normalisation.mean, dtype=torch.float32).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(normalisation.std, dtype=torch.float32).view(-1, 1, 1))
        self.register_buffer("outputs", None)
        self.is_module = isinstance(network, nn.Module)
        self.is_exported = isinstance(network, Exported)
        self.is_gated = isinstance(network, Gated)
        self.channels = 3
        """How many the network takes. A grey image is repeated for one that takes three."""
        self.input_dtype: torch.dtype | None = None
        self.differentiable = True
        """If False, the network is run without a graph, and attacks see zero gradients."""
        self.freezer: Freezer | None = None
        """Set while it is `in_use`."""
        self.listener: Callable[[Tensor], None] | None = None
        """Gets the logits of every call but those of `all_logits`."""
        self.cost = Cost()
        self.answers: Answers | None = None
        """Set by the first call that works."""
        self.drew_at_first = False
        """Whether that call drew from a global generator."""
        self._normalises = normalisation.normalises
        self._layout = torch.preserve_format
        self._draws = 1
        self._needs_the_cpu = False
        self._hides_modules = False
        self._is_settled = False
        self._fixed_batch_size = _fixed_batch_size(network)
        # torchattacks calls train() afterwards on a wrapper that it found in train mode.
        self.training = False

    @contextmanager
    def in_use(self, device: torch.device) -> Iterator[Self]:
        """Within the block it is on `device` and frozen, as is any network that it turns out to call."""
        self.mean, self.std = self.mean.to(device), self.std.to(device)
        with Freezer() as self.freezer:
            if self.is_module:
                with self.context(), blamed_on(self.name):
                    self.freezer.freeze(self.network, device)
            yield self

    @torch.no_grad()
    def settle_on(self, probe: Tensor, channels: Sequence[int]) -> Tensor:
        """Find a way of calling the network that works on these images, and return its logits.

        No network declares its type, its device or which of these numbers of `channels` it takes, so each is tried.
        """
        weights = self.network.parameters() if self.is_module else ()
        own = next((tensor.dtype for tensor in weights if tensor.is_floating_point()), torch.float32)
        devices = [False] if self.is_module or probe.is_cpu else [False, True]  # NumPy takes no tensor on a GPU
        self.answers, self._is_settled = None, False
        failures = []
        for way in product(devices, dict.fromkeys([torch.float32, own]), channels):
            self._needs_the_cpu, self.input_dtype, self.channels = way
            try:
                with seeded(0, probe.device):
                    before = generator_states(probe.device)
                    logits = self.all_logits(images := probe[:, : self.channels])
                    self.drew_at_first = generator_states(probe.device) != before
                    if logits.shape[1] == 1:
                        logits = self._with_one_output_as_two(images, logits)
            except RobenchError as error:
                failures.append(error)
                continue
            self._is_settled = True
            return logits
        # Having the wrong channels is the cause only if nothing else went wrong.
        raise min(failures[-len(channels) :], key=lambda error: "channels" in error.message)

    def _with_one_output_as_two(self, images: Tensor, output: Tensor) -> Tensor:
        """A binary classifier's one output is a probability if it stays in [0, 1] even on extreme inputs."""
        assert self.answers is not None
        noise = torch.rand(1, *images.shape[1:], device=images.device).expand_as(images)
        outputs = [output]
        with suppress(RobenchError):  # the model rejects such input
            outputs += [self.all_logits(each) for each in (50 * noise - 10, -20 * noise, 0 * noise, 0 * noise + 1)]
        seen = torch.cat(outputs).nan_to_num(0.5)
        self.answers.scale = "one probability" if seen.min() >= 0 and seen.max() <= 1 else "one logit"
        return self.answers.to_logits(output)

    def forward(self, images: Tensor) -> Tensor:
        return self._answer(images, None)[0]

    def gated_forward(self, images: Tensor, mode: GateMode) -> tuple[Tensor, Tensor]:
        """Return the logits and the gates of a `Gated` network."""
        logits, gates = self._answer(images, mode)
        return logits, gates.float()

    def all_logits(self, images: Tensor) -> Tensor:
        """Return one draw of all the network's logits, also of the classes that do not compete."""
        return self._run(images, None)[0]

    def competing(self, logits: Tensor) -> Tensor:
        """Return the logits of the classes that compete, as float32."""
        logits = logits.to(self.mean.device, torch.float32)
        return logits if self.outputs is None else logits.index_select(1, self.outputs)

    @contextmanager
    def averaging(self, draws: int) -> Iterator[None]:
        """Within the block, average a random network's probabilities over `draws` fixed seeds."""
        self._draws = draws
        try:
            yield
        finally:
            self._draws = 1

    @contextmanager
    def in_channels_last(self) -> Iterator[None]:
        before, self._layout = self._layout, torch.channels_last
        try:
            yield
        finally:
            self._layout = before

    def normalize(self, images: Tensor) -> Tensor:
        """Return the network's input. It is always a copy, which the network may change in place."""
        dtype = self.input_dtype or torch.promote_types(images.dtype, torch.float32)
        if self.normalisation.channel_order == "bgr":
            images = images.flip(1)
        if not self._normalises:
            images = images.expand(-1, self.channels, -1, -1) if images.shape[1] < self.channels else images
            return images.to(dtype, copy=True, memory_format=self._layout)
        mean, std = self.mean[: self.channels], self.std[: self.channels]
        if images.is_cpu and images.shape[1:2] == (len(mean),) and not images.is_contiguous():
            # On channels-last images a CPU cannot vectorise the broadcast, so expand both to an image's layout.
            mean, std = (torch.empty_like(images[:1], dtype=each.dtype).copy_(each) for each in (mean, std))
        return ((images - mean) / std).to(dtype, memory_format=self._layout)

    @contextmanager
    def running(self, device: torch.device) -> Iterator[None]:
        """The context to call the network in: with its imports and precision, and its errors cut to two lines."""
        with (
            self.context(),
            blamed_on(self.name),
            autocast(device, self.precision),
            nullcontext() if self.differentiable else torch.no_grad(),
            self._looking_after_its_modules(),
        ):
            yield

    def _looking_after_its_modules(self) -> AbstractContextManager[Any]:
        if self.freezer is None or not self.users_code or self.is_exported:
            return nullcontext()
        if self.answers is None:
            return self._watching(self.freezer)
        # Another branch of it may call yet another network.
        return self.freezer.freezing_what_runs() if self._hides_modules else nullcontext()

    @contextmanager
    def _watching(self, freezer: Freezer) -> Iterator[None]:
        with freezer.watching():
            yield
        self._hides_modules = not self.is_module or len(freezer.modules) > len(list(self.network.modules()))

    def _answer(self, images: Tensor, mode: GateMode | None) -> tuple[Tensor, Any]:
        if self._draws == 1:
            logits, gates = self._run(images, mode)
            logits = self.competing(logits)
        else:
            log_probabilities = []
            for draw in range(self._draws):
                with seeded(draw, images.device):
                    logits, gates = self._run(images, mode)
                log_probabilities.append(self.competing(logits).log_softmax(dim=1))
            logits = torch.stack(log_probabilities).logsumexp(dim=0)
        if self.listener:
            self.listener(logits)
        return logits, gates

    def _run(self, images: Tensor, mode: GateMode | None) -> tuple[Tensor, Any]:
        if self._fixed_batch_size:
            return in_batches_of(self._fixed_batch_size, lambda part: self._call(part, None)[0], images), None
        try:
            return self._call(images, mode)
        except RobenchError:
            # A search drops images as it breaks them, and a squeeze or a batch norm may not take the last one alone.
            if len(images) > 1 or not self._is_settled:
                raise
        logits, gates = self._call(torch.cat([images, images]), mode)
        return logits[:1], None if gates is None else gates[:1]

    def _call(self, images: Tensor, mode: GateMode | None) -> tuple[Tensor, Any]:
        self.cost.queries += len(images)
        with self.running(images.device):
            pixels = self.normalize(images)
            pixels = pixels.cpu() if self._needs_the_cpu else pixels
            output, gates = self.network.gated_forward(pixels, mode) if mode else (self.network(pixels), None)
        self.cost.passes += len(images)
        if self.cost.meter:
            self.cost.meter.update()
        return self._logits_in(output, len(images)).to(images.device, torch.float32), gates

    def _logits_in(self, output: Any, count: int) -> Tensor:
        parts = named_parts(output)
        answers = self.answers
        scores = as_scores(parts.get(answers.key), count) if answers else None
        if answers is None or scores is None:
            advice = RETURN_THEM_ALONE
            if self.is_exported:
                advice = f"Name the one with the class scores, as in {self.network}#{next(iter(parts))}."
            key = key_of_scores(parts, count, self.widths, self.name, advice)
            scores = as_scores(parts[key], count)
            assert scores is not None
            if answers is None:
                answers = self.answers = Answers.like(key, scores, isinstance(parts[key], Tensor), self.is_exported)
        # A client or an inference engine may answer in the same buffer every time.
        return answers.to_logits(scores if self.is_module and not self.users_code else scores.clone())


@dataclass
class Cost:
    """What a model has been asked so far."""

    queries: int = 0
    """The images that it was given."""
    passes: int = 0
    """The images that went forward, and those that attacks sent backward."""
    meter: Meter | None = None


@dataclass
class Answers:
    """How a model answers, as its first call showed."""

    key: Any
    """Of the part of its output that holds the scores."""
    scale: Literal["logits", "probabilities", "one logit", "one probability"]
    are_tensors: bool
    are_half_precision: bool

    @classmethod
    def like(cls, key: Any, scores: Tensor, are_tensors: bool, is_exported: bool) -> Self:
        """A softmax in the user's torch code stays, since the audit can look behind it and tells the user to."""
        is_closed = is_exported or not are_tensors
        are_probabilities = is_closed and scores.shape[1] > 1 and sum_to_one(scores)
        is_half = scores.dtype in (torch.float16, torch.bfloat16)
        return cls(key, "probabilities" if are_probabilities else "logits", are_tensors, is_half)

    def to_logits(self, scores: Tensor) -> Tensor:
        if self.scale == "logits":
            return scores
        if self.scale == "probabilities":
            return as_logits(scores.float() if self.are_tensors else scores.double())
        return as_two_logits(scores, self.scale == "one probability")


def name_of(function: Any) -> str:
    """Return the default name of a module or a function."""
    if isinstance(function, partial):
        return name_of(function.func)
    if inspect.ismethod(function):
        return type(function.__self__).__name__
    name = str(getattr(function, "__name__", type(function).__name__))
    return "function" if name == "<lambda>" else name


def _fixed_batch_size(network: Network) -> int | None:
    """Return the batch size that a module from torch.export insists on, or None if it takes any."""
    if not isinstance(network, torch.fx.GraphModule):
        return None
    example = next((node.meta.get("val") for node in network.graph.nodes if node.op == "placeholder"), None)
    return example.shape[0] if isinstance(example, Tensor) and isinstance(example.shape[0], int) else None


def in_batches_of(size: int, function: Callable[[Tensor], Any], images: Tensor, *, at_once: bool = False) -> Any:
    """Apply `function` to batches of exactly `size`, the last one padded. It returns a tensor, or several by name.

    `at_once` is several times faster, for a function that torch.vmap can run.
    """
    padded = torch.cat([images, images[:1].detach().expand(-len(images) % size, *images.shape[1:])])
    if at_once:
        outputs = torch.vmap(function, randomness="different")(padded.unflatten(0, (-1, size)))
        return tree_map(lambda values: values.flatten(0, 1)[: len(images)], outputs)
    return tree_map(lambda *parts: torch.cat(parts)[: len(images)], *map(function, padded.split(size)))


def interpolated(images: Tensor, size: tuple[int, int]) -> Tensor:
    """Resize a float batch bilinearly, with antialiasing. MPS has no gradient for that, so it uses the CPU."""
    source = images.cpu() if images.is_mps else images
    return F.interpolate(source, size, mode="bilinear", antialias=True).to(images.device)


def count_macs(forward: Callable[[Tensor], object], image: Tensor) -> int:
    """Return the MACs of `forward(image)`: its matrix products and convolutions, plus two per LayerNorm element."""
    flops = []

    class Counter(TorchDispatchMode):
        """torch's own FlopCounterMode would import its compiler, which takes longer than a small audit."""

        _should_skip_dynamo = classmethod(lambda _: "torch._dynamo" in sys.modules)

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **kwargs or {})
            operator = getattr(func, "overloadpacket", None)
            if operator is torch.ops.aten.native_layer_norm:
                flops.append(4 * args[0].numel())
            elif operator in flop_registry:
                flops.append(flop_registry[operator](*args, **kwargs or {}, out_val=result))
            return result

    # Fused attention kernels would hide their products from the counter.
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), Counter():
            forward(image)
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
    return sum(flops) // 2
