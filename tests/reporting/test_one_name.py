"""A name stands for one number, and what is said beside a number is true of it."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import robench
from robench.attacks.conditions import attack_conditions
from robench.core.condition import CLEAN, UNCORRUPTED, Condition
from robench.core.flags import Audit, CurvePoint, Radii
from tests.helpers import (
    attack_condition,
    first_right,
    json_of,
    labelled_by,
    robench_cli,
    run_info,
    small_cnn,
    store_result,
)
from tests.reporting.made_up import AUDIT, RADIUS


def origins_of(page):
    stored = json.loads(re.search(r'id="origins">(.*?)</script>', page)[1])
    return [[stored["lines"][line] for line in cell["Images"]] for cell in stored["cells"]]


@pytest.mark.usefixtures("no_figures")
def test_the_corruptions_crop_is_never_called_clean():
    for condition, right in ((CLEAN, 58), (UNCORRUPTED, 61), (Condition("corruption", "fog", 1, "imagenet-c"), 40)):
        store_result(".", "net", condition, first_right(right), image=list(map(str, range(100))), label=[0] * 100)
    by_name = robench.records().groupby("condition")["correct"].agg(["size", "sum"])
    assert by_name.to_dict("index") == {
        name: {"size": 100, "sum": right} for name, right in {"clean": 58, "fog": 40, "uncorrupted": 61}.items()
    }
    assert robench.table(condition=["clean", "uncorrupted"])["mean"].tolist() == [58, 61]
    (report,) = robench.report(paper=True)
    for text in (robench_cli("results", "list").stdout, Path("reports/set/table7.md").read_text()):
        assert re.search(r"uncorrupted.*61\.0", text) and not re.search(r"clean.*61\.0", text)
    assert pd.read_csv(report.page.with_name("results.csv")).query("condition == 'clean'")["correct"].tolist() == [58]


def test_clean_records_hold_each_image_once_after_an_attack_on_a_sample(trained):
    output = robench_cli("corrupt", "fog", "--severity", 1, "--per-class", "--model", "deit-nano").stdout
    assert output.lower().count("uncorrupted") == 1 + 4 and "clean" not in output
    robench.attack("deit-nano", attacks="fgsm", limit=4, root=".")
    (whole,) = json_of("evaluate", "--model", "deit-nano")
    rows = robench.records("deit-nano", condition="clean")
    assert (len(rows), rows["correct"].sum()) == (11, whole["correct"])


def test_no_curve_lies_above_what_is_known():
    """The checks' PGD and the radius both miss images that the audit, or an attack at a smaller bound, has broken."""
    curve = [CurvePoint(0, 95), CurvePoint(1 / 255, 90), CurvePoint(2 / 255, 84), CurvePoint(4 / 255, 80)]
    audit = Audit("linf 2/255", 90, [], [], curve, None)
    store_result(".", "net", AUDIT, first_right(70), more={"audit": audit}, probed=first_right(40))
    store_result(".", "net", attack_condition("pgd", eps=1 / 255), first_right(78), more={"norm": "linf"})
    radii = np.where(first_right(90), 3 / 255, 0)
    store_result(".", "net", RADIUS, radii > 0, radius=radii, more={"radii": Radii(1, 1, [], None)})
    robench.report()
    lines = pd.read_csv("reports/set/epsilon.csv").query("attack != 'worst case'")
    assert lines["accuracy"].tolist() == [90, 78, 70, 0] and set(lines["images"]) == {40}
    by_radius = pd.read_csv("reports/set/radius.csv")
    steps = [set(by_radius.query(f"{low} < 255 * eps < {low + 1}")["mean"]) for low in range(3)]
    assert steps == [{90}, {78}, {70}]


def test_a_sweep_and_a_line_on_own_gradients_are_lowered_too():
    store_result(".", "net", AUDIT, first_right(30), more={"audit": Audit("linf 2/255", 90, [], [], [], None)})
    for levels, right in ((1, 80), (4, 60), (8, 20)):
        (condition,) = attack_conditions("pgd", "standard", levels / 255, None)
        store_result(".", "net", condition, first_right(right), more={"norm": "linf"})
    own = Condition("radius", "radius", settings={"norm": "linf", "own_gradients": True}, changes="linf, own gradients")
    store_result(".", "net", own, first_right(100), radius=np.full(100, 9 / 255), more={"radii": Radii(1, 1, [], None)})
    robench.report()
    line = pd.read_csv("reports/set/sweep.csv")
    assert dict(zip((255 * line["eps"]).round(), line["mean"], strict=True)) == {1: 80, 2: 30, 4: 30, 8: 20}
    assert line["attack_alone"].dropna().tolist() == [80, 60, 20]
    assert pd.read_csv("reports/set/radius.csv").query("255 * eps > 2")["mean"].max() == 30


def test_the_first_figure_shows_the_attacks_that_ran_or_is_not_drawn():
    store_result(".", "net", CLEAN, first_right(90))
    assert not robench.report(paper=True)[0].page.with_name("figure5.png").exists()
    store_result(".", "net", attack_conditions("pgd", "paper", 0.3, None)[0], first_right(12))
    page = robench.report(paper=True)[0].page
    bars = pd.read_csv(page.with_name("figure5.csv"))
    assert dict(zip(bars["attack"], bars["mean"], strict=True)) == {"clean": 90, "pgd (eps=0.3)": 12}
    for names in (
        *re.findall(r"Not run: ([^.]*)", page.read_text()),
        *re.findall(r"not run \((.*?)\)", page.read_text()),
    ):
        assert "pgd" not in names.split(", ") and "fgsm" in names.split(", ")
    assert "12 of the 13 attacks were not run" in page.read_text()


@pytest.mark.usefixtures("no_figures")
@pytest.mark.parametrize(("as_files", "crops"), [(True, {"1"}), (False, set())])
def test_the_method_names_no_crop_that_was_not_used(as_files, crops, photos):
    """Small pictures reach the model whole, arrays are never cropped, and the corruptions have their own crop."""
    data = photos if as_files else labelled_by(small_cnn(), size=32)
    robench.corrupt(small_cnn(), data, "contrast", severities=1, root=".")
    robench.evaluate(small_cnn(), data, root=".")
    (report,) = robench.report()
    shown = (
        report.page.read_text(),
        report.page.with_name("results.csv").read_text(),
        robench_cli("results", "show").stdout,
    )
    assert [set(re.findall(r"crop_pct=([\d.]+)", text)) for text in shown] == [crops] * 3


@pytest.mark.usefixtures("no_figures")
def test_a_cell_of_table_4_claims_only_its_third():
    store_result(".", run_info("fdt-nano", 0.5), CLEAN, first_right(60), fixation=np.linspace(0, 1, 100))
    (report,) = robench.report()
    assert report.tables["table4"].dropna(subset="mean")["images"].tolist() == [34, 33, 33]
    page = report.page.read_text()
    cells = re.findall(r'data-origin="(\d+)"', page.partition('id="table4"')[2].partition("</table>")[0])
    told = [origins_of(page)[int(cell)][0] for cell in cells]
    assert [text.split()[1] for text in told] == ["34", "33", "33"] and "hard third" in told[2]
    assert not any("All 100" in text for text in told)


def test_the_published_numbers_get_a_page_with_its_figures():
    (report,) = robench.report(published=True)
    assert report.page.with_name("figure5.png").exists() and "robench measured none" in report.page.read_text()


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs pdflatex and pdftotext")
def test_any_name_passes_pdflatex():
    names = ["TRADES β=6, ℓ∞ ε≤8", "Mądry Müller-Çelik ½ x² µ", "猫", "犬", "Жук 🐞\N{NO-BREAK SPACE}ßø"]  # noqa: RUF001
    for name in names:
        store_result(".", name, CLEAN, first_right(50), data="données")
    Path("table.tex").write_text(source := robench.table(format="tex", label={"clean": "Δ→Ω"}))
    assert source.isascii() and r"TRADES $\beta$=6" in source
    document = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}\input{table}\end{document}"
    subprocess.run(["pdflatex", "-halt-on-error", "-jobname=paper", document], check=True, capture_output=True)
    text = subprocess.check_output(["pdftotext", "paper.pdf", "-"], text=True)
    assert all(part in text for part in ("β=6", "[U+732B]", "[U+72AC]"))
