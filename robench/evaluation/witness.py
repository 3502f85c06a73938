"""Telling whether users' own code is still what it was. No digest of its source could."""

import math
import platform
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from robench.evaluation.reachable import Reachable
from robench.results.details import Fingerprint

TOLERANCE = 1e-3


@dataclass(frozen=True)
class Witness:
    code: object
    respond: Callable[[], Sequence[Tensor]]
    """Runs it on fixed inputs."""
    circumstances: str

    @cached_property
    def fingerprint(self) -> Fingerprint:
        before, responses, after = Reachable(self.code), self._responses(), Reachable(self.code)
        # What changes when it runs is a counter or a cache, and no setting.
        steady = {name: value for name, value in after.values.items() if before.values.get(name) == value}
        return Fingerprint(platform.python_version(), before.code, steady, self.circumstances, responses)

    def contradicts(self, stored: Fingerprint | None) -> bool:
        if stored is None:
            return False
        now = self.fingerprint
        if stored.python == now.python and stored.code != now.code:
            return True
        if any(stored.values.get(name, value) != value for name, value in now.values.items()):
            return True
        return (
            stored.circumstances == now.circumstances and not _agree(stored.responses, now.responses) and self._repeats
        )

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
    return len(first) == len(second) and np.allclose(first, second, rtol=0, atol=TOLERANCE)
