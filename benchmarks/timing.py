"""Timing two pieces of work in turn, so that a busy moment hits both."""

import json
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import cycle, islice, permutations
from pathlib import Path

import torch

Work = Callable[[], object]


@dataclass(frozen=True)
class Bench:
    device: torch.device
    rounds: int | None
    shared: Path = Path("../shared")
    small: bool = False
    """Whether to do a token amount of work, which shows only that a benchmark runs."""
    figures: Path | None = None
    """A file to which each result is added as a line of JSON."""

    @property
    def gpu_sized(self) -> bool:
        return self.on_gpu and not self.small

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def seconds(self, work: Work) -> float:
        started = time.perf_counter()
        work()
        if self.on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - started

    def race(
        self, ours: Mapping[str, Work], peer: Work, rounds: int, peer_scale: float = 1, warm_up: bool = False
    ) -> None:
        """Print how many times faster each of `ours` is. The peer does 1 / `peer_scale` of the work."""
        entrants = [(None, peer), *ours.items()]
        for _, work in entrants * warm_up:
            self.seconds(work)
        orders = islice(cycle(permutations(entrants)), self.rounds or rounds)  # none always inherits a warm cache
        times = [{name: self.seconds(work) for name, work in order} for order in orders]
        theirs = peer_scale * statistics.median(turn[None] for turn in times)
        for name in ours:
            ratios = [peer_scale * turn[None] / turn[name] for turn in times]
            own = statistics.median(turn[name] for turn in times)
            print(
                f"{name}: {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f}, n={len(ratios)}); "
                f"{own:.3g} s against {theirs:.3g} s; threads: {torch.get_num_threads()}",
                flush=True,
            )
            spread = {"ratio": statistics.median(ratios), "low": min(ratios), "high": max(ratios)}
            add_figure(self.figures, name, **spread, rounds=len(ratios), seconds=own, peer_seconds=theirs)


def add_figure(file: Path | None, name: str, **values: object) -> None:
    """One line at a time, so that a run that is cut short keeps what it has measured."""
    if file:
        with file.open("a", encoding="utf-8") as lines:
            print(json.dumps({"name": name, **values}), file=lines)


def require(condition: object, what: str) -> None:
    if not condition:
        raise SystemExit(f"The two sides disagree on {what}, so their times cannot be compared.")
