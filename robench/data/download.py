"""Data sets that robench can fetch."""

import shutil
import tarfile
from http.client import HTTPException
from pathlib import Path

from torchvision.datasets.utils import download_and_extract_archive

from robench.core.errors import RobenchError, first_line, unknown

# fast.ai's Imagenette at 160 px: address, MD5, and the folder in the archive.
SOURCES = {
    "imagenette": (
        "https://s3.amazonaws.com/fast-ai-imageclas/imagenette2-160.tgz",
        "e793b78cc4c9e9a4ccc0c1155377a412",
        "imagenette2-160",
    )
}


def download(name: str, datasets: Path) -> Path:
    if name not in SOURCES:
        raise unknown("downloadable data set", name, SOURCES)
    url, md5, inner = SOURCES[name]
    target, staging = datasets / name, datasets / f".{name}.download"
    if target.is_dir():
        return target
    try:
        download_and_extract_archive(url, str(staging), md5=md5)
    except (OSError, RuntimeError, HTTPException, tarfile.TarError) as error:
        raise RobenchError(
            f"Cannot fetch {url}: {first_line(error)}\n"
            f"Try again, or unpack it by hand and run `robench data add {name} PATH`."
        ) from error
    (staging / inner).rename(target)  # only a complete set ever has this name
    shutil.rmtree(staging)
    return target
