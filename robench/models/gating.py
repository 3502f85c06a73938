"""The protocol through which a dynamic model opens its gates to measurement and to adaptive attacks."""

from typing import Literal, Protocol, runtime_checkable

from torch import Tensor

GateMode = Literal["hard", "straight_through", "open"]
GateGradient = Literal["blend", "bounded"]


@runtime_checkable
class Gated(Protocol):
    def gated_forward(self, images: Tensor, mode: GateMode) -> tuple[Tensor, Tensor]:
        """Logits [batch, classes] and gates [batch, ...], 1 where work is done and 0 where it is skipped.

        `hard` is the model as deployed. `straight_through` gives the same values, with gradients
        that also flow through the gates. `open` does all the work, whatever the gates say.

        A model may also define `gated_macs(gates)`, which returns each image's MACs.
        """
