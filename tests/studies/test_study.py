import os
import shutil
import subprocess
import time
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest

import robench
from robench.core.condition import CORRUPTION_SUITE
from robench.core.workspace import Workspace
from robench.studies.jobs import Ledger
from robench.studies.plan import plan, shared_jobs
from robench.studies.run import slots
from robench.studies.study_file import read_study
from tests.helpers import assert_same_records, error_of, in_this_process, records, robench_cli

SMALL = """
data = "{data}"
recipe = "{recipe}"
{more}
[attack]
attacks = ["fgsm", "pgd"]
preset = "standard"

[[models]]
model = "fdt-nano"
budgets = 0.5
"""


def test_the_paper_is_72_trainings():
    chains = plan(Workspace.at(), read_study(Workspace.at(), "paper"), "imagenet100", "imagenet100")
    configurations = {chain.run.configuration: chain.run.tinted for chain in chains}
    assert (len(chains), len(configurations), sum(configurations.values())) == (72, 24, 10)
    assert {tuple(job.kind for job in chain.jobs) for chain in chains} == {("train", "attack", "corrupt")}


def test_a_dry_run_lists_estimates_and_writes_nothing(photos, recipe):
    Path("s.toml").write_text(SMALL.format(data=photos, recipe=recipe, more="seeds = [0, 1]"))
    output = robench_cli("study", "s.toml", "--dry-run").stdout
    assert "2 trainings and 2 measurements on photos" in output and output.count(" MB") == 5
    assert [path.name for path in Path().iterdir()] == ["s.toml"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("budgets", "budget", "Did you mean 'budgets'"),
        ('"pgd"', '"pdg"', "Did you mean 'pgd'"),
        ("fdt-nano", "deit-nano", "takes no --budget"),
        ("[attack]", "[attacks]", "Did you mean 'attack'"),
    ],
)
def test_mistakes_surface_before_anything_runs(photos, recipe, old, new, message):
    Path("s.toml").write_text(SMALL.format(data=photos, recipe=recipe, more="").replace(old, new))
    assert message in error_of("study", "s.toml")
    assert not Path("model_zoo").exists()


def test_a_study_goes_on_past_a_failure_and_skips_what_is_done(photos, recipe, monkeypatch, no_figures):
    broken = '[[models]]\nmodel = "absent.py:build"\npretrained = true\n'
    Path("s.toml").write_text(SMALL.format(data=photos, recipe=recipe, more="") + broken)
    robench_cli("study", "s.toml", "--jobs", "2", fails=True)
    status = robench_cli("study", "status").stdout
    assert "s: 3 done, 1 waiting, 1 failed" in status and "no Python file at absent.py" in status
    assert pd.read_csv("reports/photos/table5.csv")["mean"].notna().sum() == 3

    Path("s.toml").write_text(SMALL.format(data=photos, recipe=recipe, more=""))
    next(Path("reports/results").rglob("pgd-*.parquet")).unlink()
    monkeypatch.setattr("robench.studies.jobs.Task.run", in_this_process)
    rerun = robench_cli("study", "s.toml").stderr
    assert "attack-fdt-nano-b0.5-seed0: done" in rerun and "train-" not in rerun


def test_corrupting_together_gives_each_model_its_own_records(trained, recipe, monkeypatch, no_figures):
    monkeypatch.setattr("robench.studies.jobs.Task.run", in_this_process)
    Path("s.toml").write_text(
        f'recipe = "{recipe}"\nmodels = ["deit-nano", "fdt-nano"]\n'
        '[corrupt]\ncorruptions = ["fog", "snow", "contrast"]\nseverities = 2\ntogether = true\n'
    )
    assert "2 trainings and 2 measurements" in robench_cli("study", "s.toml", "--dry-run").stdout
    status = robench.study("s.toml", jobs=1)
    assert status.done and len(status.jobs) == 5 and status.report.is_file()
    assert "robench study s.toml" in status.report.read_text()
    together = records(".")
    shutil.rmtree("reports/results")
    for model in ("deit-nano", "fdt-nano"):
        robench_cli("evaluate", "--model", model)
        robench_cli("corrupt", "fog", "snow", "contrast", "--severity", "2", "--model", model)
    assert_same_records(together, records("."))


def test_the_imagenette_study_covers_six_configurations_with_three_seeds():
    study = read_study(Workspace.at(), "imagenette")
    chains = plan(Workspace.at(), study, "imagenette", "imagenette")
    kinds = Counter(job.kind for chain in chains for job in chain.jobs)
    assert kinds == {"train": 18, "attack": 18, "audit": 9}
    assert len({chain.recipe for chain in chains}) == 1
    shared = [each.job for each in shared_jobs(study, chains, "imagenette")]
    assert all(len(job.keywords["model"]) == 18 for job in shared)
    assert sorted(word for job in shared for word in job.keywords["corruptions"]) == sorted(CORRUPTION_SUITE)


def test_a_killed_job_does_not_look_like_a_running_one():
    ledger = Ledger(Path("study"))
    with ledger.lock("job"):
        ledger.write("job", "running")
        assert ledger.state("job") == "running"
    assert ledger.state("job") == "interrupted"


def test_there_is_one_job_for_each_gpu_named(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,5")
    monkeypatch.setenv("ROBENCH_CPUS", "16")
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    for device in (None, "auto", "cuda"):
        assert [slot["CUDA_VISIBLE_DEVICES"] for slot in slots(None, 72, device)] == ["2", "5"]
    assert [slot["CUDA_VISIBLE_DEVICES"] for slot in slots(4, 72, None)] == ["2", "5", "2", "5"]
    assert [len(slots(None, 72, device)) for device in ("cuda:1", "mps", "cpu")] == [1, 1, 16]


def wait_for(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.3)


@pytest.mark.slurm
@pytest.mark.parametrize(
    "interruption", [("scontrol", "requeue"), ("scancel", "--signal=USR2")], ids=["requeued", "warned"]
)
def test_slurm_gives_the_local_tables_although_a_job_is_requeued(photos, recipe, interruption):
    assert "127.0.0.1" in Path(os.environ["SLURM_CONF"]).read_text(), "start the test cluster with scripts/slurm"
    Path("s.toml").write_text(
        SMALL.format(data=photos, recipe=recipe, more="epochs = 60\n[corrupt]\ncorruptions = 'fog'\ntogether = true")
    )
    submit = ("study", "s.toml", "--slurm", "--gpus", "0", "--cpus", "1", "--partition", "local", "--root", "cluster")
    assert "Submitted 4 jobs" in robench_cli(*submit).stdout
    assert "Submitted 0 jobs" in robench_cli(*submit).stdout
    folder, training = Path("cluster/reports/studies/s"), "train-fdt-nano-b0.5-seed0"
    job = Ledger(folder).slurm_id(training)
    wait_for(lambda: list(Path("cluster").rglob("checkpoint.safetensors")))
    subprocess.run([*interruption, job], check=True)
    wait_for(lambda: subprocess.check_output(["squeue", "-h", "-j", job, "-o", "%T"], text=True).strip() == "PENDING")
    time.sleep(3)  # Slurm rejects a start within the second in which it revoked the job's credential
    subprocess.run(["scontrol", "update", f"JobId={job}", "StartTime=now"], check=True)  # or Slurm waits two minutes

    robench_cli(
        "study", "s.toml", "--jobs", str(os.cpu_count()), "--root", "local"
    )  # one thread a job, as on the cluster
    wait_for(lambda: not subprocess.check_output(["squeue", "-h"]))
    assert "s: 4 done\n" in robench_cli("study", "status", "--root", "cluster").stdout
    log = Ledger(folder).log(training).read_text()
    assert log.count("$ robench") == 2 and log.count("epochs 1 to 60") == 1
    for number in range(1, 9):
        name = f"reports/photos/table{number}.csv"
        assert Path("cluster", name).read_text() == Path("local", name).read_text()
