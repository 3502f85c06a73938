import json
import os
import re
import shutil
import subprocess
from html import unescape

import pandas as pd
import pytest

from robench.core.condition import CLEAN
from tests.helpers import attack_condition, corruption_condition, first_right, robench_cli, store_result

NAMES = ["<script>alert(1)</script>", "a_b&c%", "=1+1", r"_$\frac{x$ #^~|[*"]
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    root = tmp_path_factory.mktemp("names")
    for name, clean, attacked in zip(NAMES, (9, 100, 40, 70), (3, None, 20, 8), strict=True):
        store_result(root, name, CLEAN, first_right(clean), data="@data&")
        store_result(root, name, corruption_condition("fog", 1), first_right(clean), data="@data&")
        if attacked:
            store_result(
                root, name, attack_condition("pgd"), first_right(attacked), data="@data&", flags=["zero gradients"]
            )
    store_result(root, "unmeasured", attack_condition("pgd"), first_right(1), data="@data&")
    robench_cli("report", "--root", root)
    (page,) = root.glob("reports/*/index.html")
    return page.parent


def test_names_stay_text_in_html_markdown_and_csv(report):
    page = (report / "index.html").read_text()
    assert page.count("<script>") == 1 and all(name in unescape(page) for name in NAMES)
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


CLICKS = """<script>
const order = () => [...document.querySelectorAll(".sortable tbody th")].map(cell => cell.textContent);
const click = column => (document.querySelectorAll(".sortable th button")[column].click(), order());
document.title = JSON.stringify([click(1), click(1), click(0), document.documentElement.scrollWidth <= innerWidth]);
</script>"""


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium")
def test_the_leaderboard_sorts_in_a_browser(report, tmp_path):
    (page := tmp_path / "page.html").write_text((report / "index.html").read_text().replace("</body>", CLICKS))
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --enable-logging=stderr --window-size=500,800 --dump-dom"
    flags += " --no-sandbox" * (os.geteuid() == 0)
    command = [CHROMIUM, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", page.as_uri()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    descending, ascending, by_name, fits = json.loads(unescape(re.search("<title>(.*)</title>", done.stdout)[1]))
    assert descending == [NAMES[1], NAMES[3], NAMES[2], NAMES[0], "unmeasured"]
    assert ascending == [NAMES[0], NAMES[2], NAMES[3], NAMES[1], "unmeasured"]
    assert by_name[-2:] == ["a_b&c%", "unmeasured"]
    assert fits and "CONSOLE" not in done.stderr
