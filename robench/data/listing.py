"""Listing the images under a folder."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from robench.core.data_names import IMAGE_SUFFIXES
from robench.core.errors import RobenchError

UNSUPPORTED_SUFFIXES = (".heic", ".heif", ".jxl", ".dng", ".cr2", ".nef", ".dcm")
"""Image formats that Pillow cannot read. They are listed, so that they cause an error and are not silently skipped."""
CLUTTER = re.compile(
    r"\._.*|__MACOSX|__pycache__|@eaDir|\.(ipynb_checkpoints|git\w*|cache|DS_Store)|Thumbs\.db|README.*|LICEN[CS]E.*"
    r"|.*\.(txt|csv|tsv|jsonl?|xml|md|ini|ya?ml|lock|partial|xmp)",
    re.IGNORECASE,
)
"""Files that systems and tools leave beside images. Skipping any other file causes a warning."""


def entries(folder: Path | str, left_out: list[str] | None = None) -> Iterator[os.DirEntry[str]]:
    """Yield a folder's entries that are not hidden. Hidden ones are appended to `left_out`, unless they are clutter."""
    try:
        with os.scandir(folder) as found:
            for entry in found:
                if not entry.name.startswith((".", "__", "@eaDir")):
                    yield entry
                elif left_out is not None and not CLUTTER.fullmatch(entry.name):
                    left_out.append(entry.path)
    except OSError as error:
        raise RobenchError(f"Cannot list {folder}: {error.strerror}.") from error


def subfolders(folder: Path) -> list[Path]:
    return sorted(Path(entry.path) for entry in entries(folder) if is_folder(entry))


def images_under(folder: Path | str, left_out: list[str] | None = None) -> Iterator[str]:
    """Yield the relative path of each image below `folder`.

    They are strings, as Paths are slow for ImageNet's 1.3 million.
    """
    return _walk(folder, "", left_out, ())


def _walk(folder: Path | str, prefix: str, left_out: list[str] | None, ancestors: tuple[Path, ...]) -> Iterator[str]:
    real = Path(folder).resolve()
    if any(each.is_relative_to(real) for each in ancestors):
        raise RobenchError(f"{folder} is a link to a folder that it lies in, which makes a loop. Remove that link.")
    for entry in entries(folder, left_out):
        if is_folder(entry):
            yield from _walk(entry.path, f"{prefix}{entry.name}/", left_out, (*ancestors, real))
        elif is_image(entry.name):
            yield prefix + entry.name
        elif left_out is not None and not CLUTTER.fullmatch(entry.name):
            left_out.append(entry.path)


def is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError as error:
        raise RobenchError(f"Cannot follow the link {entry.path}: {error.strerror}. Remove it.") from error


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES + UNSUPPORTED_SUFFIXES)
