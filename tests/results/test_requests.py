"""What is stored says what robench was asked, and nothing of the program that asked."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import robench
from tests.helpers import REPOSITORY, json_of, labelled_by, robench_cli, small_cnn

TOKEN = "hunter2-token"
ARGUMENTS = f"robench train --data {TOKEN} --plugin {TOKEN}.py --init {TOKEN}.pt --recipe {TOKEN}"
pytestmark = pytest.mark.usefixtures("no_figures", "own_registries")


def holding_the_token():
    return sorted(path.name for path in Path().rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes())


def interrupted_attack():
    def stop(model, images, labels, eps):
        if len(images) == 3:  # the second batch
            raise KeyboardInterrupt
        return images

    robench.register_attack("stop", stop, eps=0.1)
    with pytest.raises(KeyboardInterrupt):
        robench.attack("deit-nano", attacks="stop", batch_size=8, root=".")
    assert list(Path().rglob("*.piece"))


def test_no_file_holds_the_arguments_of_the_process(trained, recipe, monkeypatch):
    monkeypatch.setattr(sys, "argv", ARGUMENTS.split())
    robench.train("deit-nano", recipe=recipe, epochs=1, overwrite=True)
    robench_cli("data", "build", "corrupted", "--corruption", "fog", "--severity", 1, "--limit", 4, "--workers", 0)
    interrupted_attack()
    robench_cli("models", "--cards")
    robench_cli("report")
    assert holding_the_token() == []


def test_a_call_from_python_is_shown_as_its_command(trained):
    bounds = (eps for eps in (np.float64(0.25), "2/255"))
    robench.attack(["deit-nano", "fdt-nano"], attacks=iter(["fgsm"]), eps=bounds, limit=4, std=(1, 0.5, 1), root=".")
    assert {row["command"] for row in json_of("results", "list", "--model", "fdt-nano", "--condition", "fgsm")} == {
        "robench attack fgsm --eps 0.25 --eps 2/255 --limit 4 --model fdt-nano-b0.5-seed0 --std 1,0.5,1 --data photos"
    }


def test_an_object_is_not_stored_and_has_no_command(trained):
    class Client(torch.nn.Sequential):
        def __repr__(self):
            return TOKEN

    robench.attack("deit-nano", attacks="fgsm", transfer_from=Client(small_cnn()), limit=4, root=".")
    robench.evaluate(small_cnn(), labelled_by(small_cnn()), root=".")
    rows = json_of("results", "list", "--condition", "fgsm") + json_of("results", "list", "--model", "Sequential")
    assert [row["command"] for row in rows] == ["", ""]
    pages = "".join(each.page.read_text() for each in robench.report())
    assert "--transfer-from was an object" in pages and "its model was passed from Python" in pages
    assert holding_the_token() == []


def add_arguments(pattern):
    """To the files that match, as earlier releases stored them."""

    def as_then(text):
        content = json.loads(text)
        for part in (content, content["provenance"]):
            part.pop("request", None)
        content["provenance"]["command"] = ARGUMENTS
        return json.dumps(content, indent=1)

    for path in Path().glob(pattern):
        if path.suffix == ".json":
            path.write_text(as_then(path.read_text()))
        elif path.suffix == ".safetensors":
            with safe_open(path, "np") as file:
                description = as_then(file.metadata()["robench"])
            save_file({name: value.clone() for name, value in load_file(path).items()}, path, {"robench": description})
        else:
            table = pq.ParquetFile(path).read()
            attributes = as_then(table.schema.metadata[b"PANDAS_ATTRS"])
            pq.write_table(table.replace_schema_metadata({"PANDAS_ATTRS": attributes}), path)


def test_arguments_that_are_stored_are_never_shown_and_the_changelogs_command_removes_them(trained):
    robench_cli("data", "build", "corrupted", "--corruption", "fog", "--severity", 1, "--limit", 4, "--workers", 0)
    add_arguments("model_zoo/runs/*/*/*.safetensors")
    add_arguments("datasets/*/manifest.json")
    robench_cli("evaluate", "--model", "deit-nano", "--model", "fdt-nano")
    robench_cli("evaluate", "--model", "deit-nano", "--fresh")
    robench_cli("corrupt", "--all", "--model", "deit-nano", "--data", "photos-c")
    interrupted_attack()
    for suffix in ("parquet", "outdated", "piece"):
        add_arguments(f"reports/results/**/*.{suffix}")
    stored, table = holding_the_token(), robench.table(format="csv")
    assert {Path(name).suffix for name in stored} == {".parquet", ".outdated", ".piece", ".safetensors", ".json"}

    commands = ("results list --json", "results show", "results show --json", "report", "models", "models --cards")
    assert not any(TOKEN in robench_cli(*command.split()).output for command in commands)
    assert holding_the_token() == stored

    assert "robench results scrub" in (REPOSITORY / "CHANGELOG.md").read_text()
    assert f"Rewrote {len(stored)} files" in robench_cli("results", "scrub").stdout
    assert holding_the_token() == [] and robench.table(format="csv") == table
    assert "2 of 2 results are stored" in robench_cli("evaluate", "--model", "deit-nano", "--model", "fdt-nano").stderr
    assert "Rewrote 0 files" in robench_cli("results", "scrub").stdout


def test_results_of_the_first_release_have_commands(tmp_path):
    shutil.copytree(REPOSITORY / "tests/formats/v1", tmp_path, dirs_exist_ok=True)
    (row,) = json_of("results", "list", "--condition", "fgsm")
    assert row["command"].startswith("robench attack fgsm ")
    assert json_of(*row["command"].split()[1:])[-1]["key"] == row["key"]
