"""What a user's own code answers to fixed inputs. No digest of its files covers all that it can read."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from robench.results.details import Fingerprint

TOLERANCE = 1e-3


@dataclass(frozen=True)
class Fingerprinter:
    respond: Callable[[], Sequence[Tensor]]
    """Runs the code on fixed inputs."""
    circumstances: str

    @cached_property
    def fingerprint(self) -> Fingerprint:
        return Fingerprint(self.circumstances, self._responses())

    def contradicts(self, stored: Fingerprint | None) -> bool:
        if stored is None or stored.circumstances != self.circumstances:
            return False
        return not _agree(stored.responses, self.fingerprint.responses) and self._repeats

    @cached_property
    def _repeats(self) -> bool:
        """Code with a generator of its own never responds the same way twice."""
        return _agree(self.fingerprint.responses, self._responses())

    def _responses(self) -> list[float]:
        """Each tensor's length, and the share of it along two fixed directions."""
        found = []
        for response in self.respond():
            values = response.detach().cpu().double().nan_to_num(0, 0, 0).flatten()
            length, places = values.norm().item(), torch.arange(len(values))
            waves = [torch.cos(places * step).double() for step in (0.7, 1.9)]
            found += [
                math.log(length + 1e-30),
                *((values @ wave / wave.norm()).item() / (length + 1e-30) for wave in waves),
            ]
        return found


def _agree(first: list[float], second: list[float]) -> bool:
    return len(first) == len(second) and all(abs(a - b) <= TOLERANCE for a, b in zip(first, second, strict=True))
