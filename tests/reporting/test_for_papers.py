"""What a table needs before it can go into a paper."""

import re
import shutil
import subprocess
from base64 import b64decode
from itertools import product
from pathlib import Path

import pytest

import robench
from robench.attacks.conditions import attack_conditions, varied
from robench.core.condition import CLEAN
from robench.results.trainings import PrimaryComparison, StudyRecord, start_study_record
from tests.helpers import attack_condition, first_right, robench_cli, run_info, store_result
from tests.reporting.made_up import CONDITIONS

pytestmark = pytest.mark.usefixtures("no_figures")


def test_labels_order_and_the_white_box_attack_alone():
    (pgd,) = attack_conditions("pgd", "paper", None, None)
    variants = [CLEAN, pgd, varied(pgd, "targeted", targeted=True), varied(pgd, "from a", source="a")]
    for model in "ab":
        for index, condition in enumerate(variants):
            store_result(".", model, condition, first_right(90 - 10 * index))
    asked = ["--model", "b", "--model", "a", "--condition", "pgd", "--condition", "clean"]
    text = robench_cli("table", *asked, "--label", "b=Ours & co", "--label", "pgd=PGD-40", "--format", "tex").stdout
    assert re.search(r"PGD-40 & Clean .*Ours \\& co & \$80.0\$ & \$90.0\$.*\na & ", text, re.DOTALL)
    assert re.search(r"^% PGD-40 \[pgd", text, re.MULTILINE)
    (caption,) = re.findall(r"\\caption{(.*)}", text)
    assert caption.count(". ") <= 2 and "steps=40" not in caption and re.search(r"^%.*steps=40", text, re.MULTILINE)
    assert robench.table("a", ["pgd:from=a", "pgd:targeted"])["mean"].tolist() == [60, 70]


def store_budgets():
    for model, budget in [("deit-nano", None), *(("fdt-nano", budget) for budget in (0.2, 0.5, 1.0))]:
        for seed in range(2):
            for condition in CONDITIONS:
                store_result(".", run_info(model, budget, seed), condition, first_right(50 + seed))


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftohtml")), reason="needs pdflatex and poppler")
def test_no_table_prints_below_7_points_and_table_1_says_whom_it_leaves_out():
    store_budgets()
    robench.report()
    assert re.search(r"FDT-nano 0.2.*FDT-nano 1.0", Path("reports/set/table1.md").read_text().rpartition("|")[2])
    inputs = "".join(rf"\input{{{path}}}\clearpage" for path in sorted(Path("reports/set").glob("*.tex")))
    document = rf"\documentclass{{article}}\usepackage{{booktabs,graphicx}}\begin{{document}}{inputs}\end{{document}}"
    log = subprocess.check_output(["pdflatex", "-halt-on-error", "-jobname=paper", document], text=True)
    assert "too large" not in log and "Overfull" not in log
    layout = subprocess.check_output(["pdftohtml", "-xml", "-zoom", "3", "-stdout", "paper.pdf"], text=True)
    assert min(int(size) / 3 for size in re.findall(r'<fontspec [^>]*size="(\d+)"', layout)) >= 6.97  # TeX's 7 pt


def test_only_a_comparison_that_a_study_named_is_spared_the_correction():
    for name, count in {"a": 56, "b": 50}.items():
        for attack in ("pgd", "fgsm", "bim", "cw"):
            store_result(".", name, attack_condition(attack), first_right(count))
    assert set(robench.compare("a", "b")["verdict"]) == {"a leads, but that may be chance"}
    record = StudyRecord("mine.toml", primary=[PrimaryComparison("a", "b", "pgd")])
    start_study_record(Path("reports/results/set/study-mine.json"), record, [])
    verdicts = robench.compare("a", "b").set_index("condition")["verdict"]
    assert verdicts["pgd"] == "a is better" and verdicts["cw"] == "a leads, but that may be chance"
    page = robench.report()[0].page.read_text()
    assert "a is better (primary" in page and "may be chance (exploratory" in page


def test_a_tie_has_no_winner_and_a_flagged_model_does_not_win():
    for name, count, flags in (("a", 60, []), ("b", 60, []), ("c", 99, ["probabilities"])):
        store_result(".", name, CLEAN, first_right(count), flags=flags)
    page = robench.report()[0].page.read_text()
    assert "A tie: a, b" in page and "not counting the flagged c" in page and "c is better" not in page
    assert not robench.table().set_index("model")["best"]["c"]


def test_a_few_rows_stay_in_one_latex_table_with_each_interval_beside_its_difference():
    for model, budget in (("deit-nano", None), ("fdt-nano", 0.5)):
        for seed, condition in product(range(2), (CLEAN, attack_condition("pgd"))):
            count = 100 if condition is CLEAN else 50
            correct = first_right(20 + seed + 15 * bool(budget), count)
            store_result(".", run_info(model, budget, seed), condition, correct, images=str(count))
    page = robench.report()[0].page
    latex = b64decode(re.search(r'download="comparison1.tex" href="[^,]*,([^"]*)', page.read_text())[1]).decode()
    assert latex.count("toprule") == 1 and re.search(r"\$\+15.0\$\\\\{\\scriptsize \$[-+][\d.]+\$ to", latex)
    sizes = page.with_name("table3.tex").read_text()
    assert sizes.count("toprule") == 1 and "& -- & --" in sizes and "A dash was not measured" in sizes
