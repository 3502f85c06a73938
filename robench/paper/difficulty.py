"""Table 4's values: each row's own images, ranked by their fixations and cut in thirds."""

from collections.abc import Iterator

import numpy as np

from robench.core.condition import ACCURACY, CORRUPTION_SUITE, SEVERITIES, Key
from robench.paper.lineup import by_size
from robench.results.grid import Entry, Grid

THIRDS = ("easy", "medium", "hard")
ROWS: dict[str, list[Key]] = {
    "clean": [ACCURACY],
    "pgdl2": [("attack", "pgdl2")],
    **{name: [("corruption", name, level) for level in SEVERITIES] for name in CORRUPTION_SUITE},
}


def add_difficulty(grid: Grid) -> None:
    for config in by_size(grid):
        for run in grid.entries[config].values():
            for name, keys in ROWS.items():
                if run.keys() >= set(keys):
                    run |= {("difficulty", name, third): entry for third, entry in _thirds([run[key] for key in keys])}


def _thirds(entries: list[Entry]) -> Iterator[tuple[str, Entry]]:
    columns = [entry.result.columns("fixation", "correct") if entry.result else {} for entry in entries]
    if not all("fixation" in each for each in columns):
        return
    fixation, correct = (np.concatenate([each[part] for each in columns]) for part in ("fixation", "correct"))
    # Stored order is by severity and class, which must not decide ties.
    shuffled = np.random.default_rng(0).permutation(len(correct))
    ranked = correct[shuffled[fixation[shuffled].argsort(kind="stable")]]
    flags = tuple(dict.fromkeys(flag for entry in entries for flag in entry.flags))
    sources = tuple(filter(None, (entry.result for entry in entries)))
    for third, part in zip(THIRDS, np.array_split(ranked, 3), strict=True):
        if len(part):
            yield third, Entry(100 * float(part.mean()), flags=flags, derived_from=sources)
