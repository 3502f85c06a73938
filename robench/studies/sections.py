"""A study's section for each registered measurement, such as [attack]. Its keys are that measurement's settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, Field, create_model

from robench.core.condition import Settings
from robench.core.definitions import AnyCase, Definition, validate
from robench.core.errors import RobenchError, unknown
from robench.core.keywords import Bound, Setting, settings_of
from robench.results.measurement import Measurement
from robench.training.recipe import Count

T = TypeVar("T")
OneOrMore = Annotated[list[T], BeforeValidator(lambda v: v if isinstance(v, list) else [v]), Field(min_length=1)]


class SharedKeys(Definition):
    limit: Count | None = None
    batch_size: Count | None = None
    only: OneOrMore[str] | None = None
    """Configurations, such as fdt-s-b0.5. By default all are measured."""
    together: bool = False
    """Measure all models in the same jobs, so that each image is prepared once."""


@dataclass(frozen=True)
class Section:
    """One measurement with one set of settings."""

    measurement: Measurement
    shared: SharedKeys
    given: Settings
    """Those of the measurement's own settings that the study gives."""
    suffix: str = ""
    """Tells its jobs from those of the measurement's other sections."""

    @property
    def settings(self) -> Any:
        return self.measurement.settings(**self.given)

    @property
    def keywords(self) -> Settings:
        """Of the function that measures it."""
        return {**self.given, **self.shared.model_dump(include={"limit", "batch_size"}, exclude_none=True)}

    def covers(self, configuration: str) -> bool:
        return self.shared.only is None or configuration in self.shared.only


def read_sections(measurement: Measurement, content: object, source: str) -> list[Section]:
    """From one table `[name]`, or from several `[[name]]`."""
    tables: list[Any] = content if isinstance(content, list) else [content]
    if not all(isinstance(table, dict) for table in tables):
        raise RobenchError(f"{source}: {measurement.name} must be a section, [{measurement.name}].")
    return [
        section
        for number, table in enumerate(tables, start=1)
        for section in _read_table(measurement, table, f"{source}, [{measurement.name}]", f"-{number}" * (number > 1))
    ]


def _read_table(measurement: Measurement, table: Mapping[str, Any], source: str, suffix: str) -> list[Section]:
    declared = [each for each in settings_of(measurement.settings) if each.in_studies]
    fields: dict[str, Any] = {each.name: (_annotation(each) | None, None) for each in declared}
    shared = validate(create_model("Section", __base__=SharedKeys, **fields), table, source)
    given = shared.model_dump(include=set(fields), exclude_none=True)
    for setting in declared:
        if setting.positional:
            given.setdefault(setting.name, [setting.default])
        elif setting.choices and setting.name in given:
            for value in given[setting.name] if setting.repeatable else [given[setting.name]]:
                if value not in setting.choices:
                    raise unknown(setting.name, value, setting.choices)

    # A switch that is given as [true, false] makes a job for each. `own_gradients` goes first, as it must.
    switches = {
        each.name: sorted(set(given[each.name]), reverse=True)
        for each in declared
        if each.type is bool and each.name in given
    }
    sections = []
    for values in product(*switches.values()):
        chosen = dict(zip(switches, values, strict=True))
        ending = "".join(
            f"-{name.split('_')[0]}" for name, value in chosen.items() if value and len(switches[name]) > 1
        )
        sections.append(Section(measurement, shared, given | chosen, suffix + ending))
        measurement.check_in_study(sections[-1].settings)
    return sections


def _annotation(setting: Setting) -> Any:
    value: Any = setting.type
    if setting.type is Bound:
        value = float | str
    elif setting.choices:
        value = Annotated[str, AnyCase]
    elif setting.type is int:
        value = Annotated[int, Field(ge=setting.least, le=setting.most)]
    return OneOrMore[value] if setting.repeatable or setting.type is bool else value
