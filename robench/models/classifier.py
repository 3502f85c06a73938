"""Any network, behind one interface: pixels in [0, 1] in, float32 logits out."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from robench.core.errors import RobenchError
from robench.core.user_code import blamed_on
from robench.data.preprocessing import Preprocessing
from robench.models.gating import Gated, GateMode
from robench.runtime.devices import autocast


class Classifier(nn.Module):
    """Normalises once, and keeps only the `outputs` that compete."""

    mean: Tensor
    std: Tensor
    outputs: Tensor | None

    def __init__(
        self, network: nn.Module, preprocessing: Preprocessing, precision: str = "fp32", outputs: Tensor | None = None
    ) -> None:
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

    @contextmanager
    def _running(self, device: torch.device) -> Iterator[None]:
        with (
            blamed_on(self.culprit),
            autocast(device, self.precision),
            nullcontext() if self.differentiable else torch.no_grad(),
        ):
            yield

    def forward(self, images: Tensor) -> Tensor:
        with self._running(images.device):
            return self._logits(self.network(self.normalize(images)))

    def gated_forward(self, images: Tensor, mode: GateMode) -> tuple[Tensor, Tensor]:
        assert isinstance(self.network, Gated)
        with self._running(images.device):
            output, gates = self.network.gated_forward(self.normalize(images), mode)
        return self._logits(output), gates.float()

    def _logits(self, output: Any) -> Tensor:
        logits = extract_logits(output)
        self.count_passes(len(logits))
        return self.competing(logits)

    def competing(self, logits: Tensor) -> Tensor:
        logits = logits.to(self.mean.device, torch.float32)  # a last step in NumPy leaves them on the CPU
        return logits if self.outputs is None else logits.index_select(1, self.outputs)


def extract_logits(output: Any) -> Tensor:
    if hasattr(output, "logits"):
        output = output.logits
    elif isinstance(output, Mapping) and "logits" in output:
        output = output["logits"]
    parts = output.values() if isinstance(output, Mapping) else output if isinstance(output, tuple | list) else [output]
    candidates = [part for part in parts if isinstance(part, Tensor) and part.ndim == 2 and part.is_floating_point()]
    if len(candidates) != 1:
        shapes = [list(part.shape) if isinstance(part, Tensor) else type(part).__name__ for part in parts]
        raise RobenchError(
            f"The model returns {shapes}, in which robench cannot single out logits of shape [batch, classes]. "
            "Wrap it so that it returns the logits alone."
        )
    return candidates[0]


@contextmanager
def frozen(network: nn.Module, device: torch.device) -> Iterator[None]:
    """Put `network` on `device`, in eval mode and without weight gradients, then put everything back."""
    modes = [(module, module.training) for module in network.modules()]
    trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
    home = next((tensor.device for tensor in (*network.parameters(), *network.buffers())), device)
    network.eval()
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
