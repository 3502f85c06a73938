"""Any network, behind one interface: pixels in [0, 1] in, float32 logits out."""

import copy
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Literal

import torch
from torch import Tensor, nn

from robench.core.user_code import blamed_on
from robench.core.user_imports import Imports
from robench.data.preprocessing import Preprocessing
from robench.models.exported import fixed_batch_size, in_batches_of
from robench.models.gating import Gated, GateMode
from robench.models.outputs import as_two_logits, extract_logits
from robench.runtime.devices import autocast
from robench.runtime.seeds import seeded


class Classifier(nn.Module):
    """Normalises once, and keeps only the `outputs` that compete."""

    mean: Tensor
    std: Tensor
    outputs: Tensor | None

    def __init__(
        self,
        network: nn.Module,
        preprocessing: Preprocessing,
        precision: str = "fp32",
        outputs: Tensor | None = None,
        *,
        widths: Collection[int] = (),
        imports: Imports | None = None,
    ) -> None:
        """`widths` are the likely numbers of logits. `imports` are those of a factory that built the network."""
        super().__init__()
        self.network = network
        self.precision = precision
        self.register_buffer("mean", torch.tensor(preprocessing.mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(preprocessing.std).view(-1, 1, 1))
        self.register_buffer("outputs", outputs)
        self.culprit = "The model"
        self.input_dtype: torch.dtype | None = None
        self.channels = 3
        """That the network takes. A grey image is repeated for one that takes three."""
        self.differentiable = True
        """Otherwise it is run without a graph, and so has zero gradients."""
        self._passes = 0  # private, because a network's digest covers its public attributes
        self._widths, self._imports, self._draws = widths, imports, 1
        self._one_output: str | None = None
        self._fixed_batch_size = fixed_batch_size(network)
        # torchattacks calls train() afterwards on a wrapper that it found in train mode.
        self.training = False

    @property
    def is_gated(self) -> bool:
        return isinstance(self.network, Gated)

    @property
    def passes(self) -> int:
        """Images that have gone forward. Attacks add those that go backward."""
        return self._passes

    def count_passes(self, images: int) -> None:
        self._passes += images

    def normalize(self, images: Tensor) -> Tensor:
        mean, std = self.mean[: self.channels], self.std[: self.channels]
        if images.is_cpu and images.shape[1:2] == (len(mean),) and not images.is_contiguous():
            # Broadcast along channels that lie last, they would keep the CPU from its vector instructions.
            mean, std = (torch.empty_like(images[:1], dtype=each.dtype).copy_(each) for each in (mean, std))
        return ((images - mean) / std).to(self.input_dtype or torch.promote_types(images.dtype, mean.dtype))

    def unrestricted(self, precision: str) -> "Classifier":
        """Another for the same network, with no output left out and a count of passes of its own."""
        twin = copy.copy(self)
        twin._buffers, twin._modules = dict(self._buffers), dict(self._modules)
        twin.outputs, twin.precision, twin.differentiable, twin._passes, twin._draws = None, precision, True, 0, 1
        return twin

    @contextmanager
    def averaging(self, draws: int) -> Iterator[None]:
        """Meanwhile a random network's probabilities are averaged over so many draws, which are the same each time."""
        self._draws = draws
        try:
            yield
        finally:
            self._draws = 1

    @contextmanager
    def _running(self, device: torch.device) -> Iterator[None]:
        with (
            self._imports.active() if self._imports else nullcontext(),
            blamed_on(self.culprit),
            autocast(device, self.precision),
            nullcontext() if self.differentiable else torch.no_grad(),
        ):
            yield

    def forward(self, images: Tensor) -> Tensor:
        if self._fixed_batch_size:
            return in_batches_of(self._fixed_batch_size, self._forward, images)
        return self._forward(images)

    def _forward(self, images: Tensor) -> Tensor:
        return self._run(images, lambda pixels: (self.network(pixels), None))[0]

    def gated_forward(self, images: Tensor, mode: GateMode) -> tuple[Tensor, Tensor]:
        network = self.network
        assert isinstance(network, Gated)
        logits, gates = self._run(images, lambda pixels: network.gated_forward(pixels, mode))
        return logits, gates.float()

    def _run(self, images: Tensor, call: Callable[[Tensor], tuple[Any, Any]]) -> tuple[Tensor, Any]:
        if self._draws == 1:
            with self._running(images.device):
                output, gates = call(self.normalize(images))
            return self._logits(output), gates
        log_probabilities = []
        for draw in range(self._draws):
            with seeded(draw, images.device), self._running(images.device):
                output, gates = call(self.normalize(images))
            log_probabilities.append(self._logits(output).log_softmax(dim=1))
        return torch.stack(log_probabilities).logsumexp(dim=0), gates

    def _logits(self, output: Any) -> Tensor:
        logits = extract_logits(output, self._widths)
        if logits.shape[1] == 1 and self._one_output:
            logits = as_two_logits(logits, self._one_output == "probability")
        self.count_passes(len(logits))
        return self.competing(logits)

    def read_one_output_as(self, kind: Literal["logit", "probability"]) -> None:
        self._one_output = kind

    def competing(self, logits: Tensor) -> Tensor:
        logits = logits.to(self.mean.device, torch.float32)  # a last step in NumPy leaves them on the CPU
        return logits if self.outputs is None else logits.index_select(1, self.outputs)


def set_eval(network: nn.Module) -> nn.Module:
    try:
        network.eval()
    except NotImplementedError:  # a module from torch.export, which has the mode that it was exported in
        for module in network.modules():
            module.training = False
    return network


@contextmanager
def frozen(network: nn.Module, device: torch.device) -> Iterator[None]:
    """Put `network` on `device`, in eval mode and without weight gradients, then put everything back."""
    modes = [(module, module.training) for module in network.modules()]
    trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
    home = next((tensor.device for tensor in (*network.parameters(), *network.buffers())), device)
    set_eval(network)
    for parameter in trainable:
        parameter.requires_grad_(False)
    try:
        network.to(device)
        yield
    finally:
        network.to(home)
        for parameter in trainable:
            parameter.requires_grad_(True)
        for module, training in modes:
            module.training = training
