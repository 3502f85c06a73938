"""One job of a study: a call of a public function. Slurm's workers import this, so it stays free of torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

import robench
from robench.core.commands import command_line
from robench.core.condition import Settings
from robench.core.user_code import Imports
from robench.results.measurement import MEASUREMENTS
from robench.results.provenance import stated_command


@dataclass(frozen=True)
class Job:
    kind: str
    """The function's name."""
    model: str
    """Or its part of the work, in a job for several models. Empty for the report."""
    keywords: Settings
    plugins: Sequence[str] = ()
    """The files to run first."""
    positional: str | None = None
    """The keyword whose values are plain words on the command line."""

    def __post_init__(self) -> None:
        # Looked up once, since a plug-in's measurement is not registered in every process that shows the job.
        if self.positional is None and self.kind in MEASUREMENTS:
            object.__setattr__(self, "positional", MEASUREMENTS[self.kind].positional_setting)

    @property
    def name(self) -> str:
        return f"{self.kind}-{self.model}" if self.model else self.kind

    @property
    def command(self) -> str:
        """The same job for a shell. Results record it, so that others can repeat them."""
        keywords = dict(self.keywords)
        words = [keywords.pop("model")] if self.kind == "train" else keywords.pop(self.positional or "", [])
        return command_line(self.kind, *words, **keywords, plugin=list(self.plugins))

    def perform(self, root: Path) -> list[str]:
        """Run it, and return the keys of its results."""
        stated_command.set(self.command)
        for file in self.plugins:
            Imports(Path(file)).run()
        if self.kind == "train":
            from robench.api.models import train_and_evaluate

            rows = train_and_evaluate(**self.keywords, root=root)[1]
        else:
            rows = getattr(robench, self.kind)(**self.keywords, root=root)
        return list(rows["key"]) if isinstance(rows, pd.DataFrame) else []
