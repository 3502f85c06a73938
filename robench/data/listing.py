"""Listing the images under a folder."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from robench.core.errors import RobenchError
from robench.core.suffixes import IMAGE_SUFFIXES

# Listed although Pillow lacks them, so that they fail by name.
UNSUPPORTED_SUFFIXES = (".heic", ".heif", ".jxl", ".dng", ".cr2", ".nef", ".dcm")
# What systems and tools leave beside images. Any other file that is left out gets counted.
CLUTTER = re.compile(
    r"\._.*|__MACOSX|__pycache__|@eaDir|\.(ipynb_checkpoints|git\w*|cache|DS_Store)|Thumbs\.db|README.*|LICEN[CS]E.*"
    r"|.*\.(txt|csv|tsv|jsonl?|xml|md|ini|ya?ml|lock|partial|xmp)",
    re.IGNORECASE,
)


def entries(folder: Path | str, left_out: list[str] | None = None) -> Iterator[os.DirEntry[str]]:
    """Those that are not hidden. `left_out` collects the others, unless they are clutter."""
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
    """Relative paths, lazily and as strings: ImageNet has 1.3 million."""
    return _walk(folder, "", left_out, ())


def _walk(folder: Path | str, prefix: str, left_out: list[str] | None, above: tuple[Path, ...]) -> Iterator[str]:
    real = Path(folder).resolve()
    if any(each.is_relative_to(real) for each in above):
        raise RobenchError(f"{folder} is a link to a folder that it lies in, which makes a loop. Remove that link.")
    for entry in entries(folder, left_out):
        if is_folder(entry):
            yield from _walk(entry.path, f"{prefix}{entry.name}/", left_out, (*above, real))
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
