"""The published findings against the committed results."""

import pandas as pd
import pytest

from tests.helpers import REPOSITORY

REPORT = REPOSITORY / "reports" / "imagenette"


@pytest.mark.parametrize(
    ("title", "file", "condition"),
    [
        ("Clean", "fdt-nano-b0.5", "clean"),
        ("13 attacks, `paper` preset", "fdt-nano-b0.5", "mean of 13 attacks"),
        ("After tinted training", "fdt-nano-b0.5-tinted", "clean"),
        ("75 corruption cells", "fdt-nano-b0.5", "mean of 75 corruption cells"),
        ("Worst case at Linf 4/255", "fdt-nano-b0.5", "worst_case (linf 4/255)"),
    ],
)
def test_each_claim_quotes_its_comparison(title, file, condition):
    row = pd.read_json(REPORT / "compare" / f"{file}.json").set_index("condition").loc[condition]
    cells = [title, f"{row['n']:,}", f"{row['second']:.1f}", f"{row['first']:.1f}", f"{row['difference']:+.1f}"]
    cells += [f"{row[f'{over}_low']:+.1f} to {row[f'{over}_high']:+.1f}" for over in ("images", "seeds")]
    cells.append(f"{row['first'] / row['second'] - 1:+.0%}")
    assert " | ".join(cells) in (REPOSITORY / "docs" / "findings.md").read_text()


def test_every_measured_condition_has_three_seeds():
    results = pd.read_csv(REPORT / "results.csv").query("in_tables").fillna({"severity": 0})
    results["configuration"] = results["model"].str.replace(r"-seed\d", "", regex=True)
    assert set(results.groupby(["configuration", "condition", "severity"])["model"].nunique()) == {3}
