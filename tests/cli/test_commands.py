import subprocess
import sys
from pathlib import Path

import pytest

from robench.cli import main
from robench.core.condition import CLEAN
from tests.helpers import error_of, first_right, json_of, robench_cli, store_result


def test_help_does_not_import_torch():
    script = "import sys; from robench.cli import main; main(['audit', '--help'], standalone_mode=False)\n"
    script += "print({'torch', 'pandas', 'numpy'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("\nset()\n")
    for name in main.list_commands(None):
        assert "Usage:" in robench_cli(name, "--help").stdout


def test_reading_results_imports_neither_torch_nor_matplotlib():
    for name in "ab":
        store_result(".", name, CLEAN, first_right(50))
    script = "import sys; from robench.cli import main\n"
    script += "for line in ('table', 'compare a b', 'results list'): main(line.split(), standalone_mode=False)\n"
    script += "print({'torch', 'matplotlib'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("\nset()\n")


def test_json_has_one_object_per_model_and_condition(trained):
    both = ("--model", "deit-nano", "--model", "fdt-nano")
    rows = [
        *json_of("evaluate", *both),
        *json_of("attack", "fgsm", *both),
        *json_of("corrupt", "fog", "--severity", "3", *both),
    ]
    assert [(row["condition"], row["severity"]) for row in rows if row["model"] == "deit-nano-seed0"] == [
        *[("clean", None)] * 2,
        ("fgsm", None),
        ("clean", 0),
        ("fog", 3),
    ]
    for row in rows:
        assert row["n"] == 11 and row["accuracy"] == pytest.approx(100 * row["correct"] / 11)
        assert row["ci_low"] <= row["accuracy"] <= row["ci_high"]


def test_the_root_comes_from_a_flag_on_either_side_or_the_environment(photos, monkeypatch):
    robench_cli("--root", "before", "data", "add", "a", photos)
    robench_cli("data", "add", "a", photos, "--root", "after")
    monkeypatch.setenv("ROBENCH_ROOT", "environment")
    robench_cli("data", "add", "a", photos)
    assert sorted(path.parts[0] for path in Path().rglob("registry.json")) == ["after", "before", "environment"]
    Path("file").touch()
    assert "is a file" in error_of("data", "list", "--root", "file")
