"""index.html as its readers meet it, in Chromium."""

import re
import runpy
import shlex
import shutil
import subprocess
from fractions import Fraction
from pathlib import Path

import pandas as pd
import pytest
import torch
from playwright.sync_api import sync_playwright

import robench
from robench.core.flags import Audit
from robench.core.workspace import Workspace
from robench.reporting.figure import FIGURES, ModelStyles, styled
from robench.results.current import read_set
from robench.results.query import Choice, query
from tests.helpers import assert_same_records, attack_condition, first_right, records, robench_cli, store_result
from tests.reporting.made_up import AUDIT, EVIDENCE, FLAG, NAMES, store_partial, store_study

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = "--disable-gpu --disable-quic --no-first-run --disable-background-networking"
FLAGS += " --disable-component-update --disable-sync"
pytestmark = [pytest.mark.skipif(not CHROMIUM, reason="needs chromium")]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS.split())


@pytest.fixture
def visit(browser):
    contexts, errors = [], []

    def open_page(path, width=1280, **options):
        contexts.append(browser.new_context(viewport={"width": width, "height": 800}, offline=True, **options))
        page = contexts[-1].new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: errors.append(message.text))
        page.goto(Path(path).absolute().as_uri())
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not errors


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    store_study(root := tmp_path_factory.mktemp("study"))
    return robench.report(root=root)[0].page


def rows_of(page, selector):
    return page.locator(f"{selector} tbody tr").evaluate_all(
        "rows => rows.map(r => [...r.cells].map(c => c.innerText))"
    )


def downloaded(page, selector):
    with page.expect_download() as download:
        page.locator(selector).click()
    return download.value.path()


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="needs pdftotext")
@pytest.mark.usefixtures("no_figures")
def test_a4_holds_every_cell_and_setting_even_without_javascript(visit, study):
    for index in range(30):
        store_result(
            ".", f"organisation/a_model_with_a_long_name_{index}", attack_condition("pgd"), first_right(index + 50)
        )
    for path in (study, robench.report()[0].page):
        page = visit(path, java_script_enabled=False)
        page.pdf(path="page.pdf", format="A4")
        lines = [
            " ".join(line.split())
            for line in subprocess.check_output(["pdftotext", "-layout", "page.pdf", "-"], text=True).splitlines()
        ]
        printed = [re.findall(r"[+-]?\d+\.\d+", re.sub(r"± \S+", "", line)) for line in lines]
        page.emulate_media(media="print")
        rows = [
            re.findall(r'data-value="[^>]*>(?:&lt;)?([+-]?\d+\.\d+)', row) for row in path.read_text().split("<tr>")
        ]
        assert sum(map(len, rows)) >= 30 and any("paper preset" in line for line in lines)
        for row in filter(None, rows):
            assert any(" ".join(row) in " ".join(line) for line in printed), row


def test_the_verdict_is_that_of_compare(visit, study):
    page = visit(study)
    summary = page.locator(".pair summary").first.inner_text()
    assert summary.startswith("FDT-nano 0.5 against DeiT-nano. Under adaptive attacks")
    assert "FDT-nano 0.5 is better (Attacks). No clear difference (Clean; Corruptions" in summary
    shown = {row[0]: row for row in rows_of(page, "#comparison1")}
    compared = robench.compare("fdt-nano-b0.5", "deit-nano", root=study.parents[2]).set_index("condition")
    for name, condition in (("Clean", "clean"), ("Attacks", "mean of 13 attacks")):
        expected = compared.loc[condition, ["difference", "low", "high"]]
        assert shown[name][3] == "{:+.1f}\n{:+.1f} to {:+.1f}".format(*expected)


def test_every_verdict_agrees_with_its_interval_and_no_flagged_model_is_better(visit, study):
    page = visit(study)
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    rows = rows_of(page, ".pair")
    for name, *_, difference, p, _, verdict in rows:
        low, high = (float(end.removesuffix("/255")) for end in difference.partition("\n")[2].split(" to "))
        assert verdict.startswith("no clear difference") == (low <= 0 <= high) or 0 in (low, high), name
        assert "is better" not in verdict or float(p.lstrip("<")) < 0.05, name
    verdicts = {row[-1] for row in rows}
    assert "FDT-nano 0.2 leads, but is flagged" in verdicts and "FDT-nano 0.5 is better" in verdicts
    assert all("‡" in row[1] for row in rows if row[-1] == "FDT-nano 0.2 is better")


def test_exports_hold_the_values_that_the_page_shows(visit, study):
    page = visit(study, permissions=["clipboard-read", "clipboard-write"])
    for name in ("comparison1", "leaderboard", "table2", "table5", "table7"):
        shown = page.locator(f"#{name} td[data-value]").evaluate_all(
            "cells => cells.map(c => c.firstChild.data.trim())"
        )
        means = pd.read_csv(downloaded(page, f"#{name} a:text('CSV')"))["mean"].dropna()
        latex = downloaded(page, f"#{name} a:text('LaTeX')").read_text()
        assert sorted(re.findall(r"(?:& |r@{}})\$(?:\\mathbf{)?([<+-]?[\d./]+)", latex)) == sorted(
            shown
        )  # LaTeX splits wide tables
        values = [
            float(Fraction(top.lstrip("<")) / int(bottom or 1)) for top, _, bottom in (t.partition("/") for t in shown)
        ]
        assert values == pytest.approx(list(means), abs=0.0501)
    assert latex == study.with_name("table7.tex").read_text()
    page.locator("#table7 .copy").click()
    assert page.evaluate("navigator.clipboard.readText()") == latex
    assert downloaded(page, "#radius a:text('PDF')").read_bytes() == study.with_name("radius.pdf").read_bytes()
    assert "FDT-nano 0.5</text>" in downloaded(page, "#radius a:text('SVG')").read_text()


def test_a_dagger_leads_to_the_evidence_the_threshold_and_advice(visit, study):
    page = visit(study)
    page.locator("#leaderboard .dagger").first.click()
    found = page.locator(":target").inner_text()
    assert all(text in found for text in ("FDT-nano 0.2", EVIDENCE, "at least 3%", "report the worst case"))
    note = page.locator("#leaderboard").inner_text()
    assert f"† Not to be trusted: {FLAG}." in note and "‡ Reached by an adaptive attack" in note
    marks = [re.sub("[^†‡]", "", cell) for row in rows_of(page, "#leaderboard") if "0.2" in row[0] for cell in row]
    assert list(filter(None, marks)) == ["†", "‡"]  # under the 13 attacks, and in the audit


def test_a_cell_tells_its_images_and_settings_by_keyboard(visit, study):
    page = visit(study)
    assert {row[0]: row[-1] for row in rows_of(page, "#table5")}["fgsm"] == "eps=0.007"
    page.locator("#table5 td[tabindex='0']").focus()
    for key in ("ArrowDown", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    told = page.locator("#origin").inner_text()
    assert all(text in told for text in ("apgd; FDT-nano 0.2", "All 200", "eps=8/255 steps=100", "b0.2-seed2"))
    assert page.evaluate("document.activeElement.closest('dialog').id") == "origin"
    page.keyboard.press("Escape")
    assert page.evaluate("document.activeElement.closest('.table').id") == "table5"


def test_on_a_phone_names_stay_in_view_and_figures_enlarge(visit, study):
    page = visit(study, width=375, color_scheme="dark")
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(20, 24, 29)"
    page.locator("#table7 .more", has_text="all 77 rows and more columns").wait_for()
    assert page.locator("#table1 .scroll").evaluate("box => (box.scrollLeft = 9999, box.scrollLeft)") > 100
    name, last = (
        page.locator(f"#table1 tbody tr:first-child > :{end}-child").bounding_box() for end in ("first", "last")
    )
    assert 0 <= name["x"] < name["x"] + name["width"] <= last["x"] < last["x"] + last["width"] <= 375
    page.locator("#heat_map .enlarge").press("Enter")
    assert page.locator("#enlarged img").bounding_box()["width"] > 700


def test_terms_and_chance_are_explained(visit, study):
    page = visit(study)
    assert (
        "Chance is 10%" in page.inner_text("main")
        and "is its budget" in page.inner_text("main").partition("Findings")[0]
    )
    assert {"Gain", "Tinted", "Eff. fix."} <= set(page.locator("#table2 .tools span a").all_inner_texts())
    targets = page.locator("a[href^='#']").evaluate_all(
        "links => links.map(a => document.getElementById(a.hash.slice(1)))"
    )
    assert None not in targets


def test_a_partial_run_says_what_it_lacks(visit):
    store_partial(".")
    page = visit(robench.report(paper=True)[0].page)
    limits = page.inner_text("#limits")
    assert all(
        text in limits for text in ("11 of the 13 attacks were not run", "No adaptive attack", "rest on 10 images")
    )
    assert "only 10 images" in page.locator(".card.weak").nth(1).inner_text()
    assert not page.locator("#table4").count() and "Table 4" in page.inner_text("#absent")
    figure = downloaded(page, "#figure5 a:text('SVG')").read_text()
    assert figure.count(">not run<") == 1 and figure.count(">0<") == 2  # pgd's bar, and the axis


def test_names_stay_text_and_the_leaderboard_sorts(visit, report):
    page = visit(report / "index.html")

    def sorted_by(column):
        page.locator(".sortable th button").nth(column).click()
        return [row[0] for row in rows_of(page, ".sortable")]

    assert sorted_by(1) == [NAMES[1], NAMES[3], NAMES[2], NAMES[0], "unmeasured"]
    assert sorted_by(1) == [NAMES[0], NAMES[2], NAMES[3], NAMES[1], "unmeasured"]
    assert sorted_by(0)[-2:] == ["a_b&c%", "unmeasured"]
    page.locator(".sortable tr", has_text=NAMES[0]).locator("td").first.click()
    assert f"{NAMES[0]}: digest" in page.inner_text("#origin")


def test_a_configuration_keeps_its_colour_and_a_flag_marks_its_points_alone(study):
    grid = query(read_set(study.parents[1] / "results/set"), Choice()).grid
    with styled():
        figures = {kind.name: chart.figure for kind in FIGURES if (chart := kind.draw(grid))}
    for name in ("severity", "compute", "radius", "per_class"):
        (legend,) = figures[name].legends
        colours = {
            text.get_text().strip(" †"): line.get_color()
            for text, line in zip(legend.texts, legend.legend_handles, strict=True)
        }
        assert colours["FDT-nano 0.5"] == ModelStyles(grid).line("FDT-nano 0.5")["color"] != colours["DeiT-nano"]
    assert [len(axes.texts) for axes in figures["compute"].axes] == [0, 1, 0]
    assert len(figures["radius"].axes[0].collections) == 3  # a band for each configuration


def test_the_leaderboard_fits_a_laptop_and_a_dialog_can_be_closed_on_a_phone(visit, study):
    page = visit(study)
    assert page.locator("#leaderboard .scroll").evaluate("box => box.scrollWidth <= box.clientWidth")
    assert "tiny" in page.inner_text("#limits") and "Mean radius" in page.inner_text("#leaderboard")
    page = visit(study, width=375)
    page.locator("nav a", has_text="Leaderboard").click()
    assert 0 <= page.locator("#leaderboard").bounding_box()["y"] < 200
    page.locator("#leaderboard td[data-origin]").nth(1).click()
    assert page.locator("#origin").evaluate("box => (box.scrollTop = 9999, box.scrollTop)") > 100
    assert 0 <= page.locator("#origin button").bounding_box()["y"] < 200


@pytest.mark.usefixtures("no_figures")
def test_a_worst_case_that_got_round_its_flag_may_lead_on_its_card_and_in_the_sorting(visit):
    for name, right, repair in (("plain", 30, None), ("adapted", 60, "a smooth stand-in"), ("masked", 90, None)):
        audit, flags = Audit("linf 2/255", 95, [], [], [], None, repair=repair), ["zero gradients"] * (right > 30)
        store_result(".", name, AUDIT, first_right(right), flags=flags, more={"audit": audit})
    page = visit(robench.report()[0].page)
    page.locator(".sortable th button").nth(1).click()
    assert [row[0] for row in rows_of(page, ".sortable")] == ["adapted", "plain", "masked"]
    assert "60.0%‡\nadapted" in page.inner_text(".card") and "‡ may be used" in page.inner_text("#limits")
    assert page.inner_text("#opening").startswith("adapted holds up best")
    assert "got round this" in page.inner_text("#flag-0") and "smooth stand-in" in page.inner_text("#flag-1")


NET = "from torch import nn\ndef build(): return nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, 4))"


@pytest.mark.usefixtures("no_figures", "short_autoattack")
def test_a_cells_commands_make_that_cell_in_an_empty_folder(visit, trained, monkeypatch):
    Path("my net.py").write_text(NET)
    torch.save(runpy.run_path("my net.py")["build"]().state_dict(), "best.pt")
    robench_cli("models", "add", "mine", "my net.py:build", "--checkpoint", "best.pt", "--input-size", 16)
    both = ("--model", "fdt-nano", "--model", "mine", "--limit", 7, "--eval-seed", 3)
    robench_cli("attack", "pgd", "--eps", "1/255", "--steps", 3, "--preset", "standard", "--batch-size", 4, *both)
    robench_cli("corrupt", "fog", "--severity", 2, *both)
    robench_cli("audit", "--fast", "--eps", "0.2", *both[2:])
    page = visit(robench.report()[0].page)
    for table, row, column in (("table5", "pgd (eps", 0), ("table7", "fog, 2", 1), ("worst_case", "mine", 1)):
        cell = page.locator(f"#{table} tr", has_text=row).locator("td[data-value]").nth(column)
        cell.click(position={"x": 2, "y": 2})
        commands = page.locator("#origin code").all_text_contents()
        page.keyboard.press("Escape")
        (trained / table).mkdir()
        monkeypatch.chdir(trained / table)
        (wanted,) = (line.partition(": ")[2] for line in commands if line.startswith("# First put these here"))
        for place in shlex.split(wanted):
            Path(place).parent.mkdir(exist_ok=True)
            Path(place).symlink_to(Workspace.at(trained).places().path_of(place))
        for line in commands:
            robench_cli(*shlex.split(line)[1:]) if line.startswith("robench") else subprocess.run(
                ["sh", "-c", line], check=True
            )
        again = visit("reports/photos/index.html").locator(f"#{table} tr", has_text=row).locator("td[data-value]").last
        assert again.get_attribute("data-value") == cell.get_attribute("data-value")
        made = records(".")
        assert_same_records(made, {name: records(trained).get(name, rows[:0]) for name, rows in made.items()})
