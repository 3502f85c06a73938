"""The base of the models that do not come as a PyTorch module: functions and exported files."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from robench.core.errors import first_line, is_out_of_memory


class ExternalModel(nn.Module):
    """Makes such a model look like a module. If it has no gradient, it is measured as a black box."""

    is_converted = False
    """Whether its gradient is that of a copy, and not of what gives the scores."""
    digest = ""
    """Of the file or the code, which `network_digest` cannot see into."""
    input_dtype: torch.dtype | None = None
    """The floating-point type that it declares for its input, if any."""
    obeys_precision = True
    """False if it runs outside torch, where autocast has no effect."""
    macs_batch_size = 1
    """The fewest images that it does the work of in one pass."""
    how_to_choose_an_output = "Make it return the scores alone."
    """The advice if several outputs could be the class scores."""

    def for_counting_macs(self, device: torch.device) -> Callable[[Tensor], object]:
        """Return a function that does its work in torch operations. It is not called for a black box."""
        return self

    def why_no_gradient(self, images: Tensor) -> str | None:
        """Try a gradient on these normalised images. Return None if that works, or else the cause as a clause."""
        images = images.detach().requires_grad_()
        try:
            with torch.enable_grad():
                outputs = self(images)
                parts = outputs.values() if isinstance(outputs, dict) else [outputs]
                sums = [part.sum() for part in parts if part.requires_grad]
                if not sums or torch.autograd.grad(sums, images, allow_unused=True)[0] is None:
                    return "its scores are detached from its input"
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            return f"taking one fails ({first_line(error)[:120].rstrip('.')})"
        return None
