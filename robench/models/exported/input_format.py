"""What an exported file says about its input: the layout, size and type, and sometimes the range of the pixels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Self

import torch
from torch import Tensor

from robench.core.errors import RobenchError

DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.uint8)
WRAP_IT = "Export it again that way, or call it from a function that you give to robench as the model."


@dataclass(frozen=True)
class InputFormat:
    dtype: torch.dtype
    layout: Literal["NCHW", "NHWC", "NHW"]
    batch_size: int | None
    """None if the file takes any, as for `size`."""
    channels: int
    size: tuple[int, int] | None

    @classmethod
    def of(cls, file: str, shape: Sequence[int | None], dtype: torch.dtype | str) -> Self:
        """Read it from the declared shape, in which None is a dynamic axis. The channels are the axis of 1 or 3."""
        if dtype not in DTYPES or isinstance(dtype, str):
            raise RobenchError(f"{file} takes {dtype}, and robench needs an input of floats or of uint8.\n{WRAP_IT}")
        channels_first = len(shape) == 4 and shape[1] in (1, 3)
        channels_last = len(shape) == 4 and shape[3] in (1, 3)
        layout: Literal["NCHW", "NHWC", "NHW"]
        if channels_first and not channels_last:
            layout = "NCHW"
            batch_size, channels, height, width = shape
        elif channels_last and not channels_first:
            layout = "NHWC"
            batch_size, height, width, channels = shape
        elif len(shape) == 3 and 3 not in shape:
            layout, channels = "NHW", 1
            batch_size, height, width = shape
        else:
            raise RobenchError(
                f"{file} takes the shape {['any' if side is None else side for side in shape]}, and robench needs "
                f"[batch, channels, height, width] or [batch, height, width, channels], with 1 or 3 channels.\n"
                + WRAP_IT
            )
        assert channels is not None
        return cls(dtype, layout, batch_size, channels, (height, width) if height and width else None)

    def arrange(self, images: Tensor) -> Tensor:
        """Return a batch [N, C, H, W] in this layout."""
        if self.layout == "NHWC":
            images = images.permute(0, 2, 3, 1)
        elif self.layout == "NHW":
            images = images[:, 0]
        return images.contiguous()

    def filled_with(self, value: float) -> Tensor:
        """Return an input of the file in which every pixel has `value`."""
        images = torch.full((self.batch_size or 2, self.channels, *(self.size or (8, 8))), value)
        return self.arrange(images).to(self.dtype)


def range_from_scaling(scaling: Callable[[Tensor], Tensor], input_format: InputFormat) -> int | None:
    """Return the value of white, 1 or 255, if the graph's first steps show it, and else None.

    `scaling` runs the additions and multiplications by constants that the graph begins with. A normalisation maps a
    middle grey to 0, so the input that it maps to 0 tells the range. A division by 255 alone tells it too.
    """
    offset = scaling(input_format.filled_with(0)).double()
    slope = scaling(input_format.filled_with(1)).double() - offset
    if not (slope > 0).all():
        return None
    grey = -offset / slope
    for white in (1, 255):
        if ((grey > 0.05 * white) & (grey < 0.95 * white)).all():
            return white
    if not offset.any():
        for white, factor in ((255, 1 / 255), (1, 255)):
            if ((slope / factor - 1).abs() < 0.01).all():
                return white
    return None
