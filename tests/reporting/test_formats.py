import re
import shutil
import subprocess
from html import unescape

import pandas as pd
import pytest

from robench.reporting.formats import to_frame, to_markdown, to_terminal
from robench.reporting.latex import to_latex
from robench.reporting.table import Table
from robench.results.grid import Cell
from tests.helpers import robench_cli
from tests.reporting.made_up import NAMES


def test_names_stay_text_in_html_markdown_and_csv(report):
    page = (report / "index.html").read_text()
    assert page.count("<script>") == 1 and all(name in unescape(page.replace("<wbr>", "")) for name in NAMES)
    assert not re.search(r"(src|href)=\"(?!data:|#)", page)
    rows = [line for line in (report / "table2.md").read_text().splitlines() if line.startswith("|")]
    assert len({len(re.findall(r"(?<!\\)\|", row)) for row in rows}) == 1 and r"\<script\>" in "".join(rows)
    assert "'=1+1" in set(pd.read_csv(report / "table2.csv")["model"])
    for path in report.glob("*.csv"):
        cells = pd.read_csv(path, dtype=str, keep_default_na=False).to_numpy().flat
        assert not [cell for cell in cells if cell.startswith(("=", "+", "@"))], path


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="needs pdftotext")
def test_names_stay_text_in_figures(report):
    text = subprocess.check_output(["pdftotext", report / "figure5.pdf", "-"], text=True)
    assert all(name in text for name in ["@data&", NAMES[0], NAMES[2], NAMES[3]])


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs pdflatex and pdftotext")
@pytest.mark.usefixtures("no_figures")
def test_the_latex_compiles_and_names_stay_text(report, tmp_path):
    robench_cli("report", "--published")
    tables = [*sorted(report.glob("*.tex")), *sorted(tmp_path.glob("reports/published/*.tex"))]
    body = "\n".join(path.read_text() + r"\clearpage" for path in tables)
    (tmp_path / "all.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs,graphicx}}\begin{{document}}{body}\end{{document}}"
    )
    log = subprocess.check_output(["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "all.tex"], text=True)
    assert "Overfull" not in log and "too large" not in log
    text = subprocess.check_output(["pdftotext", "all.pdf", "-"], text=True)
    assert NAMES[0] in text and "b&c%" in text and "=1+1" in text


def test_one_table_reads_alike_in_a_terminal_and_in_every_file():
    table = Table("Scores", "", ("Model",))
    table.set(("a",), ("", "Clean"), Cell(91.26, std=0.5, seeds=2))
    table.set(("a",), ("", "Fog"), None)
    table.say(("a",), "Note", "50% & more")
    table.set(("longer",), ("", "Clean"), Cell(7, seeds=2, flags=("non-finite logits",)))
    assert to_terminal(table).splitlines() == [
        "Scores",
        "Model         Clean  Note",
        "a       91.3 ± 0.50  50% & more",
        "longer         7.0†",
        "Mean ± standard deviation over 2 seeds.",
        "† Not to be trusted: non-finite logits.",
    ]
    assert re.search(r"\| 91.3 ± 0.50 \| +\| 50% \\& more \|", to_markdown(table))
    assert r"$91.3${\scriptsize$\pm0.50$} & -- & 50\% \& more" in to_latex(table, "scores")
    assert to_frame(table, "set").iloc[0][["mean", "note"]].tolist() == [91.26, "50% & more"]
