"""Saying what a table or a figure leaves out."""

from collections.abc import Iterable

from robench.core.errors import some
from robench.results.grid import Config, Grid

MOST_NAMED = 12


def omission(grid: Grid, shown: Iterable[Config | None], kinds: Iterable[str]) -> str:
    """A sentence that names the configurations which have results of these kinds, and are not among those shown."""
    present = {config for config in shown if config}
    kinds = list(kinds)
    absent = [
        each for each in grid.all_configs() if each not in present and any(grid.keys(kind, [each]) for kind in kinds)
    ]
    names = []
    for tinted, whole_group in ((False, "the models trained without a tint"), (True, "the models trained with a tint")):
        own = [config.full_label for config in absent if config.tinted == tinted]
        names += own if any(config.tinted == tinted for config in present) or not own else [whole_group]
    listed = some([name.replace(", tinted", " (tinted)") for name in names], MOST_NAMED)
    return f"Also {'published' if grid.published else 'measured'}, but not shown here: {listed}." if names else ""
