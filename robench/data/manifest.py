"""The manifest.json of a data set that `robench data build` wrote."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Literal

from robench.core.condition import Settings
from robench.core.errors import RobenchError
from robench.core.files import read_json, write_json
from robench.results.provenance import Provenance

MANIFEST_FILE = "manifest.json"
SHEET_FILE = "contact-sheet.png"
FORMAT = 1


@dataclass(frozen=True)
class Manifest:
    """What a built set was made from, and how."""

    built_by: str = field(default="robench", kw_only=True)
    kind: Literal["corrupted", "tinted"]
    source: str
    """The name of the original data set, under which runs and results are stored."""
    images: str | dict[str, str]
    """The digest of the original images or, for a tinted set, of each split's listing."""
    classes: list[str]
    indexed: bool
    provenance: Provenance
    count: int | None = None
    flavor: str | None = None
    seed: int | None = None
    draws_on: str | None = None
    """The device whose generator drew the random numbers."""
    cells: dict[str, Settings] | None = None
    """The settings of each `corruption/severity`."""
    tints: list[list[int]] | None = None
    """Each class's RGB offset, in grey levels."""
    complete: bool = False
    """False until every file is written."""

    def differences(self, other: "Manifest") -> list[str]:
        """The names of the settings in which the two manifests differ."""
        settings = (each.name for each in fields(self) if each.name not in ("provenance", "complete"))
        return [name for name in settings if getattr(self, name) != getattr(other, name)]

    def write(self, root: Path) -> None:
        write_json(root / MANIFEST_FILE, self, FORMAT)


def read_manifest(root: Path) -> Manifest | None:
    """Read the manifest in `root`. None if robench did not build that set."""
    path = root / MANIFEST_FILE
    ours = path.is_file() and ((root / SHEET_FILE).exists() or b'"built_by": "robench' in path.read_bytes())
    return read_json(path, Manifest, FORMAT) if ours else None


def finished_manifest(root: Path) -> Manifest | None:
    """`read_manifest`, but refusing a set that is only partly built."""
    if (manifest := read_manifest(root)) and not manifest.complete:
        raise RobenchError(f"{root} is only partly built. Repeat its `robench data build` command to finish it.")
    return manifest
