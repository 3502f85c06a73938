"""The page's commands make its numbers in an empty folder, and the page tells nothing of this machine."""

import re
import shlex
import shutil
from base64 import b64decode
from html import unescape
from pathlib import Path

import pytest
import torch

import robench
from benchmarks.study_records import unpacked
from robench.core.workspace import Workspace
from robench.paper.report import PAPER
from robench.paper.tables import counterparts
from robench.reporting.commands import Reproduction, missing_commands
from robench.results.current import read_all_sets
from robench.results.query import Choice, query
from tests.at_a_tiny_size import run_line
from tests.helpers import REPOSITORY, TINY_RECIPE, assert_same_records, in_this_process, records, robench_cli

NET = "from torch import nn\ndef build(): return nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, 4))"
PLUGIN = "import robench\nrobench.register_corruption('half', lambda image, severity, generator: image // 2)"
pytestmark = pytest.mark.usefixtures("no_figures", "short_autoattack", "own_registries")


def commands_on(page):
    block = page.read_text().partition('<details id="commands">')[2].partition("</details>")[0]
    return [unescape(line).strip() for line in re.findall(r"<code>(.*?)</code>", block, re.DOTALL)]


def run_in(folder, commands, workspace, monkeypatch):
    """With the files that the commands ask for, as `workspace` knows them, and nothing else."""
    folder.mkdir()
    places = Workspace.at(workspace).places()
    monkeypatch.chdir(folder)
    for line in commands:
        assert not line.startswith("# No command"), line
        for place in shlex.split(line.partition("# First put these here:")[2]):
            Path(place).parent.mkdir(exist_ok=True)
            Path(place).symlink_to(places.path_of(place))
        run_line(line)


@pytest.fixture
def measured(trained, tmp_path_factory):
    """A workspace whose every file was named by an absolute path, partly from Python."""
    home = tmp_path_factory.mktemp("someones-home")
    (home / "net.py").write_text(NET)
    (home / "half.py").write_text(PLUGIN)
    exec(NET, made := {})
    for name in ("a.pt", "b.pt"):
        torch.save(made["build"]().state_dict(), home / name)
    robench_cli("models", "add", "mine", f"{home}/net.py:build", "--checkpoint", home / "a.pt", "--input-size", 16)
    sample = {"limit": 4, "eval_seed": 2, "root": trained}
    robench.attack("mine", attacks=["fgsm", "gn"], transfer_from="deit-nano", **sample)
    other = {"checkpoint": home / "b.pt", "class_list": ["dog", "cat", "bee", "ant"], "input_size": (16, 24)}
    robench.radius(f"{home}/net.py:build", mean=[0.5, 0.4, 0.3], std=0.25, **other, **sample)
    robench.certify("fdt-nano", sigma="1/4", samples=20, **sample)
    robench_cli("corrupt", "half", "--severity", 1, "--plugin", home / "half.py", "--model", "mine", "--limit", 4)
    return trained, home


def test_they_make_every_result_again_also_from_the_records_alone(measured, tmp_path, monkeypatch):
    workspace, _ = measured
    commands = commands_on(robench.report()[0].page)
    shutil.copytree("reports/results", "passed-on/reports/results")
    assert commands_on(robench.report(root="passed-on")[0].page) == commands
    run_in(tmp_path / "empty", commands, workspace, monkeypatch)
    assert_same_records(records("."), records(workspace))


def test_no_file_of_the_report_holds_an_absolute_path(measured, photos):
    workspace, home = measured
    (report,) = robench.report(root=workspace)
    texts = [path.read_text() for path in report.page.parent.glob("[!.]*")]
    texts += [
        b64decode(each).decode(errors="ignore") for each in re.findall(r"base64,([^\"]+)", report.page.read_text())
    ]
    assert len(texts) > 60 and "external/net.py" in report.page.read_text()
    for folder in (workspace, home, photos.parent):
        assert not any(folder.name in text for text in texts), folder


def test_the_committed_study_fetches_its_data_first(stand_ins, tmp_path, monkeypatch):
    with unpacked() as root:
        (stored_set,) = read_all_sets(workspace := Workspace.at(root))
        commands = Reproduction(workspace, stored_set.studies, PAPER.study_times).commands(stored_set.current)
        missing = missing_commands(query(stored_set, Choice()), counterparts, workspace)
    assert missing[0].startswith("robench train fdt-nano --budget 0.2 --tinted --data imagenette --recipe nano")
    assert re.match(r"robench audit .*--eps 1.5/255 --fast --limit 300 .*--model fdt-nano-b0.2-seed0", missing[-1])
    assert "fdt-nano-b0.5" not in missing[-1] and "tinted" not in missing[-1]
    assert "20 hours" in commands[0] and commands[1:] == ["robench data get imagenette", "robench study imagenette-64"]
    run_in(tmp_path / "empty", commands, tmp_path, monkeypatch)
    assert Path("reports/imagenette/index.html").exists()


def test_results_of_the_first_release_are_made_again(tmp_path, monkeypatch):
    shutil.copytree(REPOSITORY / "tests/formats/v1", "old")
    run_in(tmp_path / "empty", commands_on(robench.report(root="old")[0].page), tmp_path / "old", monkeypatch)
    assert {*robench.records()["condition"]} == {*robench.records(root=tmp_path / "old")["condition"]}


def test_a_study_of_ones_own_asks_for_its_files_and_not_for_its_weights(photos, tmp_path, monkeypatch):
    monkeypatch.setattr("robench.studies.jobs.Task.run", in_this_process)
    shutil.copytree(photos, "set")
    Path("tiny.toml").write_text(TINY_RECIPE)
    Path("s.toml").write_text('data = "set"\nrecipe = "tiny.toml"\nmodels = ["deit-nano"]\n[attack]\nattacks = "gn"')
    commands = commands_on(robench.study("s.toml", jobs=1).report)
    assert commands == ["# First put these here: s.toml tiny.toml set", "robench study s.toml"]
    run_in(tmp_path / "empty", commands, tmp_path, monkeypatch)
    assert_same_records(records("."), records(tmp_path))
