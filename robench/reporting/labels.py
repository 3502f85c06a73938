"""The names that a user gives to a table's rows, columns and data sets."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from robench.core.errors import RobenchError, some, unknown

Labelling = Mapping[str, str] | str | Iterable[str] | None


@dataclass(frozen=True)
class Labels:
    readings: Sequence[Sequence[tuple[str, str]]]
    """For each label, the ways to read it as an old and a new name. Both may hold "=", as in `pgd (eps=2/255)`."""

    @classmethod
    def parse(cls, given: Labelling) -> Self:
        """From a mapping, or from texts `OLD=NEW`."""
        if isinstance(given, Mapping):
            return cls([[(str(old), str(new))] for old, new in given.items()])
        readings = []
        for text in [given] if isinstance(given, str) else given or ():
            signs = [index for index, character in enumerate(text) if character == "="]
            if not signs:
                raise RobenchError(f"`label=` takes OLD=NEW, and not '{text}'.")
            readings.append([(text[:index].strip(), text[index + 1 :].strip()) for index in signs])
        return cls(readings)

    def resolve(self, rows: Sequence[str], data: Sequence[str], columns: Sequence[tuple[str, str]]) -> dict[str, str]:
        """Return the name to show for each row, data set and column title.

        `columns` are pairs of a title and the condition as the user named it. A label may use either.
        """
        titles = list(dict.fromkeys(title for title, _ in columns))
        meanings: dict[str, set[str]] = {}
        for title, asked_as in columns:
            meanings.setdefault(asked_as.lower(), set()).add(title)
        meanings |= {name.lower(): {name} for name in (*titles, *data, *rows)}
        meanings |= {name: {name} for name in (*titles, *data, *rows)}

        shown = {name: name for name in (*rows, *data, *titles)}
        for readings in self.readings:
            known = [(meanings.get(old) or meanings.get(old.lower()), old, new) for old, new in readings]
            meant, old, new = next((each for each in reversed(known) if each[0]), known[0])
            if not meant:
                raise unknown("row, column or data set to label", old, shown)
            if len(meant) > 1:
                raise RobenchError(
                    f"'{old}' stands for several columns: {some(sorted(meant))}. Label each by its title."
                )
            if not new:
                raise RobenchError(f"`label=` gives '{old}' an empty name.")
            shown[next(iter(meant))] = new
        for names in (rows, data, titles):
            if twice := [name for name, count in Counter(shown[name] for name in names).items() if count > 1]:
                raise RobenchError(f"`label=` gives two things the name '{twice[0]}'.")
        return shown
