"""The protocol of a dynamic model, which uses gates to skip part of its work on each image."""

from typing import Literal, Protocol, runtime_checkable

from torch import Tensor

GateMode = Literal["hard", "straight_through", "open"]
GateGradient = Literal["blend", "bounded"]


@runtime_checkable
class Gated(Protocol):
    """A model with hard gates. Any `nn.Module` that defines `gated_forward` is one, without inheriting from this.

    robench then records the share of open gates for each image, and the audit also attacks through the gates. If the
    model defines `gated_macs(gates)` too, which returns each image's multiply-accumulates, that is its reported cost.

    Example:
        >>> import timm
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
