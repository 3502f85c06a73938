"""Reading the TOML files that users write: recipes and studies.

A recipe or a study has at most 1 MB of UTF-8. An input size is at most 4,096 px, steps and epochs are at most 100,000,
and workers at most 256.
"""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from robench.core.errors import RobenchError, unknown
from robench.core.files import check_format, read_text

FORMAT = 1


AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
"""Annotates a field that takes one of a few words, so that it accepts them in any letter case."""


class Definition(BaseModel):
    """The base of a table in a user's TOML file. It is immutable, and refuses unknown keys, NaN and infinity."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


D = TypeVar("D", bound=Definition)


def read_toml(path: Path) -> dict[str, Any]:
    """Read a TOML file with its keys normalised, and check its optional `format` key."""
    if not (text := read_text(path, max_megabytes=1)).strip():
        raise RobenchError(f"{path} is empty.")
    try:
        content = _with_normal_keys(tomllib.loads(text), path)
    except (ValueError, RecursionError) as error:
        raise RobenchError(f"{path} is not valid TOML: {error}.") from error
    check_format({"format": content.pop("format", FORMAT)}, FORMAT, path)
    return content


def normal_key(key: str) -> str:
    """The key in lower case with underscores, so that `Batch-Size` means `batch_size`."""
    return key.strip().lower().replace("-", "_")


def _with_normal_keys(table: dict[str, Any], path: Path) -> dict[str, Any]:
    """Apply `normal_key` to the keys of a table and of every table nested in it."""

    def normalise(value: Any) -> Any:
        if isinstance(value, list):
            return [normalise(item) for item in value]
        return _with_normal_keys(value, path) if isinstance(value, dict) else value

    normalised = {normal_key(key): normalise(value) for key, value in table.items()}
    if len(normalised) < len(table):
        raise RobenchError(f"{path} sets one key twice, in two spellings, among: {', '.join(table)}.")
    return normalised


def validate(kind: type[D], values: Mapping[str, Any], source: object) -> D:
    """Build a `kind` from `values`. A bad key or value is a RobenchError that starts with `source`."""
    for key in values:
        if key not in kind.model_fields:
            raise RobenchError(f"{source}: {unknown('key', key, kind.model_fields)}")
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"]))
        raise RobenchError(f"{source}: {where}: {problem['msg']}.") from error
