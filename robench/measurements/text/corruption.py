"""What `robench corrupt` prints."""

from collections.abc import Iterator

import pandas as pd

from robench.core.condition import ALL_CORRUPTIONS, BEFORE_CORRUPTION
from robench.metrics.mce import mce_of, why_no_mce
from robench.reporting.plain_text import in_columns, number
from robench.results.grid import Config
from robench.results.summary import grid_of


def corruption_text(rows: pd.DataFrame) -> Iterator[str]:
    for model, own in rows.groupby("model", sort=False):
        last = own.iloc[-1]
        yield f"\n{model} on {last['data']}: accuracy (%) on {last['n']} images, {last['variant']}"
        accuracy = {(row.condition, row.severity): row.accuracy for row in own.itertuples() if row.severity}
        severities = sorted({severity for _, severity in accuracy})
        names = dict.fromkeys(name for name, _ in accuracy)
        lines = [[name, *(number(accuracy.get((name, severity))) for severity in severities)] for name in names]
        yield from in_columns(["severity", *map(str, severities)], lines)
        for row in own[own["severity"] == 0].itertuples():
            yield f"clean: {row.accuracy:.1f} (95% interval {row.ci_low:.1f} to {row.ci_high:.1f})"
        yield from _means(str(model), own)
        if flags := dict.fromkeys(flag for flags in own["flags"] for flag in flags):
            yield f"FLAGGED: {'; '.join(flags)}"


def _means(model: str, rows: pd.DataFrame) -> Iterator[str]:
    grid, config, last = grid_of(rows), Config(model), rows.iloc[-1]
    if (mean := grid.cell(config, *ALL_CORRUPTIONS)) is None:
        return
    yield f"mean of {len(ALL_CORRUPTIONS)} cells: {mean.mean:.1f} (raw error {100 - mean.mean:.1f})"
    if reason := why_no_mce(last["classes"], last["outputs"], last["variant"]):
        yield f"mCE: not given, as {reason}"
        return
    clean = grid.cell(config, BEFORE_CORRUPTION)
    relative = f", relative mCE {mce_of(grid, config, clean):.1f}" if clean else ""
    yield f"normalised by AlexNet: mCE {mce_of(grid, config):.1f}{relative}"
