"""One interface for every network: pixels in [0, 1] in, float32 logits out."""

import copy
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Literal

import torch
from torch import Tensor, nn

from robench.core.errors import RobenchError
from robench.core.user_code import Imports, blamed_on
from robench.data.preprocessing import Preprocessing
from robench.models.captured import fixed_batch_size, in_batches_of
from robench.models.gating import Gated, GateMode
from robench.models.outputs import as_two_logits, extract_logits
from robench.runtime.devices import autocast
from robench.runtime.seeds import seeded


class Classifier(nn.Module):
    """Wraps a network: normalises the images, finds the logits in its output, and counts its passes."""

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
        """Wrap `network`.

        Args:
            network: The model itself.
            preprocessing: Gives the mean and the standard deviation to normalise by.
            precision: "fp32", or the type to autocast to.
            outputs: The indices of the logits to keep. By default all are kept.
            widths: The likely numbers of classes, by which the logits are told from other outputs.
            imports: The modules of the user's file that built the network.
        """
        super().__init__()
        self.network = network
        self.precision = precision
        self.register_buffer("mean", torch.tensor(preprocessing.mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(preprocessing.std).view(-1, 1, 1))
        self.register_buffer("outputs", outputs)
        self.culprit = "The model"
        """What error messages call the network."""
        self.input_dtype: torch.dtype | None = None
        self.channels = 3
        """How many the network takes. A grey image is repeated for one that takes three."""
        self.differentiable = True
        """If False, the network is run without a graph, and attacks see zero gradients."""
        self.doubles_a_single_image = False
        """Whether a batch of one image, if the network fails on it, is run again with a copy beside it."""
        self._passes = 0  # private, because a network's digest covers its public attributes
        self._widths = widths
        self._imports = imports
        self._draws = 1
        self._one_output: str | None = None
        self._fixed_batch_size = fixed_batch_size(network)
        # torchattacks calls train() afterwards on a wrapper that it found in train mode.
        self.training = False

    @property
    def is_gated(self) -> bool:
        """Whether the network skips work for some inputs, and reports where (see `Gated`)."""
        return isinstance(self.network, Gated)

    @property
    def passes(self) -> int:
        """How many images have gone forward. Attacks add those that go backward."""
        return self._passes

    def count_passes(self, images: int) -> None:
        self._passes += images

    def normalize(self, images: Tensor) -> Tensor:
        mean, std = self.mean[: self.channels], self.std[: self.channels]
        if images.is_cpu and images.shape[1:2] == (len(mean),) and not images.is_contiguous():
            # On channels-last images a CPU cannot vectorise the broadcast, so expand both to an image's layout.
            mean, std = (torch.empty_like(images[:1], dtype=each.dtype).copy_(each) for each in (mean, std))
        return ((images - mean) / std).to(self.input_dtype or torch.promote_types(images.dtype, mean.dtype))

    def unrestricted(self, precision: str) -> "Classifier":
        """Return a second wrapper of the same network that keeps all logits and counts its own passes."""
        other = copy.copy(self)
        other._buffers = dict(self._buffers)
        other._modules = dict(self._modules)
        other.outputs = None
        other.precision = precision
        other.differentiable = True
        other.doubles_a_single_image = False
        other._passes = 0
        other._draws = 1
        return other

    @contextmanager
    def averaging(self, draws: int) -> Iterator[None]:
        """Within the block, average a random network's probabilities over `draws` fixed seeds."""
        self._draws = draws
        try:
            yield
        finally:
            self._draws = 1

    @contextmanager
    def running(self, device: torch.device) -> Iterator[None]:
        """The context to call the network in: with its imports and precision, and its errors cut to two lines."""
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
        try:
            return self._forward(images)
        except RobenchError:
            # A search drops images as it breaks them, and a squeeze or a batch norm may not take the last one alone.
            if len(images) > 1 or not self.doubles_a_single_image:
                raise
        return self._forward(torch.cat([images, images]))[:1]

    def _forward(self, images: Tensor) -> Tensor:
        return self._run(images, lambda pixels: (self.network(pixels), None))[0]

    def gated_forward(self, images: Tensor, mode: GateMode) -> tuple[Tensor, Tensor]:
        """Return the logits and the gates of a `Gated` network."""
        network = self.network
        assert isinstance(network, Gated)
        logits, gates = self._run(images, lambda pixels: network.gated_forward(pixels, mode))
        return logits, gates.float()

    def _run(self, images: Tensor, call: Callable[[Tensor], tuple[Any, Any]]) -> tuple[Tensor, Any]:
        """Return the logits and gates that `call` gives for the normalised images."""
        if self._draws == 1:
            with self.running(images.device):
                output, gates = call(self.normalize(images))
            return self._logits(output, len(images)), gates
        log_probabilities = []
        for draw in range(self._draws):
            with seeded(draw, images.device), self.running(images.device):
                output, gates = call(self.normalize(images))
            log_probabilities.append(self._logits(output, len(images)).log_softmax(dim=1))
        return torch.stack(log_probabilities).logsumexp(dim=0), gates

    def _logits(self, output: Any, image_count: int) -> Tensor:
        logits = extract_logits(output, self._widths, getattr(self.network, "how_to_choose_an_output", None))
        if image_count == 1 and logits.shape[1] == 1:  # a squeeze takes the batch axis of a single image
            logits = logits.T
        if logits.shape[1] == 1 and self._one_output:
            logits = as_two_logits(logits, self._one_output == "probability")
        self.count_passes(len(logits))
        return self.competing(logits)

    def read_one_output_as(self, kind: Literal["logit", "probability"]) -> None:
        """Say how the single output of a binary classifier becomes two logits."""
        self._one_output = kind

    def competing(self, logits: Tensor) -> Tensor:
        """Return the logits of the classes that compete, as float32."""
        logits = logits.to(self.mean.device, torch.float32)  # a last step in NumPy leaves them on the CPU
        return logits if self.outputs is None else logits.index_select(1, self.outputs)


def set_eval(network: nn.Module) -> nn.Module:
    """Put `network` in eval mode, and return it."""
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
    original_device = next((tensor.device for tensor in (*network.parameters(), *network.buffers())), device)
    set_eval(network)
    for parameter in trainable:
        parameter.requires_grad_(False)
    try:
        network.to(device)
        yield
    finally:
        network.to(original_device)
        for parameter in trainable:
            parameter.requires_grad_(True)
        for module, training in modes:
            module.training = training
