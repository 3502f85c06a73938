import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from robench.core.condition import ATTACK_SUITE, CLEAN, CORRUPTION_SUITE, SEVERITIES
from robench.paper.report import PAPER
from robench.results.current import read_set
from robench.results.query import Choice, query
from tests.helpers import (
    attack_condition,
    corruption_condition,
    error_of,
    first_right,
    robench_cli,
    run_info,
    store_result,
    unwrapped,
)


def tables(**choice):
    selection = query(read_set(Path("reports/results/set")), Choice(**choice))
    PAPER.prepare(selection)
    return {
        number: kind.build(selection.grid) for number, kind in enumerate(PAPER.tables, start=1)
    }, selection.grid.notes


def store_run(info, clean, attacked, corrupted, **options):
    store_result(".", info, CLEAN, first_right(clean), **options)
    for index, name in enumerate(ATTACK_SUITE):
        store_result(".", info, attack_condition(name), first_right(attacked + index - 6), **options)
    for name in CORRUPTION_SUITE:
        for level in SEVERITIES:
            store_result(".", info, corruption_condition(name, level), first_right(corrupted + 3 - level), **options)


def test_table_2_aggregates_within_a_seed_first():
    for seed, shift in enumerate((-2, 0, 2)):
        store_run(run_info("fdt-s", 0.5, seed), 88 + shift, 30 + 2 * shift, 60)
    store_run(run_info("deit-s"), 80, 20, 50)
    store_result(".", run_info("fdt-s", 0.5, tinted=True), CLEAN, first_right(40))
    found, _ = tables()
    adversarial = found[2].cells[("FDT-S 0.5",), ("Accuracy", "Adv.")]
    assert (adversarial.mean, adversarial.std, adversarial.seeds) == (pytest.approx(30), pytest.approx(4), 3)
    assert found[1].cells[("", "average"), ("FDT-S 0.5", "5")].mean == pytest.approx(58)
    assert found[3].cells[("FDT-S 0.5",), ("Gain", "Acc.")].mean == pytest.approx((10 + 50 + 20) / 3)
    assert (("FDT-S 0.5",), ("Gain", "Acc.")) not in found[2].cells  # DeiT has no tinted run yet
    store_result(".", run_info("deit-s", tinted=True), CLEAN, first_right(50))
    assert tables()[0][2].cells[("FDT-S 0.5",), ("Gain", "Acc.")].mean == pytest.approx((10 + 50 + 20 - 20) / 4)


def test_a_partial_mean_stays_empty():
    for name in ATTACK_SUITE[1:]:
        store_result(".", "m", attack_condition(name), first_right(5))
    found, _ = tables()
    assert not found[2].cells and len(found[5].cells) == 12


def test_presets_samples_weights_and_recipes_never_mix():
    store_result(".", run_info("deit-s", weights="old"), attack_condition("bim"), first_right(99))
    for name in ("fgsm", "pgd"):
        store_result(".", run_info("deit-s"), attack_condition(name), first_right(10))
    store_result(".", run_info("deit-s", seed=1, recipe="other"), attack_condition("fgsm"), first_right(20))
    store_result(".", run_info("deit-s"), attack_condition("fgsm", "standard"), first_right(30))
    store_result(".", run_info("deit-s"), attack_condition("fgsm"), first_right(4, 10), images="few")

    def shown(**choice):
        return sorted(round(cell.mean) for cell in tables(**choice)[0][5].cells.values())

    assert (shown(), shown(preset="standard"), shown(limit=10)) == ([10, 10, 20], [30], [40])
    assert sum("left out" in note.lower() for note in tables()[1]) == 3


def test_a_gain_across_recipes_gets_a_note():
    store_result(".", run_info("deit-s"), CLEAN, first_right(10))
    store_result(".", run_info("fdt-s", 0.5, recipe="longer"), CLEAN, first_right(20))
    assert "not all trained under one recipe" in tables()[1][0]


def test_table_4_ranks_each_row_by_its_own_fixations():
    fixation, fdt = np.linspace(0, 1, 90), run_info("fdt-s", 0.5)
    store_result(".", fdt, CLEAN, first_right(45, 90), fixation=fixation)
    store_result(".", fdt, attack_condition("pgdl2"), first_right(45, 90), fixation=fixation[::-1].copy())
    for level in SEVERITIES:  # all tied, and in an order that would make "easy" the low severities
        store_result(".", fdt, corruption_condition("fog", level), np.full(90, level < 3), fixation=np.ones(90))
    cells = tables()[0][4].cells

    def row(*name):
        return [cells[name, ("FDT-S 0.5", third)].mean for third in ("easy", "medium", "hard")]

    assert (row("", "clean"), row("attack", "pgdl2")) == ([100, 50, 0], [0, 50, 100])
    assert row("weather", "fog") == pytest.approx([40] * 3, abs=8)


@pytest.mark.parametrize(("classes", "columns"), [(1000, ["Raw error", "mCE", "Relative mCE"]), (100, ["Raw error"])])
@pytest.mark.usefixtures("no_figures")
def test_mce_is_labelled_apart_and_given_only_where_valid(classes, columns):
    store_run("m", 80, 20, 60, classes=classes)
    robench_cli("report")
    errors = pd.read_csv("reports/set/corruption_error.csv")
    assert errors["column"].tolist() == columns and errors["mean"][0] == 40


@pytest.mark.usefixtures("no_figures")
def test_published_tables_1_to_3_follow_from_tables_5_to_8_but_for_the_swap():
    output = unwrapped(robench_cli("report", "--published").stdout)
    checked = pd.read_csv("reports/published/agreement.csv")
    off = checked[(checked["printed"] - checked["derived"]).abs() > 0.1001]
    assert len(checked) == 244
    assert set(zip(off["table"], off["model"], off["quantity"], strict=True)) == {
        (3, model, quantity) for model in ("FDT-S 0.5", "FDT-B 0.5") for quantity in ("Corr.", "Gain Acc.")
    }
    assert "57.2 as Corr. of FDT-S 0.5, but Tables 5-8 give 57.75. It is swapped with that of FDT-B 0.5" in output
    for number in range(1, 9):
        assert "published" in Path(f"reports/published/table{number}.md").read_text().splitlines()[0]


@pytest.mark.usefixtures("no_figures")
def test_published_values_stand_beside_measured_ones_and_never_in_their_place():
    store_result(
        ".",
        replace(run_info("deit-s"), trained_on="imagenet100"),
        CLEAN,
        first_right(12),
        data="imagenet100",
        classes=100,
    )
    robench_cli("report")
    table = pd.read_csv("reports/imagenet100/table2.csv").set_index("column")
    assert table.loc["Accuracy Acc.", ["mean", "published"]].tolist() == [12, 80.9]
    assert np.isnan(table.loc["Accuracy Adv.", "mean"])
    assert "published 26.3" in Path("reports/imagenet100/index.html").read_text()


@pytest.mark.usefixtures("short_autoattack")
def test_the_listed_commands_fill_every_empty_cell(trained, monkeypatch):
    assert "no results" in error_of("report", "--root", "elsewhere")
    robench_cli("attack", "fgsm", "--model", "fdt-nano", "--preset", "standard", "--limit", "1")
    robench_cli("corrupt", "fog", "--model", "fdt-nano", "--limit", "1")
    with monkeypatch.context() as patched:
        patched.setattr("robench.reporting.writer._draw", lambda *_: iter(()))
        listed = [line for line in robench_cli("report").stdout.splitlines() if line.startswith("  robench")]
    assert [line.split()[1] for line in listed].count("train") == 2
    assert list(dict.fromkeys(line.split()[1] for line in listed)) == ["train", "attack", "corrupt", "audit", "radius"]
    for arguments in (shlex.split(line)[1:] for line in listed):
        robench_cli(*arguments)
    assert "To fill" not in robench_cli("report").stdout
    for number in (1, 5, 6, 7, 8):
        assert pd.read_csv(f"reports/photos/table{number}.csv")["mean"].notna().all()
    for name in ("figure5", "figure6", "severity", "compute", "training"):
        assert all(Path(f"reports/photos/{name}.{suffix}").stat().st_size for suffix in ("png", "pdf", "csv"))
