import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

import robench
from robench import RobenchError
from robench.cli import main
from robench.core.commands import with_flags
from tests.helpers import REPOSITORY, error_of, small_cnn
from tests.surface import commands


def test_a_loaded_model_predicts_what_was_stored_and_is_the_same_model(trained, photos):
    model, stored = robench.load_model("fdt-nano"), robench.records("fdt-nano")
    images = torch.stack([model.transform(Image.open(photos / "val" / name)) for name in stored["image"]])
    torch.testing.assert_close(model(images).softmax(1).amax(1), torch.tensor(stored["confidence"].to_numpy()))
    assert (model.name, model.classes) == ("fdt-nano-b0.5-seed0", ("ant", "bee", "cat", "dog"))
    assert robench.evaluate(model, root=".")["key"][0] == stored["key"][0]


def test_a_loaded_model_that_is_edited_gets_no_old_result(trained):
    model = robench.load_model("deit-nano")
    model.network.head.bias.data[2] = 1000
    row = robench.evaluate(model, root=".").iloc[0]
    assert (row["model"], row["correct"]) == ("deit-nano-seed0 (changed)", 3)


def test_load_model_wants_one_model(trained, recipe):
    robench.train("deit-nano", seed=1, recipe=recipe, epochs=1)
    with pytest.raises(RobenchError, match="could be deit-nano-seed0, deit-nano-seed1"):
        robench.load_model("deit-nano")
    assert robench.load_model("deit-nano", seed=1).name == "deit-nano-seed1"


def test_records_add_up_to_the_summaries_and_the_report(trained):
    summary = robench.corrupt(["deit-nano", "fdt-nano"], corruptions="fog", severities=[1, 3], root=".")
    robench.evaluate("deit-nano", limit=4, root=".")
    rows = robench.records()
    assert rows.groupby("key")["correct"].sum()[summary["key"]].tolist() == summary["correct"].tolist()
    assert (~rows["in_tables"]).sum() == 4
    narrowed = robench.records("fdt-nano", "photos", "fog:3")
    assert len(narrowed) == 11 and set(narrowed["severity"]) == {3}
    (report,) = robench.report()
    cell = report.tables["table7"].query("corruption == 'fog' and severity == '3' and column == 'FDT-nano 0.5'")
    assert cell["mean"].item() == pytest.approx(100 * narrowed["correct"].mean()) and report.page.is_file()
    with pytest.raises(RobenchError, match="Did you mean 'fog'"):
        robench.records(condition="fogg")


def test_results_are_read_without_torch(trained):
    script = "import robench, sys; robench.report, robench.compare, robench.records(); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_a_mistake_names_the_keyword_in_python_and_the_flag_in_a_shell(photos):
    with pytest.raises(RobenchError, match=r"^`crop_pct=` is a fraction"):
        robench.evaluate(small_cnn(), photos, crop_pct=87.5)
    Path("net.py").write_text("from tests.helpers import small_cnn")
    assert error_of("evaluate", "--model", "net.py:small_cnn", "--data", photos, "--crop-pct", 87.5).startswith(
        "--crop-pct is"
    )


def test_the_library_names_no_flag_and_only_keywords_that_have_one():
    flags = {flag for parameters in commands(main).values() for names in parameters for flag in names.split("/")}
    for path in set(REPOSITORY.glob("robench/**/*.py")) - set(REPOSITORY.glob("robench/cli/*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Raise) or (
                isinstance(node, ast.Call) and ast.unparse(node.func).startswith("log.")
            ):
                assert "--" not in (text := ast.unparse(node)), path
                assert set(re.findall(r"--[a-z-]+", with_flags(text))) <= flags, text
