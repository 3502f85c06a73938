"""The conditions that a user names, such as pgd:8/255, fog:3 or noise."""

import math
import re
from dataclasses import dataclass
from typing import Self

from robench.core.condition import Condition
from robench.core.errors import RobenchError
from robench.core.suites import FAMILIES
from robench.core.threat import parse_eps

OTHER_NAMES = {"audit": "worst_case", "worst": "worst_case", "attack": "attacks", "corruption": "corruptions"}


@dataclass(frozen=True)
class ConditionSelector:
    name: str
    detail: str = ""
    """A severity, or a bound."""

    @classmethod
    def parse(cls, text: str) -> Self:
        name, _, detail = text.lower().partition(":")
        name = re.sub(r"[ -]", "_", name.strip())
        if detail and not re.fullmatch(r"[\d./e-]+", detail.strip()):
            raise RobenchError(f"In '{text}', a severity or a bound must follow the colon, as in fog:3 or pgd:8/255.")
        return cls(OTHER_NAMES.get(name, name), detail.strip())

    def __str__(self) -> str:
        return f"{self.name}:{self.detail}" if self.detail else self.name

    def matches(self, condition: Condition) -> bool:
        if condition.name != self.name and (condition.severity == 0 or not self._holds(condition)):
            return False
        if not self.detail or condition.severity is not None:
            return self.detail in ("", str(condition.severity))
        eps = condition.settings.get("eps")
        return eps is not None and math.isclose(eps, parse_eps(self.detail, "l2", "condition"), rel_tol=1e-9)

    def _holds(self, condition: Condition) -> bool:
        return self.name == f"{condition.kind}s" or condition.name in FAMILIES.get(self.name, ())
