"""The main commands on FDT-S at 224 px, as a user runs them, and then the CPU's scores on the same weights."""

import math
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import pandas as pd

import robench
from benchmarks.gpu_check.kit import PHOTOS
from benchmarks.timing import add_figure
from robench.core.workspace import Workspace
from robench.data.named_sets import open_data

TRAINED_IMAGES = 40_000
"""In all epochs together. That is a minute or two on a recent card, and enough to leave chance behind."""
ATTACKED, CORRUPTED, COMPARED = 64, 500, 20
WITHOUT_RANDOM_START = ["fgsm", "bim", "mifgsm"]
MOST_DIFFERING = 0.1
"""Of the predictions. A gate that rounding flips changes an attack's whole path, so a few may differ."""
SMALL_RECIPE = 'extends = "paper"\nimg_size = 32\nbatch_size = 128\nrepeated_augmentation = 1\n'


@click.command()
@click.option("--figures", type=click.Path(path_type=Path), required=True)
@click.option("--shared", type=click.Path(path_type=Path), required=True)
@click.option("--small", is_flag=True)
def main(figures: Path, shared: Path, small: bool) -> None:
    data = str(shared / PHOTOS) if (shared / PHOTOS).is_dir() else "demo"
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, "gpu")

        def run(line: str, work: str, *more: object) -> None:
            started = time.monotonic()
            arguments = [*line.split(), *more, "--data", data, "--root", root]
            subprocess.run([sys.executable, "-m", "robench", *map(str, arguments)], check=True)
            add_figure(figures, f"robench {line}", work=work, seconds=time.monotonic() - started)

        dataset = open_data(data, Workspace.at(root))
        images = len(dataset.split("train"))
        epochs, recipe = math.ceil(TRAINED_IMAGES / images), "paper"
        attacked, corrupted, compared = ATTACKED, min(CORRUPTED, len(dataset.split("val"))), COMPARED
        if small:
            epochs, recipe, attacked, corrupted, compared = 1, Path(scratch, "small.toml"), 4, 4, 4
            recipe.write_text(SMALL_RECIPE)
        training = ("--recipe", recipe, "--epochs", epochs, "--device", "cuda")
        run("train fdt-s --budget 0.5", f"{epochs} epochs of {images:,} images", *training)
        run("attack --all --model fdt-s", f"{attacked} images", "--limit", attacked, "--device", "cuda")
        run("corrupt --all --model fdt-s", f"{corrupted} images", "--limit", corrupted, "--device", "cuda")
        run("report", "")
        if absent := [number for number in (1, 2, 3, 4, 5, 7) if not list(root.glob(f"reports/*/table{number}.csv"))]:
            sys.exit(f"The report lacks the tables {absent}.")  # 6 and 8 need a tinted run

        cpu, cuda = (_scores(root, Path(scratch, f"on {device}"), data, compared, device) for device in ("cpu", "cuda"))
    for kind, differs in (cpu["prediction"] != cuda["prediction"]).groupby("kind"):
        print(f"{kind}: {differs.sum()} of {len(differs)} predictions differ from the CPU's")
        add_figure(figures, f"Predictions unlike the CPU's, {kind}", differing=int(differs.sum()), of=len(differs))
    if (cpu["prediction"] != cuda["prediction"]).groupby("kind").mean().max() > MOST_DIFFERING:
        sys.exit("The GPU and the CPU disagree.")


def _scores(trained: Path, root: Path, data: str, limit: int, device: str) -> pd.DataFrame:
    shutil.copytree(trained / "model_zoo", root / "model_zoo")
    options = {"limit": limit, "device": device, "root": root}
    robench.attack("fdt-s", data, WITHOUT_RANDOM_START, **options)
    robench.corrupt("fdt-s", data, severities=3, **options)
    rows = robench.records(root=root).fillna({"severity": -1})
    return rows.set_index(["kind", "condition", "severity", "image"]).sort_index()


if __name__ == "__main__":
    main()
