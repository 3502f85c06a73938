"""scripts/gpu-check, with made-up parts in place of a GPU's."""

import json
import sys
from pathlib import Path

import pytest

from benchmarks.gpu_check import ROOT, Refusal, kit, run, table
from benchmarks.gpu_check.parts import Part

MACHINE = {"gpu": "Test card", "torch": "2.11", "cuda": "13.0", "cpu": "16 cores"}
PART = """
import json, sys, time
with open(sys.argv[sys.argv.index("--figures") + 1], "a") as file:
    print(json.dumps({"name": sys.argv[1]}), file=file)
if sys.argv[1] == "fails":
    sys.exit(f"see {sys.prefix}/lib")
time.sleep(60 * (sys.argv[1] == "hangs"))
"""


@pytest.fixture
def run_parts(monkeypatch, tmp_path):
    Path("made_up_part.py").write_text(PART)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(run, "_describe_machine", lambda _: MACHINE)

    def run_named(*names, seconds=60):
        parts = [Part(name, "", ("made_up_part", name), needs="yardsticks" * (name == "lacks")) for name in names]
        return run.run_parts(parts, run.Settings(None, tmp_path, False, seconds), Path("out.json"))

    return run_named


def test_a_part_that_fails_or_hangs_keeps_its_figures_and_stops_no_other(run_parts):
    assert not run_parts("fails", "hangs", "lacks", "works", seconds=3)
    assert run_parts("later")
    parts = json.loads(Path("out.json").read_text())["parts"]
    assert [each["status"] for each in parts.values()] == ["failed", "timed out", "skipped", "passed", "passed"]
    assert parts["hangs"]["figures"] == [{"name": "hangs"}]
    (message,) = parts["fails"]["output"]
    assert message.startswith("see ") and sys.prefix not in message


@pytest.mark.parametrize("content", ["my notes", json.dumps({"format": 1, "machine": {}, "small": False})])
def test_a_file_of_another_origin_is_not_overwritten(run_parts, content):
    Path("out.json").write_text(content)
    with pytest.raises(Refusal, match=r"out\.json"):
        run_parts("works")
    assert Path("out.json").read_text() == content


def test_a_folder_that_is_no_kit_is_not_packed_into():
    Path("mine/tests").mkdir(parents=True)
    with pytest.raises(Refusal, match="is no kit"):
        kit.pack(Path("mine"), Path("shared"), "3.12")


def test_a_kit_for_another_python_is_refused():
    Path(kit.MARKER).write_text('{"python": "3.0"}')
    with pytest.raises(Refusal, match="Pack it with --python 3"):
        kit.find_kit(Path())


def test_the_manuals_gpu_table_is_made_from_the_kept_figures():
    kept = run.read_record(table.KEPT) if table.KEPT.exists() else None
    assert table.BLOCK.search((ROOT / "docs/benchmarks.md").read_text())[0] == table.table(kept)


def test_the_table_names_the_card_each_miss_and_each_part_that_failed():
    def raced(status, name, ratio):
        return {"status": status, "figures": [{"name": name, "ratio": ratio, "low": 1, "high": 99, "rounds": 3}]}

    parts = {
        "inference": raced("passed", "FDT-S inference, batch 256, fp32", 1.2),
        "corruptions": raced("passed", "75 corruption cells", 60),
        "audit": raced("failed", "Default audit of deit-nano", 7.5),
    }
    text = table.table({"machine": MACHINE, "parts": parts})
    assert "Test card" in text and "| 1.2 (1 to 99, 3 rounds) | 1.25, missed |" in text and "rounds) | 50 |" in text
    assert "| Failed | 1 |" in text and "7.5" not in text and "Not run: `correctness`, `commands`, " in text


@pytest.mark.parametrize(("gpu", "small"), [("CUDA stand-in", False), ("Test card", True)])
def test_a_rehearsal_makes_no_table(gpu, small):
    Path("out.json").write_text(json.dumps({"format": 1, "machine": {"gpu": gpu}, "small": small}))
    with pytest.raises(Refusal, match="rehearsal"):
        table.write_table(Path("out.json"))
