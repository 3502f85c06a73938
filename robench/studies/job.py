"""One job of a study: a call of a public function. Slurm's workers import this, so it stays free of torch."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

import robench
from robench.core.commands import command_line
from robench.core.condition import Settings
from robench.results.provenance import stated_command

# The keyword that a kind of job has as plain words on the command line.
POSITIONAL = {"train": "model", "attack": "attacks", "corrupt": "corruptions"}


@dataclass(frozen=True)
class Job:
    kind: str
    """The function's name."""
    model: str
    """Or the family of corruptions, in a job for all models. Empty for the report."""
    keywords: Settings

    @property
    def name(self) -> str:
        return f"{self.kind}-{self.model}" if self.model else self.kind

    @property
    def command(self) -> str:
        """The same job for a shell. Results record it, so that others can repeat them."""
        keywords = dict(self.keywords)
        words = keywords.pop(POSITIONAL.get(self.kind, ""), [])
        return command_line(self.kind, *([words] if isinstance(words, str) else words), **keywords)

    def perform(self, root: Path) -> list[str]:
        """Returns the keys of its results."""
        stated_command.set(self.command)
        if self.kind == "train":
            from robench.api.models import train_and_evaluate

            rows = train_and_evaluate(**self.keywords, root=root)[1]
        else:
            rows = getattr(robench, self.kind)(**self.keywords, root=root)
        return list(rows["key"]) if isinstance(rows, pd.DataFrame) else []
