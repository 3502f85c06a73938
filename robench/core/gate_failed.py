"""The exception for results that were measured well, but miss a requirement."""

from typing import Any

from robench.core.errors import RobenchError


class GateFailed(RobenchError):
    """Results miss `fail_under=`, `fail_on_flag=` or `fail_if_worse=`. The command line exits with 3.

    Args:
        message: Which rows failed, and why.
        rows: The DataFrame that the call would have returned. The results are stored all the same.

    Example:
        >>> import robench, torch
        >>> images = torch.rand(20, 3, 1, 1, generator=torch.Generator().manual_seed(0))
        >>> labels = images.flatten(1).argmax(dim=1)  # the brightest channel
        >>> try:
        ...     robench.attack(torch.nn.Flatten(), (images, labels), "fgsm", eps=0.2, fail_under=90)
        ... except robench.GateFailed as failure:
        ...     failure.rows["condition"].tolist()
        ['clean', 'fgsm']
    """

    def __init__(self, message: str, rows: Any = None) -> None:
        super().__init__(message)
        self.rows = rows
