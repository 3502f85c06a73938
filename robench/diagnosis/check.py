"""The registry of device checks. Each compares robench's code on a device with a simpler reference on the CPU."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor

from robench.core.errors import first_line
from robench.core.registry import Registry
from robench.runtime.devices import made_current, true_float32
from robench.runtime.seeds import seeded


@dataclass(frozen=True)
class Deviation:
    """One measured difference from the reference, and the most that it may be."""

    what: str
    size: float
    limit: float

    @property
    def is_within_limit(self) -> bool:
        return self.size <= self.limit  # NaN fails this

    def __str__(self) -> str:
        return f"{self.what}: {self.size:.2g}, limit {self.limit:.2g}"


@dataclass(frozen=True)
class Finding:
    """The outcome of one check."""

    name: str
    passed: bool
    evidence: str
    seconds: float


@dataclass(frozen=True)
class DeviceCheck:
    """A named check, whose function yields its deviations on a device."""

    name: str
    deviations: Callable[[torch.device], Iterator[Deviation]]

    def run(self, device: torch.device) -> Finding:
        """Run the check, as `robench doctor` does with each in turn.

        Args:
            device: The device to check.

        Returns:
            Whether it passed. The evidence lists the deviations above their limit, or else the one closest to it. A
            check that raises has failed, and its error is the evidence.

        Example:
            >>> import torch
            >>> from robench.diagnosis.check import CHECKS
            >>> CHECKS["gaussian_noise"].run(torch.device("cpu")).passed
            True
        """
        started = time.monotonic()
        logger = logging.getLogger("robench")
        with ExitStack() as stack:
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
            try:
                with made_current(device), true_float32(), seeded(0, device):
                    deviations = list(self.deviations(device))
                too_large = [each for each in deviations if not each.is_within_limit]
                closest_to_limit = max(reversed(deviations), key=lambda each: each.size / (each.limit or 1))
                passed = not too_large
                evidence = "; ".join(map(str, too_large or [closest_to_limit]))
            except Exception as error:  # a device can fail in any way, and the other checks still matter
                passed = False
                evidence = f"{type(error).__name__}: {first_line(error)}"
        return Finding(self.name, passed, evidence, time.monotonic() - started)


CHECKS: Registry[DeviceCheck] = Registry("check", "robench.diagnosis.checks")


def relative_error(found: Tensor, expected: Tensor) -> float:
    """The L2 norm of the difference, relative to that of `expected`."""
    found, expected = found.detach().cpu().double(), expected.detach().cpu().double()
    return float((found - expected).norm() / expected.norm())
