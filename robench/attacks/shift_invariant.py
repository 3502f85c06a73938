"""CW with an exact margin."""

import torchattacks
from torch import Tensor

from robench.attacks.attacked_model import margin


class ShiftInvariantCW(torchattacks.CW):
    """torchattacks masks logits by multiplying with 0, which hides a negative runner-up."""

    def f(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return (margin(outputs, labels) * (-1 if self.targeted else 1)).clamp(min=-self.kappa)
