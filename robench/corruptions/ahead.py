"""Drawing the next cells' random numbers in threads, while a GPU works on the present cell."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NamedTuple, Self

import torch
from torch import Tensor

from robench.core.condition import Condition
from robench.corruptions.definition import CORRUPTIONS, Corruption, largest_gpu_group
from robench.corruptions.draws import Draws, Request, fill_rows, image_seeds
from robench.corruptions.flavors import FLAVORS
from robench.runtime.cores import cpu_count

CELLS_AHEAD = 3
"""A cell of noise holds four bytes of pinned memory for each value of its batch."""
MOST_THREADS = 8


class Cell(NamedTuple):
    """One corruption at one severity, on one batch."""

    name: str
    severity: int
    flavor: str
    ids: tuple[str, ...]

    @classmethod
    def of(cls, condition: Condition, ids: Sequence[str]) -> Self:
        return cls(condition.name, condition.severity or 0, str(condition.variant), tuple(ids))


class DrawsAhead:
    """Gives each cell the very numbers that it would draw itself. As a context manager, it stops its threads."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self._seed, self._device = seed, device
        self._threads = min(MOST_THREADS, cpu_count())
        self._pool = ThreadPoolExecutor(self._threads, "draws")
        self._waiting: deque[tuple[Cell, tuple[Request, ...]]] = deque()
        self._started: dict[Cell, _DrawnInThreads] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def expect(self, cells: Sequence[Cell], height: int, width: int) -> None:
        """Name the cells that come next, in their order. They replace those that were expected so far."""
        self._started = {cell: self._started[cell] for cell in cells if cell in self._started}
        self._waiting = deque(
            (cell, requests)
            for cell in dict.fromkeys(cells)
            if cell not in self._started and (requests := _requests_of(cell, height, width))
        )
        self._start_more()

    def take(self, cell: Cell) -> Draws | None:
        """None for a cell that draws nothing, or that must draw for itself."""
        draws = self._started.pop(cell, None)
        self._start_more()
        return draws

    def _start_more(self) -> None:
        while self._waiting and len(self._started) < CELLS_AHEAD:
            cell, requests = self._waiting.popleft()
            seeds = image_seeds(self._seed, cell.name, cell.severity, cell.ids)
            self._started[cell] = _DrawnInThreads(seeds, self._device, requests, self._pool, self._threads)


class _DrawnInThreads(Draws):
    def __init__(
        self,
        seeds: Sequence[int],
        device: torch.device,
        requests: Sequence[Request],
        pool: ThreadPoolExecutor,
        threads: int,
    ) -> None:
        super().__init__(seeds, device)
        buffers = [(request, self.new_buffer(request)) for request in requests]

        def draw_for(images: slice) -> None:
            generators = [torch.Generator().manual_seed(seed) for seed in seeds[images]]
            for request, values in buffers:
                fill_rows(request, values[images], generators)

        self._work = [pool.submit(draw_for, slice(first, None, threads)) for first in range(threads)]
        self._unused = deque(buffers)

    def on_host(self, request: Request) -> Tensor:
        for part in self._work:
            part.result()
        expected, values = self._unused.popleft()
        if request != expected:
            raise RuntimeError("A corruption's draws may depend on its constants and the image size alone.")
        return values


class _Recording(Draws):
    def __init__(self) -> None:
        super().__init__([0], torch.device("cpu"))
        self.requests: list[Request] = []

    def on_host(self, request: Request) -> Tensor:
        self.requests.append(request)
        return super().on_host(request)


def _requests_of(cell: Cell, height: int, width: int) -> tuple[Request, ...]:
    if not cell.severity or FLAVORS[cell.flavor].generator or len(cell.ids) > largest_gpu_group(height, width):
        return ()
    definition: Corruption = CORRUPTIONS[cell.name]
    return () if definition.user_code else _recorded(cell.name, cell.severity, cell.flavor, height, width)


@cache
def _recorded(name: str, severity: int, flavor: str, height: int, width: int) -> tuple[Request, ...]:
    """What a corruption draws for an image of this size, found by running it on a black one."""
    recording, black = _Recording(), torch.zeros(1, 3, height, width, dtype=torch.uint8, device="cpu")
    CORRUPTIONS[name].values(black, severity, recording, FLAVORS[flavor])
    return tuple(recording.requests)
