"""Reading the TOML files that users write: recipes and studies."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from robench.core.errors import RobenchError, unknown
from robench.core.files import check_format, read_text

FORMAT = 1


# Marks a value that is one of a few words, which people type in any case.
AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)


class Definition(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


D = TypeVar("D", bound=Definition)


def read_toml(path: Path) -> dict[str, Any]:
    if not (text := read_text(path, max_megabytes=1)).strip():
        raise RobenchError(f"{path} is empty.")
    try:
        content = _fold_keys(tomllib.loads(text), path)
    except (ValueError, RecursionError) as error:
        raise RobenchError(f"{path} is not valid TOML: {error}.") from error
    check_format({"format": content.pop("format", FORMAT)}, FORMAT, path)
    return content


def normal_key(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def _fold_keys(table: dict[str, Any], path: Path) -> dict[str, Any]:
    def fold(value: Any) -> Any:
        if isinstance(value, list):
            return [fold(item) for item in value]
        return _fold_keys(value, path) if isinstance(value, dict) else value

    folded = {normal_key(key): fold(value) for key, value in table.items()}
    if len(folded) < len(table):
        raise RobenchError(f"{path} sets one key twice, in two spellings, among: {', '.join(table)}.")
    return folded


def validate(kind: type[D], values: Mapping[str, Any], source: object) -> D:
    for key in values:
        if key not in kind.model_fields:
            raise RobenchError(f"{source}: {unknown('key', key, kind.model_fields)}")
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"]))
        raise RobenchError(f"{source}: {where}: {problem['msg']}.") from error
