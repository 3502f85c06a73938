"""Models that a user has stored under a name."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from robench.core.errors import RobenchError
from robench.core.files import read_json, write_json
from robench.core.model_spec import ModelSpec
from robench.core.workspace import Workspace
from robench.core.zoo import ZOO, RunName

FORMAT = 1


@dataclass(frozen=True)
class SavedModel:
    """The definition that `robench models add` stores."""

    name: str
    spec: ModelSpec
    """Without a checkpoint. A relative path, here and in `checkpoints`, starts at the workspace."""
    checkpoints: tuple[str, ...] = ()

    @property
    def runs(self) -> dict[RunName, ModelSpec]:
        """The spec of each seed. Several checkpoints are its seeds, counted from 0."""
        if len(self.checkpoints) < 2:
            return {RunName(self.name): replace(self.spec, checkpoint=next(iter(self.checkpoints), None))}
        return {
            RunName(self.name, seed=seed): replace(self.spec, checkpoint=checkpoint)
            for seed, checkpoint in enumerate(self.checkpoints)
        }

    def write(self, workspace: Workspace) -> None:
        write_json(saved_path(workspace, self.name), self, FORMAT)


def saved_path(workspace: Workspace, name: str) -> Path:
    return workspace.saved_models / f"{name.lower()}.json"


def check_name(name: str) -> None:
    """Raise unless `name` can be told from a file, a zoo model and a run's name."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.+-]{0,79}", name) or re.search(r"\.[A-Za-z]+$", name):
        raise RobenchError(f"'{name}' cannot name a model. Use up to 80 letters, digits and -_.+, with no file ending.")
    if RunName.parse(name.lower()).model != name.lower() or name.lower() in ZOO:
        raise RobenchError(f"'{name}' reads as the name of a zoo model, or of a budget, tint or seed. Choose another.")


def find_saved(workspace: Workspace, text: str) -> SavedModel | None:
    """Return the saved model that `text` names, in any letter case and with or without a seed, or None."""
    name = RunName.parse(text).model
    if not re.fullmatch(r"[\w.+-]{1,80}", name) or not (path := saved_path(workspace, name)).is_file():
        return None
    return read_json(path, SavedModel, FORMAT)


def saved_models(workspace: Workspace) -> list[SavedModel]:
    return [read_json(path, SavedModel, FORMAT) for path in sorted(workspace.saved_models.glob("[!.]*.json"))]
