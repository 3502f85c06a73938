"""Commands print their answer first. That each line fits a screen, `robench_cli` asserts in every test."""

import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest

from robench.core.condition import CLEAN
from robench.core.flags import MEANINGS, NO_GRADIENT, UNKNOWN, most_urgent
from robench.core.terminal import wrap, wrap_command
from robench.reporting.formats import to_terminal
from robench.reporting.table import Table
from robench.results.grid import Cell
from robench.results.metric import RATIO
from tests.helpers import (
    assert_fits_a_screen,
    attack_condition,
    error_of,
    first_right,
    json_of,
    labelled_by,
    robench_cli,
    small_cnn,
    store_result,
    unwrapped,
)

pytestmark = pytest.mark.usefixtures("short_autoattack", "no_figures")

NETS = """
from tests.helpers import Around, small_cnn as plain
def rounded(): return Around(plain(), before=lambda x: (x * 32).round() / 32)
def shifted(): return Around(plain(), after=lambda logits: logits.roll(1, dims=1))
"""
LONG = "a-network-that-was-trained-adversarially-for-two-hundred-epochs-with-extra-data-and-weight-averaging-v"


@pytest.fixture
def audit():
    images, labels = labelled_by(small_cnn().eval(), 24)
    np.savez("set.npz", images=images, labels=labels)
    Path("nets.py").write_text(NETS)
    return "audit", "--fast", "--eps", "1/255", "--data", "set.npz", "--model"


def test_a_clean_audit_is_its_figure_its_cost_and_a_count_of_checks(audit):
    lines = robench_cli(*audit, "nets.py:plain").stdout.splitlines()
    (row,) = json_of(*audit, "nets.py:plain")
    passed = sum(check["verdict"] == "pass" for check in row["checks"])
    assert len(lines) == 4 and passed > 10 and not row["flags"]
    numbers = [row["accuracy"], row["correct"], 24, 95, row["ci_low"], row["ci_high"]]
    assert list(map(float, re.findall(r"[\d.]+", lines[0]))) == pytest.approx(numbers, abs=0.051)
    assert f"{row['passes']:,} passes" in lines[2] and f"all {passed} passed" in lines[3]

    everything = " ".join(robench_cli(*audit, "nets.py:plain", "--verbose").stdout.split())
    assert everything.startswith(lines[0]) and row["method"] in everything
    assert all(check["name"] in everything and check["evidence"] in everything for check in row["checks"])


def test_a_failed_check_says_what_was_seen_whether_to_use_the_number_and_one_thing_to_do(audit):
    printed = " ".join(robench_cli(*audit, "nets.py:rounded").stdout.split())
    (row,) = json_of(*audit, "nets.py:rounded")
    assert {check["name"] for check in row["checks"] if f"Seen: {check['evidence']}" in printed} == set(row["flags"])
    assert "zero gradients" in row["flags"] and f"{row['accuracy']:.1f}%‡" in printed
    assert "fit to be used" in printed and printed.count("To do:") == 1 and "†)" in printed

    plain = robench_cli("attack", "fgsm", "--data", "set.npz", "--model", "nets.py:rounded").stdout
    assert "%†" in plain.splitlines()[0] and "Not to be trusted" in plain and plain.count("To do: Run the audit") == 1

    mislabelled = " ".join(robench_cli(*audit, "nets.py:shifted").stdout.split())
    assert "%†" in mislabelled and "Not to be trusted" in mislabelled and "shift of each label by +1" in mislabelled
    assert mislabelled.count("To do:") == 1 and "--class-list" in mislabelled


def test_several_audits_share_one_table(audit):
    command = *audit, "nets.py:plain", "--eps", "4/255"
    lines = robench_cli(*command).stdout.splitlines()
    for line, row in zip(lines[-2:], json_of(*command), strict=True):
        assert f"{row['changes']} {row['accuracy']:.1f} {row['ci_low']:.1f} to" in " ".join(line.split())


@pytest.mark.parametrize(
    ("flags", "first"),
    [
        (["zero gradients", "accuracy near chance", "the labels look mismatched: reversed"], 2),
        (["zero gradients", UNKNOWN], 1),
        ([UNKNOWN, NO_GRADIENT], 1),
        ([NO_GRADIENT, "black-box beats white-box"], 1),
    ],
)
def test_the_thing_to_do_is_about_a_cause_and_not_a_symptom(flags, first):
    assert most_urgent(flags) == flags[first] and flags[first].partition(":")[0] in MEANINGS


def test_classes_look_alike_after_a_measurement_in_a_table_and_in_a_stored_result(audit):
    evaluated = robench_cli("evaluate", "--per-class", "--data", "set.npz", "--model", "nets.py:plain").stdout
    table = robench_cli("table", "--by", "class").stdout
    assert len(table.splitlines()) > 5 and table in evaluated and table in robench_cli("results", "show").stdout


def test_long_names_stay_whole_and_apart_in_every_command():
    for version in range(3):
        store_result(".", f"{LONG}{version}", CLEAN, first_right(90 - 20 * version))
        for steps in range(12):
            store_result(".", f"{LONG}{version}", attack_condition(f"attack{steps}"), first_right(40 - version - steps))
    for command in (["table"], ["report"], ["results", "list"], ["compare", f"{LONG}0", f"{LONG}1"]):
        printed = robench_cli(*command).stdout
        assert "v0" in printed and "v1" in printed and "..." not in printed
    assert f"{LONG}9" in error_of("compare", f"{LONG}0", f"{LONG}9").replace(" ", "")


def test_a_report_suggests_whole_commands_that_each_fit_a_line():
    names = [f"a-long-name-{number}" for number in range(5)]
    Path("nets.py").write_text(NETS)
    images, labels = labelled_by(small_cnn().eval(), 6)
    np.savez("set.npz", images=images, labels=labels)
    for name in names:
        robench_cli("models", "add", name, "nets.py:plain")
        robench_cli("evaluate", "--model", name, "--data", "set.npz")
    assert_fits_a_screen(printed := robench_cli("report").stdout)
    attacks = [shlex.split(line) for line in printed.splitlines() if line.startswith("  robench attack")]
    assert 1 < len(attacks) < len(names) and all({"--all", "set.npz"} <= set(words) for words in attacks)
    assert sorted(word for words in attacks for word in words if word in names) == names


@pytest.mark.parametrize("stem", ["net", LONG, "模型" * 30, "x" * 150])
@pytest.mark.parametrize("columns", [1, 4, 30])
def test_a_table_of_any_size_keeps_every_number_beside_its_row_and_under_its_heading(stem, columns):
    table = Table("", "", ("Model",))
    for row in range(3):
        for column in range(columns):
            table.set((f"{stem}{row}",), ("", f"a rather long heading c{column}"), Cell(row + column / 100), RATIO)
    assert_fits_a_screen(printed := to_terminal(table))
    found = {}
    for block in printed.split("\n\n"):
        heading, *rows = re.split(r"\n(?=\S)", block[block.index("Model") :])
        for row in rows:
            name = re.sub(r"\s|(?<= )\d\.\d\d", "", row)
            numbers = re.findall(r"(?<= )\d\.\d\d", row)
            found |= {(name, each): float(value) for each, value in zip(heading_ends(heading), numbers, strict=True)}
    assert found == {
        (f"{stem}{row}", column): pytest.approx(row + column / 100) for row in range(3) for column in range(columns)
    }


def heading_ends(line):
    return [int(number) for number in re.findall(r"c(\d+)", line)]


@pytest.mark.parametrize("name", [LONG, "it's a 'model' with $HOME and spaces " * 6, "模型" * 40])
def test_a_wrapped_command_gives_a_shell_the_same_words(name):
    words = ["audit", "--model", name, "--model", "short", "--fast", *["--eps", "2/255"] * 12]
    assert_fits_a_screen(wrapped := wrap_command(shlex.join(["robench", *words])))
    script = f"robench() {{ printf '%s\\n' \"$@\"; }}\n{wrapped}"
    assert subprocess.check_output(["sh", "-c", script], text=True).splitlines() == words
    assert not any(line.endswith("--eps \\") for line in wrapped.splitlines())


def test_wrapping_loses_no_word_and_keeps_a_quoted_command_together():
    text = "word " * 18 + "`robench data use mine` and " + "more " * 40
    assert_fits_a_screen(wrapped := wrap(text.strip()))
    assert unwrapped(wrapped) == text.strip() and "`robench data use mine`" in wrapped


def test_a_path_that_is_wider_than_a_line_breaks_between_its_folders():
    assert wrap("/folder" * 12 + "/my-best_model.safetensors is damaged.").endswith(
        "/\n  my-best_model.safetensors is damaged."
    )
