"""What `robench certify` prints."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from robench.measurements.text.radius import curve_in_columns


def certify_text(rows: pd.DataFrame) -> Iterator[str]:
    for row in rows.itertuples():
        yield f"\n{row.model} on {row.data}: randomised smoothing of {row.n} images, {row.changes}\n"
        yield from curve_in_columns(np.array(row.curve), "l2", ("L2 radius", "certified accuracy"))
        yield (
            f"\nThe smoothed classifier is right on {row.accuracy:.1f}% (95% interval {row.ci_low:.1f} to "
            f"{row.ci_high:.1f}), and abstains on {row.abstained:.1f}%."
        )
        yield (
            f"Median radius: {row.median_radius:.3g} (95% interval {row.median_low:.3g} to {row.median_high:.3g}), "
            f"where a wrong image counts as 0. So many draws can certify at most {row.largest_radius:.3g}."
        )
        yield row.guarantee
        if row.flags:
            yield f"FLAGGED: {'; '.join(row.flags)}"
