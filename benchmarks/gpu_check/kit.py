"""A folder with all that a GPU node without a network lacks: robench, a few small packages, yardsticks and photos.

The node brings torch, torchvision, timm, pandas, pyarrow, matplotlib, SciPy, scikit-image, OpenCV, numba and pytest.
"""

import csv
import json
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from benchmarks.gpu_check import ROOT, Refusal

MARKER = "gpu-kit.json"
MOST_BYTES = 40 * 2**20
SOURCE = (
    "robench",
    "benchmarks",
    "tests",
    "scripts",
    "model_zoo/recipes",
    "model_zoo/studies",
    "pyproject.toml",
    "LICENSE",
)
WITHOUT_DEPENDENCIES = ("torchattacks", "pyautoattack", "imagecorruptions-imaug", "pytest-xdist", "execnet")
"""Theirs are large, and on the node."""
WITH_DEPENDENCIES = ("click", "hypothesis", "pydantic", "submitit")
NOT_NEEDED = ("bin", "robustbench", "pyautoattack/examples")
PLATFORMS = ("manylinux2014_x86_64", "manylinux_2_28_x86_64")
YARDSTICKS = ("cifar_resnet2b", "mnist_cnn_a_adv", "mnist_trades")
RESNET = ("resnets.py", "weights/cifar_resnet20_adv.safetensors")  # a yardstick that models.csv does not list
PHOTOS = "data/imagenette2-160"
PHOTOS_PER_CLASS = {"train": 103, "val": 30}


def find_kit(named: Path | None) -> Path | None:
    """The one that is named, or that this code is in, or that lies in its clone. It must suit this Python."""
    if named and not (named / MARKER).is_file():
        raise Refusal(f"{named} is no kit. Make one with --pack.")
    markers = [named / MARKER] if named else [*ROOT.glob(MARKER), *sorted(ROOT.glob(f"*/{MARKER}"))]
    here = "{}.{}".format(*sys.version_info)
    for marker in markers:
        if (packed_for := json.loads(marker.read_text())["python"]) == here:
            return marker.parent.resolve()
        if named or marker.parent == ROOT:
            raise Refusal(f"The kit is for Python {packed_for}, and this is {here}. Pack it with --python {here}.")
    return None


def pack(folder: Path, shared: Path, python: str) -> int:
    """Returns its size in bytes. It replaces an earlier kit only, and only once the new one is whole."""
    if folder.exists() and not (folder / MARKER).is_file() and (folder.is_file() or any(folder.iterdir())):
        raise Refusal(f"{folder} exists and is no kit. Choose a new or empty folder.")
    with tempfile.TemporaryDirectory() as scratch:
        kit = Path(scratch, "kit")
        for name in SOURCE:
            _copy(ROOT / name, kit / name)
        _add_packages(kit / "site", python)
        _add_yardsticks(shared / "yardsticks", kit / "shared/yardsticks")
        _add_photos(shared / PHOTOS, kit / "shared" / PHOTOS)
        (kit / ".gitignore").write_text("*\n")  # the yardsticks and photos are not ours to publish
        (kit / MARKER).write_text(json.dumps({"python": python}) + "\n")
        if (size := sum(path.stat().st_size for path in kit.rglob("*") if path.is_file())) > MOST_BYTES:
            raise Refusal(f"The kit would take {size / 2**20:.0f} MiB, past its limit of {MOST_BYTES // 2**20}.")
        # Figures that were written into an earlier kit stay.
        for earlier in (folder / each.name for each in kit.iterdir() if each.is_dir()):
            shutil.rmtree(earlier, ignore_errors=True)
        shutil.copytree(kit, folder, dirs_exist_ok=True)
    return size


def _copy(source: Path, target: Path) -> None:
    """File by file, so that a read-only source gives a copy that can be deleted."""
    for file in [source] if source.is_file() else source.rglob("*"):
        if file.is_file() and "__pycache__" not in file.parts:
            copy = target / file.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
            copy.chmod(file.stat().st_mode | 0o200)


def _add_packages(site: Path, python: str) -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    required = {re.split(r"[<>=]", each)[0]: each for each in project["dependencies"]}
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-compile"]
    pip += ["--target", str(site), "--only-binary=:all:", "--python-version", python]
    pip += [f"--platform={platform}" for platform in PLATFORMS]
    for names, options in ((WITH_DEPENDENCIES, []), (WITHOUT_DEPENDENCIES, ["--no-deps"])):
        done = subprocess.run(
            [*pip, *options, *(required.get(name, name) for name in names)], capture_output=True, text=True
        )
        if done.returncode:
            raise Refusal(f"pip could not fetch {', '.join(names)}: {done.stderr.strip().splitlines()[-1]}")
    for name in NOT_NEEDED:
        shutil.rmtree(site / name, ignore_errors=True)


def _add_yardsticks(source: Path, target: Path) -> None:
    if not source.is_dir():
        print("There are no yardsticks to pack, so the parts that need them will be skipped.")
        return
    with (source / "models.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["name"] in YARDSTICKS]
    weights = [f"weights/{row['name']}.safetensors" for row in rows]
    for name in ("README.md", "nets.py", "licences", *RESNET, *weights, *{row["data"] for row in rows}):
        _copy(source / name, target / name)
    with (target / "models.csv").open("w", newline="") as file:
        table = csv.DictWriter(file, list(rows[0]))
        table.writeheader()
        table.writerows(rows)


def _add_photos(source: Path, target: Path) -> None:
    if not source.is_dir():
        print("There are no photos to pack, so the commands will run on the demo set.")
    for split, count in PHOTOS_PER_CLASS.items():
        for folder in source.glob(f"{split}/*/"):
            for photo in sorted(folder.iterdir())[:count]:
                _copy(photo, target / photo.relative_to(source))
