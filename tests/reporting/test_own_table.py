import io
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from click.testing import CliRunner
from PIL import Image
from scipy import stats

import robench
from robench.attacks.conditions import attack_conditions
from robench.cli import main
from robench.core.condition import CLEAN, FAMILIES, SEVERITIES, Condition
from tests.helpers import (
    attack_condition,
    corruption_condition,
    error_of,
    first_right,
    json_of,
    robench_cli,
    run_info,
    store_result,
)
from tests.test_manual import blocks

NETS = """
from torch import nn
def build(): return nn.Sequential(nn.Flatten(), nn.Linear(3072, 6))
"""


def store_seeds(model, condition, counts, **options):
    for seed, count in enumerate(counts):
        store_result(".", run_info(model, seed=seed), condition, first_right(count), **options)


def test_the_documented_commands_make_the_table(short_autoattack, no_figures):
    images = np.random.default_rng(0).integers(0, 256, (6, 32, 32, 3), np.uint8)
    for label, image in enumerate(images):
        Path(f"photos/class_{label}").mkdir(parents=True)
        Image.fromarray(image).save(f"photos/class_{label}/image.png")
    Path("net.py").write_text(NETS)
    exec(NETS, factories := {})
    pixels = (torch.tensor(images).permute(0, 3, 1, 2) / 255 - 0.5) / 0.25
    for name in ("baseline", "ours"):
        for seed in range(3):  # each learns some of the images, by a thin margin
            torch.manual_seed(seed)
            network, count = factories["build"](), 2 + seed + (name == "ours")
            optimizer = torch.optim.SGD(network.parameters(), 0.001)
            while (network(pixels[:count]).argmax(dim=1) != torch.arange(count)).any():
                torch.nn.functional.cross_entropy(network(pixels[:count]), torch.arange(count)).backward()
                optimizer.step(), optimizer.zero_grad()
            torch.save(network.state_dict(), f"{name}{seed}.pt")
    first, to_latex, *others = (block.strip().splitlines() for block in blocks("docs/tutorial.md", "sh"))
    assert len(first) <= 8
    for line in (*first, *to_latex):
        command, _, target = line.partition(" > ")
        output = robench_cli(*shlex.split(command)[1:]).stdout
    Path(target).write_text(output)
    cells = robench.table(condition=["clean", "pgd", "corruptions", "worst_case"])
    assert cells["seeds"].tolist() == [3] * 8
    clean = robench.records(condition="clean").query("kind == 'clean'").groupby("model")["correct"].mean() * 100
    assert f"{clean.filter(like='ours').mean():.1f}" in re.search("ours &[^&]*", output)[0]
    if shutil.which("pdflatex"):
        document = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}\input{table}\end{document}"
        subprocess.run(["pdflatex", "-halt-on-error", "-jobname=paper", document], check=True, capture_output=True)

    for line in (line for block in others for line in block):
        assert CliRunner().invoke(main, shlex.split(line)[1:], input="y", catch_exceptions=False).exit_code == 0, line
    curve = pd.read_csv("reports/photos/sweep.csv")
    assert (255 * curve["eps"]).round().tolist() == [0, 2, 4, 8]
    assert curve["mean"].tolist()[1:] == pytest.approx(robench.table("ours", "pgd")["mean"].tolist(), abs=1e-3)


def test_cells_and_marks_agree_with_scipy():
    counts = {"base": [50, 52, 51], "better": [80, 82, 84], "lucky": [50, 99, 60]}
    for model, own in counts.items():
        store_seeds(model, CLEAN, own)
    cells = robench.table(list(counts)).set_index("model")
    for model, own in counts.items():
        assert cells.loc[model, ["mean", "std"]].tolist() == pytest.approx([np.mean(own), np.std(own, ddof=1)])
    welch = [stats.ttest_ind(counts[name], counts["base"], equal_var=False).pvalue for name in ("better", "lucky")]
    assert cells["seeds_p"].tolist()[1:] == pytest.approx([2 * welch[0], welch[1]])
    assert cells.loc["lucky", "images_p"] < 0.05 and cells["significant"].tolist() == [None, True, False]
    text = robench_cli("table", "--baseline", "base", "--format", "md").stdout
    assert "**82.0** ± 2.00 *" in text and "69.7 ± 25.89 |" in text and re.search(r"Images +\| +100", text)
    assert r"$\mathbf{82.0}${\scriptsize$\pm2.00$}{*}" in robench.table(format="tex")
    assert robench.table(baseline="better")["difference"][0] == pytest.approx(-31)


def test_conditions_families_and_data_sets_make_columns():
    for index, name in enumerate(FAMILIES["noise"]):
        for level in SEVERITIES:
            store_seeds("net", corruption_condition(name, level), [10 * index + level])
    store_seeds("net", corruption_condition("fog", 3), [33])
    for levels, count in ((2, 60), (4, 40)):
        store_seeds("net", attack_conditions("pgd", "standard", levels / 255, None)[0], [count])
    store_seeds("net", CLEAN, [90])
    store_seeds("net", CLEAN, [70], data="shifted")
    asked = ["clean", "noise", "noise:5", "shot_noise", "fog", "pgd:4/255", "pgd"]
    frame = pd.read_csv(io.StringIO(robench.table("net", asked, ["shifted", "set"], format="csv")))
    assert list(zip(frame["data"], frame["column"], frame["mean"], strict=True)) == [
        ("shifted", "Clean", 70),
        *[("set", "Clean", 90), ("set", "Noise", 13), ("set", "Noise, severity 5", 15), ("set", "shot_noise", 23)],
        *[("set", "fog 3", 33), ("set", "pgd (eps=4/255)", 40), ("set", "pgd (eps=2/255)", 60)],
    ]
    assert "not measured" in error_of("table", "--condition", "corruptions")
    assert "pgd" in error_of("table", "--condition", "pgd:8/255")


def test_a_column_never_mixes_images_or_settings():
    store_seeds("one", attack_condition("pgd"), [10], images="these")
    store_result(".", run_info("two"), attack_condition("pgd"), first_right(20, 50), images="those")
    assert "cannot be paired" in error_of("table")
    store_seeds("two", attack_condition("pgd", steps=3), [30], images="these")
    assert "images or settings" in error_of("table")
    store_seeds("two", CLEAN, [40], images="these")
    result = robench_cli("table", "--condition", "clean", "--format", "csv")
    assert pd.read_csv(io.StringIO(result.stdout))["mean"].count() == 1 and "one under Clean" in result.stderr


def test_a_flagged_cell_cannot_win_and_names_stay_text():
    store_seeds("a_b&c", attack_condition("pgd"), [10])
    store_seeds("honest", attack_condition("pgd"), [20])
    store_seeds("masked", attack_condition("pgd"), [90])
    store_seeds("masked", Condition("audit", "worst_case", changes="linf 4/255"), [5], flags=["zero gradients"])
    assert robench.table(condition="pgd")["best"].tolist() == [False, True, False]
    assert r"a\_b\&c" in (text := robench.table(condition="pgd", format="tex")) and "zero gradients" in text


def test_results_are_listed_and_deleted_only_as_asked():
    for model in ("one", "two"):
        store_seeds(model, CLEAN, [1, 2], image=[f"{'ab'[index % 2]}/{index}" for index in range(100)])
        store_seeds(model, corruption_condition("fog", 3), [3, 4])
    assert [row["correct"] for row in json_of("results", "list", "--model", "two", "--condition", "weather")] == [3, 4]
    (shown,) = json_of("results", "show", "--model", "one-seed0", "--condition", "clean")
    assert [(row["class"], row["n"], row["accuracy"]) for row in shown["per_class"]] == [("a", 50, 2), ("b", 50, 0)]
    removal = ["results", "rm", "--model", "one", "--condition", "fog:3"]
    for answer, left in (("", 8), ("n", 8), ("y", 6)):
        assert "one-seed1" in CliRunner().invoke(main, removal, input=answer).stdout
        assert len(json_of("results", "list")) == left
    assert "Did you mean 'two'" in error_of("results", "rm", "--model", "twoo", "--yes")
    robench_cli("results", "rm", shown["key"], "--yes")
    assert len(json_of("results", "list")) == 5
