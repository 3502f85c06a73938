"""What a set that robench built says about itself."""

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
    built_by: str = field(default="robench", kw_only=True)
    kind: Literal["corrupted", "tinted"]
    source: str
    """The set that it was made from, whose name its runs and results are filed under."""
    images: str | dict[str, str]
    classes: list[str]
    indexed: bool
    provenance: Provenance
    count: int | None = None
    flavor: str | None = None
    seed: int | None = None
    draws_on: str | None = None
    cells: dict[str, Settings] | None = None
    tints: list[list[int]] | None = None
    complete: bool = False

    def differences(self, other: "Manifest") -> list[str]:
        settings = (each.name for each in fields(self) if each.name not in ("provenance", "complete"))
        return [name for name in settings if getattr(self, name) != getattr(other, name)]

    def write(self, root: Path) -> None:
        write_json(root / MANIFEST_FILE, self, FORMAT)


def read_manifest(root: Path) -> Manifest | None:
    """None for a set that robench did not build."""
    path = root / MANIFEST_FILE
    ours = path.is_file() and ((root / SHEET_FILE).exists() or b'"built_by": "robench' in path.read_bytes())
    return read_json(path, Manifest, FORMAT) if ours else None


def finished_manifest(root: Path) -> Manifest | None:
    if (manifest := read_manifest(root)) and not manifest.complete:
        raise RobenchError(f"{root} is only partly built. Repeat its `robench data build` command to finish it.")
    return manifest
