"""Where robench keeps runs, data sets and results."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from robench.core.errors import RobenchError, unknown
from robench.core.files import slug
from robench.core.places import Places

RESERVED_REPORTS = ("results", "published", "studies", "visualizations")
"""Folders in `reports/` that robench uses itself, and that a data set's report must not take."""
PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Workspace:
    """The folder that holds `model_zoo/`, `datasets/` and `reports/`."""

    root: Path

    @classmethod
    def at(cls, root: PathLike | None = None) -> Self:
        """The workspace at `root`, else at $ROBENCH_ROOT, else in the current folder."""
        path = Path(root or os.environ.get("ROBENCH_ROOT") or ".").expanduser()
        if path.is_file():
            raise RobenchError(f"The workspace {path} is a file. Give `root=` a folder.")
        return cls(path)

    @property
    def argument(self) -> str | None:
        """The `--root` that a suggested command needs, or None if this is the default workspace."""
        return None if self.root.resolve() == Workspace.at().root.resolve() else str(self.root)

    def places(self, *, remember: bool = True) -> Places:
        return Places(self.root, remember=remember)

    @property
    def runs(self) -> Path:
        return self.root / "model_zoo" / "runs"

    @property
    def saved_models(self) -> Path:
        return self.root / "model_zoo" / "models"

    @property
    def cards(self) -> Path:
        return self.root / "model_zoo" / "cards"

    @property
    def datasets(self) -> Path:
        return self.root / "datasets"

    @property
    def cache(self) -> Path:
        return self.datasets / "cache"

    @property
    def reports(self) -> Path:
        return self.root / "reports"

    @property
    def results(self) -> Path:
        return self.reports / "results"

    def report_folder(self, data: str) -> Path:
        """The folder of one data set's report."""
        if data.lower() in RESERVED_REPORTS:
            return self.reports / f"{slug(data)}-data"
        return self.reports / slug(data)

    def definitions(self, kind: str) -> dict[str, Path]:
        """The TOML files of `kind` ("recipes" or "studies") by name. The workspace's override the shipped ones."""
        folders = (shipped_zoo() / kind, self.root / "model_zoo" / kind)
        return {path.stem: path for folder in folders for path in sorted(folder.glob("[!.]*.toml"))}

    def definition(self, kind: str, name_or_path: PathLike) -> Path:
        """Find a recipe's or a study's file, by its path or by its name in any letter case."""
        path = Path(name_or_path).expanduser()
        if path.suffix.lower() == ".toml" or path.is_file():
            return path
        known = self.definitions(kind)
        for name, file in known.items():
            if name.lower() == str(name_or_path).lower():
                return file
        raise unknown(f"name in model_zoo/{kind}", str(name_or_path), known)


def shipped_zoo() -> Path:
    """The folder of the recipes and studies that come with robench, in a wheel or in a checkout."""
    package = Path(__file__).parents[1]
    return package / "_zoo" if (package / "_zoo").is_dir() else package.parent / "model_zoo"
