"""Prefetching corruptions' random numbers in CPU threads, while the GPU works on the current corruption."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NamedTuple, Self

import torch
from torch import Tensor

from robench.core.condition import Condition
from robench.corruptions.definition import CORRUPTIONS, max_gpu_chunk
from robench.corruptions.draws import DrawRequest, Draws, fill_rows, image_seeds
from robench.corruptions.flavors import FLAVORS
from robench.runtime.cores import cpu_count

MAX_PREFETCHED_CELLS = 3
"""Bounds the pinned memory: a prefetched noise cell holds four bytes for each value of its batch."""
MAX_THREADS = 8
"""The most threads that draw at once."""


class Cell(NamedTuple):
    """One corruption at one severity, applied to the batch of images with these ids."""

    name: str
    severity: int
    flavor: str
    ids: tuple[str, ...]

    @classmethod
    def of(cls, condition: Condition, ids: Sequence[str]) -> Self:
        """The cell that applies `condition` to the images `ids`."""
        return cls(condition.name, condition.severity or 0, str(condition.variant), tuple(ids))


class DrawsAhead:
    """Draws the random numbers of upcoming cells in a thread pool.

    They are exactly the numbers that each cell would draw for itself. Use it as a context manager, which stops the
    threads.
    """

    def __init__(self, seed: int, device: torch.device) -> None:
        self._seed = seed
        self._device = device
        self._threads = min(MAX_THREADS, cpu_count())
        self._pool = ThreadPoolExecutor(self._threads, "draws")
        self._waiting: deque[tuple[Cell, tuple[DrawRequest, ...]]] = deque()
        self._started: dict[Cell, _PrefetchedDraws] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def expect(self, cells: Sequence[Cell], height: int, width: int) -> None:
        """Announce the next cells in their order, and the image size. This replaces any earlier announcement."""
        self._started = {cell: self._started[cell] for cell in cells if cell in self._started}
        self._waiting = deque()
        for cell in dict.fromkeys(cells):
            if cell not in self._started and (requests := _requests_to_prefetch(cell, height, width)):
                self._waiting.append((cell, requests))
        self._start_more()

    def take(self, cell: Cell) -> Draws | None:
        """Hand over a cell's prefetched draws, or None if it needs none or has to draw for itself."""
        draws = self._started.pop(cell, None)
        self._start_more()
        return draws

    def _start_more(self) -> None:
        while self._waiting and len(self._started) < MAX_PREFETCHED_CELLS:
            cell, requests = self._waiting.popleft()
            seeds = image_seeds(self._seed, cell.name, cell.severity, cell.ids)
            self._started[cell] = _PrefetchedDraws(seeds, self._device, requests, self._pool, self._threads)


class _PrefetchedDraws(Draws):
    """Draws whose `requests` are filled in the background, and handed out in that order."""

    def __init__(
        self,
        seeds: Sequence[int],
        device: torch.device,
        requests: Sequence[DrawRequest],
        pool: ThreadPoolExecutor,
        threads: int,
    ) -> None:
        super().__init__(seeds, device)
        buffers = [(request, self.new_buffer(request)) for request in requests]

        def draw_for(images: slice) -> None:
            generators = [torch.Generator().manual_seed(seed) for seed in seeds[images]]
            for request, values in buffers:
                fill_rows(request, values[images], generators)

        self._futures = [pool.submit(draw_for, slice(first, None, threads)) for first in range(threads)]
        self._unused = deque(buffers)

    def on_host(self, request: DrawRequest) -> Tensor:
        for part in self._futures:
            part.result()
        expected, values = self._unused.popleft()
        if request != expected:
            raise RuntimeError("A corruption's draws may depend on its constants and the image size alone.")
        return values


class _RecordingDraws(Draws):
    """Draws for one image that note every request made of them."""

    def __init__(self) -> None:
        super().__init__([0], torch.device("cpu"))
        self.requests: list[DrawRequest] = []

    def on_host(self, request: DrawRequest) -> Tensor:
        self.requests.append(request)
        return super().on_host(request)


def _requests_to_prefetch(cell: Cell, height: int, width: int) -> tuple[DrawRequest, ...]:
    """The draws that a cell will ask for, or none if they cannot be prefetched."""
    if not cell.severity:
        return ()
    runs_foreign_code = FLAVORS[cell.flavor].external_corrupt or CORRUPTIONS[cell.name].user_code
    is_split_into_chunks = len(cell.ids) > max_gpu_chunk(height, width)
    if runs_foreign_code or is_split_into_chunks:
        return ()
    return _record_requests(cell.name, cell.severity, cell.flavor, height, width)


@cache
def _record_requests(name: str, severity: int, flavor: str, height: int, width: int) -> tuple[DrawRequest, ...]:
    """Find what a corruption draws for an image of this size, by running it on a black one."""
    recording = _RecordingDraws()
    black = torch.zeros(1, 3, height, width, dtype=torch.uint8, device="cpu")
    CORRUPTIONS[name].run_kernel(black, severity, recording, FLAVORS[flavor])
    return tuple(recording.requests)
