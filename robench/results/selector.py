"""The conditions that a user names, such as pgd:8/255, fog:3, noise or pgd:targeted."""

import math
import re
from dataclasses import dataclass
from typing import Self

from robench.core.condition import Condition
from robench.core.errors import RobenchError
from robench.core.threat import parse_eps
from robench.results.measurement import MEASUREMENTS, measurement_of


@dataclass(frozen=True)
class ConditionSelector:
    name: str
    detail: str = ""
    """A severity, or a bound."""
    qualifiers: tuple[str, ...] = ()
    """Words such as `targeted`, `fast` or `l2`."""
    source: str | None = None
    """The model that a transfer attack was made on."""
    all_variants: bool = False
    """Whether a table should show variants that were not asked for by name too, such as transfer attacks."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """From `NAME[:NUMBER][:WORD]...[:from=MODEL]`. The model comes last, since its name may hold a colon."""
        without_source, *source = re.split(r":\s*from\s*=", text, maxsplit=1, flags=re.IGNORECASE)
        name, *parts = (part.strip() for part in without_source.lower().split(":"))
        numbers = [part for part in parts if re.fullmatch(r"[\d./e-]+", part)]
        words = tuple(_identifier(part) for part in parts if part and part not in numbers)
        known_words = {word for measurement in MEASUREMENTS for word in measurement.qualifiers}
        if len(numbers) > 1 or not set(words) <= known_words:
            raise RobenchError(
                f"In '{text}', a severity or a bound must follow the colon, as in fog:3 or pgd:8/255, "
                f"or else one of: {', '.join(sorted(known_words))}, from=MODEL."
            )
        name = _identifier(name)
        name = next((each.aliases[name] for each in MEASUREMENTS if name in each.aliases), name)
        return cls(name, "".join(numbers), words, source[0].strip() if source else None)

    def __str__(self) -> str:
        return ":".join(filter(None, [self.name, self.detail, *self.qualifiers, self.source and f"from={self.source}"]))

    def matches(self, condition: Condition) -> bool:
        measurement = measurement_of(condition.kind)
        if self.name not in measurement.names_of(condition):
            return False
        if not set(self.qualifiers) <= measurement.qualifiers_of(condition):
            return False
        if self.source not in (None, condition.settings.get("source")):
            return False
        if not self.detail:
            return True
        if condition.severity is not None:
            return self.detail == str(condition.severity)
        value = condition.settings.get(measurement.detail_setting)
        return value is not None and math.isclose(value, parse_eps(self.detail, "l2", "condition"), rel_tol=1e-9)


def _identifier(word: str) -> str:
    return re.sub(r"[ -]", "_", word)
