"""Downloading the data sets of `robench data get`."""

import shutil
import tarfile
from collections.abc import Callable
from functools import partial
from http.client import HTTPException
from pathlib import Path

from torchvision.datasets import CIFAR10, CIFAR100, MNIST
from torchvision.datasets.utils import download_and_extract_archive

from robench.core.errors import RobenchError, first_line, unknown

SOURCES = {
    "imagenette": (
        "https://s3.amazonaws.com/fast-ai-imageclas/imagenette2-160.tgz",
        "e793b78cc4c9e9a4ccc0c1155377a412",
        "imagenette2-160",
    )
}
"""The address, MD5 and inner folder of each archive that torchvision does not fetch. Imagenette is fast.ai's."""


def _from_archive(name: str, staging: Path) -> Path:
    url, md5, inner = SOURCES[name]
    download_and_extract_archive(url, str(staging), md5=md5)
    return staging / inner


def _from_torchvision(kind: type, inner: str, staging: Path) -> Path:
    kind(str(staging), train=False, download=True)  # which fetches and verifies both splits
    return staging / inner


DOWNLOADS: dict[str, Callable[[Path], Path]] = {
    "imagenette": partial(_from_archive, "imagenette"),
    "mnist": partial(_from_torchvision, MNIST, "MNIST/raw"),
    "cifar10": partial(_from_torchvision, CIFAR10, CIFAR10.base_folder),
    "cifar100": partial(_from_torchvision, CIFAR100, CIFAR100.base_folder),
}
"""For each data set, a function that fetches it into a staging folder and returns the folder of the data."""


def download(name: str, datasets: Path) -> Path:
    """Download and verify a data set, as `robench data get` does. One that is there already is left alone.

    Args:
        name: "imagenette", "mnist", "cifar10" or "cifar100".
        datasets: The folder to put it in.

    Returns:
        The folder `datasets/name`, which exists only once the data is complete.

    Raises:
        RobenchError: If the name is unknown, or the download fails.

    Example:
        >>> from pathlib import Path
        >>> from robench.data.download import download
        >>> Path("datasets/mnist").mkdir(parents=True)  # as after an earlier download
        >>> download("mnist", Path("datasets")).as_posix()
        'datasets/mnist'
    """
    if (known := name.lower().replace("-", "")) not in DOWNLOADS:
        raise unknown("downloadable data set", name, DOWNLOADS)
    target, staging = datasets / name, datasets / f".{name}.download"
    if target.is_dir():
        return target
    try:
        fetched = DOWNLOADS[known](staging)
    except (OSError, RuntimeError, HTTPException, tarfile.TarError) as error:
        raise RobenchError(
            f"Cannot fetch {name}: {first_line(error)}\n"
            f"Try again, or unpack it by hand and run `robench data add {name} PATH`."
        ) from error
    fetched.rename(target)  # only a complete set ever has this name
    shutil.rmtree(staging)
    return target
