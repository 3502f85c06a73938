"""A check runs robench's way on a device, and a plainer way on the CPU."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor

from robench.core.errors import first_line
from robench.core.registry import Registry
from robench.runtime.devices import made_current
from robench.runtime.exactness import true_float32
from robench.runtime.seeds import seeded


@dataclass(frozen=True)
class Gap:
    what: str
    size: float
    limit: float

    @property
    def is_small(self) -> bool:
        return self.size <= self.limit  # which NaN is not

    def __str__(self) -> str:
        return f"{self.what}: {self.size:.2g}, limit {self.limit:.2g}"


@dataclass(frozen=True)
class Finding:
    name: str
    passed: bool
    evidence: str
    seconds: float


@dataclass(frozen=True)
class DeviceCheck:
    name: str
    gaps: Callable[[torch.device], Iterator[Gap]]

    def run(self, device: torch.device) -> Finding:
        """The evidence is every gap that is too large, or else the one nearest to its limit."""
        started, logger = time.monotonic(), logging.getLogger("robench")
        with ExitStack() as stack:
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
            try:
                with made_current(device), true_float32(), seeded(0, device):
                    gaps = list(self.gaps(device))
                wrong = [gap for gap in gaps if not gap.is_small]
                shown = wrong or [max(reversed(gaps), key=lambda gap: gap.size / (gap.limit or 1))]
                passed, evidence = not wrong, "; ".join(map(str, shown))
            except Exception as error:  # a device can fail in any way, and the other checks still matter
                passed, evidence = False, f"{type(error).__name__}: {first_line(error)}"
        return Finding(self.name, passed, evidence, time.monotonic() - started)


CHECKS: Registry[DeviceCheck] = Registry("check", "robench.diagnosis.checks")


def relative_gap(found: Tensor, expected: Tensor) -> float:
    found, expected = found.detach().cpu().double(), expected.detach().cpu().double()
    return float((found - expected).norm() / expected.norm())
