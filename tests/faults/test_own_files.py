"""robench removes nothing that it was not asked to, and what it makes for sharing says nothing of the machine."""

from pathlib import Path

import pytest
import torch

import robench
from robench.core.errors import RobenchError
from tests.faults.colours import Function, channel_logits, swatch_tensors, swatches
from tests.faults.test_identity import RIGHT, linear, write_factory
from tests.helpers import robench_cli

USER = "quillfeather"


def contents(folder):
    return {path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.usefixtures("no_figures")
def test_a_report_keeps_foreign_and_edited_files_and_replaces_its_own():
    robench.evaluate(Function(channel_logits), swatches(), root=".")
    Path("reports/set").mkdir()
    for name in ("table3.tex", "index.html", "leaderboard.csv"):
        Path("reports/set", name).write_text(f"my {name}")
    robench.report()
    for round_ in range(2):
        Path("reports/set/leaderboard.md").write_text(f"my edit {round_}")
        robench.report()
    mine = {b"my table3.tex", b"my index.html", b"my leaderboard.csv", b"my edit 0", b"my edit 1"}
    assert mine <= contents("reports/set")
    kept = contents("reports/set/kept")
    robench.evaluate(Function(channel_logits), "set", name="second", root=".")
    robench.report()
    assert contents("reports/set/kept") == kept and "second" in Path("reports/set/leaderboard.md").read_text()


def test_cards_and_pictures_keep_what_was_edited(trained):
    commands = ("models", "--cards"), ("visualize", "fixations", "--model", "fdt-nano", "--count", 1)
    for command in commands:
        robench_cli(*command)
    edited = [next(Path("model_zoo/cards").rglob("*.md")), next(Path("reports/visualizations").rglob("*.png"))]
    for path in edited:
        path.write_text(f"my {path.name}")
    for command in commands:
        robench_cli(*command)
    assert {f"my {path.name}".encode() for path in edited} <= contents(".")


@pytest.mark.parametrize(
    ("arguments", "gone"),
    [
        (["--model", "net-b0.5"], {("net-b0.5", "set"), ("net-b0.5", "set-c")}),
        (["--data", "set-c"], {(name, "set-c") for name in ("net", "net-b0.5", "net-seed1")}),
        (["--model", "net-seed1", "--data", "set"], {("net-seed1", "set")}),
        (["--model", "net", "--data", "set"], {("net", "set")}),
    ],
)
def test_rm_takes_what_is_named_and_no_more(arguments, gone):
    stored = {(name, data) for name in ("net", "net-b0.5", "net-seed1") for data in ("set", "set-c")}
    for name, data in sorted(stored):
        robench.evaluate(Function(channel_logits), swatches(data), name=name, root=".")
    robench_cli("results", "rm", *arguments, "--yes")
    assert {(path.parent.name, path.parents[1].name) for path in Path().rglob("*.parquet")} == stored - gone


@pytest.mark.parametrize(
    ("measure", "options"),
    [
        ("attack", {"attacks": "pgd"}),
        ("corrupt", {"corruptions": "contrast"}),
        ("radius", {}),
        ("audit", {"fast": True}),
    ],
)
@pytest.mark.usefixtures("short_autoattack")
def test_a_fresh_run_that_fails_leaves_the_stored_results(measure, options):
    calls, fails_at = [], [None]

    def model(images):
        calls.append(1)
        if len(calls) == fails_at[0]:
            raise RuntimeError("the card fell over")
        return channel_logits(images)

    def run(**more):
        calls.clear()
        return getattr(robench, measure)(Function(model), swatch_tensors(6, 4, 8), root=".", **options, **more)

    first = run()
    before = robench.records()
    fails_at[0] = len(calls) - 2
    with pytest.raises(RobenchError, match="fell over"):
        run(fresh=True)
    fails_at[0] = None
    assert robench.records().equals(before) and run()["accuracy"].equals(first["accuracy"])


def test_nothing_but_the_private_folder_names_the_user(monkeypatch, recipe):
    home = Path("home", USER).absolute()
    factory, data = write_factory(home / "code", RIGHT), home / "photos"
    swatches(data / "train", each=4), swatches(data / "val", size=(40, 40))
    torch.save(linear(RIGHT).state_dict(), home / "best.pt")
    (home / "dim.py").write_text("import robench\nrobench.register_corruption('dimmed', lambda x, s, g: x // 2)")
    (home / "tiny.toml").write_text(recipe.read_text())
    (home / "paper").mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(home / "paper")
    model = ("--model", f"{factory}@{home}/best.pt", "--input-size", 32)
    for command in (
        ("data", "add", "photos", data),
        ("data", "use", "photos"),
        ("models", "add", "saved", factory, "--checkpoint", f"../../{USER}/best.pt", "--input-size", 32),
        ("train", factory, "--name", "trained", f"--recipe={home}/tiny.toml", "--epochs", 1),
        ("attack", "fgsm", *model, "--save", home / "paper/saved-images"),
        ("attack", "fgsm", "--model", "saved", "--model", "trained", "--transfer-from", factory),
        ("corrupt", "dimmed", "--severity", 1, *model, "--plugin", home / "dim.py"),
        ("data", "build", "tinted"),
        ("models", "--cards"),
        ("report",),
    ):
        robench_cli(*command)
    Path("table.tex").write_text(robench.table(format="tex"))
    files = [path for path in Path().rglob("*") if path.is_file() and ".robench" not in path.parts]
    assert {".parquet", ".safetensors", ".html", ".md", ".json", ".csv"} <= {path.suffix for path in files}
    assert [str(path) for path in files if USER.encode() in str(path).encode() + path.read_bytes()] == []
    assert Path(".robench/.gitignore").read_text() == "*\n"
    assert robench.evaluate("saved")["accuracy"][0] == 100
