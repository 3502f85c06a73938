"""Everything that a user says about a model, as one value that can be stored under a name and printed back."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

from robench.core.condition import Settings
from robench.core.errors import RobenchError
from robench.core.files import read_json, write_json
from robench.core.workspace import Workspace
from robench.core.zoo import RUN_LABELS, ZOO, RunName

INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "box", "hamming", "lanczos")
CHANNEL_ORDERS = ("rgb", "bgr")
INPUT_RANGES = {"0-1": 1, "0-255": 255}
"""The value of white in each."""


@dataclass(frozen=True)
class ModelSpec:
    """The options that describe a model. Each field is the keyword and the flag of the same name."""

    model: str | None
    """Where the network comes from. None for one that was passed from Python."""
    checkpoint: str | None = None
    name: str | None = None
    class_list: str | tuple[str, ...] | None = None
    prompt: tuple[str, ...] | None = None
    """For a zero-shot model. Each has {} where the name of a class goes."""
    input_size: int | tuple[int, int] | None = None
    crop_pct: float | None = None
    interpolation: str | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    channel_order: str | None = None
    input_range: str | None = None
    """The range of the pixels that an exported file takes."""
    budget: float | None = None
    """This, `seed` and `tinted` choose among trained runs."""
    seed: int | None = None
    tinted: bool | None = None

    def __post_init__(self) -> None:
        if self.name is not None and not (
            isinstance(self.name, str) and not re.search(r"[\x00-\x1f]", self.name) and len(self.name) <= 200
        ):
            raise RobenchError("`name=` takes one line of up to 200 characters.")
        if self.prompt is not None and not (isinstance(self.prompt, tuple) and self.prompt):
            raise RobenchError(f"`prompt=` takes a text or a list of texts, and not {self.prompt!r}.")
        for text in self.prompt or ():
            if not isinstance(text, str) or "{}" not in text:
                raise RobenchError(f"A `prompt=` needs {{}} for the class, as in 'a photo of a {{}}', unlike {text!r}.")
        words = {"interpolation": INTERPOLATIONS, "channel_order": CHANNEL_ORDERS, "input_range": tuple(INPUT_RANGES)}
        for keyword, choices in words.items():
            if (value := getattr(self, keyword)) not in (None, *choices):
                raise RobenchError(f"`{keyword}=` is one of {', '.join(choices)}, and not {value!r}.")

    @classmethod
    def parse(cls, model: object, keywords: Settings) -> Self:
        """Build it from the `model` argument of a measurement, and those of its `keywords` that describe a model."""
        given: dict[str, Any] = {each.name: _plain(keywords.get(each.name)) for each in fields(cls)}
        given["model"] = os.fspath(model) if isinstance(model, str | os.PathLike) else None
        if isinstance(given["prompt"], str):
            given["prompt"] = (given["prompt"],)
        return cls(**given)

    @property
    def size(self) -> tuple[int, int] | None:
        """The height and width that `input_size` stands for."""
        return (self.input_size, self.input_size) if isinstance(self.input_size, int) else self.input_size

    def with_paths(self, rewrite: Callable[[str], str]) -> Self:
        """Return a copy with `rewrite` applied to each field that may name a file."""
        named = {key: getattr(self, key) for key in ("model", "checkpoint", "class_list")}
        rewritten: dict[str, Any] = {key: rewrite(value) for key, value in named.items() if isinstance(value, str)}
        return replace(self, **rewritten)

    def narrowing(self, run: RunName) -> RunName:
        """Return `run` with the budget, tint and seed that this spec asks for."""
        return replace(run, **{label: value for label in RUN_LABELS if (value := getattr(self, label)) is not None})

    def without_labels(self) -> Self:
        """Return a copy without a budget, tint or seed."""
        return replace(self, **dict.fromkeys(RUN_LABELS))

    def keywords(self) -> dict[str, object]:
        """Return the keywords that were given, which load the model again."""
        values = asdict(self) | {"prompt": self.prompt and list(self.prompt)}  # a list repeats its flag
        return {key: value for key, value in values.items() if value is not None}


def is_blue_first(mean: Sequence[float], std: Sequence[float]) -> bool:
    """Whether these are Caffe's means: ImageNet's in reverse, or rising ones on pixels that stay 0 to 255."""
    if len(mean) != 3 or not mean[0] + 0.02 < mean[2]:
        return False
    return max(std) < 0.05 or all(
        abs(own - usual) < 0.015 for own, usual in zip(mean, (0.406, 0.456, 0.485), strict=True)
    )


def _plain(value: Any) -> Any:
    """Turn a path into a string, and an array or a list into a tuple, so that it can be stored and compared."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # an array or a tensor
        value = value.tolist()
    return tuple(value) if isinstance(value, list) else value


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
