"""Names of the attacks and corruptions that users register."""

import re
from collections.abc import Collection

from robench.core.errors import RobenchError


def check_name(name: str, built_in: Collection[str]) -> None:
    if name in (*built_in, "all", "clean") or not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise RobenchError(f"'{name}' is taken, or is not made of lower-case letters, digits and '_'.")
