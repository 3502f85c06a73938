"""Fingerprints: the outputs of a user's code on fixed inputs, condensed to a few numbers.

They are stored with each result. They notice the changes that no digest of files can, such as a global setting.
"""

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
    """Takes the fingerprint of a model, attack or corruption when it is first needed."""

    respond: Callable[[], Sequence[Tensor]]
    """Runs the code on fixed inputs."""
    circumstances: str
    """The device, precision and inputs. Fingerprints are compared only if these are the same."""

    @cached_property
    def fingerprint(self) -> Fingerprint:
        return Fingerprint(self.circumstances, self._responses())

    def contradicts(self, stored: Fingerprint | None) -> bool:
        """Whether `stored` shows that the code has changed. False if the two cannot be compared."""
        if stored is None or stored.circumstances != self.circumstances:
            return False
        return not _agree(stored.responses, self.fingerprint.responses) and self._repeats

    @cached_property
    def _repeats(self) -> bool:
        """Whether a second run agrees with the first. It does not for code with a random generator of its own."""
        return _agree(self.fingerprint.responses, self._responses())

    def _responses(self) -> list[float]:
        """Run the code. Return each output's log norm, and its cosine with two fixed directions."""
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


def joined_fingerprinter(parts: Sequence[Fingerprinter]) -> Fingerprinter | None:
    """Return one that notices a change in any of `parts`, or None if there are none."""
    if not parts:
        return None
    return Fingerprinter(
        lambda: [response for part in parts for response in part.respond()],
        " ".join(part.circumstances for part in parts),
    )
