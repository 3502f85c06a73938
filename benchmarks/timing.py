"""Timing two pieces of work in turn, so that a busy moment hits both."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Bench:
    device: torch.device
    rounds: int | None

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def seconds(self, work: Callable[[], object]) -> float:
        started = time.perf_counter()
        work()
        if self.on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - started

    def race(
        self, name: str, ours: Callable[[], object], peer: Callable[[], object], rounds: int, peer_scale: float = 1
    ) -> None:
        """Print how many times faster `ours` is. The peer does 1 / `peer_scale` of the work."""
        times = []
        for turn in range(self.rounds or rounds):
            first, second = (self.seconds(work) for work in ((ours, peer) if turn % 2 else (peer, ours)))
            times.append((first, second * peer_scale) if turn % 2 else (second, first * peer_scale))
        ratios = [theirs / own for own, theirs in times]
        own, theirs = (statistics.median(column) for column in zip(*times, strict=True))
        print(
            f"{name}: {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f}, n={len(ratios)}); "
            f"{own:.3g} s against {theirs:.3g} s; threads: {torch.get_num_threads()}",
            flush=True,
        )


def require(condition: object, what: str) -> None:
    if not condition:
        raise SystemExit(f"The two sides disagree on {what}, so their times cannot be compared.")
