"""tests/formats/v1 is a workspace as the first release wrote it. Every later release must open it, unchanged."""

import json
import shutil
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import pandas as pd
import pytest
from safetensors.torch import load_file

import robench
from robench.results.metadata import Sample
from robench.results.store import read_result
from tests.helpers import REPOSITORY, error_of, json_of, records, robench_cli

RUN = "fdt-nano-b0.5-seed0"


@pytest.fixture(autouse=True)
def workspace(tmp_path):
    shutil.copytree(REPOSITORY / "tests/formats/v1", tmp_path, dirs_exist_ok=True)


def test_weights_give_the_predictions_that_were_stored():
    (stored,) = records(".", "clean-" + "[0-9a-f]" * 16).values()
    robench.evaluate(f"model_zoo/runs/shapes/{RUN}", "datasets/shapes", root="fresh")
    (fresh,) = records("fresh").values()
    pd.testing.assert_frame_equal(fresh.drop(columns=["class", "label_rank"]), stored, rtol=1e-4)


def test_results_are_found_again_and_reported():
    before = records(".")
    json_of("attack", "fgsm", "--model", RUN)
    json_of("corrupt", "pixelate", "--severity", "5", "--model", RUN)
    assert records(".").keys() == before.keys()
    robench_cli("report")
    listed = pd.read_csv("reports/shapes/results.csv").set_index("key")
    assert listed["correct"].to_dict() == {
        Path(name).stem[-16:]: rows["correct"].sum() for name, rows in before.items()
    }
    assert len(pd.read_csv("reports/shapes/training.csv")) == 2


def test_every_stored_result_has_the_key_in_its_name():
    paths = list(Path("reports/results").rglob("*.parquet"))
    assert len(paths) == 5
    assert [read_result(path).identity.key for path in paths] == [path.stem[-16:] for path in paths]


def test_a_new_field_moves_no_key_and_a_new_version_does():
    @dataclass(frozen=True)
    class Wider(Sample):
        licence: str = "none"

    identity = read_result(next(Path("reports/results").rglob("fgsm-*.parquet"))).identity
    assert replace(identity, sample=Wider(**asdict(identity.sample))).key == "b1961b1cbaeeba7a"
    assert replace(identity, condition=replace(identity.condition, version=2)).key != identity.key


def test_an_unfinished_run_resumes():
    checkpoint = json.loads(Path("interrupted.json").read_text())
    assert "epochs 2 to 2" in robench_cli("train", "fdt-nano", "--seed", "1", "--recipe", "recipe.toml").stderr
    metrics = pd.read_csv("model_zoo/runs/shapes/fdt-nano-b0.5-seed1/metrics.csv")
    assert metrics["loss"].tolist() == pytest.approx(checkpoint["unbroken_losses"], rel=1e-3)


def test_built_sets_saved_images_and_studies_open():
    assert json_of("corrupt", "--all", "--model", RUN, "--data", "shapes-c")[0]["n"] == 2
    assert "total" in robench_cli("data", "check", "tinted-shapes").stdout
    assert load_file(next(Path("adversarial").rglob("*.safetensors")))["images"].shape == (2, 3, 8, 8)
    assert "study: 3 done" in robench_cli("study", "status").stdout
    assert "0 trainings and 2 measurements" in robench_cli("study", "study.toml", "--dry-run").stdout


@pytest.mark.parametrize(
    ("file", "command"),
    [
        ("datasets/registry.json", ("data", "list")),
        ("datasets/shapes-c/manifest.json", ("data", "check", "shapes-c")),
        ("reports/studies/study/study.json", ("study", "status")),
    ],
)
def test_a_newer_format_is_refused(file, command):
    Path(file).write_text(Path(file).read_text().replace('"format": 1', '"format": 2'))
    assert "Upgrade robench" in error_of(*command)


FILE = {"role": "weights", "place": "absent.onnx", "digest": ""}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"inputs": [FILE], "flags": ["non-finite logits"]}, "log-probabilities"),
        ({"inputs": [FILE], "size": [784, 1]}, "one pixel wide"),
        ({"mean": [0.408, 0.459, 0.482]}, "reads BGR"),
        ({"name": "square", "model_fingerprint": {"circumstances": "", "responses": [7.3, 0, 0]}}, "too coarse"),
    ],
)
def test_a_result_that_a_misread_model_made_wrong_is_left_out(changes, cause):
    (path,) = Path("reports/results").rglob("fgsm-*.parquet")
    rows = pd.read_parquet(path)
    identity = rows.attrs["identity"]
    for key, value in changes.items():
        holder = next((each for each in (identity["preprocessing"], identity["condition"]) if key in each), rows.attrs)
        holder[key] = value
    rows.to_parquet(path)
    assert cause in " ".join(robench.report()[0].notes)
